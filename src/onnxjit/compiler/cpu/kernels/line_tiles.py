"""The innermost loops of products whose operands are not packed: a few rows times some lines of the right operand.

A line is one step of the depth, contiguous along the columns. Lines are found through a table of offsets, so they
may be the rows of a matrix where it lies, or shifted views of an image. The depth comes in chunks, each of which is
summed by itself and then added to the sums so far.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F32, I64, DType, Index, Vector, fma, where
from onnxjit.compiler.cpu.evaluator import add_exactly
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.kernels.tiles import MAX_PLAIN_DEPTH, heights
from onnxjit.graph.dims import Dim, ceil_div

# Lines. Adding to the sums then costs little, and a chunk stays in a near cache while the rows go by.
CHUNK = 128
_MAX_VECTORS = 8


def lanes_of(target: Target, dtype: DType) -> int:
    return target.lanes * 4 // dtype.itemsize


def line_pitch(columns: Dim, lanes: int) -> Dim:
    """An odd number of vectors, which keeps neighbouring lines out of one cache set."""
    return (ceil_div(columns, 2 * lanes) * 2 + 1) * lanes


class Left(NamedTuple):
    start: Pointer
    row_stride: Index
    depth_stride: Index

    def at(self, row: Index, depth: Index) -> "Left":
        return self._replace(start=self.start + self.row_stride * row + self.depth_stride * depth)


class Lines(NamedTuple):
    start: Pointer
    offsets: Pointer
    depth: Vector
    columns: Vector  # each line is read up to the next whole vector


class Sums:
    """A tile's sums, in scratch memory. Each row is followed by what a deep product has lost from it."""

    def __init__(self, k: CpuKernel, dtype: DType, tile: tuple[Dim, Dim], all_rows: Dim, depth: Dim) -> None:
        """A tile has at most `tile` rows and columns, and begins at a multiple of the strips' height."""
        (rows, columns), lanes, most = tile, lanes_of(k.target, dtype), k.target.tile_rows
        pitch = line_pitch(2 * columns, lanes) + 2 * lanes
        self._k, self._depth = k, k.argument(depth)
        self._start, self._pitch = k.scratch(dtype, rows * pitch), k.argument(pitch)
        self._heights = {min(all_rows, most), all_rows % most} - {0} if isinstance(all_rows, int) else most

    def row(self, number: Index) -> Pointer:
        return self._start + self._pitch * number

    def add_chunk(self, left: Left, rows: Index, first: Vector, lines: Lines) -> Iterator[tuple[Vector, Pointer]]:
        """Multiply the lines from `first` on. After the last chunk, this loops over each row's number and sums.

        It does so strip by strip, so that one strip's stores drain while the next is multiplied.
        """
        k, most, is_dense = (
            self._k,
            self._k.target.tile_rows,
            isinstance(left.depth_stride, int) and left.depth_stride == 1,
        )
        is_first, is_last = first == 0, first + lines.depth >= self._depth
        flags = is_first.to(I64), (self._depth > MAX_PLAIN_DEPTH).to(I64)
        for row in k.range(0, rows, most):
            # Sums that need not wait for another chunk all use the same memory.
            height, sums = k.index(rows - row).at_most(most), self.row(where(is_first & is_last, 0, row))
            for count in heights(k, height, self._heights):
                routine = _multiply_lines(k.target, sums.dtype, count, is_dense)
                k.call(routine, *left.at(row, first), *lines, sums, self._pitch, *flags)
            for number in k.range(where(is_last, height, 0)):
                yield row + number, sums + self._pitch * number


@functools.cache
def _multiply_lines(target: Target, dtype: DType, height: int, is_left_dense: bool) -> Routine:
    f, lanes, kernel = Function("line_tiles", target), lanes_of(target, dtype), target.micro_kernel(F32)
    left = Left(f.pointer_parameter(dtype), f.parameter(), f.parameter())
    lines = Lines(f.pointer_parameter(dtype), f.pointer_parameter(I64), f.parameter(), f.parameter())
    sums, pitch, is_first, is_deep = f.pointer_parameter(dtype), f.parameter(), f.parameter(), f.parameter()
    rows, lost_offset = [left.at(row, 0).start for row in range(height)], (pitch >> 1) & -lanes

    vectors = min(kernel.rows * kernel.vectors // height, _MAX_VECTORS)
    widths = sorted({lanes << vectors.bit_length() - 1, 2 * lanes, lanes}, reverse=True)
    for column, width in f.strips(0, (lines.columns + (lanes - 1)) & -lanes, widths):
        totals = [f.variable(f.constant(0, dtype, width)) for _ in rows]
        for first, unrolled in f.strips(0, lines.depth, [2, 1] if width == widths[0] else [1]):
            for line in (first + step for step in range(unrolled)):
                right = (lines.start + column).load(lines.offsets[line], width)
                for row, total in zip(rows, totals, strict=True):
                    total.value = fma(right, row[line if is_left_dense else line * left.depth_stride], total.value)
        cells = [(total, sums + pitch * row + column) for row, total in enumerate(totals)]
        with f.when((is_first == 0) & (is_deep == 0)):
            for total, cell in cells:
                total.value += cell.load(0, width)
        with f.when(is_deep != 0, rarely=True):
            for total, cell in cells:
                before, lost = (where(is_first != 0, 0.0, cell.load(offset, width)) for offset in (0, lost_offset))
                total.value, cell[lost_offset] = add_exactly(before, total.value + lost)
        for total, cell in cells:
            cell[0] = total.value
    return f.finish()
