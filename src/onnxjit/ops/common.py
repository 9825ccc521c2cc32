"""Checks and shape arithmetic that many operators share. They take arrays and values alike."""

from collections.abc import Iterable, Sequence

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, Shape, fix, present, same
from onnxjit.graph.dtypes import Array, DType, Kind
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import require

Kinds = tuple[Kind, ...]
BOOLEANS: Kinds = ("bool",)
FLOATS: Kinds = ("float",)
INTEGERS: Kinds = ("int", "uint")
NUMBERS = FLOATS + INTEGERS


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


def require_kind(dtype: DType, kinds: Kinds) -> None:
    """Refuse other kinds, and the types that only store values: floats under 16 bits and integers under 8."""
    element = dtypes.element(dtype)
    is_for_computing = element.bits >= (16 if element.kind == "float" else 8)
    require(element.kind in kinds and is_for_computing, f"it is not defined for {element.onnx_name}")


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    require(value in choices, f"{name} must be one of {choices}, not {value!r}")


def require_shape(actual: Sequence[Dim], expected: Sequence[Dim], what: str) -> None:
    if tuple(actual) != tuple(expected):
        raise ValueError(f"{what} must have the shape {[*map(present, expected)]}, not {[*map(present, actual)]}")


def as_value(array: Array) -> Value:
    """An array as a constant, so that an evaluation can share a rule's checks."""
    require(isinstance(array, np.ndarray | np.generic), "an operand is not a tensor")
    return Value.of(np.asarray(array))


def as_optional(array: Array | None) -> Value | None:
    return None if array is None else as_value(array)


def vector(operand: Value, what: str) -> list[Dim]:
    """The elements of a shape operand."""
    require(operand.rank <= 1, f"{what} must be a vector")
    return operand.ints()


def single(operand: Value, what: str) -> Dim:
    """The element of an integer operand that has just one."""
    require(operand.size == 1, f"{what} must have one element")
    return operand.ints()[0]


def replaced(shape: Sequence[Dim], axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def widen(array: Array) -> Array:
    """The array in the type to compute in."""
    return array.astype(dtypes.widened(array.dtype), copy=False)


def zero(dtype: DType) -> Array:
    """The scalar that fills what an operator leaves blank."""
    return np.array("", object) if dtype == dtypes.STRING else np.zeros((), dtype)


def as_scalar(b: Builder, operand: Value, what: str) -> Value:
    """Exporters also write scalars with the shape [1]."""
    require(operand.size == 1, f"{what} must have one element")
    return b.Reshape(operand, [])


def positions(b: Builder, size: Dim, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, ..., size - 1 along one axis of an int64 tensor whose other sizes are 1."""
    counted = b.Range(b.dims(0), b.dims(size), b.dims(1))
    return b.Reshape(counted, replaced([1] * rank, axis, size), allowzero=1)
