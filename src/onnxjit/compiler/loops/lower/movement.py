"""Views, padding, joining and counting."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.lowering import Lowering, lowers
from onnxjit.compiler.loops.tensor import Tensor, all_of, dominant, unmatched_sizes
from onnxjit.compiler.loops.terms import Apply, Check, Constant, Reduce, is_static
from onnxjit.graph import dtypes
from onnxjit.graph.builder import DIMS
from onnxjit.graph.dims import Dim
from onnxjit.graph.ir import Node
from onnxjit.ops.common import axis_index, zero
from onnxjit.ops.creation import progression
from onnxjit.ops.pad import may_crop, pad_amounts
from onnxjit.ops.shapes import permutation
from onnxjit.ops.slicing import slice_ranges

Padding = Sequence[tuple[Dim, Dim]]


@lowers("Reshape")
def reshape(lowering: Lowering, node: Node) -> Tensor:
    x, shape = lowering.read(node.input(0)), node.output.shape
    before, after = unmatched_sizes(x.shape, shape)
    # With an empty leading axis, the others may change size freely. This comparison guards against that.
    return lowering.reshaped(x, shape) if before == after else Tensor.filled(0, x.dtype, shape)


@lowers("Transpose")
def transpose(lowering: Lowering, node: Node) -> Tensor:
    return lowering.read(node.input(0)).transposed(permutation(node.output.rank, node.attributes["perm"]))


@lowers("Expand")
def expand(lowering: Lowering, node: Node) -> Tensor:
    return lowering.broadcast(lowering.read(node.input(0)), node.output.shape)


@lowers("Slice")
def slice_(lowering: Lowering, node: Node) -> Tensor:
    x = lowering.read(node.input(0))
    ranges = slice_ranges(x.shape, node.input(1), node.input(2), node.optional(3), node.optional(4))
    moves = [[(axis, step)] for axis, (_, step, _) in enumerate(ranges)]
    return replace(
        x.reindexed(node.output.shape, moves, [start for start, _, _ in ranges]), stride_hints=x.stride_hints
    )


@lowers(DIMS)
def dims(lowering: Lowering, node: Node) -> Tensor:
    first, *rest = node.attributes["values"].flat
    position = Tensor.counting([1 + len(rest)], 0)
    result = position.size_like(first)
    for index, dim in enumerate(rest, 1):
        result = position.equals(index).select(position.size_like(dim), result)
    return result.to(node.output.dtype).split(node.output.shape)


@lowers("Range")
def range_(lowering: Lowering, node: Node) -> Tensor:
    start, step, _ = progression(*node.reads())
    shape, dtype = node.output.shape, node.output.dtype
    if isinstance(start, float) or isinstance(step, float):
        assert dtypes.is_float(dtype) and isinstance(start, float) and isinstance(step, float)
        return Tensor.counting(shape, 0).to(dtype) * step + start
    return Tensor.counting(shape, 0, start, step).to(dtype)


@lowers("Concat", fusible=False)
def concat(lowering: Lowering, node: Node) -> Tensor:
    parts = [lowering.read(value) for value in node.reads()]
    axis = axis_index(node.attributes["axis"], node.output.rank)
    # A part that is one long on this axis says nothing of where the axis belongs.
    model = replace(dominant(parts), shape=node.output.shape)
    result = lowering.allocate(node.output.dtype, node.output.shape, model.order())
    start: Dim = 0
    for part in parts:
        lowering.assign(result.narrowed(axis, start, part.shape[axis]), part)
        start += part.shape[axis]
    return result


def _padded_shape(x: Tensor, padding: Padding) -> list[Dim]:
    return [size + before + after for size, (before, after) in zip(x.shape, padding, strict=True)]


def _padded_axes(padding: Padding) -> list[int]:
    return [axis for axis, amounts in enumerate(padding) if not all(is_static(amount, 0) for amount in amounts)]


def padded_copy(
    lowering: Lowering, x: Tensor, padding: Padding, fill: Tensor, order: Sequence[int], *, slack: int = 0
) -> Tensor:
    """Write x and a border into one buffer. Writing x can then join the job that computes it."""
    result = inside = lowering.allocate(x.dtype, _padded_shape(x, padding), order, slack=slack)
    for axis in _padded_axes(padding):
        before, after = padding[axis]
        for border in (inside.narrowed(axis, 0, before), inside.narrowed(axis, before + x.shape[axis], after)):
            lowering.assign(border, fill.broadcast(border.shape))
        inside = inside.narrowed(axis, before, x.shape[axis])
    lowering.assign(inside, x)
    return result


def padded(lowering: Lowering, x: Tensor, padding: Padding, fill: Tensor) -> Tensor:
    """Lazily, unless the border cuts through vectors."""
    axes = _padded_axes(padding)
    if not axes:
        return x
    shape = _padded_shape(x, padding)
    order = replace(x, shape=tuple(shape)).order()
    if [axis for axis in order if axis in axes or not is_static(shape[axis], 1)][-1] in axes:
        return padded_copy(lowering, x, padding, fill, order)
    return lazily_padded(lowering, x, padding, fill)


def lazily_padded(lowering: Lowering, x: Tensor, padding: Padding, fill: Tensor) -> Tensor:
    axes, shape = _padded_axes(padding), _padded_shape(x, padding)
    if not axes:
        return x
    divides = any(term.function in ("div", "remainder") for term in x.term.find(Apply))
    if divides or any(isinstance(term, (Reduce, Check)) for term in x.term.walk()):
        x = lowering.stored(x)  # these could fail, or be slow, on what the border makes up
    positions = [Tensor.counting(shape, axis, -padding[axis][0]) for axis in axes]
    is_inside = all_of((at >= 0) & (at < at.size_like(x.shape[axis])) for axis, at in zip(axes, positions, strict=True))
    shifted = x.reindexed(shape, [[(axis, 1)] for axis in range(x.rank)], [-before for before, _ in padding])
    shifted = replace(shifted, stride_hints=x.stride_hints).masked(is_inside)
    if terms.is_plain_load(x.term) and fill.term is Constant(0, fill.term.dtype):
        return shifted
    return is_inside.select(shifted, fill.broadcast(shape))


@lowers("Pad")
def pad(lowering: Lowering, node: Node) -> Tensor:
    x, mode = lowering.read(node.input(0)), node.attributes["mode"]
    padding = pad_amounts(x.rank, node.input(1), node.optional(3))
    if mode == "constant":
        value = node.optional(2)
        fill = lowering.table(zero(x.dtype)) if value is None else lowering.read(value).split([])
        if any(may_crop(amount) for amounts in padding for amount in amounts):
            return lazily_padded(lowering, x, padding, fill)
        return padded(lowering, x, padding, fill)
    x, shape, axes = lowering.stored(x), list(node.output.shape), _padded_axes(padding)
    order = replace(x, shape=tuple(shape)).order()
    last = [axis for axis in order if axis in axes or not is_static(shape[axis], 1)][-1]
    starts = {axis: -padding[axis][0] for axis in axes}
    if last not in axes:
        return _repeated(lowering, x, shape, starts, mode)
    # Along the axis that vectors run along, only the borders are looked up.
    result, (before, after), size = lowering.allocate(x.dtype, shape, order), padding[last], x.shape[last]
    outer = {axis: start for axis, start in starts.items() if axis != last}
    for start, count, moved in ((0, size, outer), (-before, before, starts), (size, after, starts | {last: size})):
        part = result.narrowed(last, before + start, count)
        lowering.assign(part, _repeated(lowering, x, part.shape, moved, mode))
    return result


def _repeated(lowering: Lowering, x: Tensor, shape: Sequence[Dim], starts: Mapping[int, Dim], mode: str) -> Tensor:
    """A part of the tensor that x is repeated into. Along some axes it starts elsewhere than x does."""
    if not starts:
        return x
    positions = {}
    for axis, start in starts.items():
        sources = _source(Tensor.counting([shape[axis]], 0, start), x.shape[axis], mode)
        positions[axis] = lowering.broadcast(sources.split([shape[axis], *[1] * (x.rank - axis - 1)]), shape)
    looked_up = x.looked_up(positions, [[] if axis in starts else [(axis, 1)] for axis in range(x.rank)])
    return replace(looked_up, stride_hints=x.stride_hints)


def _source(position: Tensor, size: Dim, mode: str) -> Tensor:
    """Which element a position outside an axis repeats."""
    last = position.size_like(size - 1)
    if mode == "edge":
        return position.apply("max", 0).apply("min", last)
    period = position.size_like(size if mode == "wrap" else 2 * size - 2).apply("max", 1)
    if mode == "wrap":
        return (position.apply("remainder", period) + period).apply("remainder", period)
    folded = position.apply("abs").apply("remainder", period)
    return folded.apply("min", period - folded)
