"""A matrix product whose right operand is known only at run time, so that packing all of it would cost a pass.

    for each batch, block of columns and block of rows:   # one tile
        for each chunk of the depth:
            copy that part of the right operand to scratch memory, transposing it if need be
            multiply each strip of rows by it, and after the last chunk run the strip's epilogue

A few rows do not repay the copy. They read the right operand where it lies, along whichever axis is contiguous.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import BOOL, F32, I64, Vector, where
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, covering_widths, dot
from onnxjit.compiler.cpu.kernels.line_tiles import CHUNK, Left, Lines, Sums, lanes_of, line_pitch
from onnxjit.compiler.cpu.kernels.transposition import transpose_block
from onnxjit.compiler.cpu.schedule import (
    TASK_WORK,
    TASKS_PER_THREAD,
    Range,
    Schedule,
    TiledJob,
    even_pieces,
    starts,
    task_work,
)
from onnxjit.compiler.loops.jobs import EpilogueJob
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, ceil_div, is_at_most, maximum, minimum, product, provably_at_most

_LEAST_BLOCK_ROWS, _BLOCK_COLUMNS = 64, 128
# Few rows are bound by memory, which is quickest when a few long lines are read at a time: no more than a
# set of the first-level cache holds, in case their stride is a power of two.
_FEW_ROWS, _FEW_ROWS_CHUNK, _FEW_ROWS_COLUMNS = 4, 8, 1024


@dataclass(eq=False)
class UnpackedProduct(EpilogueJob, TiledJob):
    """The body ranges over [*batch, rows, columns], and the domain is [*batch, columns, rows]."""

    left: Tensor  # [*batch, rows, depth], in memory
    right: Tensor  # [*batch, depth, columns], cheap to work out along the columns, unless there are `dots`
    # If the right operand is in memory and contiguous along the depth: the body's sums, as reductions.
    dots: Tensor | None

    def inputs(self) -> list[Tensor]:
        return [self.body, self.left, self.right]

    def vector_axis(self) -> int:
        return self.body.rank - 1

    def multiply_adds(self) -> Dim:
        return self.body.size * self.left.shape[-1]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        (*batch, rows, columns), lanes = self.body.shape, lanes_of(target, self.left.dtype)
        tiles_wanted = ceil_div(TASKS_PER_THREAD * threads, maximum(product(batch), 1))
        for_few_rows = minimum(ceil_div(2 * columns, tiles_wanted), _FEW_ROWS_COLUMNS) * is_at_most(rows, _FEW_ROWS)
        width = even_pieces(columns, maximum(for_few_rows, _BLOCK_COLUMNS), 2 * lanes)
        blocks_wanted = ceil_div(tiles_wanted, maximum(ceil_div(columns, width), 1))
        cached_rows = target.l2_bytes // 4 // (_BLOCK_COLUMNS * F32.itemsize)  # of sums
        most_rows = minimum(maximum(rows // blocks_wanted, _LEAST_BLOCK_ROWS), cached_rows)
        height = even_pieces(rows, most_rows, target.tile_rows)
        in_task = task_work(self.multiply_adds(), threads, 4 * TASK_WORK)
        per_task = maximum(in_task // (height * width * (self.left.shape[-1] + 4)), 1)
        widths = covering_widths(columns, lanes, 2 * lanes)
        return replace(self, schedule=Schedule((*batch, columns, rows), (width, height), per_task, widths))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        (*batch_ranges, columns, rows), (most_columns, most_rows) = ranges, self.schedule.tile
        batch, body, all_rows, depth = starts(batch_ranges), self.body.term, *self.left.shape[-2:]
        sums = Sums(k, self.left.dtype, (most_rows, most_columns), all_rows, depth)
        place, has_few_rows = Evaluator(k).at(batch).hoist(body), k.argument(all_rows) <= _FEW_ROWS

        def finish(row: Vector, totals: Pointer) -> None:
            in_row = place.at({len(batch): rows.start + row}).hoist(body)
            for column, lanes in k.covering(0, columns.size, self.schedule.widths):
                total = totals.load(column, lanes)
                in_row.at({len(batch) + 1: columns.start + column}, lanes).with_accumulator(total).run(body)

        stop = k.argument(depth).at_least(1)
        if self.dots and not provably_at_most(_FEW_ROWS + 1, all_rows):
            stop = where(has_few_rows, 0, stop)
            with k.when(has_few_rows):
                for column in k.range(columns.size):
                    for row in k.range(rows.size):
                        at = {len(batch) + 1: columns.start + column, len(batch): row}
                        sums.row(row)[column] = place.at(at).value(self.dots.term)
                for row in k.range(rows.size):
                    finish(row, sums.row(row))

        *batch_strides, row_stride, depth_stride = k.strides_of(self.left)
        start = k.start_of(self.left) + dot([*batch.values(), rows.start], [*batch_strides, row_stride])
        chunk = where(has_few_rows, k.constant(_FEW_ROWS_CHUNK), CHUNK)
        for first in k.range(0, stop, chunk):
            lines = self._lines(k, batch, Range(first, (k.argument(depth) - first).at_most(chunk)), columns)
            for row, totals in sums.add_chunk(Left(start, row_stride, depth_stride), rows.size, first, lines):
                finish(row, totals)

    def _lines(self, k: CpuKernel, batch: dict[int, Vector], chunk: Range, columns: Range) -> Lines:
        lanes, width = lanes_of(k.target, self.left.dtype), k.index(columns.size)
        copy_pitch = line_pitch(self.schedule.tile[0], lanes)
        start, pitch = k.scratch(self.left.dtype, CHUNK * copy_pitch), k.argument(copy_pitch)
        is_in_place = k.constant(False, BOOL)
        if self.right.view and not self.dots:
            is_in_place = (k.argument(self.body.shape[-2]) <= _FEW_ROWS) & (width % lanes == 0)
        with k.when(~is_in_place):
            self._copy(k, batch, chunk, columns, start, pitch)
        if self.right.view and not self.dots:
            start = self._corner(k, batch, chunk.start, columns).chosen_if(is_in_place, start)
            pitch = where(is_in_place, k.strides_of(self.right)[-2], pitch)
        offsets = k.stack(I64, CHUNK)
        for line in k.range(chunk.size):
            offsets[line] = line * pitch
        return Lines(start, offsets, k.index(chunk.size), width)

    def _corner(self, k: CpuKernel, batch: dict[int, Vector], line: Vector, columns: Range) -> Pointer:
        return k.start_of(self.right) + dot([*batch.values(), line, columns.start], k.strides_of(self.right))

    def _copy(
        self, k: CpuKernel, batch: dict[int, Vector], lines: Range, columns: Range, copy: Pointer, pitch: Vector
    ) -> None:
        lanes, term = lanes_of(k.target, copy.dtype), self.right.term
        # What is multiplied beyond the last column is ignored, but a subnormal there could be slow.
        with k.when(k.index(columns.size) % lanes != 0):
            for line in k.range(lines.size):
                copy[line * pitch + (k.index(columns.size) & -lanes)] = k.constant(0, copy.dtype, lanes)
        if self.dots:
            source = self._corner(k, batch, lines.start, columns), k.strides_of(self.right)[-1]
            k.call(transpose_block(k.target, copy.dtype), *source, columns.size, lines.size, copy, pitch)
            return
        place = Evaluator(k).at(batch).hoist(term)
        for line in k.range(lines.size):
            in_line = place.at({len(batch): lines.start + line}).hoist(term)
            for column, width in k.covering(0, columns.size, self.schedule.widths):
                value = in_line.at({len(batch) + 1: columns.start + column}, width).value(term)
                copy[line * pitch + column] = value.splat(width)
