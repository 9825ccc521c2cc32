"""Pools, and Col2Im, which undoes a window. Each is a reduction of a view."""

import math
from collections.abc import Sequence
from typing import Any

from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.lower.elementwise import is_computable
from onnxjit.compiler.loops.lower.movement import padded
from onnxjit.compiler.loops.lower.reductions import reduced, window_padding, windows
from onnxjit.compiler.loops.lowering import Lowering, lowers
from onnxjit.compiler.loops.tensor import Tensor, all_of, dense_strides
from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, ceil_div, product
from onnxjit.graph.ir import Node
from onnxjit.ops.convolution import column_window
from onnxjit.ops.pooling import counted_range, pool_window
from onnxjit.ops.window import Window

_MAX_TAPS_AT_ONCE = 16


def _spread(lowering: Lowering, x: Tensor, window: Window, fill: float) -> Tensor:
    return windows(padded(lowering, x, window_padding(x.shape[2:], window), Tensor.filled(fill, x.dtype)), window)


def _along(window: Window, axis: int, sizes: Sequence[Dim]) -> Window:
    """The part of a window that slides along one spatial axis of an image of these sizes."""

    def only(own: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        return [*others[:axis], own[axis], *others[axis + 1 :]]

    ones, zeros = [1] * len(sizes), [0] * len(sizes)
    kernel, strides, dilations = (only(own, ones) for own in (window.kernel, window.strides, window.dilations))
    begin, end = only(window.pads_begin, zeros), only(window.pads_end, zeros)
    return Window(kernel, strides, dilations, begin, end, only(window.output, sizes))


def pooled(lowering: Lowering, x: Tensor, combine: str, window: Window, fill: float) -> Tensor:
    """One axis at a time, if that saves taps, or if the first can write the border that the last would copy x for."""

    def slid(image: Tensor, over: Window) -> Tensor:
        spread = _spread(lowering, image, over, fill)
        return reduced(lowering, spread, combine, range(x.rank, spread.rank)).split(spread.shape[: x.rank])

    order = [axis - 2 for axis in x.order()]
    pairs = zip(window.extents, window.strides, window.output, strict=True)
    overlaps = any(extent > stride and not terms.is_static(count, 1) for extent, stride, count in pairs)
    is_last_padded = order[-1] >= 0 and not terms.is_static(window.pads_begin[order[-1]], 0)
    if not (is_last_padded or (overlaps and math.prod(window.kernel) > _MAX_TAPS_AT_ONCE)):
        return slid(x, window)
    for axis in order:
        if axis >= 0:
            x = slid(x, _along(window, axis, x.shape[2:]))
    return x


@lowers("MaxPool", fusible=False)
def max_pool(lowering: Lowering, node: Node) -> Tensor | list[Tensor]:
    x = lowering.stored(lowering.read(node.input(0)))
    lowest = -math.inf if dtypes.is_float(x.dtype) else dtypes.integer_range(x.dtype)[0]
    window = pool_window(x.shape, **node.attributes)
    maxima = lowering.stored(pooled(lowering, x, "max", window, lowest))
    if len(node.outputs) < 2 or node.outputs[1] not in lowering.uses:
        return maxima
    positions = _positions_of_maxima(lowering, _spread(lowering, x, window, lowest), maxima, window, x.shape[2:])
    if node.attributes["storage_order"]:
        positions = _column_major(lowering.stored(positions), x.shape[2:])
    area = product(x.shape[2:])
    planes = Tensor.counting(maxima.shape, 0, 0, x.shape[1] * area) + Tensor.counting(maxima.shape, 1, 0, area)
    return [maxima, lowering.stored((positions < positions.size_like(area)).select(planes + positions, -1))]


def _positions_of_maxima(
    lowering: Lowering, spread: Tensor, maxima: Tensor, window: Window, sizes: Sequence[Dim]
) -> Tensor:
    """Where in its image the first greatest element of each window lies, or the image's area if it has none."""
    is_best = spread.equals(maxima.split([*maxima.shape, *[1] * len(sizes)]).broadcast(spread.shape))
    if dtypes.is_float(spread.dtype):
        is_best |= spread.apply("is_nan", dtype=dtypes.BOOL)
    places, padding = Tensor.filled(0, dtypes.INT64, spread.shape), window_padding(sizes, window)[2:]
    for axis, (size, stride) in enumerate(zip(sizes, dense_strides(sizes), strict=True)):
        at = Tensor.counting(spread.shape, 2 + axis, -window.pads_begin[axis], window.strides[axis])
        at += Tensor.counting(spread.shape, maxima.rank + axis, 0, window.dilations[axis])
        if not all(terms.is_static(amount, 0) for amount in padding[axis]):
            is_best &= (at >= 0) & (at < at.size_like(size))
        places += at * at.size_like(stride)
    candidates = is_best.select(places, places.size_like(product(sizes)))
    return reduced(lowering, candidates, "min", range(maxima.rank, spread.rank)).split(maxima.shape)


def _column_major(positions: Tensor, sizes: Sequence[Dim]) -> Tensor:
    """Those beyond the image stay."""
    result = Tensor.filled(0, dtypes.INT64, positions.shape)
    for axis, (size, stride) in enumerate(zip(sizes, dense_strides(sizes), strict=True)):
        coordinate = (positions / positions.size_like(stride)).apply("remainder", positions.size_like(size))
        result += coordinate * positions.size_like(product(sizes[:axis]))
    return (positions < positions.size_like(product(sizes))).select(result, positions)


@lowers("LpPool", fusible=False)
def lp_pool(lowering: Lowering, node: Node) -> Tensor:
    x, p = lowering.read(node.input(0)), node.attributes["p"]
    magnitudes = x.widened().apply("abs")
    powers = magnitudes if p == 1 else magnitudes * magnitudes if p == 2 else magnitudes.apply("pow", p)
    sums = pooled(lowering, lowering.stored(powers), "add", pool_window(x.shape, **node.attributes), 0)
    roots = sums if p == 1 else sums.apply("sqrt") if p == 2 else sums.apply("pow", 1 / p)
    return lowering.stored(roots.rounded_to(x.dtype))


@lowers("AveragePool", fusible=False)
def average_pool(lowering: Lowering, node: Node) -> Tensor:
    x = lowering.stored(lowering.read(node.input(0)))
    window = pool_window(x.shape, **node.attributes)
    return averaged(lowering, node, pooled(lowering, x.widened(), "add", window, 0), window)


def averaged(lowering: Lowering, node: Node, sums: Tensor, window: Window) -> Tensor:
    """An AveragePool's result, from the sums of its windows."""
    x = node.input(0)
    counts = Tensor.filled(1, dtypes.INT64, window.output)
    if all(terms.is_static(amount, 0) for pair in window_padding(x.shape[2:], window) for amount in pair):
        return lowering.stored((sums / math.prod(window.kernel)).rounded_to(x.dtype))
    for spatial, size in enumerate(x.shape[2:]):
        # The taps of this axis that lie between `low` and `high`.
        begin, dilation = window.pads_begin[spatial], window.dilations[spatial]
        low, high = counted_range(window, spatial, size, node.attributes["count_include_pad"])
        start = Tensor.counting(counts.shape, spatial, -begin, window.strides[spatial])
        before_low, before_high = (
            ((start.size_like(limit) - start).apply("max", 0) + (dilation - 1)) / dilation for limit in (low, high)
        )
        counts *= before_high.apply("min", window.kernel[spatial]) - before_low
    divisors = lowering.broadcast(counts.apply("max", 1).to(sums.dtype), sums.shape)
    return lowering.stored((sums / divisors).rounded_to(x.dtype))


@lowers("Col2Im", fusible=False)
def overlap_add(lowering: Lowering, node: Node) -> Tensor | None:
    """Along each axis, position `block * stride + phase` sums the taps of that phase in the blocks that reach it."""
    x, image = lowering.stored(lowering.read(node.input(0)).widened()), node.output.shape[2:]
    window = column_window(x.shape, image, node.input(2).ints(), **node.attributes)
    axes = list(zip(window.kernel, window.strides, window.dilations, window.output, strict=True))
    if not is_computable(x) or x.dtype == dtypes.BOOL or any(s > 1 and d > 1 for _, s, d, _ in axes):
        return None
    rank, shape = len(image), list(node.output.shape[:2])
    x = x.split([*shape, *window.kernel, *window.output])
    # The axes are the batch, the channels, a block and a phase for each spatial axis, and then how far back each looks.
    moves: list[list[tuple[int, Dim]]] = [[(0, 1)], [(1, 1)]]
    for axis, (size, begin, stride) in enumerate(zip(image, window.pads_begin, window.strides, strict=True)):
        shape += [ceil_div(begin + size, stride), stride]
        moves += [[(2 + rank + axis, 1)], [(2 + axis, 1)]]
    for axis, (taps, stride, dilation, _) in enumerate(axes):
        shape.append(ceil_div(taps, stride))
        moves.append([(2 + axis, stride), (2 + rank + axis, -dilation)])
    conditions = []
    for axis, (taps, stride, dilation, blocks) in enumerate(axes):
        back = 2 + 2 * rank + axis
        block = Tensor.counting(shape, 2 + 2 * axis) - Tensor.counting(shape, back, 0, dilation)
        conditions += [block >= 0, block < block.size_like(blocks)]
        if taps % stride:
            conditions.append(Tensor.counting(shape, back, 0, stride) + Tensor.counting(shape, 3 + 2 * axis) < taps)
    spread = x.reindexed(shape, moves).masked(all_of(conditions))
    sums = reduced(lowering, spread, "add", range(2 + 2 * rank, spread.rank)).split(shape[:-rank])
    whole = [blocks * stride for blocks, stride in zip(shape[2:-rank:2], window.strides, strict=True)]
    result = lowering.dense(sums).split([*shape[:2], *whole])
    for axis, (begin, size) in enumerate(zip(window.pads_begin, image, strict=True), 2):
        result = result.narrowed(axis, begin, size)
    return result.rounded_to(node.output.dtype)
