"""The parts of lowering matrix products and convolutions that do not depend on the kernel."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.loops.lower.reductions import reduced
from onnxjit.compiler.loops.lowering import L, Lowering
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import is_static
from onnxjit.graph.dims import Dim, ceil_div, fix, maximum
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Node
from onnxjit.ops.convolution import transposed_window
from onnxjit.ops.window import Window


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


def dot_terms(lowering: Lowering, x: Tensor, y: Tensor) -> Tensor:
    """A matrix product as a lazy reduction."""
    shape = [*batch_shape(x, y), *x.shape[-2:], y.shape[-1]]
    left = lowering.broadcast(x.split([*x.shape, 1]), shape)
    right = lowering.broadcast(y.split([*y.shape[:-2], 1, *y.shape[-2:]]), shape)
    sums = reduced(lowering, left * right, "add", [len(shape) - 2])
    return sums.split([*shape[:-2], shape[-1]])


def dot_products(lowering: Lowering, x: Tensor, y: Tensor) -> Tensor:
    return lowering.stored(dot_terms(lowering, x, y))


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


class _Phases(NamedTuple):
    """Along one axis of a ConvTranspose: neighbouring remainders by the stride, whose outputs read the same inputs."""

    first: int
    # For each remainder, the kernel's taps that it meets, in the order of the inputs that they multiply.
    taps: list[list[int]]
    reach: int  # how far back the first of those inputs lies


def _phases(size: int, stride: int, dilation: int) -> Iterator[_Phases]:
    met: list[list[int]] = [[] for _ in range(stride)]
    for tap in reversed(range(size)):
        met[tap * dilation % stride].append(tap)
    first = 0
    for distances, alike in itertools.groupby(met, lambda taps: [tap * dilation // stride for tap in taps]):
        phases = _Phases(first, list(alike), max(distances, default=0))
        yield phases
        first += len(phases.taps)


def by_phases(
    lowering: L, node: Node, convolve: Callable[[L, Tensor, Tensor | Array, Window, int], Tensor]
) -> Tensor | None:
    """ConvTranspose. Outputs with one remainder by the stride meet one subset of the taps: a convolution each.

    Those that read the same inputs share a convolution. Filling the others out with zero taps would spread a NaN.
    """
    x, known, groups = (
        lowering.read(node.input(0)).widened(),
        lowering.constant(node.input(1)),
        node.attributes["group"],
    )
    # The convolutions pad the input with zeros, which an infinite weight would turn into NaN.
    if known is None or not known.size or not np.isfinite(known).all():
        return None
    window = transposed_window(x.shape, known.shape, **node.attributes)
    spatial, strides, batch, filters = x.rank - 2, window.strides, x.shape[0], known.shape[1]
    # Enough positions to reach the end of the output, before it is cropped.
    counts = [
        ceil_div(begin + size, stride)
        for begin, size, stride in zip(window.pads_begin, window.output, strides, strict=True)
    ]
    interleaved = [size for pair in zip(counts, strides, strict=True) for size in pair]
    order = [0, *range(3, 3 + 2 * spatial), 1, 2]
    spread = lowering.allocate(node.output.dtype, [batch, groups, filters, *interleaved], order)

    for phases in itertools.product(*map(_phases, window.kernel, strides, window.dilations)):
        part = spread
        for axis, (first, taps, _) in enumerate(phases):
            part = part.narrowed(4 + 2 * axis, first, len(taps))
        sums = Tensor.filled(0, x.dtype, part.shape)
        if all(along.taps[0] for along in phases):
            weights = _weights_by_phase(known, phases, groups)
            sums = convolve(lowering, x, weights, _window_of(phases, window, x.shape[2:], counts), groups)
            sums = sums.split([batch, groups, *(len(along.taps) for along in phases), filters, *counts])
            pairs = [axis for position in range(spatial) for axis in (3 + spatial + position, 2 + position)]
            sums = sums.transposed([0, 1, 2 + spatial, *pairs])
        if bias := node.optional(2):
            sums += lowering.read(bias).widened().split([groups, filters, *[1] * (2 * spatial)]).broadcast(sums.shape)
        lowering.assign(part, sums.rounded_to(node.output.dtype))

    result = spread.split(
        [batch, groups * filters, *(count * stride for count, stride in zip(counts, strides, strict=True))]
    )
    for axis, (begin, size) in enumerate(zip(window.pads_begin, window.output, strict=True), 2):
        result = result.narrowed(axis, begin, size)
    return result


def _window_of(phases: Sequence[_Phases], transposed: Window, sizes: Sequence[Dim], counts: list[Dim]) -> Window:
    kernel = [len(along.taps[0]) for along in phases]
    steps = zip(transposed.dilations, transposed.strides, strict=True)
    dilations = [dilation // math.gcd(dilation, stride) for dilation, stride in steps]
    ends = [maximum(count - size, 0) for count, size in zip(counts, sizes, strict=True)]
    return Window(kernel, [1] * len(phases), dilations, [along.reach for along in phases], ends, counts)


def _weights_by_phase(weights: Array, phases: Sequence[_Phases], groups: int) -> Array:
    """[channels, filters, *kernel] as [groups * phases * filters, channels of a group, *taps]."""
    chosen = weights.reshape(groups, -1, *weights.shape[1:])
    for axis, along in enumerate(phases):
        chosen = chosen.take(along.taps, 3 + 2 * axis)
    phase_axes, tap_axes = range(3, chosen.ndim, 2), range(4, chosen.ndim, 2)
    by_phase = chosen.transpose(0, *phase_axes, 2, 1, *tap_axes)
    return by_phase.reshape(-1, *by_phase.shape[-len(phases) - 1 :])
