"""Pooling regions of images into bins.

    for each region and row of bins:       # shared among tasks
        for each bin, and each of its samples:
            for each vector of channels: combine the sample's pixels into the bin

Where a sample lies is thus worked out once for all the channels.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I64, Index, Vector, fma, where
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.scalars import SCALARS
from onnxjit.compiler.loops.tensor import Tensor, index_of
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import Buffer

# What a bin is taken to read, where that depends on the region.
PIXELS_IN_BIN = 16

# The pixels around a point along one axis, with their weights.
_Taps = list[tuple[Vector, Vector]]


class _Image(NamedTuple):
    start: Pointer
    strides: Sequence[Index]  # of the channels, the rows and the columns

    def pixel(self, row: Vector, column: Vector) -> Callable[[Vector, int], Vector]:
        """A function that reads a vector of its channels."""
        step, down, across = self.strides
        first = self.start + (row * down + column * across)
        return lambda channel, lanes: (first + channel * step).strided(step, lanes)


@dataclass(eq=False)
class RegionPool(TiledJob):
    sources: tuple[Tensor, ...]  # the same [images, channels, height, width] in memory, in different layouts
    source: Dim  # which of those to read
    image_numbers: Tensor  # [regions], checked
    result: Tensor  # [regions, bins down, bins across, channels], dense

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.result)]

    def work(self) -> Dim:
        return self.result.size * PIXELS_IN_BIN

    def scheduled(self, target: Target, threads: Dim) -> Self:
        regions, down, across, channels = self.result.shape
        work = across * channels * PIXELS_IN_BIN // 4
        return replace(self, schedule=Schedule.in_pieces([regions, down, 1], work, widths=[target.lanes, 1]))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        (number, _), (row, _), _ = ranges
        region = Evaluator(k).at({0: number})
        image_number = region.value(self.image_numbers.term)
        for position, x in enumerate(self.sources):
            with k.when(k.argument(self.source) == position):
                image_stride, *strides = k.strides_of(x)
                image = _Image(k.start_of(x) + image_number * image_stride, strides)
                for column in k.range(k.argument(self.result.shape[2])):
                    start = region.at({1: row, 2: column, 3: 0}).value(index_of(self.result))
                    self.pool(region.at({}), image, (row, column), k.buffer(buffer_of(self.result)) + start)

    @abstractmethod
    def pool(self, region: Evaluator, image: _Image, position: Sequence[Vector], result: Pointer) -> None:
        """Write the channels of the bin at a position."""

    def channels(self, k: CpuKernel) -> Iterator[tuple[Vector, int]]:
        return k.strips(0, k.size(self.result.shape[-1]), self.schedule.widths)

    def fill(self, k: CpuKernel, result: Pointer, value: Vector) -> None:
        for channel, lanes in self.channels(k):
            result[channel] = value.splat(lanes)


@dataclass(eq=False)
class RoiAlign(RegionPool):
    # Each of these has a [regions] tensor for the rows, and one for the columns.
    starts: tuple[Tensor, ...]
    bin_sizes: tuple[Tensor, ...]
    samples: tuple[Tensor, ...]  # of a bin
    averages: bool

    def inputs(self) -> list[Tensor]:
        return [*self.sources, self.image_numbers, *self.starts, *self.bin_sizes, *self.samples]

    def pool(self, region: Evaluator, image: _Image, position: Sequence[Vector], result: Pointer) -> None:
        k, dtype = region.k, result.dtype
        down, across = (region.value(count.term) for count in self.samples)
        zero = k.constant(0, dtype)
        self.fill(k, result, zero if self.averages else where(down * across > 0, -math.inf, zero))
        for rows in self._taps(region, 0, position[0]):
            for columns in self._taps(region, 1, position[1]):
                taps = _corners(image, rows, columns)
                for channel, lanes in self.channels(k):
                    result[channel] = self._combined(
                        result.load(channel, lanes), [(read(channel, lanes), weight) for read, weight in taps]
                    )
        if self.averages:
            count = (down * across).at_least(1).to(dtype)
            for channel, lanes in self.channels(k):
                result[channel] = result.load(channel, lanes) / count

    def _combined(self, total: Vector, taps: Sequence[tuple[Vector, Vector]]) -> Vector:
        if not self.averages:
            return functools.reduce(SCALARS["max"].code, (pixel * weight for pixel, weight in taps), total)
        for pixel, weight in taps:
            total = fma(pixel, weight, total)
        return total

    def _taps(self, region: Evaluator, axis: int, position: Vector) -> Iterator[_Taps]:
        """A loop over a bin's samples along one axis."""
        k, size = region.k, region.k.argument(self.sources[0].shape[2 + axis])
        start, bin_size, samples = (region.value(x[axis].term) for x in (self.starts, self.bin_sizes, self.samples))
        dtype = start.dtype
        for sample in k.range(samples):
            point = start + position.to(dtype) * bin_size + (sample.to(dtype) + 0.5) * bin_size / samples.to(dtype)
            is_near = (point >= -1.0) & (point <= size.to(dtype))
            inside = where(is_near, point, 0.0).clamp(0.0, (size - 1).to(dtype))
            lower = inside.to(I64).at_most(size - 1)
            fraction = inside - lower.to(dtype)
            yield [(lower, where(is_near, 1.0 - fraction, 0.0)), ((lower + 1).at_most(size - 1), fraction)]


