"""The Gelu family, and other elementwise operators with a bias folded in."""

from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.common import axis_index, float_dtype, require_shape
from onnxjit.ops.layers import reshape, widen
from onnxjit.ops.microsoft.operands import add_all, split


def _biased(b: Builder, x: Value, bias: Value | None) -> Value:
    """The input plus a bias along its last axis, widened."""
    float_dtype(x, bias)
    if bias is not None:
        require(x.rank >= 1, "the input must not be a scalar")
        require_shape("the bias", bias, x.shape[-1:])
    return add_all(b, widen(b, x), bias)


@composite("com.microsoft.Gelu")
def gelu(b: Builder, x: Value) -> Value:
    return b.Gelu(x)


@composite("com.microsoft.BiasGelu")
def bias_gelu(b: Builder, x: Value, bias: Value) -> Value:
    return b.cast(b.Gelu(_biased(b, x, bias)), x.dtype)


@composite("com.microsoft.FastGelu")
def fast_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return b.cast(b.Gelu(_biased(b, x, bias), approximate="tanh"), x.dtype)


@composite("com.microsoft.GemmFastGelu")
def gemm_fast_gelu(b: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return b.call(fast_gelu.name, b.MatMul(x, weights), bias)


@composite("com.microsoft.QuickGelu")
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    wide = widen(b, x)
    return b.cast(b.Mul(wide, b.Sigmoid(b.Mul(wide, alpha))), float_dtype(x))


@composite("com.microsoft.BiasSplitGelu")
def bias_split_gelu(b: Builder, x: Value, bias: Value) -> Value:
    biased = _biased(b, x, bias)
    require(x.shape[-1] % 2 == 0, "the last axis must have an even size")
    values, gates = split(b, biased, -1, [x.shape[-1] // 2] * 2)
    return b.cast(b.Mul(values, b.Gelu(gates)), x.dtype)


@composite("com.microsoft.BiasAdd")
def bias_add(b: Builder, x: Value, bias: Value, skip: Value) -> Value:
    require_shape("skip", skip, x.shape)
    return b.cast(add_all(b, _biased(b, x, bias), skip), float_dtype(x, skip))


@composite("com.microsoft.BiasSoftmax")
def bias_softmax(b: Builder, x: Value, bias: Value, *, is_inner_broadcast: int, axis: int = 1) -> Value:
    """Each row of the bias serves a run of neighbouring rows of the input, or else the bias repeats as a whole."""
    rows, width = b.Flatten(x, axis=axis_index(axis, x.rank)).shape
    require(width > 0 and bias.size > 0 and bias.size % width == 0, "the bias must consist of whole rows")
    bias_rows = bias.size // width
    require(rows % bias_rows == 0, "the rows of the bias must divide those of the input")
    repeats = rows // bias_rows
    outer, inner = (1, repeats) if is_inner_broadcast else (repeats, 1)
    grouped = reshape(b, widen(b, x), [outer, bias_rows, inner, width])
    scores = add_all(b, grouped, reshape(b, bias, [bias_rows, 1, width]))
    return b.cast(reshape(b, b.Softmax(scores, axis=-1), x.shape), float_dtype(x, bias))
