"""Sharing memory among buffers whose lives do not overlap, for all sizes at once."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxjit.graph.dims import Dim, concrete, maximum
from onnxjit.providers.interface import Buffer


@dataclass(eq=False)
class Block:
    size: Dim  # that of the largest buffer that it holds


def share_blocks(
    steps: Sequence[Sequence[Buffer]], last_use: Mapping[Buffer, int], size_of: Callable[[Buffer], Dim]
) -> dict[Buffer, Block]:
    """A block for each buffer that the steps touch.

    The concrete sizes guide who shares with whom; the result is right for any sizes.
    """
    block_of: dict[Buffer, Block] = {}
    free: list[Block] = []  # smallest first; among equals, the last freed and so the warmest first
    for index, buffers in enumerate(steps):
        for buffer in buffers:
            if buffer in block_of:
                continue
            size = size_of(buffer)
            if free:
                block = free.pop(min(bisect.bisect_left(free, concrete(size), key=_concrete_size), len(free) - 1))
                block.size = maximum(block.size, size)
            else:
                block = Block(size)
            block_of[buffer] = block
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == index:
                bisect.insort_left(free, block_of[buffer], key=_concrete_size)
    return block_of


def _concrete_size(block: Block) -> int:
    return concrete(block.size)
