"""What the two forms of the attention kernel share: a task's rows, the keys that they see, and their results."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.vectors import BOOL, F32, I64, Index, Vector, where
from onnxjit.compiler.cpu import conversions
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, dot, vector_widths
from onnxjit.compiler.cpu.kernels.tiles import Tile
from onnxjit.compiler.loops.attention_job import Attention, ZeroRows
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim

# A block of K and one of V stay in the second-level cache while a task's rows go by. Each block is summed
# by itself and then added to its split's sums, so rounding errors do not pile up key by key.
BLOCK_KEYS = 96
MAX_TASK_PANELS = 8
# A split of fewer keys would be over in about the time that it takes to hand it to another core.
MIN_SPLIT_KEYS = 4 * BLOCK_KEYS
MAX_SPLITS = 32


class Matrix(NamedTuple):
    """The last three axes of a tensor in memory."""

    start: Pointer
    outer_stride: Index
    row_stride: Index
    column_stride: Index

    @classmethod
    def of(cls, k: CpuKernel, tensor: Tensor, batch: Sequence[Index]) -> Self:
        strides = k.strides_of(tensor)
        return cls(k.start_of(tensor) + dot(batch, strides), *strides[-3:])

    def offset(self, row: Index, outer: Index = 0) -> Index:
        return dot([row, outer], [self.row_stride, self.outer_stride])

    def row(self, row: Index, outer: Index = 0) -> Pointer:
        return self.start + self.offset(row, outer)


class Task:
    """Some neighbouring rows of one head of keys. They are counted from the task's first."""

    def __init__(
        self, job: Attention, k: CpuKernel, tile: Tile, batch: list[Vector], first_row: Vector, rows: Vector
    ) -> None:
        self.job, self.k, self.tile, self.rows, self._batch, self._first_row = job, k, tile, rows, batch, first_row
        self.queries, self.keys, self.values = (Matrix.of(k, x, batch) for x in (job.queries, job.keys, job.values))
        self.head_axis, self.query_axis, self.key_axis = range(len(batch), len(batch) + 3)
        self.place = Evaluator(k).at(dict(enumerate(batch))).hoist(job.scores.term)
        self._key_count = k.argument(job.scores.shape[-1])
        self._parts: tuple[Vector, Pointer, Index] | None = None

        # Each of these has an element for each row.
        most_rows = MAX_TASK_PANELS * tile.columns
        self.query_offsets, self.starts, self.stops = (k.scratch(I64, most_rows) for _ in range(3))
        self.heads, self.positions = k.scratch(I64, most_rows), k.scratch(I64, most_rows)
        self.peaks = k.scratch(F32, most_rows)  # the highest score so far
        self.totals = k.scratch(F32, most_rows)  # the sum of the weights so far
        self._split: Index = 0

    def take_split(self, split: Vector, parts: Tensor) -> None:
        """If there are several splits, attend to only this one of them, and leave the sums in `parts`."""
        matrix, splits = Matrix.of(self.k, parts, self._batch), self.k.argument(parts.shape[-3])
        self._split, self._parts = split, (splits > 1, matrix.row(0, split), matrix.row_stride)

    def begin(self, count: Index) -> None:
        """Fill in the tables for so many rows. Those past the task's last repeat it."""
        k, job = self.k, self.job
        for row in k.range(count):
            position, head = self._position_and_head(row.at_most(self.rows - 1))
            self.positions[row], self.heads[row] = position, head
            self.query_offsets[row] = k.index(self.queries.offset(position, head))
            place = self.place.at({self.head_axis: head, self.query_axis: position})
            if job.starts:
                self.starts[row] = place.value(job.starts.term)
            if job.stops:
                self.stops[row] = place.value(job.stops.term)
            peak = k.constant(-math.inf, F32)
            if job.sinks:
                peak = where(k.index(self._split) == 0, place.value(job.sinks.term), peak)
            self.peaks[row], self.totals[row] = peak, (peak != -math.inf).to(F32)

    def _position_and_head(self, row: Vector) -> tuple[Vector, Vector]:
        number, group = self._first_row + row, self.k.size(self.job.group)
        return number // group, number % group

    def keys_seen(self, first_row: Index, count: Index) -> tuple[Vector, Vector]:
        """From the first key that any of these rows sees, to the one after the last."""
        k, job = self.k, self.job
        start = k.variable(self.starts[first_row] if job.starts else 0)
        stop = k.variable(self.stops[first_row] if job.stops else self._key_count)
        for row in k.range(1, count) if job.starts or job.stops else ():
            if job.starts:
                start.value = start.value.at_most(self.starts[row + first_row])
            if job.stops:
                stop.value = stop.value.at_least(self.stops[row + first_row])
        return start.value, stop.value

    def blocks(self) -> Iterator[tuple[Vector, Vector]]:
        """A loop over the task's keys. Blocks are cut at fixed places, whichever rows share a task."""
        start, stop = self.keys_seen(0, self.rows)
        first, end = start - start % BLOCK_KEYS, stop
        if self._parts:
            is_split, longest = self._parts[0], MAX_SPLITS * BLOCK_KEYS
            length = ((stop - first + (longest - 1)) // longest * BLOCK_KEYS).at_least(MIN_SPLIT_KEYS)
            first += length * self._split
            end = where(is_split, (first + length).at_most(stop), stop)
        for block in self.k.range(first, end, BLOCK_KEYS):
            yield block.at_least(start), (block + BLOCK_KEYS).at_most(stop)

    def finish(self, first_row: Index, count: Index, sums: Pointer) -> None:
        """Write out some rows, given their sums one row after another."""
        k, job, width = self.k, self.job, self.job.values.shape[-1]
        result = Matrix.of(k, job.result, self._batch)
        is_whole = ~self._parts[0] if self._parts else k.constant(True, BOOL)
        for offset in k.range(count):
            row, row_sums = offset + first_row, sums + offset * k.size(width)
            total = self.totals[row]
            with k.when(is_whole):
                is_zero = gives_zeros(job.zero_rows, total) | (self._key_count == 0)
                write_row(k, result.row(self.positions[row], self.heads[row]), row_sums, width, total, is_zero)
            if self._parts:
                is_split, parts, stride = self._parts
                with k.when(is_split):
                    part = parts + row * stride
                    for column, lanes in along_row(k, width):
                        part[column] = row_sums.load(column, lanes)
                    part[k.size(width)], part[k.size(width + 1)] = self.peaks[row], total


def load_widened(tensor: Tensor, row: Pointer, column: Index, lanes: int) -> Vector:
    """Some neighbouring elements of a row of keys or values."""
    loaded, widen = row.load(column, lanes), conversions.WIDEN.get(tensor.dtype.name)
    return widen(loaded) if widen else loaded.to(F32)


def softmax_shift(peak: Vector) -> Vector:
    """While every score is minus infinity, every weight is zero. A NaN among them reaches the total."""
    return where(peak == -math.inf, 0.0, peak)


def gives_zeros(zero_rows: ZeroRows, total: Vector) -> Vector:
    if zero_rows is ZeroRows.NONE:
        return total.function.constant(False, BOOL)
    return total == 0.0 if zero_rows is ZeroRows.MASKED else ~(total > 0.0)


def write_row(k: CpuKernel, target: Pointer, sums: Pointer, width: Dim, total: Vector, is_zero: Vector) -> None:
    inverse = 1.0 / total
    for column, lanes in along_row(k, width):
        target[column] = where(is_zero, 0.0, sums.load(column, lanes) * inverse)


def along_row(k: CpuKernel, width: Dim) -> Iterator[tuple[Vector, int]]:
    return k.strips(0, k.size(width), vector_widths(width, k.target.lanes, 4 * k.target.lanes))
