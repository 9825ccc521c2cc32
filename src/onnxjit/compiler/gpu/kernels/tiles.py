"""A workgroup's tile of a matrix product, with both operands staged in shared memory.

The threads make a square. Each holds the sums for every 16th row and column, starting at its own, so
that neighbouring threads touch neighbouring elements.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxjit.compiler.gpu.evaluator import Evaluator
from onnxjit.compiler.gpu.language import GpuKernel, Value, Variable
from onnxjit.compiler.loops.heuristics import size_hint
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, product
from onnxjit.graph.dtypes import DType
from onnxjit.providers.gpu.traits import THREADS

SIDE = math.isqrt(THREADS)
MAX_PER_THREAD = 4
# Steps of the depth in one pass of the innermost loop. Unrolling all sixteen makes some drivers slow to compile.
_UNROLLED = 2


class Factor(NamedTuple):
    """An operand, as lines that run along the depth: the rows of the left one, or the columns of the right."""

    # From a line of the tile to a function of the depth.
    line: Callable[[Value], Callable[[Value], Value]]
    is_contiguous_in_depth: bool


def factor(place: Evaluator, x: Tensor, lines: Sequence[int], depth: Sequence[int], first_line: Value) -> Factor:
    """The lines of a tensor from `first_line` on. Those past the end repeat the last."""
    last = place.k.index(product(x.shape[axis] for axis in lines) - 1)

    def line(number: Value) -> Callable[[Value], Value]:
        start = place.along(lines, (first_line + number).at_most(last))
        return lambda position: start.along(depth, position).value(x.term)

    moving = [axis for axis in (*lines, *depth) if axis in x.long_axes and x.stride_hints[axis]]
    return Factor(line, min(moving, key=x.stride_hints.__getitem__, default=None) in depth)


def per_thread(size: Dim) -> int:
    """How many of an axis's positions each thread should take."""
    return next((count for count in (1, 2) if size_hint(size) <= count * SIDE), MAX_PER_THREAD)


@dataclass
class Tile:
    k: GpuKernel
    dtype: DType
    rows: int  # for each thread
    columns: int

    def __post_init__(self) -> None:
        k = self.k
        self.row, self.column = k.thread // SIDE, k.thread % SIDE
        self.sums = [[Variable(k.constant(0, self.dtype)) for _ in range(self.columns)] for _ in range(self.rows)]

    def accumulate(self, left: Factor, right: Factor, start: Value | int, stop: Value | int) -> None:
        """Add the products over a range of the depth."""
        k = self.k
        stages = _Stage(self, left, self.rows), _Stage(self, right, self.columns)
        for first in k.range(start, stop, SIDE):
            for stage in stages:
                stage.fill(first, stop)
            k.barrier()
            for step in k.range(0, (-first + stop).at_most(SIDE), _UNROLLED):
                for extra in range(_UNROLLED):
                    self._add(stages[0].read(step + extra, self.row), stages[1].read(step + extra, self.column))
            k.barrier()

    def _add(self, from_left: list[Value], from_right: list[Value]) -> None:
        for sums, x in zip(self.sums, from_left, strict=True):
            for total, y in zip(sums, from_right, strict=True):
                total.value = total.value + x * y

    def results(self) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over this thread's rows and columns of the tile, and their sums. Its body is written only once."""
        cells = self.k.array(self.dtype, self.rows * self.columns)
        for number, total in enumerate(total for sums in self.sums for total in sums):
            cells[number] = total.value
        for cell in self.k.range(0, self.rows * self.columns):
            yield self.row + cell // self.columns * SIDE, self.column + cell % self.columns * SIDE, cells[cell]


class _Stage:
    """A stretch of the depth of one operand's lines, in shared memory."""

    def __init__(self, tile: Tile, operand: Factor, count: int) -> None:
        # An odd pitch spreads a line over the memory banks.
        self._pitch, self._count = count * SIDE + 1, count
        self._cells = tile.k.array(tile.dtype, SIDE * self._pitch, is_shared=True)
        self._line, self._step = (tile.row, tile.column) if operand.is_contiguous_in_depth else (tile.column, tile.row)
        self._readers = [operand.line(self._line + number * SIDE) for number in range(count)]

    def fill(self, first: Value, stop: Value | int) -> None:
        position = first + self._step
        is_inside = position < stop
        position = is_inside.select(position, first)
        for number, read in enumerate(self._readers):
            self._cells[self._step * self._pitch + self._line + number * SIDE] = is_inside.select(read(position), 0)

    def read(self, step: Value, line: Value) -> list[Value]:
        start = step * self._pitch + line
        return [self._cells[start + number * SIDE] for number in range(self._count)]
