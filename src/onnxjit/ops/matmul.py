"""Matrix products and determinants."""

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, Shape, concrete
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import (
    Tensor,
    broadcast,
    common_dtype,
    float_dtype,
    require_broadcast,
    require_rank,
    require_shape,
    widened,
)
from onnxjit.ops.layers import widen


def product_shape(left: Shape, right: Shape) -> Shape:
    """The shape of a matrix product. A vector operand contributes no axis."""
    require(left and right, "a scalar has no matrix product")
    depth: Dim = right[-2] if len(right) > 1 else right[0]
    require(left[-1] == depth, f"the inner sizes {concrete(left[-1])} and {concrete(depth)} differ")
    columns = right[-1:] if len(right) > 1 else ()
    return (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)


def numeric_dtype(*operands: Tensor | None) -> DType:
    dtype = common_dtype(*operands)
    require(dtypes.is_float(dtype) or dtypes.is_integer(dtype), f"the operands must be numbers, not {dtype}")
    return dtype


def transpose_matrices(b: Builder, x: Value) -> Value:
    """Swaps the last two axes."""
    return b.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


@operator("MatMul")
def matmul(left: Array, right: Array) -> Array:
    dtype = _matmul_type(left, right).dtype
    return np.matmul(widened(left), widened(right)).astype(dtype, copy=False)


@matmul.infer
def _matmul_type(left: Tensor, right: Tensor) -> TensorType:
    return TensorType(numeric_dtype(left, right), product_shape(left.shape, right.shape))


@composite("Gemm")
def gemm(
    b: Builder,
    left: Value,
    right: Value,
    addend: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    dtype = numeric_dtype(left, right, addend)
    require(left.rank >= 1 and right.rank == 2, "A must have an axis, and B must be a matrix")
    left = transpose_matrices(b, left) if transA and left.rank > 1 else left
    right = transpose_matrices(b, right) if transB else right
    is_fractional = dtypes.is_integer(dtype) and bool(alpha % 1 or beta % 1)
    working = dtypes.FLOAT64 if is_fractional else dtypes.widened(dtype)
    y = _scaled(b, b.cast(b.MatMul(widen(b, left), widen(b, right)), working), alpha)
    if addend is not None:
        require_broadcast("C", addend.shape, y.shape)
        # As in BLAS, a beta of zero leaves C unread, whatever it holds.
        if beta != 0:
            y = b.Add(y, _scaled(b, b.cast(addend, working), beta))
    return b.cast(y, dtype)


def _scaled(b: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else b.Mul(x, factor)


@operator("GroupedMatMul")
def grouped_matmul(x: Array, weights: Array, indices: Array, bias: Array | None = None, *, transB: int = 0) -> Array:
    dtype = _grouped_matmul_type(x, weights, indices, bias, transB=transB).dtype
    require(np.all((indices >= 0) & (indices < len(weights))), f"a group index is outside [0, {len(weights)})")
    matrices = weights.swapaxes(1, 2) if transB else weights
    y = np.empty((*indices.shape, matrices.shape[2]), dtype)
    for group in np.unique(indices):
        rows, slots = np.nonzero(indices == group)
        products = widened(x[rows]) @ widened(matrices[group])
        y[rows, slots] = products if bias is None else products + widened(bias[group])
    return y


@grouped_matmul.infer
def _grouped_matmul_type(
    x: Tensor, weights: Tensor, indices: Tensor, bias: Tensor | None = None, *, transB: int
) -> TensorType:
    require_rank("the weights", weights, 3)
    require_rank("the group indices", indices, 2)
    require(dtypes.is_integer(indices.dtype), "the group indices must be integers")
    groups, depth, columns = weights.shape
    if transB:
        depth, columns = columns, depth
    require_shape("the input", x, (indices.shape[0], depth))
    require_shape("the bias", bias, (groups, columns))
    # Narrow weights may serve a float32 input, so that only the groups in use are widened.
    require(x.dtype in (weights.dtype, dtypes.widened(weights.dtype)), "the operands must have one element type")
    return TensorType(float_dtype(x, bias), (*indices.shape, columns))


@operator("Det")
def det(x: Array) -> Array:
    dtype = _det_type(x).dtype
    return np.asarray(np.linalg.det(widened(x))).astype(dtype)


@det.infer
def _det_type(x: Tensor) -> TensorType:
    require(len(x.shape) >= 2 and x.shape[-1] == x.shape[-2], "the last two axes must form square matrices")
    return TensorType(float_dtype(x), x.shape[:-2])
