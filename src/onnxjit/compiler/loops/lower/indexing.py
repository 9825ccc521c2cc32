"""Gathers. Each is a load at a computed position, and so fuses with whatever follows."""

import functools
from dataclasses import replace

from onnxjit.compiler.loops.heuristics import size_hint
from onnxjit.compiler.loops.lowering import Lowering, lowers
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, fix_structure, provably_at_most, same_shape
from onnxjit.graph.dtypes import INT64
from onnxjit.graph.ir import Node
from onnxjit.ops.common import axis_index


def checked_positions(lowering: Lowering, node: Node, indices: Tensor, size: Dim) -> Tensor:
    """Indices into an axis, counted from its front. One that is out of range fails the run."""
    indices = indices.to(INT64)
    limit = indices.size_like(size)
    positions = (indices < 0).select(indices + limit, indices)
    is_outside = (positions < 0) | (positions >= limit)
    failure = lowering.failure(node, "the index {} is out of range")
    return positions.checked(is_outside, failure, indices)


@lowers("Gather")
def gather(lowering: Lowering, node: Node) -> Tensor:
    x, indices = lowering.read(node.input(0)), lowering.read(node.input(1))
    axis = axis_index(node.attributes["axis"], x.rank)
    size = x.shape[axis]
    if indices.number is not None and not indices.long_axes:
        position = indices.number + size * (indices.number < 0)
        if provably_at_most(0, position) and provably_at_most(position + 1, size):
            return x.narrowed(axis, position, 1).split(node.output.shape)
    positions = checked_positions(lowering, node, indices, size)
    x = lowering.stored(x)
    if _is_last(x, axis) and axis < x.long_axes[-1] and size_hint(indices.size) >= size_hint(size):
        # Whole rows are read, and often, so it pays to make them contiguous.
        x = lowering.derived(x, "rows", functools.partial(lowering.stored, x, x.long_axes[-1]))
    # Where the lanes run along the gathered axis, looking a position up is cheaper than working it out each time.
    if _is_last(x, axis) and len(x.long_axes) > 1:
        positions = lowering.stored(positions)
    return x.gathered(axis, positions)


def _is_last(x: Tensor, axis: int) -> bool:
    """Whether this is the innermost axis in memory."""
    return [other for other in x.order() if other in x.long_axes][-1:] == [axis]


@lowers("GatherElements")
def gather_elements(lowering: Lowering, node: Node) -> Tensor:
    x = lowering.stored(lowering.read(node.input(0)))
    axis = axis_index(node.attributes["axis"], x.rank)
    positions = checked_positions(lowering, node, lowering.read(node.input(1)), x.shape[axis])
    varying = [size if other in positions.term.axes else 1 for other, size in enumerate(positions.shape)]
    if _is_last(x, axis) and not same_shape(varying, positions.shape):
        compact = positions.reindexed(varying, [[(other, 1)] for other in range(x.rank)])
        positions = lowering.stored(compact).broadcast(positions.shape)
    return _looked_up_along(x, axis, positions)


def _looked_up_along(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    return x.looked_up({axis: positions}, [[] if other == axis else [(other, 1)] for other in range(x.rank)])


@lowers("ReverseSequence")
def reverse_sequence(lowering: Lowering, node: Node) -> Tensor:
    x, lengths = lowering.stored(lowering.read(node.input(0))), lowering.read(node.input(1)).to(INT64)
    time = node.attributes["time_axis"]
    is_outside = (lengths < 0) | (lengths.size_like(x.shape[time]) < lengths)
    lengths = lengths.checked(is_outside, lowering.failure(node, "the length {} is out of range"), lengths)
    ends = lengths.split([*lengths.shape, *[1] * (x.rank - 2 + time)]).broadcast(x.shape)
    steps = Tensor.counting(x.shape, time)
    sources = (steps < ends).select(ends - steps - 1, steps)
    return replace(_looked_up_along(x, time, sources), stride_hints=x.stride_hints)


@lowers("GatherND")
def gather_nd(lowering: Lowering, node: Node) -> Tensor:
    x, indices = lowering.stored(lowering.read(node.input(0))), lowering.stored(lowering.read(node.input(1)))
    batch, depth, listed = node.attributes["batch_dims"], fix_structure(indices.shape[-1]), indices.rank - 1
    trailing = range(batch + depth, x.rank)
    positions = {}
    for part in range(depth):
        coordinate = indices.narrowed(listed, part, 1).split([*indices.shape[:-1], *[1] * len(trailing)])
        positions[batch + part] = checked_positions(lowering, node, coordinate, x.shape[batch + part]).broadcast(
            node.output.shape
        )
    moves = [[(axis, 1)] if axis < batch else [] for axis in range(listed)] + [[(axis, 1)] for axis in trailing]
    return x.looked_up(positions, moves)
