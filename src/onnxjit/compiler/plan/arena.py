"""Placing intermediate buffers in one arena, by lifetime, for all sizes at once."""

from collections.abc import Mapping, Sequence

from onnxjit.compiler.lifetimes import Block, share_blocks
from onnxjit.graph.dims import Dim, round_up
from onnxjit.providers.interface import Buffer
from onnxjit.runtime.layout import ALIGNMENT


def place(steps: Sequence[Sequence[Buffer]], last_use: Mapping[Buffer, int]) -> tuple[dict[Buffer, Dim], Dim]:
    """The offset of each buffer that the steps touch, and the arena's size."""
    block_of = share_blocks(steps, last_use, lambda buffer: round_up(buffer.size * buffer.dtype.itemsize, ALIGNMENT))
    offsets: dict[Block, Dim] = {}
    end: Dim = 0
    for block in dict.fromkeys(block_of.values()):
        offsets[block], end = end, end + block.size
    return {buffer: offsets[block] for buffer, block in block_of.items()}, end
