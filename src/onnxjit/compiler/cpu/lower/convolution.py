"""Convolutions. With channels last and a padded input, the windows are a view, and the rest is a product."""

from dataclasses import replace

import numpy as np

from onnxjit.compiler.cpu.kernels.depthwise import MAX_TAPS_IN_ROW, Depthwise, Group, Taps
from onnxjit.compiler.cpu.kernels.tiles import Tile, float_tile
from onnxjit.compiler.cpu.lower.planar import by_planes, suits_planes
from onnxjit.compiler.cpu.lower.products import multiply, suits_dot_products
from onnxjit.compiler.cpu.lower.winograd import by_winograd
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.jobs import accumulator, assignment
from onnxjit.compiler.loops.lower.movement import padded, padded_copy
from onnxjit.compiler.loops.lower.reductions import reduced, window_padding, windows
from onnxjit.compiler.loops.products import arranged, as_image, by_phases, channels_last, weights_of, with_bias
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import is_static
from onnxjit.graph.dims import Dim, fix, product, same
from onnxjit.graph.dtypes import FLOAT32, Array
from onnxjit.graph.ir import Node
from onnxjit.ops.convolution import conv_window
from onnxjit.ops.window import Window


def _by_group(x: Tensor, groups: int, channels: Dim) -> Tensor:
    """With the second axis as [groups, channels]. No reshape can do this where only a guard shows that they fit."""
    others = ([(axis, 1)] for axis in range(2, x.rank))
    return x.reindexed([x.shape[0], groups, channels, *x.shape[2:]], [[(0, 1)], [(1, channels)], [(1, 1)], *others])


