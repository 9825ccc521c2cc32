"""A float product so deep that one whole panel would not stay in the second-level cache.

    for each batch, block of columns and block of rows:   # one tile
        for each chunk of the depth:
            for each strip of rows:
                multiply the strip by that chunk of the block's panels, and add it to the tile's totals
        run the epilogue over the totals

The totals are compensated, so their error does not grow with the depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.memory import CACHE_LINE, Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F32, I64, U8, Vector, where
from onnxjit.compiler.cpu.evaluator import Evaluator, add_exactly
from onnxjit.compiler.cpu.kernel import CpuKernel, dot
from onnxjit.compiler.cpu.kernels.product import Product
from onnxjit.compiler.cpu.kernels.tiles import Strip
from onnxjit.compiler.cpu.schedule import TASKS_PER_THREAD, Range, Schedule, even_pieces, starts
from onnxjit.compiler.loops.terms import MAX_PLAIN_SUM
from onnxjit.graph.dims import Dim, ceil_div, maximum, minimum, product

# Longer chunks are a little quicker, but each is summed without compensation.
_CHUNK = MAX_PLAIN_SUM
_BLOCK_ROWS = 128


@dataclass(eq=False)
class DeepProduct(Product):
    """The left operand has one tap, and the domain is [*batch, columns, rows]."""

    def scheduled(self, target: Target, threads: Dim) -> Self:
        job, micro = super().scheduled(target, threads), self.micro_kernel
        *batch, _, columns, _ = job.schedule.domain
        rows = product(job.body.shape[len(batch) : -1])
        tiles_wanted = ceil_div(TASKS_PER_THREAD * threads, maximum(product(batch), 1))
        # A block's chunk, its totals and what those lost fill half of the second-level cache.
        most_columns = target.l2_bytes // 2 // ((_CHUNK + 2 * _BLOCK_ROWS) * F32.itemsize)
        height = even_pieces(rows, _BLOCK_ROWS, micro.rows)
        blocks_wanted = ceil_div(tiles_wanted, maximum(ceil_div(rows, height), 1))
        width = even_pieces(columns, maximum(minimum(columns // blocks_wanted, most_columns), 1), micro.columns)
        # A few columns leave only rows to share out.
        sharers = ceil_div(threads, maximum(product(batch) * ceil_div(columns, width), 1))
        height = even_pieces(rows, maximum(minimum(ceil_div(rows, sharers), _BLOCK_ROWS), 1), micro.rows)
        return replace(job, schedule=Schedule((*batch, columns, rows), (width, height), widths=job.schedule.widths))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        (*batch_ranges, columns, rows), (most_columns, most_rows) = ranges, self.schedule.tile
        body, batch, last = self.body, starts(batch_ranges), self.body.rank - 1
        left_strides, sizes = k.strides_of(self.left), [*map(k.argument, body.shape[len(batch) : last])]
        row_offsets, next_row = k.scratch(I64, most_rows), self._row_walker(k, sizes, rows.start)
        for row in k.range(rows.size):
            row_offsets[row] = dot([*batch.values(), *next_row()], left_strides)

        totals = self._totals(k, batch, columns, row_offsets, k.index(rows.size))
        place, next_row = Evaluator(k).at(batch).hoist(body.term), self._row_walker(k, sizes, rows.start)
        for row in k.range(rows.size):
            in_row = place.at(dict(enumerate(next_row(), len(batch)))).hoist(body.term)
            for column, lanes in k.covering(0, columns.size, self.schedule.widths):
                total = totals.load(row * k.argument(most_columns) + column, lanes)
                in_row.at({last: columns.start + column}, lanes).with_accumulator(total).run(body.term)

    def _totals(
        self, k: CpuKernel, batch: dict[int, Vector], columns: Range, row_offsets: Pointer, rows: Vector
    ) -> Pointer:
        micro, (most_columns, most_rows) = self.micro_kernel, self.schedule.tile
        totals, lost = (k.scratch(micro.sums, most_rows * most_columns) for _ in range(2))
        sums, pitch = k.stack(micro.sums, micro.rows * micro.columns), k.argument(most_columns)
        depth, panel_size, taps = k.argument(self.depth()), k.argument(self.right.shape[-1]), self._tap_offsets(k)
        right = k.start_of(self.right) + dot([*batch.values()], k.strides_of(self.right))
        # Each strip fetches its share of the next chunk.
        chunk_bytes, strips = _CHUNK * micro.columns * micro.right.itemsize, (rows + micro.rows - 1) // micro.rows
        share, step = chunk_bytes // strips, (CACHE_LINE + strips - 1) // strips
        for first in k.range(0, depth, _CHUNK):
            left, length = k.start_of(self.left) + first, (depth - first).at_most(_CHUNK)
            for row in k.range(0, rows, micro.rows):
                height = (rows - row).at_most(micro.rows)
                for column in k.range(0, columns.size, micro.columns):
                    chunk = right + (columns.start + column) // micro.columns * panel_size + first * micro.columns
                    ahead = chunk.view(U8) + (chunk_bytes + row // micro.rows * share)
                    one, stride = k.constant(1), k.constant(micro.columns)
                    strip = Strip(height, left, row_offsets + row, *taps, length, chunk, one, sums, stride, ahead, step)
                    k.call(micro.routine(), *strip)
                    cell = row * pitch + column
                    self._add_strip(k, strip, totals + cell, lost + cell, pitch, is_first=first == 0)
        return totals

    def _add_strip(
        self, k: CpuKernel, strip: Strip, totals: Pointer, lost: Pointer, pitch: Vector, *, is_first: Vector
    ) -> None:
        micro = self.micro_kernel
        for row in k.range(strip.height):
            for column in range(0, micro.columns, micro.lanes):
                cell, part = row * pitch + column, strip.result.load(row * micro.columns + column, micro.lanes)
                before, missed = (where(is_first, 0.0, x.load(cell, micro.lanes)) for x in (totals, lost))
                totals[cell], lost[cell] = add_exactly(before, part + missed)
