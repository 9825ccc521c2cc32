"""Choosing to convolve an image as it lies, with its channels as separate planes."""

from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.cpu.kernels.depthwise import Taps
from onnxjit.compiler.cpu.kernels.line_tiles import CHUNK
from onnxjit.compiler.cpu.kernels.planar import PlanarConvolution
from onnxjit.compiler.cpu.lower.products import is_cheap_along, unpacked
from onnxjit.compiler.cpu.lower.winograd import winograd_axes
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.heuristics import size_hint
from onnxjit.compiler.loops.jobs import accumulator, assignment
from onnxjit.compiler.loops.lower.movement import lazily_padded
from onnxjit.compiler.loops.lower.pooling import average_pool, averaged
from onnxjit.compiler.loops.lower.reductions import window_padding
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import is_static
from onnxjit.graph.dims import Dim, is_divided, product, same
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Node, Value
from onnxjit.graph.operator import OPERATORS
from onnxjit.ops.pooling import pool_window
from onnxjit.ops.window import Window

_MAX_RANK = 5
_LEAST_PIXELS = 64
# Each remainder by the stride is a plane to copy.
_MAX_PHASES = 16
_LOOK_AHEAD = 16
# A wider pool is quicker one axis at a time.
_MAX_POOL_SIDE = 5


def _is_planar(x: Tensor) -> bool:
    return x.order()[-1] == x.rank - 1 and x.rank - 1 in x.long_axes and x.rank <= _MAX_RANK


def suits_planes(lowering: CpuLowering, node: Node, x: Tensor, weights: Tensor | Array, window: Window) -> bool:
    """Channels last is quicker, unless there are too few to fill a vector, or it would cost a transpose each way."""
    filters, channels, pixels = weights.shape[0], weights.shape[1], product(window.output)
    if not _is_planar(x) or not isinstance(filters, int) or not isinstance(channels, int):
        return False
    # A model that streams divides its input down to a frame or two.
    if size_hint(pixels) < _LEAST_PIXELS or (is_divided(pixels) and pixels < 4) or not filters * channels:
        return False
    if not lowering.allows("planar") or product(window.strides[-2:]) > _MAX_PHASES:
        return False
    if filters < lowering.target.lanes:
        return True
    groups = node.attributes["group"]
    # With the channels along the lanes, the taps of a large depthwise filter share their loads.
    if groups == filters and product(window.kernel[-2:]) > CHUNK:
        return False
    if groups == 1 and isinstance(weights, np.ndarray) and winograd_axes(lowering, x, weights, window):
        return False
    return _leaves_as_it_is(lowering, node.output)


def _leaves_as_it_is(lowering: CpuLowering, value: Value) -> bool:
    """Whether only a few elementwise operators and reshapes lie between this value and the graph's outputs."""
    waiting = [value]
    for _ in range(_LOOK_AHEAD):
        for reader in filter(None, lowering.uses.get(waiting.pop(), ())):
            if not (OPERATORS[reader.op].elementwise or reader.op in ("Reshape", "Slice")):
                return False
            waiting += reader.outputs
        if not waiting:
            return True
    return False


def by_planes(lowering: CpuLowering, x: Tensor, weights: Tensor | Array, window: Window, groups: Dim) -> Tensor:
    """As [batch, filters, *output]."""
    batch, channels = x.shape[0], weights.shape[1]
    filters = 1 if same(weights.shape[0], groups) else weights.shape[0] // groups
    shape = [batch, groups * filters, *window.output]
    table = lowering.table(np.ascontiguousarray(weights, x.dtype)) if isinstance(weights, np.ndarray) else weights
    table = lowering.stored(lowering.reshaped(table, [groups, filters, product(weights.shape[1:])]))
    x = x if is_cheap_along(x, x.rank - 1) else lowering.stored(x, x.rank - 1)
    padding = window_padding(x.shape[2:], window)
    is_pointwise = {*window.kernel, *window.strides} == {1} and all(is_static(n, 0) for ends in padding for n in ends)
    if is_pointwise and (flat := x.reshaped([batch, groups, channels, product(x.shape[2:])])):
        return unpacked(lowering, table.split([1, *table.shape]), flat).split(shape)

    # Every image is taken as a volume.
    added = [1] * (_MAX_RANK - x.rank)
    through, down, across = map(Taps, added + window.kernel, added + window.strides, added + window.dilations)
    before, above, left = [(0, 0)] * len(added) + padding[2:]
    volume = x.split([batch, groups, channels, *added, *x.shape[2:]])
    volume = lazily_padded(lowering, volume, [*[(0, 0)] * 3, before, (0, 0), (0, 0)], Tensor.filled(0, x.dtype))
    slabs, height, width = added + window.output
    moves = [[(0, 1)], [(1, 1)], [(3, through.stride)], [(2, 1)], [(3, through.dilation)], [(4, 1)], [(5, 1)]]
    source = volume.reindexed([batch, groups, slabs, channels, through.length, *volume.shape[-2:]], moves)
    sums = lowering.allocate_sums(x.dtype, [batch, groups, filters, slabs, height, width])
    body = assignment(sums, accumulator(sums))
    lowering.add(PlanarConvolution(body, source, table, down, across, [above[0], left[0]], labels=x.labels))
    return sums.split(shape)


@lowers("AveragePool", fusible=False)
def padded_average_pool(lowering: CpuLowering, node: Node) -> Tensor | Sequence[Tensor] | None:
    """A small window over padded planes is a filter of ones, which needs no padded copy of the image."""
    x = lowering.read(node.input(0)).widened()
    window, channels = pool_window(x.shape, **node.attributes), x.shape[1]
    is_small = 1 < min(window.kernel) <= max(window.kernel) <= _MAX_POOL_SIDE and set(window.strides) == {1}
    is_padded = not is_static(window.pads_begin[-1], 0)
    if not (lowering.allows("planar") and _is_planar(x) and x.rank == 4 and is_small and is_padded):
        return average_pool(lowering, node)
    ones = lowering.table(np.ones(window.kernel, x.dtype)).broadcast([channels, 1, *window.kernel])
    return averaged(lowering, node, by_planes(lowering, x, ones, window, channels), window)