def patches_of(lowering: CpuLowering, tile: Tile, x: Tensor, window: Window, groups: int, fill: Tensor) -> Tensor:
    """The windows as [groups, batch, *output, *taps, run], in memory."""
    padding = window_padding(x.shape[2:], window)
    is_padded = not all(is_static(amount, 0) for amounts in padding for amount in amounts)
    if is_padded or (not same(x.shape[1] // groups % tile.group, 0)):
        x = padded_copy(lowering, x, padding, fill, channels_last(x.rank), slack=tile.group - 1)
    else:
        x = lowering.stored(x, 1)
    spread = _by_group(windows(x, window), groups, x.shape[1] // groups)
    patches = spread.transposed([1, 0, *range(3, spread.rank), 2])
    # Taps that lie side by side in memory make one longer run.
    first = patches.rank - 1
    while first > x.rank and (
        joined := patches.reshaped([*patches.shape[: first - 1], product(patches.shape[first - 1 :])])
    ):
        if joined.view is None or not is_static(joined.view.strides[-1], 1):
            break
        patches, first = joined, first - 1
    return patches


def convolved(lowering: CpuLowering, tile: Tile, patches: Tensor, weights: Tensor | Array) -> Tensor:
    """As [groups, batch, *output, filters of a group]. The weights are [filters, channels, *kernel]."""
    groups, rank = patches.shape[0], len(weights.shape)
    filters, channels, *kernel = weights.shape
    by_tap = arranged(lowering, weights, [groups, filters // groups, channels, *kernel], [0, *range(3, rank + 1), 2, 1])
    right = arranged(lowering, by_tap, [groups, product(patches.shape[rank:-1]), patches.shape[-1], filters // groups])
    tile = tile.for_runs(patches.shape[-1], product(patches.shape[rank:-1]))
    return multiply(lowering, tile, patches, right, 1, [*range(1, rank), 0, rank])


def _by_channel(lowering: CpuLowering, x: Tensor, weights: Tensor | Array, window: Window, groups: int) -> Tensor:
    """As sums of products in a plain loop, for groups with too few filters to fill a tile."""
    filters, channels, *kernel = weights.shape
    spatial = len(kernel)
    # The lanes run along the groups if there are many, and otherwise along the channels.
    order = [*range(3, 3 + spatial), 1, 0, 2]
    stored = arranged(lowering, weights, [groups, filters // groups, channels, *kernel], order)
    table = (
        lowering.table(np.ascontiguousarray(stored, x.dtype))
        if isinstance(stored, np.ndarray)
        else lowering.dense(stored)
    )
    right = table.untransposed(order).split([groups, filters // groups, channels, *[1] * spatial, *kernel])
    source = padded(lowering, lowering.stored(x, 1), window_padding(x.shape[2:], window), Tensor.filled(0, x.dtype))
    left = _by_group(windows(source, window), groups, channels).split(
        [x.shape[0], groups, 1, channels, *window.output, *kernel]
    )
    shape = [x.shape[0], groups, filters // groups, channels, *window.output, *kernel]
    products = left.broadcast(shape) * right.broadcast(shape)
    sums = reduced(lowering, products, "add", [3, *range(4 + spatial, len(shape))])
    return lowering.reshaped(sums, [x.shape[0], filters, *window.output])


def _suits_depthwise(x: Tensor, weights: Tensor | Array, window: Window, groups: int, lanes: int) -> bool:
    """Whether several whole groups share each vector of filters."""
    filters, channels = weights.shape[0] // groups, weights.shape[1]
    if not (isinstance(filters, int) and isinstance(channels, int)) or x.dtype != FLOAT32 or x.rank > 4:
        return False
    are_narrow = 0 < filters < lanes <= groups * filters and lanes % filters == 0 and channels in (1, filters)
    return are_narrow and window.kernel[-1] * channels <= MAX_TAPS_IN_ROW


def _depthwise(lowering: CpuLowering, x: Tensor, weights: Tensor | Array, window: Window, groups: int) -> Tensor:
    filters, channels = map(fix, weights.shape[:2])
    shape = [x.shape[0], filters, *window.output]
    if x.rank == 3:
        x = x.split([*x.shape[:2], 1, x.shape[2]])
        kernel, strides, dilations = ([1, *field] for field in (window.kernel, window.strides, window.dilations))
        window = Window(kernel, strides, dilations, [0, *window.pads_begin], [0, *window.pads_end], [1, *window.output])
    by_tap = arranged(lowering, weights, [filters, channels, *window.kernel], [2, 3, 1, 0])
    table = lowering.table(np.ascontiguousarray(by_tap, FLOAT32)) if isinstance(by_tap, np.ndarray) else by_tap
    source, order = lowering.stored(x, 1), channels_last(4)
    sums = lowering.allocate_sums(FLOAT32, [x.shape[0], *window.output, filters])
    body = assignment(sums, accumulator(sums))
    down, across = map(Taps, window.kernel, window.strides, window.dilations)
    source, table = source.transposed(order), lowering.dense(table)
    group = Group(channels, filters // groups)
    lowering.add(Depthwise(body, source, table, down, across, group, window.pads_begin, labels=x.labels))
    return sums.untransposed(order).split(shape)


def convolve(lowering: CpuLowering, x: Tensor, weights: Tensor | Array, window: Window, groups: int) -> Tensor:
    filters, lanes = weights.shape[0] // groups, lowering.target.lanes
    if _suits_depthwise(x, weights, window, groups, lanes):
        return _depthwise(lowering, x, weights, window, groups)
    if groups == 1 and isinstance(weights, np.ndarray) and (result := by_winograd(lowering, x, weights, window)):
        return result
    # Dot products have their lanes along the channels, so only whole vectors of those count.
    depth = product(window.kernel) * (weights.shape[1] // lanes * lanes)
    if suits_dot_products(lowering.target, depth, filters):
        return lowering.stored(_by_channel(lowering, x, weights, window, groups))
    tile = float_tile(lowering.target, x.dtype, filters)
    patches = patches_of(lowering, tile, x, window, groups, Tensor.filled(0, x.dtype))
    assert patches.view is not None
    if groups > 1 and is_static(filters, tile.columns) and isinstance(shift := patches.view.strides[0], int):
        # Taking the groups as the panels of one product shares the work on each row among them.
        tile, patches = replace(tile, shift=shift), patches.narrowed(0, 0, 1)
    return as_image(lowering, convolved(lowering, tile, patches, weights))


@lowers("Conv", fusible=False)
def conv(lowering: CpuLowering, node: Node) -> Tensor:
    x, weights = lowering.read(node.input(0)).widened(), weights_of(lowering, node)
    window = conv_window(x.shape, weights.shape, **node.attributes)
    groups = node.attributes["group"]
    method = by_planes if suits_planes(lowering, node, x, weights, window) else convolve
    return with_bias(lowering, node, method(lowering, x, weights, window, groups))


@lowers("ConvTranspose", fusible=False)
def conv_transpose(lowering: CpuLowering, node: Node) -> Tensor | None:
    return by_phases(lowering, node, convolve)
