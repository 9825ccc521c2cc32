"""Placing intermediate buffers in one arena, by lifetime, for all sizes at once."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxjit.graph.dims import Dim, ceil_div, concrete, maximum
from onnxjit.providers.interface import Buffer
from onnxjit.runtime.layout import ALIGNMENT


@dataclass(eq=False)
class _Block:
    size: Dim


def round_up(size: Dim) -> Dim:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def place(steps: Sequence[Sequence[Buffer]], last_use: Mapping[Buffer, int]) -> tuple[dict[Buffer, Dim], Dim]:
    """The offset of each buffer that the steps touch, and the arena's size.

    Buffers whose lives do not overlap share a block, which is as large as the largest of them.
    The concrete sizes guide who shares with whom; the result is right for any sizes.
    """
    block_of: dict[Buffer, _Block] = {}
    free: list[_Block] = []  # smallest first; among equals, the last freed and so the warmest first
    for index, buffers in enumerate(steps):
        for buffer in buffers:
            if buffer in block_of:
                continue
            size = round_up(buffer.size * buffer.dtype.itemsize)
            if free:
                block = free.pop(min(bisect.bisect_left(free, concrete(size), key=_concrete_size), len(free) - 1))
                block.size = maximum(block.size, size)
            else:
                block = _Block(size)
            block_of[buffer] = block
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == index:
                bisect.insort_left(free, block_of[buffer], key=_concrete_size)

    offsets: dict[_Block, Dim] = {}
    end: Dim = 0
    for block in dict.fromkeys(block_of.values()):
        offsets[block], end = end, end + block.size
    return {buffer: offsets[block] for buffer, block in block_of.items()}, end


def _concrete_size(block: _Block) -> int:
    return concrete(block.size)
