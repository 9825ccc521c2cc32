"""Building blocks that expansions share. Each adds nodes to a builder."""

from collections.abc import Sequence

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, same, same_shape
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import require
from onnxjit.ops.common import with_size


def widen(b: Builder, x: Value) -> Value:
    return b.cast(x, dtypes.widened(x.dtype))


def reshape(b: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    return x if same_shape(x.shape, shape) else b.Reshape(x, list(shape), allowzero=1)


def transpose(b: Builder, x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == sorted(perm) else b.Transpose(x, perm=list(perm))


def narrow(b: Builder, x: Value, axis: int, start: Dim, stop: Dim) -> Value:
    return x if same(start, 0) and same(stop, x.shape[axis]) else b.Slice(x, [start], [stop], [axis])


def positions(b: Builder, size: Dim, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, ..., size - 1 along one axis of an int64 tensor whose other sizes are 1."""
    return reshape(b, b.Range(b.dims(0), b.dims(size), b.dims(1)), with_size([1] * rank, axis, size))


def along(b: Builder, vector: Value, axis: int, rank: int) -> Value:
    """A vector shaped to broadcast along one axis of a tensor of this rank."""
    return reshape(b, vector, [vector.size] + [1] * (rank - axis - 1))


def as_scalar(b: Builder, operand: Value, what: str) -> Value:
    """Exporters also write scalars with the shape [1]."""
    require(operand.size == 1, f"{what} must have one element")
    return b.Reshape(operand, [])
