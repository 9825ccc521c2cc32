"""Convolution with fewer multiplications, by Winograd's method along one or two axes.

A tile of `n` inputs gives `n - taps + 1` outputs from `n` products: inputs and filters are taken as
polynomials, evaluated at `n - 1` points and at infinity, multiplied there, and interpolated back.

    for each block of tiles and block of filters:   # one task
        transform the tiles' inputs and find their doubtful outputs, unless this thread has just done so
        for each point: multiply, with the ordinary tile routine
        for each tile: transform back, work out the doubtful outputs directly, and run the epilogue
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import CACHE_LINE, Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F32, I32, I64, U8, DType, Vector, fma
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, Odometer, vector_widths
from onnxjit.compiler.cpu.kernels.tiles import Strip, Tile
from onnxjit.compiler.cpu.kernels.winograd_repair import Span, convolve_directly, find_doubtful, magnitude
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob, for_many
from onnxjit.compiler.loops.jobs import EpilogueJob
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, ceil_div, fix, maximum, product
from onnxjit.graph.dtypes import Array

# Besides 0 and infinity, each of these and its negative. Points near 1, in reciprocal pairs, lose the least accuracy.
_POINTS = {4: (1.0,), 6: (0.5**0.5, 2**0.5), 8: (0.5, 1.0, 2.0)}
_WHOLE_POINTS, _EXACT_GAINS = {4: (1.0,), 6: (1.0, 2.0)}, {4: 2, 6: 24}


class Axis(NamedTuple):
    """How one spatial axis is tiled. With one tap, it is left as it is."""

    taps: int
    inputs: int
    dilation: int
    # For integers: the points are whole, and the results come out multiplied by `gain`, modulo 2**32.
    exact: bool = False

    @property
    def outputs(self) -> int:
        return self.inputs - self.taps + 1

    @property
    def gain(self) -> int:
        return _EXACT_GAINS[self.inputs] if self.exact and self.taps > 1 else 1

    def points(self) -> list[float]:
        positive = (_WHOLE_POINTS if self.exact else _POINTS)[self.inputs]
        return [0.0, *(sign * point for point in positive for sign in (1, -1))]

    def filter_matrix(self) -> Array:
        if self.taps == 1:
            return np.ones((1, 1))
        points = self.points()
        norms = [math.prod(point - other for other in points if other != point) for point in points]
        finite = np.vander(points, self.taps, increasing=True) * self.gain / np.c_[norms]
        # The point at infinity gets its gain on the way out, since its weights would not fit 16 bits.
        return np.vstack([finite, np.eye(self.taps)[-1]])

    def evaluate(self, values: Sequence[Vector]) -> list[Vector]:
        """The input transform. A point and its negative share their even and odd sums."""
        points = self.points()

        def vanishing(*spared: float) -> Array:
            return np.poly([point for point in points if point not in spared])[::-1]

        results = [_weighted(values, vanishing(0.0))]
        for point in points[1::2]:
            shared = vanishing(point, -point)
            raised, plain = _weighted(values[1:], shared), _weighted(values, shared)
            results += [fma(plain, point, raised), fma(plain, -point, raised)]
        return [*results, _weighted(values, vanishing())]

    def interpolate(self, values: Sequence[Vector]) -> list[Vector]:
        """The output transform."""
        pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
        by_parity = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
        return [
            _weighted(
                [values[0], values[-1], *by_parity[power % 2]],
                [power == 0, self.gain * (power == self.outputs - 1), *(point**power for point in self.points()[1::2])],
            )
            for power in range(self.outputs)
        ]


def _weighted(values: Sequence[Vector], factors: Sequence[float] | Array) -> Vector:
    terms = [(value, float(factor)) for value, factor in zip(values, factors, strict=False) if abs(factor) > 1e-9]
    (first, factor), *rest = sorted(terms, key=lambda term: not math.isclose(term[1], 1))
    total = first if math.isclose(factor, 1) else first * factor
    for value, factor in rest:
        total = total + value if math.isclose(factor, 1) else fma(value, factor, total)
    return total


def register_lanes(target: Target, dtype: DType) -> int:
    return target.register_bytes(dtype) // dtype.itemsize


def exact_limit(axes: Sequence[Axis]) -> int:
    """The magnitude below which integer results can be told from their multiples modulo 2**32."""
    gain = math.prod(axis.gain for axis in axes)
    return 2**31 // (gain & -gain)


def _without_gain(value: Vector, axes: Sequence[Axis]) -> Vector:
    gain = math.prod(axis.gain for axis in axes)
    twos = (gain & -gain).bit_length() - 1
    return value if gain == 1 else (value * pow(gain >> twos, -1, 2**32)) >> twos


def block_columns(tile: Tile, axes: Sequence[Axis], filters: int) -> int:
    """How many filters a task takes, so that its products stay in the second-level cache."""
    panels = -(-filters // tile.columns)
    most = max((32 if sum(axis.taps > 1 for axis in axes) > 1 else 128) // tile.columns, 1)
    return tile.columns * max(count for count in range(1, most + 1) if panels % count == 0)


def pack(tile: Tile, axes: Sequence[Axis], weights: Array) -> Array:
    """[filters, channels, *kernel] as [blocks of filters, points, a block's panels]."""
    filters, channels = weights.shape[:2]
    matrix = functools.reduce(np.kron, [axis.filter_matrix() for axis in axes]).astype(np.float32)
    # Whole numbers this small are exact in float32.
    panels = replace(tile, right=F32).pack(weights.reshape(filters, channels, -1).T)
    blocks = panels.reshape(-1, block_columns(tile, axes, filters) // tile.columns, matrix.shape[1], panels[0, 0].size)
    packed = np.empty((len(blocks), len(matrix), blocks.shape[1], blocks.shape[3]), np.float32)
    # In short pieces, for which BLAS wakes no threads. Those would go on spinning beside the compiler's.
    piece = math.gcd(blocks.shape[3], 512)
    source, result = (x.reshape(*x.shape[:3], -1, piece) for x in (blocks, packed))
    np.matmul(matrix, source.swapaxes(2, 3), out=result.transpose(0, 2, 3, 1, 4))
    return packed.astype(tile.right, copy=False)


@dataclass(eq=False)
class Winograd(EpilogueJob, TiledJob):
    """The body ranges over [batch, *space, filters]."""

    source: Tensor  # [batch, *space, channels], lazily padded to whole tiles
    weights: Tensor  # from `pack`
    axes: list[Axis]
    micro_kernel: Tile
    # The kernel's taps along its first long axis. More than that axis has are cut into segments, which read
    # shifted copies of the channels. The last overlaps the one before it, so that none reads beyond the window.
    length: int
    # The untransformed weights as ordinary panels, which only doubtful outputs read. Integers are exact, and have none.
    direct_weights: Tensor | None
    is_generic = True

    @property
    def _long_axes(self) -> list[tuple[int, Axis]]:
        """Those with several taps, and their positions in the source."""
        return [(position, axis) for position, axis in enumerate(self.axes, 1) if axis.taps > 1]

    @property
    def _segments(self) -> int:
        return -(-self.length // self._long_axes[0][1].taps)

    @property
    def _spans(self) -> list[Span]:
        """A tile's rows and columns. Along one axis, it is one row."""
        return [Span(1, 1), *(Span(axis.taps, axis.inputs) for _, axis in self._long_axes)][-2:]

    def inputs(self) -> list[Tensor]:
        return [x for x in (self.body, self.source, self.weights, self.direct_weights) if x is not None]

    def vector_axis(self) -> int:
        return self.body.rank - 1

    def multiply_adds(self) -> Dim:
        """Those of the plain convolution."""
        taps = self.length * math.prod(axis.taps for _, axis in self._long_axes[1:])
        return self.body.size * self.source.shape[-1] * taps

    def _counts(self) -> list[Dim]:
        """How many tiles there are along the batch and each axis. A dilated axis is as many interleaved ones."""
        counts = [self.body.shape[0]]
        for axis, size in zip(self.axes, self.body.shape[1:-1], strict=True):
            counts += [ceil_div(size, axis.outputs * axis.dilation), axis.dilation]
        return counts

    def scheduled(self, target: Target, threads: Dim) -> Self:
        micro, filters, tile_count = self.micro_kernel, fix(self.body.shape[-1]), product(self._counts())
        points, channels = math.prod(axis.inputs for axis in self.axes), self._segments * fix(self.source.shape[-1])
        # Weights that stay in the second-level cache serve small blocks of tiles as well as large ones.
        are_resident = points * channels * filters * micro.right.itemsize <= target.l2_bytes // 2
        most = ceil_div(12 if are_resident else 24, micro.rows) * micro.rows
        sharers, granule = ceil_div(threads, self.weights.shape[0]), for_many(threads, 1, micro.rows)
        multiple = for_many(threads, sharers, 1)
        blocks = maximum(ceil_div(ceil_div(tile_count, most), multiple) * multiple, sharers)
        block = maximum(ceil_div(tile_count, maximum(blocks, 1) * granule), 1) * granule
        schedule = Schedule(
            domain=(tile_count, filters),
            tile=(block, block_columns(micro, self.axes, filters)),
            widths=vector_widths(filters, micro.lanes, micro.widest),
        )
        return replace(self, schedule=schedule)

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        tile, axes, ((first, count), filters) = self.micro_kernel, self.axes, ranges
        points, channels = math.prod(axis.inputs for axis in axes), self._segments * self.source.shape[-1]
        most, columns = self.schedule.tile

        def tiles() -> Iterator[tuple[Vector, list[Vector]]]:
            """Each tile's number in the block, and the coordinates of its first element."""
            odometer = Odometer(k, [*map(k.count, self._counts())], first)
            for number in k.range(count):
                image, *digits = odometer.next()
                steps = (k.argument(axis.outputs * axis.dilation) for axis in axes)
                yield number, [image, *(t * s + p for t, p, s in zip(digits[::2], digits[1::2], steps, strict=True))]

        # One line more keeps a strip's rows out of one cache set.
        input_size, product_size = (
            points * channels + CACHE_LINE // tile.left.itemsize,
            points * columns + CACHE_LINE // 4,
        )
        inputs, products = k.scratch(tile.left, most * input_size), k.scratch(tile.sums, most * product_size)
        input_stride, product_stride, depth = k.argument(input_size), k.argument(product_size), k.argument(channels)
        peaks, doubtful = k.stack(I32, points * k.target.lanes), k.scratch(I64, 2 * most)
        with k.unless_repeated(first):
            for number, origin in tiles():
                self._transform_input(k, origin, inputs + number * input_stride, depth, peaks)
                if self.direct_weights:
                    self._find_doubtful(k, origin, peaks, doubtful + 2 * number)

        width, row_offsets, no_offset = k.argument(columns), k.stack(I64, tile.rows), k.stack(I64, 1)
        no_offset[0] = 0
        for offset in range(tile.rows):
            row_offsets[offset] = input_stride * offset
        strips, point_bytes = k.index(count + tile.rows - 1) // tile.rows, depth * width * tile.right.itemsize
        share, step = point_bytes // strips, (tile.bytes_between_prefetches() + strips - 1) // strips
        for point in k.range(points):
            right = k.start_of(self.weights) + (filters.start * points + point * width) * depth
            for strip in k.range(strips):
                row = strip * tile.rows
                left, result = (
                    inputs + row * input_stride + point * depth,
                    products + row * product_stride + point * width,
                )
                ahead = right.view(U8) + point_bytes + strip * share
                height = (count - row).at_most(tile.rows)
                operands = left, row_offsets, no_offset, 1, depth, right, width // tile.columns
                k.call(tile.routine(), *Strip(height, *operands, result, product_stride, ahead, step))

        for number, origin in tiles():
            outputs = products + number * product_stride
            self._transform_output(k, outputs, width)
            if self.direct_weights:
                with k.when(doubtful[2 * number] != 0, rarely=True):
                    self._repair(k, origin, doubtful + 2 * number, outputs, filters.start, columns)
            self._finish(k, origin, outputs, filters, width)

    def _transform_input(
        self, k: CpuKernel, origin: Sequence[Vector], result: Pointer, depth: Vector, peaks: Pointer
    ) -> None:
        """Into [*points, channels]. The first pass reads the source, and the second works in place.

        For floats, `peaks` gets a vector for each pixel, of the largest magnitudes that each lane has seen there.
        """
        term, last = self.source.term, self.source.rank - 1
        (position, axis), *others = self._long_axes
        across, lanes = math.prod(other.inputs for _, other in others), register_lanes(k.target, self.micro_kernel.left)
        channels, step = k.argument(self.source.shape[-1]), k.count(axis.dilation)
        for column in k.range(across):
            coordinates = dict(enumerate(origin))
            coordinates |= {i: origin[i] + column * k.count(other.dilation) for i, other in others}
            largest = [k.variable(k.constant(0, I32, lanes)) for _ in range(axis.inputs if self.direct_weights else 0)]
            for segment in k.range(self._segments):
                first = origin[position] + (segment * axis.taps).at_most(self.length - axis.taps) * step
                row = result + column * depth + segment * channels
                starts = (coordinates | {position: first + step * offset} for offset in range(axis.inputs))
                places = [Evaluator(k).at(start).hoist(term) for start in starts]
                for channel in k.range(0, channels, lanes):
                    values = [place.at({last: channel}, lanes).value(term).splat(lanes) for place in places]
                    for peak, value in zip(largest, values, strict=False):
                        peak.value = peak.value.at_least(magnitude(value))
                    for point, value in enumerate(axis.evaluate(values)):
                        row[depth * (point * across) + channel] = value
            for offset, peak in enumerate(largest):
                peaks[(column + offset * across) * lanes] = peak.value
        for _, other in others:
            k.call(
                _transform(k.target, self.micro_kernel.left, other._replace(dilation=1), Axis.evaluate),
                result,
                axis.inputs,
                across * depth,
                depth,
            )

    def _find_doubtful(self, k: CpuKernel, origin: Sequence[Vector], peaks: Pointer, found: Pointer) -> None:
        limits = [(k.argument(self.body.shape[i]) - origin[i], k.count(axis.dilation)) for i, axis in self._long_axes]
        rows, columns = limits[0] if len(limits) > 1 else (1, 1), limits[-1]
        k.call(find_doubtful(k.target, *self._spans), peaks, found, *rows, *columns)

    def _repair(
        self, k: CpuKernel, origin: Sequence[Vector], found: Pointer, outputs: Pointer, first_filter: Vector, width: Dim
    ) -> None:
        """Copy the tile's pixels as they are, since the source may be lazy, and convolve those."""
        assert self.direct_weights
        term, last, lanes = self.source.term, self.source.rank - 1, k.target.lanes
        (position, axis), *others = self._long_axes
        along, across = axis.outputs + self.length - 1, math.prod(other.inputs for _, other in others)
        channels, pixels = k.argument(self.source.shape[-1]), k.scratch(F32, along * across * self.source.shape[-1])
        with k.when(found[1] != 0):
            for offset in k.range(along):
                for column in k.range(across):
                    coordinates = dict(enumerate(origin))
                    coordinates[position] += offset * k.count(axis.dilation)
                    coordinates |= {i: origin[i] + column * k.count(other.dilation) for i, other in others}
                    place, pixel = Evaluator(k).at(coordinates).hoist(term), offset * across + column
                    for channel in k.range(0, channels, lanes):
                        pixels[pixel * channels + channel] = place.at({last: channel}, lanes).value(term).splat(lanes)
        rows, columns = self._spans
        run = channels * (columns.taps if others else self.length)
        weights = k.start_of(self.direct_weights) + first_filter * run * rows.taps
        operands = pixels, channels, run, weights, k.argument(width)
        sums = k.scratch(F32, self.micro_kernel.rows * width)
        k.call(convolve_directly(self.micro_kernel, rows, columns), found, *operands, sums, outputs)

    def _strides(self, width: Vector) -> list[Vector]:
        """Of a tile's products, which are [*points, width]."""
        return [width * math.prod(axis.inputs for axis in self.axes[i + 1 :]) for i in range(len(self.axes))]

    def _transform_output(self, k: CpuKernel, products: Pointer, width: Vector) -> None:
        """In place, which leaves each output where the input with its coordinates was."""
        outer = 1
        for axis, stride in zip(self.axes, self._strides(width), strict=True):
            if axis.taps > 1:
                routine = _transform(k.target, self.micro_kernel.sums, axis._replace(dilation=1), Axis.interpolate)
                k.call(routine, products, outer, stride * axis.inputs, stride)
                outer *= axis.outputs

    def _finish(self, k: CpuKernel, origin: Sequence[Vector], products: Pointer, filters: Range, width: Vector) -> None:
        body, strides = self.body.term, self._strides(width)

        def visit(place: Evaluator, sums: Pointer, position: int) -> None:
            place.hoist(body)
            if position > len(self.axes):
                for column, lanes in k.strips(0, filters.size, self.schedule.widths):
                    total = _without_gain(sums.load(column, lanes), self.axes)
                    place.at({position: filters.start + column}, lanes).with_accumulator(total).run(body)
                return
            axis = self.axes[position - 1]
            for output in k.range(axis.outputs):
                coordinate = origin[position] + output * k.count(axis.dilation)
                with k.when(coordinate < k.argument(self.body.shape[position])):
                    visit(place.at({position: coordinate}), sums + output * strides[position - 1], position + 1)

        visit(Evaluator(k).at({0: origin[0]}), products, 1)


@functools.cache
def _transform(
    target: Target, dtype: DType, axis: Axis, transform: Callable[[Axis, Sequence[Vector]], list[Vector]]
) -> Routine:
    """Transform the middle axis of [outer, axis.inputs, inner], in place."""
    f = Function("transform", target)
    data, outer, outer_stride, inner = f.pointer_parameter(dtype), f.parameter(), f.parameter(), f.parameter()
    lanes = register_lanes(target, dtype)
    for number in f.range(outer):
        for offset in f.range(0, inner, lanes):
            start = data + number * outer_stride + offset
            values = [start.load(inner * point, lanes) for point in range(axis.inputs)]
            for point, value in enumerate(transform(axis, values)):
                start[inner * point] = value
    return f.finish()
