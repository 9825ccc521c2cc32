"""Scatters: a copy of the data, which is then updated in place."""

from collections.abc import Mapping

from onnxjit.compiler.cpu.kernels.scatter import Scatter
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.lower.elementwise import is_computable
from onnxjit.compiler.loops.lower.indexing import checked_positions
from onnxjit.compiler.loops.tensor import Moves, Tensor, dense_strides
from onnxjit.compiler.loops.terms import Load
from onnxjit.graph.dims import fix_structure
from onnxjit.graph.dtypes import BOOL, INT64
from onnxjit.graph.ir import Node
from onnxjit.ops.common import axis_index

_ON_BOOLEANS = {"add": "max", "mul": "min"}


@lowers("ScatterElements", fusible=False)
def scatter_elements(lowering: CpuLowering, node: Node) -> Tensor | None:
    rank = node.output.rank
    axis = axis_index(node.attributes["axis"], rank)
    moves = [[] if other == axis else [(other, 1)] for other in range(rank)]
    return _scattered(lowering, node, {axis: _operand(lowering, node, 1)}, moves, range(axis, axis + 1))


@lowers("ScatterND", fusible=False)
def scatter_nd(lowering: CpuLowering, node: Node) -> Tensor | None:
    indices = _operand(lowering, node, 1)
    depth, listed = fix_structure(indices.shape[-1]), indices.rank - 1
    trailing = range(depth, node.output.rank)
    column = [*indices.shape[:-1], *[1] * len(trailing)]
    coordinates = {axis: indices.narrowed(listed, axis, 1).split(column) for axis in range(depth)}
    moves: Moves = [*[[]] * listed, *([(axis, 1)] for axis in trailing)]
    return _scattered(lowering, node, coordinates, moves, range(listed))


@lowers("MaxUnpool", fusible=False)
def max_unpool(lowering: CpuLowering, node: Node) -> Tensor:
    x, indices = (_operand(lowering, node, position) for position in range(2))
    result = lowering.allocate(x.dtype, [node.output.size])
    lowering.assign(result, Tensor.filled(0, x.dtype, result.shape))
    is_outside = (indices < 0) | (indices >= indices.size_like(result.size))
    shifts = indices.checked(is_outside, lowering.failure(node, "an index is outside the result: {}"), indices)
    targets = result.reindexed(x.shape, [[]] * x.rank)
    lowering.add(Scatter(targets, shifts, x, range(x.rank), None, labels=x.labels | indices.labels))
    return result.split(node.output.shape)


def _operand(lowering: CpuLowering, node: Node, position: int) -> Tensor:
    return lowering.without_reductions(lowering.read(node.input(position)), lambda _: True)


def _apart_from(lowering: CpuLowering, updates: Tensor, x: Tensor) -> Tensor:
    if x.view is None or all(load.buffer is not x.view.buffer for load in updates.term.find(Load)):
        return updates
    copy = lowering.allocate(updates.dtype, updates.shape)
    lowering.assign(copy, updates)
    return copy


def _scattered(
    lowering: CpuLowering, node: Node, indices: Mapping[int, Tensor], moves: Moves, ordered: range
) -> Tensor | None:
    """`indices` place the updates along some axes of the data, and `moves` along the rest."""
    x, updates = lowering.read(node.input(0)), _operand(lowering, node, 2)
    combine = None if node.attributes["reduction"] == "none" else node.attributes["reduction"]
    if combine is not None:
        if combine == "mean" or not is_computable(x):
            return None
        combine = _ON_BOOLEANS.get(combine, combine) if x.dtype == BOOL else combine
    # If nothing reads the data after this copy, the plan may update it in place instead.
    updates = _apart_from(lowering, updates, x)
    result = lowering.allocate(x.dtype, x.shape)
    lowering.assign(result, x)
    shifts, strides = Tensor.filled(0, INT64, updates.shape), dense_strides(x.shape)
    for axis, listed in indices.items():
        positions = checked_positions(lowering, node, listed, x.shape[axis]).broadcast(updates.shape)
        shifts += positions * positions.size_like(strides[axis])
    targets = result.reindexed(updates.shape, moves)
    lowering.add(Scatter(targets, shifts, updates, ordered, combine, labels=shifts.labels | updates.labels))
    return result