@dataclass(eq=False)
class MaxRoiPool(RegionPool):
    # Each has a [regions] tensor for the rows, and one for the columns.
    starts: tuple[Tensor, ...]
    bin_sizes: tuple[Tensor, ...]

    def inputs(self) -> list[Tensor]:
        return [*self.sources, self.image_numbers, *self.starts, *self.bin_sizes]

    def pool(self, region: Evaluator, image: _Image, position: Sequence[Vector], result: Pointer) -> None:
        k = region.k
        (top, bottom), (left, right) = (self._span(region, axis, position[axis]) for axis in range(2))
        self.fill(k, result, where((top < bottom) & (left < right), -math.inf, k.constant(0, result.dtype)))
        for row in k.range(top, bottom):
            for column in k.range(left, right):
                read = image.pixel(row, column)
                for channel, lanes in self.channels(k):
                    result[channel] = SCALARS["max"].code(result.load(channel, lanes), read(channel, lanes))

    def _span(self, region: Evaluator, axis: int, position: Vector) -> list[Vector]:
        size = region.k.argument(self.sources[0].shape[2 + axis])
        start, bin_size = (region.value(x[axis].term) for x in (self.starts, self.bin_sizes))
        dtype = start.dtype
        first = start + (position.to(dtype) * bin_size).intrinsic("floor")
        stop = start + ((position + 1).to(dtype) * bin_size).intrinsic("ceil")
        return [where(edge > 0.0, edge, 0.0).at_most(size.to(dtype)).to(I64).at_most(size) for edge in (first, stop)]


@dataclass(eq=False)
class CropAndResize(RegionPool):
    points: tuple[Tensor, ...]  # where each row and each column lies, as [regions, bins down, bins across]
    outside: float

    def inputs(self) -> list[Tensor]:
        return [*self.sources, self.image_numbers, *self.points]

    def pool(self, region: Evaluator, image: _Image, position: Sequence[Vector], result: Pointer) -> None:
        k, place, dtype = region.k, region.at(dict(enumerate(position, 1))), result.dtype
        y, x = (place.value(point.term) for point in self.points)
        bottom, right = (k.argument(size - 1) for size in self.sources[0].shape[2:])
        is_inside = (y >= 0.0) & (y <= bottom.to(dtype)) & (x >= 0.0) & (x <= right.to(dtype))

        def taps(point: Vector, last: Vector) -> _Taps:
            lower, upper = (point.intrinsic(way).to(I64).at_most(last) for way in ("floor", "ceil"))
            fraction = point - lower.to(dtype)
            return [(lower, 1.0 - fraction), (upper, fraction)]

        with k.when(~is_inside):
            self.fill(k, result, k.constant(self.outside, dtype))
        with k.when(is_inside):
            corners = _corners(image, taps(y, bottom), taps(x, right))
            for channel, lanes in self.channels(k):
                result[channel] = functools.reduce(Vector.__add__, (read(channel, lanes) * w for read, w in corners))


def _corners(image: _Image, rows: _Taps, columns: _Taps) -> list[tuple[Callable[[Vector, int], Vector], Vector]]:
    return [(image.pixel(row, column), share * weight) for row, share in rows for column, weight in columns]
