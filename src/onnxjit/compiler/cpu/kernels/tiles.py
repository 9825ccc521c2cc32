"""The innermost loops of every matrix product: a few rows of the left operand times one panel of the right.

The right operand is packed as panels of `columns` columns, in the order that a tile reads them.
The left is read where it lies. Each row is an offset, and its depth is a series of contiguous runs,
one for each tap of a convolution. Every sum is taken in depth order, whichever tile it falls in.
A very deep product moves its sums to the result every so often, and carries on from what that move lost.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import CACHE_LINE, Pointer, Variable
from onnxjit.codegen.targets import MicroKernel, Target
from onnxjit.codegen.vectors import F32, I32, I64, U8, U16, DType, Index, Vector
from onnxjit.compiler.cpu import conversions
from onnxjit.compiler.cpu.evaluator import add_exactly
from onnxjit.compiler.loops.terms import MAX_PLAIN_SUM, is_static
from onnxjit.graph import precision
from onnxjit.graph.dims import Dim
from onnxjit.graph.dtypes import Array

# Few layers are deeper than this, so few need compensated sums. Products over pixels or samples are.
MAX_PLAIN_DEPTH = 8192
_UNROLL = 4
_SHORT_RUN = 24
_FEW_ROWS = 3  # one step of these is so short that the loop itself would show
_MAX_ROWS = 8  # each takes an address register
_NOT_IN_PACKING = ("target", "accumulate", "run", "shift", "is_deep")


@dataclass(frozen=True, kw_only=True)
class Tile(MicroKernel):
    """One of a target's micro-kernels, as a product uses it."""

    target: Target
    # A short run whose length is compiled in, since stepping through it would cost as much as multiplying.
    run: int | None = None
    # How far the left operand moves on for each panel: in a grouped convolution, a panel may be a whole group.
    shift: int = 0
    # Whether the sums are compensated, so that their error does not grow with the depth.
    is_deep: bool = False

    @classmethod
    def of(cls, target: Target, kernel: MicroKernel, **changes: Any) -> Self:
        return cls(target=target, **vars(kernel) | changes)

    @property
    def lanes(self) -> int:
        return self.target.register_bytes(self.left) // self.sums.itemsize

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors

    @property
    def widest(self) -> int:
        """The widest vector that divides a panel."""
        return self.columns & -self.columns

    @property
    def packing(self) -> str:
        """Text that differs between any two tiles that pack weights differently."""
        choices = [getattr(self, field.name) for field in fields(self) if field.name not in _NOT_IN_PACKING]
        return f"{type(self).__name__} {self.lanes} {choices}"

    def for_runs(self, run: Dim, taps: Dim) -> Self:
        if not isinstance(run, int) or not 0 < run <= _SHORT_RUN * self.group or is_static(taps, 1):
            return self
        return replace(self, run=-(-run // self.group) * self.group)

    def for_weights(self, dtype: DType) -> "Tile":
        """Narrow floats stay narrow in their panels."""
        if not precision.is_narrow(dtype):
            return self
        return replace(NarrowTile(**vars(self), weights=dtype), right=U16)

    def load_left(self, row: Pointer) -> Vector:
        if self.group == 1:
            return row[0].splat(self.lanes)
        return row.view(I32)[0].splat(self.lanes).view(self.left)  # a group fills one lane of the sums

    def load_right(self, panel: Pointer, vector: int) -> Vector:
        return panel.load(vector * self.lanes * self.group, self.lanes * self.group)

    def zeros(self, f: Function, height: int) -> list[list[Variable]]:
        return [[f.variable(f.constant(0, self.sums, self.lanes)) for _ in range(self.vectors)] for _ in range(height)]

    def step(self, sums: Sequence[Sequence[Variable]], rows: Sequence[Pointer], panel: Pointer) -> None:
        """Add one group of depth."""
        rights = [self.load_right(panel, vector) for vector in range(self.vectors)]
        for row, totals in zip(rows, sums, strict=True):
            left = self.load_left(row)
            for total, right in zip(totals, rights, strict=True):
                total.value = self.accumulate(total.value, left, right)

    def end_panel(self, sums: Sequence[Sequence[Variable]]) -> None:
        """Leave in each sum a vector of its own row's columns."""

    def pack(self, weights: Array) -> Array:
        """[..., taps, run, columns] as [..., panels, taps, groups, columns of a panel, group], padded with zeros."""
        *batch, taps, run, columns = weights.shape
        groups, panels = -(-run // self.group), -(-columns // self.columns)
        missing = [(0, 0)] * (len(batch) + 1) + [(0, groups * self.group - run), (0, panels * self.columns - columns)]
        whole = np.pad(weights, missing) if np.any(missing) else weights
        blocks = whole.reshape(*batch, taps, groups, self.group, panels, self.columns)
        arranged = np.moveaxis(blocks, (-2, -3), (-5, -1))
        packed = np.empty(arranged.shape, self.right)
        for member in range(self.group):  # NumPy is slow when its innermost loop is as short as a group
            packed[..., member] = arranged[..., member]
        return packed

    def bytes_between_prefetches(self) -> int:
        """How much of a panel the routine reads for each `ahead_step` that it goes on by."""
        return CACHE_LINE

    def lines_in(self, depth: int) -> int:
        """The cache lines of a panel that lie wholly within this depth."""
        return depth * self.columns * self.right.itemsize // CACHE_LINE

    def depth_of(self, run: Dim) -> Dim:
        """How many multiply-adds a run of the left operand takes part in, for each column."""
        return run

    def begin_panel(self, strip: "Strip", panel: Pointer, sums: Sequence[Sequence[Variable]]) -> Index:
        """Deal with whatever a panel has before its first row, and return how long that is."""
        return 0

    def expansion(self) -> "Expansion | None":
        return None

    def routine(self) -> Routine:
        return _multiply_rows(self)


@dataclass(frozen=True)
class NarrowTile(Tile):
    """Its panels hold the bits of float16 or bfloat16 weights, which are widened in registers."""

    weights: DType = field(kw_only=True)

    def load_right(self, panel: Pointer, vector: int) -> Vector:
        return conversions.WIDEN[self.weights.name](super().load_right(panel, vector))

    def pack(self, weights: Array) -> Array:
        return super().pack(weights.view(U16))


class Expansion(NamedTuple):
    """For compressed panels: with more than a few rows, it pays to expand them first."""

    few_rows: int
    routine: Routine  # of a panel, its depth and the expanded panel
    tile: Tile


class Strip(NamedTuple):
    """The arguments of a tile's routine."""

    height: Vector
    left: Pointer
    row_offsets: Pointer
    tap_offsets: Pointer
    taps: Index
    run: Vector
    right: Pointer
    panels: Vector
    result: Pointer
    result_stride: Vector
    # What to fetch meanwhile, and how far to go on after each request.
    ahead: Pointer
    ahead_step: Vector

    @classmethod
    def parameters(cls, f: Function, tile: Tile) -> "Strip":
        kinds = (None, tile.left, I64, I64, None, None, tile.right, None, tile.sums, None, U8, None)
        return cls._make(f.parameter() if kind is None else f.pointer_parameter(kind) for kind in kinds)

    def cells(
        self, tile: Tile, panel: Vector, sums: Sequence[Sequence[Variable]]
    ) -> Iterator[tuple[Variable, Pointer]]:
        """Each sum, and its place in the result."""
        for row, totals in enumerate(sums):
            start = self.result + self.result_stride * row + panel * tile.columns
            for vector, total in enumerate(totals):
                yield total, start + vector * tile.lanes

    def store(self, tile: Tile, panel: Vector, sums: Sequence[Sequence[Variable]]) -> None:
        for total, cell in self.cells(tile, panel, sums):
            cell[0] = total.value

    def carry(self, tile: Tile, panel: Vector, sums: Sequence[Sequence[Variable]]) -> None:
        """Add the sums to the result, and leave in them only what that lost."""
        for total, cell in self.cells(tile, panel, sums):
            cell[0], total.value = add_exactly(cell.load(0, tile.lanes), total.value)


def float_tile(target: Target, dtype: DType, columns: Dim | None = None) -> Tile:
    """The target's own tile, unless a few columns fill another with as many sums much better."""
    usual = Tile.of(target, target.micro_kernel(F32), left=dtype, right=dtype, sums=dtype)
    if not isinstance(columns, int) or -columns % usual.columns * 5 <= columns:
        return usual
    sums = usual.rows * usual.vectors
    others = [replace(usual, rows=min(sums // vectors, _MAX_ROWS), vectors=vectors) for vectors in (3, 2, 1)]
    return min([usual, *others], key=lambda tile: -columns % tile.columns)


def heights(f: Function, height: Vector, possible: int | Iterable[int]) -> Iterator[int]:
    """One branch for each number of rows that a tile may have: these, or any up to this."""
    for rows in sorted(range(1, possible + 1) if isinstance(possible, int) else possible, reverse=True):
        with f.when(height == rows):
            yield rows


def _blocks(f: Function, run: Index) -> Iterator[tuple[Index, Index]]:
    for first in f.range(0, run, MAX_PLAIN_SUM):
        yield first, (first + MAX_PLAIN_SUM).at_most(run)


@functools.cache
def _multiply_rows(tile: Tile) -> Routine:
    """Multiply up to `tile.rows` rows by some panels. All products share this, so it is compiled once."""
    f = Function("tiles", tile.target)
    strip = Strip.parameters(f, tile)
    # Where many strips share the fetching, one request for each pass of the loop reaches every line.
    has_little_to_fetch = strip.ahead_step * tile.lines_in(_UNROLL * tile.group) <= CACHE_LINE
    if not tile.run:
        with f.when((strip.height == tile.rows) & has_little_to_fetch):
            _multiply_strip(tile, strip, tile.rows, fetches_each_line=False)
            f.leave()
    for rows in heights(f, strip.height, tile.rows):
        _multiply_strip(tile, strip, rows, fetches_each_line=not tile.run)
    return f.finish()


def _multiply_strip(tile: Tile, strip: Strip, rows: int, *, fetches_each_line: bool) -> None:
    f = strip.height.function
    read, fetched = f.variable(0), f.variable(0)
    # Only full tiles take much of the time, and unrolling the others would take much of the compiling.
    run: Index = tile.run or strip.run
    steps = [_UNROLL, 1] if rows == tile.rows else [2, 1] if rows <= _FEW_ROWS else [1]
    lengths = [count * tile.group for count in steps]
    if tile.run:
        lengths = [tile.run if rows == tile.rows else tile.group]

    def fetch(lines: int) -> None:
        strip.ahead.prefetch(fetched.value)
        fetched.value += strip.ahead_step * lines

    for panel in f.range(strip.panels):
        sums = tile.zeros(f, rows)
        if tile.is_deep:
            strip.store(tile, panel, sums)
        read.value += tile.begin_panel(strip, strip.right + read.value, sums)
        for tap in f.range(strip.taps):
            left = strip.left + panel * tile.shift if tile.shift else strip.left
            starts = [left + (strip.row_offsets[row] + strip.tap_offsets[tap]) for row in range(rows)]
            for first, end in _blocks(f, run) if tile.is_deep else [(0, run)]:
                for depth, length in f.strips(first, end, lengths):
                    if not fetches_each_line:
                        fetch(tile.lines_in(length))
                    for step in range(0, length, tile.group):
                        for _ in (
                            range(tile.lines_in(step), tile.lines_in(step + tile.group)) if fetches_each_line else ()
                        ):
                            fetch(1)
                        panel_row = strip.right + read.value + step * tile.columns
                        tile.step(sums, [start + depth + step for start in starts], panel_row)
                    read.value += length * tile.columns
                if tile.is_deep:
                    strip.carry(tile, panel, sums)
        if not tile.is_deep:
            tile.end_panel(sums)
            strip.store(tile, panel, sums)
