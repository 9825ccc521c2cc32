"""Checks and shape arithmetic that many operators share. They take arrays and values alike."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, Shape, concrete, fix_structure, same
from onnxjit.graph.dtypes import Array, DType, Kind
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import require

# Shape logic takes either, so that a rule and its evaluation cannot disagree.
Tensor: TypeAlias = Array | Value

Kinds = tuple[Kind, ...]
BOOLEANS: Kinds = ("bool",)
FLOATS: Kinds = ("float",)
INTEGERS: Kinds = ("int", "uint")
NUMBERS = FLOATS + INTEGERS


def axis_index(axis: Dim, rank: int) -> int:
    """An axis counted from the front."""
    axis = fix_structure(axis)
    require(-rank <= axis < rank, f"the axis {axis} is out of range for rank {rank}")
    return axis % rank


def axis_indices(axes: Iterable[Dim], rank: int) -> list[int]:
    indices = [axis_index(axis, rank) for axis in axes]
    require(len(set(indices)) == len(indices), f"the axes {indices} name one axis twice")
    return indices


def common_dtype(*operands: Tensor | None) -> DType:
    types = {operand.dtype for operand in operands if operand is not None}
    require(len(types) == 1, "the operands must have one element type")
    return types.pop()


def float_dtype(*operands: Tensor | None) -> DType:
    dtype = common_dtype(*operands)
    require(dtypes.is_float(dtype), f"the operands must be floats, not {dtype}")
    return dtype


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
    if concrete(left) == concrete(right) and left == right:
        return right if isinstance(right, int) else left
    if concrete(left) == 1 and left == 1:
        return right
    require(right == 1, f"the sizes {concrete(left)} and {concrete(right)} do not broadcast")
    return left


def require_kind(dtype: DType, kinds: Kinds) -> None:
    """Refuse other kinds, and the types that only store values: floats under 16 bits and integers under 8."""
    element = dtypes.element(dtype)
    is_for_computing = element.bits >= (16 if element.kind == "float" else 8)
    require(element.kind in kinds and is_for_computing, f"it is not defined for {element.onnx_name}")


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    require(value in choices, f"{name} must be one of {choices}, not {value!r}")


def require_rank(name: str, operand: Tensor, rank: int) -> None:
    require(len(operand.shape) == rank, f"{name} must have rank {rank}")


def require_shape(name: str, operand: Tensor | None, shape: Sequence[Dim]) -> None:
    """An operand that is left out passes."""
    if operand is not None and tuple(operand.shape) != tuple(shape):
        raise ValueError(f"{name} must have the shape {[*map(concrete, shape)]}, not {[*map(concrete, operand.shape)]}")


def require_broadcast(name: str, shape: Sequence[Dim], target: Sequence[Dim]) -> None:
    """The shape must broadcast to the target without enlarging it."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or not all(_stretches_to(dim, size) for dim, size in pairs):
        raise ValueError(f"{name} must broadcast to the shape {[concrete(dim) for dim in target]}")


def _stretches_to(dim: Dim, size: Dim) -> bool:
    # Only the comparison that holds for these inputs is made, so only that one is guarded.
    return same(dim, 1) or dim == (size if concrete(dim) == concrete(size) else 1)


def is_single(shape: Sequence[Dim]) -> bool:
    """Whether a tensor has exactly one element."""
    return all(concrete(dim) == 1 for dim in shape) and all(dim == 1 for dim in shape)


def as_value(array: Array) -> Value:
    """An array as a constant, so that an evaluation can share a rule's checks."""
    require(isinstance(array, np.ndarray | np.generic), "an operand is not a tensor")
    return Value.of(np.asarray(array))


def as_optional(array: Array | None) -> Value | None:
    return None if array is None else as_value(array)


def vector(operand: Value, what: str) -> list[Dim]:
    """The elements of a shape operand. Some exporters write it as a matrix of one row."""
    require(is_single(operand.shape[:-1]), f"{what} must be a vector")
    return operand.ints()


def single(operand: Value, what: str) -> Dim:
    """The element of an integer operand that has just one."""
    require(operand.size == 1, f"{what} must have one element")
    return operand.ints()[0]


def item(operand: Array, name: str) -> Any:
    """The only element, as a Python number. Exporters write both scalars and vectors of one."""
    require(operand.size == 1, f"the {name} must have one element")
    return operand.item()


def with_size(shape: Sequence[Dim], axis: int, *sizes: Dim) -> Shape:
    """The shape with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def widened(array: Array) -> Array:
    """The array in the type to compute in."""
    return array.astype(dtypes.widened(array.dtype), copy=False)


def zero(dtype: DType) -> Array:
    """The scalar that fills what an operator leaves blank."""
    return np.array("", object) if dtype == dtypes.STRING else np.zeros((), dtype)
