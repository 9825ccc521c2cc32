"""Convolution with the pixels along the lanes, for images whose channels are separate planes.

    for each image, group, block of pixels and block of filters:   # one tile
        for each chunk of the channels:
            copy the block's part of each plane to scratch memory, with its border
            multiply the filters by the copy's shifted views, one for each tap
            after the last chunk, run the epilogue

A block's rows are multiplied as one long line, borders and all, so a narrow image still fills the vectors. A strided
convolution copies each remainder by the stride as a plane of its own, in which the taps are shifts again.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import CACHE_LINE, Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F32, I64, DType, Index, Vector, fma
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, covering_widths, dot
from onnxjit.compiler.cpu.kernels.depthwise import Taps
from onnxjit.compiler.cpu.kernels.line_tiles import CHUNK, Left, Lines, Sums, lanes_of
from onnxjit.compiler.cpu.schedule import TASK_WORK, Range, Schedule, TiledJob, even_pieces, starts, task_work
from onnxjit.compiler.loops.jobs import EpilogueJob
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Term, is_static
from onnxjit.graph.dims import Dim, ceil_div, fix, maximum, minimum, same

_BLOCK_FILTERS = 96
# How many sums a tile may have for each filter.
_LEAST_PIXELS, _MOST_PIXELS = 256, 2048
_BLOCK_WIDTH = 256
_MAX_SHARED_TAPS = 9
_MAX_UNROLLED = 5
_FILTER, _SLAB, _ROW, _COLUMN = range(2, 6)


class _Columns(NamedTuple):
    """A tile's. They are plain numbers if it has whole rows of a fixed width, which simplifies the borders."""

    start: Index
    size: Index


