"""The matrix product behind MatMul and every convolution, with its epilogue.

    for each batch, band of rows, block of columns and block of rows:   # one tile
        for each strip of rows:
            multiply the strip by the block's panels, into a small buffer
            run the epilogue over that buffer

A block of panels stays in the second-level cache while the rows go by, and a strip stays in the
first while the panels do, so the depth is never cut. Tasks are ordered so that a thread keeps its block.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I64, U8, Index, Vector, where
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, Odometer, covering_widths, dot
from onnxjit.compiler.cpu.kernels.tiles import Strip, Tile
from onnxjit.compiler.cpu.schedule import TASKS_PER_THREAD, Range, Schedule, TiledJob, for_many, starts
from onnxjit.compiler.loops.jobs import EpilogueJob
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, ceil_div, maximum, minimum, product

_MAX_BLOCK_COLUMNS = 256
# In multiply-adds: about ten microseconds.
_TASK_WORK = 400_000
_LEAST_TASK_WORK = _TASK_WORK // 8
_MIN_TASK_STRIPS = 2
# How much dearer it is to move a value between cores than to read a weight that they share.
_MOVING_COST = 6
_LEAST_BAND_ROWS = 24
# Fewer rows than this take as long, waiting for the panels.
_ROWS_BOUND_BY_MEMORY = 3


def _least_rows(strip: int) -> int:
    """A lower strip takes no less time, since each sum waits for the one before."""
    return max(strip // 2, 1)


def _strips(k: CpuKernel, rows: Range, most: int) -> Iterator[tuple[Vector, Vector]]:
    """A loop over each strip's number and height. A very low last one takes rows from the one before."""
    left, least = k.variable(rows.size), _least_rows(most)
    first = rows.start // most
    for number in k.range(first, first + (left.value + (most - 1)) // most):
        height = where(left.value > most, (left.value - least).at_most(most), left.value)
        left.value -= height
        yield number, height


@dataclass(eq=False)
class Product(EpilogueJob, TiledJob):
    """The body ranges over [*batch, *rows, columns], and the domain is [*batch, bands, columns, a band's rows]."""

    left: Tensor  # [*batch, *rows, *taps, run], in memory and contiguous along the run
    right: Tensor  # [*batch, panels, a panel's elements], in memory, each batch dense
    micro_kernel: Tile  # which `right` is packed for
    is_generic = True

    def inputs(self) -> list[Tensor]:
        return [self.body, self.left, self.right]

    def vector_axis(self) -> int:
        return self.body.rank - 1

    @property
    def _taps(self) -> slice:
        return slice(self.body.rank - 1, -1)

    def depth(self) -> Dim:
        return product(self.left.shape[self._taps]) * self.micro_kernel.depth_of(self.left.shape[-1])

    def weight_bytes(self) -> Dim:
        return product(self.right.shape[-2:]) * self.micro_kernel.right.itemsize

    def multiply_adds(self) -> Dim:
        return self.body.size * self.depth()

    def scheduled(self, target: Target, threads: Dim) -> Self:
        body, left, right, micro = self.body, self.left, self.right, self.micro_kernel
        batch_rank, last = right.rank - 2, body.rank - 1
        batch, rows = body.runs(range(batch_rank), left, right), body.runs(range(batch_rank, last), left)
        body = body.merged([*batch, *rows, [last]])
        left = left.merged([*batch, *rows, *([axis] for axis in range(last, left.rank))])
        right = right.merged([*batch, [batch_rank], [batch_rank + 1]])

        row_count, columns = product(body.shape[len(batch) : -1]), body.shape[-1]
        bands = self._bands(row_count, threads)
        granule = for_many(threads, 1, micro.rows)
        band_rows = ceil_div(row_count, bands * granule) * granule
        panels = self._block_panels(target, ceil_div(row_count, bands), ceil_div(threads, bands))
        strips = maximum(_TASK_WORK // (self._row_work() * micro.rows * panels), _MIN_TASK_STRIPS)
        schedule = Schedule(
            domain=(*body.shape[: len(batch)], bands, columns, band_rows),
            tile=(panels * micro.columns, strips * micro.rows),
            widths=covering_widths(columns, micro.lanes, micro.widest),
        )
        schedule = replace(schedule, tasks=self._tasks(schedule, threads))
        return replace(self, body=body, left=left, right=right, schedule=schedule)

    def _bands(self, rows: Dim, threads: Dim) -> Dim:
        """A thread that keeps its rows from layer to layer finds them in its own cache, but reads all the weights."""
        depth, columns = self.depth(), self.body.shape[-1]
        row_bytes = (depth + columns) * self.micro_kernel.sums.itemsize
        least_rows = maximum(self.weight_bytes() // maximum(_MOVING_COST * row_bytes, 1), _LEAST_BAND_ROWS)
        threads_in_band = ceil_div(threads, maximum(rows // least_rows, 1))
        return maximum(threads // threads_in_band, 1)

    def _tasks(self, schedule: Schedule, threads: Dim) -> Dim:
        """About one for each tile, and as many for each thread, unless that would make them too small."""
        *blocks, tiles_in_band = schedule.grid
        tiles, rows = product(blocks) * tiles_in_band, product(blocks) * schedule.domain[-1]
        most = minimum(rows // _least_rows(self.micro_kernel.rows), self.multiply_adds() // _LEAST_TASK_WORK)
        sharers = for_many(threads, threads, 1)
        return minimum(maximum(tiles // sharers, 1) * sharers, maximum(most, tiles))

    def _row_work(self) -> Dim:
        """The multiply-adds of one row by one panel."""
        return maximum(self.depth() * self.micro_kernel.columns, 1)

    def _block_panels(self, target: Target, rows: Dim, threads: Dim) -> Dim:
        micro, (panels, panel_size) = self.micro_kernel, self.right.shape[-2:]
        panel_bytes = self._row_work() * micro.sums.itemsize if micro.expansion() else panel_size * micro.right.itemsize
        # This block and the next, which is being fetched, fit the cache with room for the rows.
        cached = target.l2_bytes * 5 // 16 // maximum(panel_bytes, 1)
        most = minimum(cached, _MAX_BLOCK_COLUMNS // micro.columns)

        # Few rows leave only columns to share out, in tasks that are neither too short nor too long.
        panel_work = self._row_work() * maximum(rows, _ROWS_BOUND_BY_MEMORY)
        share = panels // (TASKS_PER_THREAD * threads)
        for_few_rows = minimum(maximum(share, _LEAST_TASK_WORK // panel_work), _TASK_WORK // panel_work)
        # Many rows give every thread work, and want wide blocks, so that they are read few times.
        for_many_rows = ceil_div(rows, micro.rows) // threads

        widest = maximum(minimum(most, maximum(for_few_rows, for_many_rows)), 1)
        blocks = maximum(ceil_div(panels, widest), 1)
        return maximum(ceil_div(panels, blocks), 1)

    def _tap_offsets(self, k: CpuKernel) -> tuple[Pointer, Index]:
        sizes, strides = self.left.shape[self._taps], k.strides_of(self.left)[self._taps]
        offsets, count = k.scratch(I64, product(sizes)), k.count(product(sizes))
        odometer = Odometer(k, [*map(k.count, sizes)], 0)
        for tap in k.range(count):
            offsets[tap] = dot(odometer.next(), strides)
        return offsets, count

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        (*batch, band, columns, rows), band_rows = ranges, k.argument(self.schedule.domain[-1])
        all_rows = functools.reduce(operator.mul, map(k.argument, self.body.shape[len(batch) : -1]))
        before = band.start * band_rows
        rows = Range(before + rows.start, (all_rows - before - rows.start).at_most(rows.size))
        self.multiply(k, starts(batch), columns, rows, (all_rows - before).clamp(1, band_rows))

    def multiply_rows(self, k: CpuKernel, rows: Range) -> None:
        """By all the columns of a product that has no batch."""
        columns, block = k.argument(self.body.shape[-1]), k.argument(self.schedule.tile[0])
        for first in k.range(0, columns, block):
            share = Range(first, (columns - first).at_most(block))
            self.multiply(k, {0: k.constant(0)}, share, rows, k.index(rows.size).at_least(1))

    def multiply(self, k: CpuKernel, batch: dict[int, Vector], columns: Range, rows: Range, band_rows: Vector) -> None:
        """`band_rows` is how many this thread expects to multiply by these columns before it goes on to the next."""
        body, micro, last = self.body, self.micro_kernel, self.body.rank - 1
        place = Evaluator(k).at(batch).hoist(body.term)
        first_panel, panels = columns.start // micro.columns, k.index(columns.size + micro.columns - 1) // micro.columns
        left_strides, panel_size = k.strides_of(self.left), k.argument(self.right.shape[-1])
        left = k.start_of(self.left) + dot([*batch.values()], left_strides) + first_panel * micro.shift
        right = k.start_of(self.right) + dot([*batch.values()], k.strides_of(self.right)) + first_panel * panel_size
        multiply = self._multiplier(k, right, panels, band_rows)

        taps, run = self._tap_offsets(k), k.argument(self.left.shape[-1])
        sums, sums_stride = k.scratch(micro.sums, micro.rows * _MAX_BLOCK_COLUMNS), panels * micro.columns
        row_offsets = k.stack(I64, micro.rows)
        coordinates = {axis: k.stack(I64, micro.rows) for axis in range(len(batch), last)}
        next_row = self._row_walker(k, [*map(k.argument, body.shape[len(batch) : last])], rows.start)
        # Each strip fetches its share of the next block.
        block_bytes = panels * panel_size * micro.right.itemsize
        strips = (band_rows + micro.rows - 1) // micro.rows
        share, step = block_bytes // strips, (micro.bytes_between_prefetches() + strips - 1) // strips
        for number, height in _strips(k, rows, micro.rows):
            for row in k.range(height):
                position = next_row()
                row_offsets[row] = dot(position, left_strides[len(batch) :])
                for axis, coordinate in zip(coordinates, position, strict=True):
                    coordinates[axis][row] = coordinate
                # The epilogue's memory arrives while the strip is multiplied.
                place.at(dict(zip(coordinates, position, strict=True))).prefetch(body.term, last, *columns)
            ahead = right.view(U8) + (block_bytes + number % strips * share)
            multiply(Strip(height, left, row_offsets, *taps, run, right, panels, sums, sums_stride, ahead, step))
            for row in k.range(height):
                in_row = place.at({axis: column[row] for axis, column in coordinates.items()}).hoist(body.term)
                for column, lanes in k.covering(0, columns.size, self.schedule.widths):
                    total = sums.load(row * sums_stride + column, lanes)
                    in_row.at({last: columns.start + column}, lanes).with_accumulator(total).run(body.term)

    def _row_walker(self, k: CpuKernel, sizes: Sequence[Index], first: Vector) -> Callable[[], list[Vector]]:
        """Each call of the result gives the coordinates of the next row."""
        return Odometer(k, sizes, first).next

    def _multiplier(self, k: CpuKernel, right: Pointer, panels: Vector, rows: Vector) -> Callable[[Strip], None]:
        """Expands the block if its panels are compressed and there are rows enough."""
        expansion = self.micro_kernel.expansion()
        if expansion is None:
            return lambda strip: k.call(self.micro_kernel.routine(), *strip)
        expanded = k.scratch(expansion.tile.right, self.schedule.tile[0] * self.depth())
        has_many_rows, depth = rows > expansion.few_rows, k.argument(self.depth())
        with k.when(has_many_rows), k.unless_repeated(right.address()):
            for panel in k.range(panels):
                source = right + panel * k.argument(self.right.shape[-1])
                k.call(expansion.routine, source, depth, expanded + panel * depth * self.micro_kernel.columns)

        def multiply(strip: Strip) -> None:
            with k.when(has_many_rows):
                k.call(expansion.tile.routine(), *strip._replace(right=expanded))
            with k.when(~has_many_rows):
                k.call(self.micro_kernel.routine(), *strip)

        return multiply
