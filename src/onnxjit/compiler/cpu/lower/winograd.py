"""Choosing Winograd's method for a convolution, and its tiles."""

import math
from dataclasses import replace

import numpy as np

from onnxjit.compiler.cpu.kernels import winograd
from onnxjit.compiler.cpu.kernels.tiles import Tile, float_tile
from onnxjit.compiler.cpu.kernels.winograd import Axis, Winograd
from onnxjit.compiler.cpu.kernels.winograd_repair import MAX_WEIGHT
from onnxjit.compiler.cpu.lowering import CpuLowering
from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.heuristics import CHEAP
from onnxjit.compiler.loops.jobs import accumulator, assignment
from onnxjit.compiler.loops.lower.movement import padded
from onnxjit.compiler.loops.tensor import Tensor, reads_sums
from onnxjit.compiler.loops.terms import Load
from onnxjit.graph.dims import Dim, ceil_div, is_divided, maximum, product, same
from onnxjit.graph.dtypes import FLOAT32, INT8, INT16, Array
from onnxjit.ops.window import Window

# With fewer, the transforms cost more than they save.
_MIN_CHANNELS, _MIN_CHANNELS_ALONG_ONE_AXIS, _MIN_FILTERS = 32, 48, 16
# With fewer tiles to share them, reading the larger weights costs more than the products save.
_MIN_TILES = 12
_MAX_TAPS, _SEGMENT_TAPS = 7, 4


def _tiling(window: Window, inputs: int, *, exact: bool = False) -> list[Axis] | None:
    geometry = zip(window.kernel, window.dilations, strict=True)
    axes = [Axis(taps, 1 if taps == 1 else inputs, dilation, exact) for taps, dilation in geometry]
    if any(axis.taps > 1 and axis.outputs < 2 for axis in axes):
        return None
    saving = math.prod(axis.taps * axis.outputs / axis.inputs for axis in axes)
    if all(isinstance(size, int) for size in window.output):
        tiles = product(
            ceil_div(size, a.outputs * a.dilation) * a.dilation for size, a in zip(window.output, axes, strict=True)
        )
        if tiles < _MIN_TILES:
            return None
        saving *= math.prod(window.output) / (tiles * math.prod(axis.outputs for axis in axes))  # type: ignore[operator]
    return axes if saving > 1.5 else None


def _applies(lowering: CpuLowering, weights: Array, window: Window, tile: Tile) -> bool:
    filters, channels = weights.shape[:2]
    if not lowering.allows("winograd") or set(window.strides) != {1} or _long_axes(window) not in (1, 2):
        return False
    if channels < _MIN_CHANNELS or filters < _MIN_FILTERS or channels % winograd.register_lanes(tile.target, tile.left):
        return False
    # A model that streams divides its input down to one frame. Other sizes are not worth a guard.
    positions = product(window.output)
    return not (same(positions, 1) or (is_divided(positions) and positions == 1))


def _long_axes(window: Window) -> int:
    return sum(taps > 1 for taps in window.kernel)


def winograd_axes(lowering: CpuLowering, x: Tensor, weights: Array, window: Window) -> list[Axis] | None:
    """None where the method does not pay."""
    if x.dtype != FLOAT32 or not _applies(lowering, weights, window, float_tile(lowering.target, FLOAT32)):
        return None
    if _long_axes(window) == 1 and weights.shape[1] < _MIN_CHANNELS_ALONG_ONE_AXIS:
        return None
    if not float(np.abs(weights).max()) <= MAX_WEIGHT:  # nor is a NaN
        return None
    segment, length = window, max(window.kernel)
    if _long_axes(window) == 1 and length > _MAX_TAPS:
        taps = math.ceil(length / math.ceil(length / _SEGMENT_TAPS))
        segment = replace(window, kernel=[min(size, taps) for size in window.kernel])
    # Errors grow with the tile, and multiply across axes.
    largest = 8 if _long_axes(segment) == 1 and max(segment.kernel) > 3 else 6
    return _tiling(segment, largest) or _tiling(segment, 4)