@dataclass(eq=False)
class PlanarConvolution(EpilogueJob, TiledJob):
    """The body ranges over [batch, groups, filters, slabs, height, width]. Only a volume has several slabs."""

    source: Tensor  # [batch, groups, slabs, channels, taps across slabs, height, width], cheap along the width
    weights: Tensor  # [groups, filters, channels and all taps], in memory
    down: Taps
    across: Taps
    pads: list[Dim]  # above, and on the left

    def inputs(self) -> list[Tensor]:
        return [self.body, self.source, self.weights]

    def vector_axis(self) -> int:
        return _COLUMN

    def multiply_adds(self) -> Dim:
        return self.body.size * self.weights.shape[-1]

    @property
    def _rows_together(self) -> int:
        """A lone filter would use each load once, so neighbouring rows share them instead."""
        _, _, filters, _, height, _ = self.body.shape
        is_one_chunk = fix(self.weights.shape[-1]) <= CHUNK
        if not (is_static(filters, 1) and is_one_chunk and 1 < self.down.length <= _MAX_SHARED_TAPS):
            return 1
        return 7 if isinstance(height, int) and -height % 7 < -height % 8 else 8

    def scheduled(self, target: Target, threads: Dim) -> Self:
        batch, groups, filters, slabs, height, width = self.body.shape
        block_filters = even_pieces(filters, _BLOCK_FILTERS, target.tile_rows)
        cached_sums = target.l2_bytes * 3 // 16 // F32.itemsize
        pixels = minimum(maximum(cached_sums // block_filters, _LEAST_PIXELS), _MOST_PIXELS)
        block_width = even_pieces(width, maximum(pixels // maximum(height, 1), _BLOCK_WIDTH))
        block_height = even_pieces(height, maximum(pixels // block_width, 1), self._rows_together)
        work = minimum(filters, block_filters) * block_height * block_width * (self.weights.shape[-1] + 8)
        schedule = Schedule(
            domain=(batch, groups, slabs, height, width, filters),
            tile=(block_height, block_width, block_filters),
            tiles_per_task=maximum(task_work(self.multiply_adds(), threads, 4 * TASK_WORK) // maximum(work, 1), 1),
            widths=covering_widths(width, lanes_of(target, self.source.dtype)),
        )
        return replace(self, schedule=schedule)

    def _copy_shape(self) -> tuple[Dim, Dim]:
        """Of one remainder of one plane."""
        height, width, _ = self.schedule.tile
        # Rows that are convolved one by one waste nothing on a pitch that keeps them aligned.
        granule = CACHE_LINE // self.source.dtype.itemsize if self._rows_together > 1 else 1
        return height + self.down.reach, ceil_div(width + self.across.reach, granule) * granule

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        (image, _), (group, _), (slab, _), rows, block_columns, filters = ranges
        if same(self.schedule.tile[1], self.body.shape[_COLUMN]):
            columns = _Columns(0, k.size(self.body.shape[_COLUMN]))
        else:
            columns = _Columns(*block_columns)
        dtype, (copy_height, copy_width) = self.source.dtype, self._copy_shape()
        taps, planes = self.down.length * self.across.length, fix(self.source.shape[3] * self.source.shape[4])
        chunk = max(min(CHUNK // taps, planes), 1)
        plane_size = self.down.phases * self.across.phases * copy_height * copy_width
        # The first pixel after the border begins a vector.
        skipped = -ceil_div(self.pads[1], self.across.stride) % k.target.lanes
        copy = k.scratch(dtype, chunk * plane_size + 3 * k.target.lanes) + k.size(skipped)
        offsets, pitch = self._tap_offsets(k, chunk, plane_size), k.size(copy_width)
        block, body = (self.schedule.tile[2], self.schedule.tile[0] * copy_width), self.body.term
        sums = Sums(k, dtype, block, self.body.shape[_FILTER], self.weights.shape[-1])
        strides = k.strides_of(self.weights)
        left = Left(k.start_of(self.weights) + dot([group, filters.start], strides), *strides[1:])

        for first in k.range(0, planes, chunk):
            count = (planes - first).at_most(chunk)
            for plane in k.range(count):
                coordinates = [image, group, slab, *k.unravel(first + plane, [*map(k.size, self.source.shape[3:5])])]
                self._copy(
                    k, Evaluator(k).at(dict(enumerate(coordinates))), rows, columns, copy + plane * k.size(plane_size)
                )
            lines = Lines(copy, offsets, count * taps, k.index((rows.size - 1) * pitch + columns.size))
            if self._rows_together > 1:
                finished = self._filter_alone(k, left, lines, rows, columns, sums.row(0))
            else:
                finished = sums.add_chunk(left, filters.size, first * taps, lines)
            for number, totals in finished:
                place = Evaluator(k).at({**starts(ranges[:2]), _FILTER: filters.start + number, _SLAB: slab})
                place.hoist(body)
                for row in k.range(rows.size):
                    in_row = place.at({_ROW: rows.start + row}).hoist(body)
                    for column, lanes in self._along_row(k, 0, columns.size):
                        total = totals.load(row * pitch + column, lanes)
                        in_row.at({_COLUMN: columns.start + column}, lanes).with_accumulator(total).run(body)

    def _along_row(self, k: CpuKernel, start: Index, stop: Index) -> Iterable[tuple[Index, int]]:
        """A loop over a narrow image's few vectors would cost as much as its body."""
        width = self.schedule.widths[0]
        if isinstance(start, int) and isinstance(stop, int) and width <= stop - start <= _MAX_UNROLLED * width:
            return [(min(column, stop - width), width) for column in range(start, stop, width)]
        return k.covering(start, stop, self.schedule.widths)

    def _filter_alone(
        self, k: CpuKernel, left: Left, lines: Lines, rows: Range, columns: _Columns, sums: Pointer
    ) -> Iterator[tuple[Vector, Pointer]]:
        height, pitch = map(k.size, self._copy_shape())
        routine = _convolve_rows(k.target, sums.dtype, self.down, self._rows_together)
        for row in k.range(0, rows.size, self._rows_together):
            shifted = lines._replace(start=lines.start + row * pitch, columns=k.index(columns.size))
            geometry = self.across.length, pitch, height * pitch
            k.call(routine, left.start, left.depth_stride, *shifted, *geometry, sums + row * pitch)
        yield k.constant(0), sums

    def _tap_offsets(self, k: CpuKernel, planes: int, plane_size: Dim) -> Pointer:
        down, across, (height, width) = self.down, self.across, map(k.size, self._copy_shape())
        count = planes * down.length * across.length
        offsets = k.scratch(I64, count)
        with k.unless_repeated(k.constant(0)):
            for number in k.range(count):
                plane, row_tap, column_tap = k.unravel(number, [planes, down.length, across.length])
                below, right = row_tap * down.dilation, column_tap * across.dilation
                phase = right % across.stride * down.phases + below % down.stride
                within = (phase * height + below // down.stride) * width + right // across.stride
                offsets[number] = plane * k.size(plane_size) + within
        return offsets

    def _copy(self, k: CpuKernel, place: Evaluator, rows: Range, columns: _Columns, copy: Pointer) -> None:
        """Lines are written in order, so that each mends what the zeros of the one before it ran over."""
        down, across, (height, pitch) = self.down, self.across, map(k.size, self._copy_shape())
        source_height, source_width = map(k.size, self.source.shape[-2:])
        lanes, term = lanes_of(k.target, copy.dtype), self._strided_source()

        place.hoist(term)

        def clear(line: Pointer, start: Index, stop: Index) -> None:
            for column in k.range(start, stop, lanes):
                line[column] = k.constant(0, copy.dtype, lanes)

        for across_phase in range(across.phases) if across.phases <= 2 else k.range(across.phases):
            left = columns.start * across.stride + across_phase - k.size(self.pads[1])
            low, high = (_steps_before(edge - left, across.stride, pitch) for edge in (0, source_width))
            for down_phase in k.range(down.phases):
                top = rows.start * down.stride + down_phase - k.size(self.pads[0])
                plane = copy + (down_phase + across_phase * down.phases) * height * pitch
                for number in k.range(rows.size + down.reach):
                    row, line = top + number * down.stride, plane + number * pitch
                    is_inside = (row >= 0) & (row < source_height)
                    with k.when(~is_inside):
                        clear(line, 0, pitch)
                    with k.when(is_inside):
                        clear(line, 0, low)
                        in_row = place.at({5: row, 7: left}).hoist(term)
                        for column, width in self._along_row(k, low, high):
                            line[column] = in_row.at({6: column}, width).value(term).splat(width)
                        clear(line, high, pitch)

    def _strided_source(self) -> Term:
        """The source, with its width as two axes: steps of the stride, and then where they start."""
        moves = [*([(axis, 1)] for axis in range(6)), [(6, self.across.stride)], [(6, 1)]]
        return self.source.reindexed([*self.source.shape[:6], 2, 2], moves).term


@functools.cache
def _convolve_rows(target: Target, dtype: DType, down: Taps, rows: int) -> Routine:
    """One filter over some rows of the copy. It goes from the right, as a row's last vector runs on into the next."""
    f, lanes = Function("planar_rows", target), lanes_of(target, dtype)
    weights, weight_stride = f.pointer_parameter(dtype), f.parameter()
    lines = Lines(f.pointer_parameter(dtype), f.pointer_parameter(I64), f.parameter(), f.parameter())
    across, pitch, phase_stride, sums = f.parameter(), f.parameter(), f.parameter(), f.pointer_parameter(dtype)
    last = (lines.columns - 1) & -lanes
    for done in f.range(0, lines.columns, lanes):
        column, totals = last - done, [f.variable(f.constant(0, dtype, lanes)) for _ in range(rows)]
        for plane in f.range(0, lines.depth, across * down.length):
            for top in f.range(plane, plane + across):
                taps = [weights[(top + across * tap) * weight_stride] for tap in range(down.length)]
                start = lines.start + (lines.offsets[top] + column)
                for line, uses in down.readers(rows).items():
                    value = start.load(phase_stride * (line % down.stride) + pitch * (line // down.stride), lanes)
                    for row, tap in uses:
                        totals[row].value = fma(value, taps[tap], totals[row].value)
        for row, total in enumerate(totals):
            sums[pitch * row + column] = total.value
    return f.finish()


def _steps_before(distance: Index, stride: int, most: Index) -> Index:
    if isinstance(distance, int) and isinstance(most, int):
        return min(max(-(-distance // stride), 0), most)
    f = next(x.function for x in (distance, most) if isinstance(x, Vector))
    return ((f.index(distance).at_least(0) + (stride - 1)) // stride).at_most(most)
