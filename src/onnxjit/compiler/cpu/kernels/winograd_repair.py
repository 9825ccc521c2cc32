"""The outputs that Winograd's method cannot be trusted with, and the direct way to them.

The transforms mix all of a tile's inputs, so every output's error follows the tile's largest value,
and a NaN reaches them all. An output is kept only if its own window holds a value near that largest one.

Sets of a tile's pixels are the bits of a word, in the order that the pixels lie in. An output has the bit
of its window's first pixel, which is also where the output transform leaves it.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F32, I32, I64, U8, Index, Vector, where
from onnxjit.compiler.cpu.kernels.tiles import Strip, Tile

# A tile's largest magnitude may be 2**this times a window's. Ordinary networks stay within half of that.
_RANGE_BITS = 4
# With inputs and weights up to these, no transform or sum can overflow.
_MAX_INPUT, MAX_WEIGHT = 2.0**64, 2.0**24
_FRACTION_BITS = 23


class Span(NamedTuple):
    """A tile along one axis."""

    taps: int
    inputs: int

    @property
    def outputs(self) -> int:
        return self.inputs - self.taps + 1

    def shared_inputs(self) -> list[int]:
        """As few as there can be, if each output's window is to hold one of them."""
        return [min(first + self.taps, self.outputs) - 1 for first in range(0, self.outputs, self.taps)]


def magnitude(value: Vector) -> Vector:
    """As an integer, which orders as the float does, with NaN above infinity."""
    return value.view(I32) & 0x7FFFFFFF


def _union(sets: Iterable[Vector]) -> Vector:
    return functools.reduce(Vector.__or__, sets)


@functools.cache
def find_doubtful(target: Target, rows: Span, columns: Span) -> Routine:
    """From a vector of each pixel's largest magnitudes, two sets: doubtful outputs, and those not of zeros alone."""
    f = Function("doubtful", target)
    peaks, found = f.pointer_parameter(I32), f.pointer_parameter(I64)
    # How far the image goes on from the tile's first output, and the distance between outputs.
    height, row_step, width, column_step = (f.parameter() for _ in range(4))
    pixels, lanes = rows.inputs * columns.inputs, target.lanes

    def reaches(pixel: Index, level: Vector) -> Vector:
        return (peaks.load(pixel * lanes, lanes) >= level).any()

    def windows_reaching(level: Vector) -> Vector:
        reached = f.variable(0)
        for pixel in f.range(pixels):
            reached.value |= reaches(pixel, level).to(I64) << pixel
        in_row = _union(reached.value >> tap for tap in range(columns.taps))
        return _union(in_row >> tap * columns.inputs for tap in range(rows.taps))

    by_lane = functools.reduce(Vector.at_least, (peaks.load(pixel * lanes, lanes) for pixel in range(pixels)))
    largest = by_lane.reduced(Vector.at_least)
    is_in_range = largest <= magnitude(f.constant(_MAX_INPUT, F32))
    # However small the largest is, only a tile of zeros can do with a window of zeros.
    enough = (largest - (_RANGE_BITS << _FRACTION_BITS)).at_least(largest.at_most(1))
    # A few pixels decide nearly every tile.
    shared = (row * columns.inputs + column for row in rows.shared_inputs() for column in columns.shared_inputs())
    is_trusted = functools.reduce(Vector.__and__, (reaches(pixel, enough) for pixel in shared), is_in_range)
    found[0] = 0
    with f.when(~is_trusted, rarely=True):
        one_row = _union((column_step * column < width).to(I64) << column for column in range(columns.outputs))
        in_image = _union(
            where(row_step * row < height, one_row << row * columns.inputs, 0) for row in range(rows.outputs)
        )
        doubtful = in_image & ~where(is_in_range, windows_reaching(enough), 0)
        found[0] = doubtful
        with f.when(doubtful != 0):
            found[1] = doubtful & windows_reaching(f.constant(1, I32))
    return f.finish()


@functools.cache
def convolve_directly(tile: Tile, rows: Span, columns: Span) -> Routine:
    """Replace the doubtful outputs of one tile. Those of a mask's windows of zeros take no multiplying."""
    f = Function("directly", tile.target)
    found, pixels, channels = f.pointer_parameter(I64), f.pointer_parameter(F32), f.parameter()
    # The taps of a kernel's row lie side by side, and make one run.
    run, weights, width = f.parameter(), f.pointer_parameter(F32), f.parameter()
    sums, outputs = f.pointer_parameter(F32), f.pointer_parameter(F32)

    waiting, count = f.stack(I64, rows.inputs * columns.inputs), f.variable(0)
    for position in f.range(rows.inputs * columns.inputs):
        with f.when((found[0] >> position) & 1 != 0):
            for column in f.range(0, width, tile.lanes):
                outputs[position * width + column] = f.constant(0, F32, tile.lanes)
            waiting[count.value] = position
            count.value += (found[1] >> position) & 1

    row_offsets, tap_offsets = f.stack(I64, tile.rows), f.stack(I64, rows.taps)
    for tap in range(rows.taps):
        tap_offsets[tap] = channels * (tap * columns.inputs)
    for first in f.range(0, count.value, tile.rows):
        height = (count.value - first).at_most(tile.rows)
        for row in f.range(height):
            row_offsets[row] = waiting[first + row] * channels
        operands = pixels, row_offsets, tap_offsets, rows.taps, run, weights, width // tile.columns
        f.call(tile.routine(), *Strip(height, *operands, sums, width, weights.view(U8), f.constant(0)))
        for row in f.range(height):
            for column in f.range(0, width, tile.lanes):
                outputs[waiting[first + row] * width + column] = sums.load(row * width + column, tile.lanes)
    return f.finish()
