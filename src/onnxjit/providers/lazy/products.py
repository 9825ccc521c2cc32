"""The parts of lowering matrix products and convolutions that do not depend on the kernel."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxjit.graph.dims import Dim, ceil_div, fix, maximum
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Node
from onnxjit.ops.convolution import transposed_window
from onnxjit.ops.window import Window
from onnxjit.providers.lazy.lower.reductions import reduced
from onnxjit.providers.lazy.lowering import L, Lowering
from onnxjit.providers.lazy.tensor import Tensor
from onnxjit.providers.lazy.terms import is_static


def arranged(
    lowering: Lowering, weights: Tensor | Array, shape: Sequence[Dim], order: Sequence[int] | None = None
) -> Tensor | Array:
    """Reshape and then transpose, now if the weights are known and otherwise at run time."""
    if isinstance(weights, np.ndarray):
        return weights.reshape([*map(fix, shape)]).transpose(order or range(len(shape)))
    return lowering.reshaped(weights, shape).transposed(order or range(len(shape)))


def as_matrices(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """With vectors made matrices, and one rank."""
    y = y.split([*y.shape, 1]) if y.rank == 1 else y
    rank = max(x.rank, y.rank)
    return x.split([*[1] * (rank - x.rank), *x.shape]), y.split([*[1] * (rank - y.rank), *y.shape])


def batch_shape(x: Tensor, y: Tensor) -> list[Dim]:
    return [b if is_static(a, 1) else a for a, b in zip(x.shape[:-2], y.shape[:-2], strict=True)]


def dot_products(lowering: Lowering, x: Tensor, y: Tensor) -> Tensor:
    shape = [*batch_shape(x, y), *x.shape[-2:], y.shape[-1]]
    left = lowering.broadcast(x.split([*x.shape, 1]), shape)
    right = lowering.broadcast(y.split([*y.shape[:-2], 1, *y.shape[-2:]]), shape)
    sums = reduced(lowering, left * right, "add", [len(shape) - 2])
    return lowering.stored(sums.split([*shape[:-2], shape[-1]]))


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _per_channel(lowering: Lowering, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    return lowering.broadcast(x.split([*x.shape, *[1] * (len(shape) - 2)]), shape)


def with_bias(lowering: Lowering, node: Node, sums: Tensor) -> Tensor:
    if bias := node.optional(2):
        sums += _per_channel(lowering, lowering.read(bias).widened(), sums.shape)
    return sums.rounded_to(node.output.dtype)


def weights_of(lowering: Lowering, node: Node) -> Tensor | Array:
    known = lowering.constant(node.input(1))
    return lowering.read(node.input(1)).widened() if known is None else known


def as_image(lowering: Lowering, sums: Tensor) -> Tensor:
    """[groups, batch, *output, filters of a group] as [batch, filters, *output]."""
    groups, batch, *output, filters = sums.shape
    return lowering.reshaped(
        sums.transposed([1, 0, sums.rank - 1, *range(2, sums.rank - 1)]), [batch, groups * filters, *output]
    )


def by_phases(
    lowering: L, node: Node, convolve: Callable[[L, Tensor, Tensor | Array, Window, int], Tensor]
) -> Tensor | None:
    """ConvTranspose. Outputs with one remainder by the stride meet one subset of the taps: a convolution each."""
    x, known, groups = (
        lowering.read(node.input(0)).widened(),
        lowering.constant(node.input(1)),
        node.attributes["group"],
    )
    if known is None or not known.size:
        return None
    window = transposed_window(x.shape, known.shape, **node.attributes)
    spatial, strides = x.rank - 2, window.strides
    by_phase = _weights_by_phase(known, window, groups)
    taps = list(by_phase.shape[-spatial:])
    # Enough positions to reach the end of the output, before it is cropped.
    counts = [
        ceil_div(begin + size, stride)
        for begin, size, stride in zip(window.pads_begin, window.output, strides, strict=True)
    ]
    ends = [maximum(count - size, 0) for count, size in zip(counts, x.shape[2:], strict=True)]
    inner = Window(taps, [1] * spatial, [1] * spatial, [count - 1 for count in taps], ends, counts)

    batch, filters = x.shape[0], known.shape[1]
    sums = convolve(lowering, x, by_phase.reshape(-1, *by_phase.shape[-spatial - 1 :]), inner, groups)
    sums = sums.split([batch, groups, *strides, filters, *counts])
    interleaved = [axis for position in range(spatial) for axis in (3 + spatial + position, 2 + position)]
    spread = sums.transposed([0, 1, 2 + spatial, *interleaved])
    if bias := node.optional(2):
        spread += lowering.read(bias).widened().split([groups, filters, *[1] * (2 * spatial)]).broadcast(spread.shape)
    spread = lowering.dense(spread.rounded_to(node.output.dtype), [0, *range(3, spread.rank), 1, 2])
    result = spread.split(
        [batch, groups * filters, *(count * stride for count, stride in zip(counts, strides, strict=True))]
    )
    for axis, (begin, size) in enumerate(zip(window.pads_begin, window.output, strict=True), 2):
        result = result.narrowed(axis, begin, size)
    return result


def _weights_by_phase(weights: Array, window: Window, groups: int) -> Array:
    """[channels, filters, *kernel] as [groups, *phases, filters, channels of a group, *taps]."""
    channels, filters = weights.shape[:2]
    spatial = weights.ndim - 2
    taps = [math.ceil(extent / stride) for extent, stride in zip(window.extents, window.strides, strict=True)]
    dilated = np.zeros([channels, filters, *np.multiply(taps, window.strides)], weights.dtype)
    dilated[:, :, *(slice(0, extent, step) for extent, step in zip(window.extents, window.dilations, strict=True))] = (
        weights
    )
    split = dilated.reshape(groups, channels // groups, filters, *np.ravel([taps, window.strides], "F"))
    tap_axes = range(3, 3 + 2 * spatial, 2)
    return np.flip(split, tuple(tap_axes)).transpose(0, *(axis + 1 for axis in tap_axes), 2, 1, *tap_axes)