def by_winograd(lowering: CpuLowering, x: Tensor, weights: Array, window: Window) -> Tensor | None:
    """As [batch, filters, *output]."""
    tile, axes = float_tile(lowering.target, FLOAT32, len(weights)), winograd_axes(lowering, x, weights, window)
    return _convolve(lowering, tile, axes, x, weights, window) if axes else None


def _in_segments(weights: Array, kernel: list[int]) -> Array:
    """A long kernel as several short ones, side by side along the channels. The last ends where the long one does."""
    if list(weights.shape[2:]) == kernel:
        return weights
    filters, channels, length, taps = *weights.shape[:2], max(weights.shape[2:]), max(kernel)
    last_start, overlap = (length - 1) // taps * taps, -length % taps
    whole = np.insert(weights.reshape(filters, channels, length), [last_start] * overlap, 0, axis=2)
    return whole.reshape(filters, channels, -1, taps).swapaxes(1, 2).reshape(filters, -1, *kernel)


def by_exact_winograd(lowering: CpuLowering, x: Tensor, weights: Array, window: Window) -> Tensor | None:
    """For int16 operands: x within 255 of zero, and the weights within 128. The transforms then fit 16 bits."""
    tile = Tile.of(lowering.target, lowering.target.micro_kernel(INT8), right=INT16)
    # A four-way dot product is twice as fast as this tile, which leaves little to gain.
    if tile.left != INT16 or not set(window.kernel) <= {1, 3} or not _applies(lowering, weights, window, tile):
        return None
    axes = _tiling(window, 6, exact=True) or _tiling(window, 4, exact=True)
    magnitudes = np.abs(weights).reshape(len(weights), -1)
    if not axes or magnitudes.max() > 128 or 255 * magnitudes.sum(axis=1).max() >= winograd.exact_limit(axes):
        return None
    return _convolve(lowering, tile, axes, x, weights, window)


def _convolve(lowering: CpuLowering, tile: Tile, axes: list[Axis], x: Tensor, weights: Array, window: Window) -> Tensor:
    # A cheap source is worked out as it is read, although tiles overlap.
    loads = [load for load in x.term.find(Load) if load.axes]
    is_cheap = len(loads) == 1 and terms.cost(x.term) <= CHEAP and not reads_sums(x)
    if not (is_cheap and terms.is_plain_load(loads[0]) and terms.is_static(loads[0].index.strides[1], 1)):
        x = lowering.stored(x, 1)
    padding: list[tuple[Dim, Dim]] = [(0, 0), (0, 0)]
    geometry = zip(axes, window.pads_begin, x.shape[2:], window.output, window.extents, strict=True)
    for axis, begin, size, count, extent in geometry:
        covered = ceil_div(count, axis.outputs * axis.dilation) * axis.outputs * axis.dilation
        padding.append((begin, maximum(covered + extent - 1 - begin - size, 0)))
    order = [0, *range(2, x.rank), 1]
    source = padded(lowering, x, padding, Tensor.filled(0, x.dtype)).transposed(order)
    sums = lowering.allocate_sums(tile.sums, [x.shape[0], *window.output, len(weights)])
    segmented = _in_segments(weights, [axis.taps for axis in axes])
    packed = lowering.packed(segmented, f"{tile.packing} {axes}", lambda: winograd.pack(tile, axes, segmented))
    direct = _direct_weights(lowering, tile, weights) if x.dtype == FLOAT32 else None
    length = next(taps for taps in window.kernel if taps > 1)
    lowering.add(
        Winograd(assignment(sums, accumulator(sums)), source, packed, axes, tile, length, direct, labels=x.labels)
    )
    return sums.untransposed(order)


def _direct_weights(lowering: CpuLowering, tile: Tile, weights: Array) -> Tensor:
    by_tap = weights.reshape(*weights.shape[:2], -1)
    return lowering.packed(by_tap, f"{tile.packing} direct", lambda: tile.pack(by_tap.T), is_rarely_read=True)
