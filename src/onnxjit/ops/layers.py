"""Checks and building blocks that the layers of neural networks share."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, present, same, same_shape
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import require
from onnxjit.ops.common import common_dtype

# Shape logic takes either, so that a rule and its evaluation cannot disagree.
Tensor: TypeAlias = Array | Value


def float_dtype(*operands: Tensor | None) -> DType:
    dtype = common_dtype(*operands)
    require(dtypes.is_float(dtype), f"the operands must be floats, not {dtype}")
    return dtype


def require_choice(name: str, given: str, choices: Collection[str]) -> None:
    require(given in choices, f"{name} must be one of {', '.join(choices)}, not {given!r}")


def require_rank(name: str, operand: Tensor, rank: int) -> None:
    require(len(operand.shape) == rank, f"{name} must have rank {rank}")


def require_shape(name: str, operand: Tensor | None, shape: Sequence[Dim]) -> None:
    """An operand that is left out passes."""
    if operand is not None and tuple(operand.shape) != tuple(shape):
        raise ValueError(f"{name} must have the shape {[present(dim) for dim in shape]}")


def require_broadcast(name: str, shape: Sequence[Dim], target: Sequence[Dim]) -> None:
    """The shape must broadcast to the target without enlarging it."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or not all(_stretches_to(dim, size) for dim, size in pairs):
        raise ValueError(f"{name} must broadcast to the shape {[present(dim) for dim in target]}")


def _stretches_to(dim: Dim, size: Dim) -> bool:
    # Only the comparison that holds at present is made, so only that one is guarded.
    return same(dim, 1) or dim == (size if present(dim) == present(size) else 1)


def is_single(shape: Sequence[Dim]) -> bool:
    """Whether a tensor has exactly one element."""
    return all(present(dim) == 1 for dim in shape) and all(dim == 1 for dim in shape)


def widened(array: Array) -> Array:
    return array.astype(dtypes.widened(array.dtype), copy=False)


def widen(b: Builder, x: Value) -> Value:
    return b.cast(x, dtypes.widened(x.dtype))


def reshape(b: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    return x if same_shape(x.shape, shape) else b.Reshape(x, list(shape), allowzero=1)


def transpose(b: Builder, x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == sorted(perm) else b.Transpose(x, perm=list(perm))


def narrow(b: Builder, x: Value, axis: int, start: Dim, stop: Dim) -> Value:
    return x if same(start, 0) and same(stop, x.shape[axis]) else b.Slice(x, [start], [stop], [axis])


def positions(b: Builder, count: Dim) -> Value:
    """The int64 vector 0, 1, ... of this length."""
    return b.Range(b.dims(0), b.dims(count), b.dims(1))


def along(b: Builder, vector: Value, axis: int, rank: int) -> Value:
    """A vector shaped to broadcast along one axis of a tensor of this rank."""
    return reshape(b, vector, [vector.size] + [1] * (rank - axis - 1))


def with_size(shape: Sequence[Dim], axis: int, *sizes: Dim) -> tuple[Dim, ...]:
    """The shape with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
