"""Checks and shape arithmetic that many operators share. They take arrays and values alike."""

from collections.abc import Iterable, Sequence

from onnxjit.graph.dims import Dim, Shape, fix, present, same
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import require


def axis_index(axis: Dim, rank: int) -> int:
    """An axis counted from the front."""
    axis = fix(axis)
    require(-rank <= axis < rank, f"the axis {axis} is out of range for rank {rank}")
    return axis % rank


def axis_indices(axes: Iterable[Dim], rank: int) -> list[int]:
    indices = [axis_index(axis, rank) for axis in axes]
    require(len(set(indices)) == len(indices), f"the axes {indices} name one axis twice")
    return indices


def common_dtype(*operands: Array | Value | None) -> DType:
    types = {operand.dtype for operand in operands if operand is not None}
    require(len(types) == 1, "the operands must have one element type")
    return types.pop()


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            result[axis] = _broadcast_dim(result[axis], dim)
    return tuple(result)


def _broadcast_dim(left: Dim, right: Dim) -> Dim:
    # The cases that need no guard come first, and equal sizes are preferred to sizes that happen to be 1.
    if same(left, 1):
        return right
    if same(right, 1):
        return left
    if present(left) == present(right) and left == right:
        return right if isinstance(right, int) else left
    if present(left) == 1 and left == 1:
        return right
    require(right == 1, f"the sizes {present(left)} and {present(right)} do not broadcast")
    return left
