"""Tiles for exact products of 8-bit integers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxjit.codegen.function import Function
from onnxjit.codegen.memory import CACHE_LINE, Pointer, Variable
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I8, I32, I64, Index, join
from onnxjit.compiler.cpu.kernels.tiles import Strip, Tile
from onnxjit.graph.dtypes import Array

# 255 times this still fits 16 bits.
_SAFE_PAIR_SUM = 128
# With more steps for the excess than this share of the depth, widening the left operand is quicker.
_MAX_EXCESS = 0.18


@dataclass(frozen=True)
class SplitByteTile(Tile):
    """x86's byte product, which adds neighbouring products in 16 bits, kept from ever saturating.

    Only two large weights of one sign can overflow, and trained weights have few such pairs. Packing takes
    the second of each out, and lists it as excess, which costs one more step. A panel begins with that list:
    a line with its length and its capacity, then the weights, then the tap and the depth that each belongs at.
    """

    def pack(self, weights: Array) -> Array:
        whole = np.array(super().pack(weights))
        *outer, taps, groups, _, _ = whole.shape
        main = whole.reshape(-1, taps * groups, self.vectors, self.lanes * self.group)
        excess = np.zeros_like(main)
        overflows = _overflows(main)
        excess[..., 1::2] = np.where(overflows, main[..., 1::2], 0)
        main -= excess

        # Each vector of columns has a list of its own, and the lists of a panel are walked together.
        needed = overflows.any(axis=-1)
        counts = needed.sum(axis=1).max(axis=1, initial=0)
        capacity = min(-(-int(counts.max(initial=0)) // 8) * 8, taps * groups)
        steps = np.argsort(~needed, axis=1, stable=True)[:, :capacity]
        listed = np.take_along_axis(excess, steps[..., None], axis=1)
        places = np.stack([steps // max(groups, 1), steps % max(groups, 1) * self.group], axis=-1).astype(np.int32)
        header = np.zeros((len(main), CACHE_LINE // 4), np.int32)
        header[:, 0], header[:, 1] = counts, capacity
        parts = [part.reshape(len(main), part[:1].size).view(np.int8) for part in (header, listed, places, main)]
        return np.concatenate(parts, axis=1).reshape(*outer, sum(part.shape[1] for part in parts))

    def begin_panel(self, strip: Strip, panel: Pointer, sums: Sequence[Sequence[Variable]]) -> Index:
        count, capacity = (panel.view(I32)[field].to(I64) for field in range(2))
        step_size = self.columns * self.group
        listed = panel + CACHE_LINE
        places = (listed + capacity * step_size).view(I32)
        for step in panel.function.range(count):
            for vector in range(self.vectors):
                tap, depth = ((places + step * 2 * self.vectors)[2 * vector + field].to(I64) for field in range(2))
                left, right = (
                    strip.left + (strip.tap_offsets[tap] + depth),
                    self.load_right(listed + step * step_size, vector),
                )
                for row, totals in enumerate(sums):
                    totals[vector].value = self.accumulate(
                        totals[vector].value, self.load_left(left + strip.row_offsets[row]), right
                    )
        return capacity * (step_size + 8 * self.vectors) + CACHE_LINE


@dataclass(frozen=True)
class BlockTile(Tile):
    """Arm's product of 2 x 2 blocks. An odd row is paired with itself, so the result needs room for one more.

    Of two rows' sums for one vector of columns, the first holds the left block, and the second the right one.
    """

    def zeros(self, f: Function, height: int) -> list[list[Variable]]:
        return super().zeros(f, height + height % 2)

    def step(self, sums: Sequence[Sequence[Variable]], rows: Sequence[Pointer], panel: Pointer) -> None:
        groups = [row.view(I64)[0] for row in rows]
        lefts = [join([*groups, groups[-1]][row : row + 2]).view(self.left) for row in range(0, len(rows), 2)]
        for block in range(2 * self.vectors):
            right, (vector, side) = panel.load(block * 2 * self.group, 2 * self.group), divmod(block, 2)
            for left, totals in zip(lefts, sums[side::2], strict=True):
                totals[vector].value = self.accumulate(totals[vector].value, left, right)

    def end_panel(self, sums: Sequence[Sequence[Variable]]) -> None:
        for upper, lower in zip(sums[::2], sums[1::2], strict=True):
            for first, second in zip(upper, lower, strict=True):
                left, right = first.value, second.value
                first.value, second.value = left.shuffle([0, 1, 4, 5], right), left.shuffle([2, 3, 6, 7], right)


def _overflows(weights: Array) -> Array:
    """For each two neighbours along the last axis."""
    return np.abs(weights[..., 0::2].astype(np.int16) + weights[..., 1::2]) > _SAFE_PAIR_SUM


def integer_tile(target: Target, weights: Array | None) -> Tile:
    """`weights`, if they are known, are [columns, depth] of int8."""
    best = target.best_micro_kernel(I8)
    if best.pairs_rows:
        return BlockTile.of(target, best)
    if best.may_saturate and weights is not None:
        tile, depth = SplitByteTile.of(target, best), weights.shape[1]
        sample = weights[: 16 * tile.lanes, : depth // 4 * 4]
        sample = np.pad(sample, [(0, -len(sample) % tile.lanes), (0, 0)])
        steps = _overflows(sample).reshape(len(sample) // tile.lanes, tile.lanes, depth // 4, 2).any(axis=(1, 3))
        if steps.sum() <= _MAX_EXCESS * steps.size:
            return tile
    return Tile.of(target, target.micro_kernel(I8))
