"""8-bit products with a float result, and the QLinear operators, which dequantise, compute and quantise."""

from collections.abc import Callable
from typing import Any

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dtypes import DType
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops import integer_products
from onnxjit.ops.common import axis_index, common_dtype, float_dtype, require_broadcast, require_rank, require_shape
from onnxjit.ops.layers import as_scalar, reshape
from onnxjit.ops.microsoft.operands import add_all, on_channels_first, takes_attributes_of
from onnxjit.ops.pooling import average_pool
from onnxjit.ops.recurrent import lstm


def dequantise(b: Builder, x: Value, scale: Value, zero_point: Value | None) -> Value:
    """With one scale for the whole tensor."""
    return b.DequantizeLinear(
        x, as_scalar(b, scale, "a scale"), zero_point and as_scalar(b, zero_point, "a zero point")
    )


def _quantise(b: Builder, x: Value, scale: Value, zero_point: Value | None, dtype: DType) -> Value:
    zero_point = as_scalar(b, zero_point, "a zero point") if zero_point else b.constant(0, dtype)
    require(zero_point.dtype == dtype, f"the zero point of the result must be {dtype}")
    return b.QuantizeLinear(x, as_scalar(b, scale, "a scale"), zero_point)


def _scaled(b: Builder, sums: Value, left_scale: Value, right_scale: Value) -> Value:
    scale = b.Mul(b.cast(left_scale, dtypes.FLOAT32), b.cast(right_scale, dtypes.FLOAT32))
    if scale.rank > sums.rank:
        scale = as_scalar(b, scale, "a scale")
    require_broadcast("the scales", scale.shape, sums.shape)
    return b.Mul(b.cast(sums, dtypes.FLOAT32), scale)


@composite("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: Builder,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    left_zero_point: Value | None = None,
    right_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    dtype = float_dtype(left_scale, right_scale, bias)
    sums = b.MatMulInteger(left, right, left_zero_point, right_zero_point)
    if bias is not None:
        require(bias.size == right.shape[-1], "the bias must have an element for each column")
        bias = b.Reshape(bias, [bias.size], allowzero=1)
    return b.cast(add_all(b, _scaled(b, sums, left_scale, right_scale), bias), dtype)


@composite("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: Builder,
    left: Value,
    right: Value,
    right_scale: Value,
    right_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    codes, scale, zero_point = b.emit("DynamicQuantizeLinear", [left], {}, 3)
    return b.call(matmul_integer_to_float.name, codes, right, scale, right_scale, zero_point, right_zero_point, bias)


@composite("com.microsoft.MatMulInteger16")
def matmul_integer16(b: Builder, left: Value, right: Value) -> Value:
    types = {left.dtype, right.dtype}
    require(types <= {dtypes.INT16, dtypes.UINT16}, "the operands must be 16-bit integers")
    dtype = dtypes.INT32 if dtypes.INT16 in types else dtypes.UINT32
    return b.MatMul(b.cast(left, dtype), b.cast(right, dtype))


@composite("com.microsoft.QGemm")
def qgemm(
    b: Builder,
    left: Value,
    left_scale: Value,
    left_zero_point: Value,
    right: Value,
    right_scale: Value,
    right_zero_point: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """The bias is added to the integer sums, since the specification has it quantised with alpha in its scale."""
    left = b.Unsqueeze(left, [0]) if left.rank == 1 else left
    require(left.rank == right.rank == 2, "A and B must be matrices")
    left = b.Transpose(left) if transA else left
    right = b.Transpose(right) if transB else right
    sums = b.MatMulInteger(left, right, as_scalar(b, left_zero_point, "a_zero_point"), right_zero_point)
    if bias is not None:
        require_broadcast("C", bias.shape, sums.shape)
        sums = b.Add(sums, bias)
    result = _scaled(b, sums, b.Mul(as_scalar(b, left_scale, "a_scale"), alpha), right_scale)
    if y_scale is None:
        require(y_zero_point is None, "y_zero_point needs y_scale")
        return result
    return _quantise(b, result, y_scale, y_zero_point, (y_zero_point or left).dtype)


@composite("com.microsoft.DynamicQuantizeLSTM")
@takes_attributes_of(lstm)
def dynamic_quantize_lstm(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero_point: Value,
    r_scale: Value,
    r_zero_point: Value,
    **attributes: Any,
) -> tuple[Value, ...]:
    """Only the weights carry rounding errors: the input and the state stay floats."""
    w, r = _lstm_weights(b, w, w_scale, w_zero_point), _lstm_weights(b, r, r_scale, r_zero_point)
    return tuple(b.emit("LSTM", [x, w, r, bias, sequence_lens, initial_h, initial_c, peepholes], attributes, 3))


def _lstm_weights(b: Builder, codes: Value, scale: Value, zero_point: Value) -> Value:
    """Floats in LSTM's layout, from [directions, inputs, gates] with a scale for each direction or each gate."""
    require_rank("a weight tensor", codes, 3)
    directions, _, gates = codes.shape
    require(scale.shape in ((directions,), (directions, gates)), "a scale must be given per direction or per column")
    require_shape("a zero point", zero_point, scale.shape)
    spread = (directions, 1, gates if scale.rank == 2 else 1)
    centred = b.Sub(b.cast(codes, scale.dtype), reshape(b, b.cast(zero_point, scale.dtype), spread))
    return b.Transpose(b.Mul(centred, reshape(b, scale, spread)), perm=[0, 2, 1])


def _define_binary(op: str) -> None:
    @composite(f"com.microsoft.QLinear{op}")
    def binary(
        b: Builder,
        left: Value,
        left_scale: Value,
        left_zero_point: Value | None,
        right: Value,
        right_scale: Value,
        right_zero_point: Value | None,
        y_scale: Value,
        y_zero_point: Value | None = None,
    ) -> Value:
        operands = dequantise(b, left, left_scale, left_zero_point), dequantise(b, right, right_scale, right_zero_point)
        return _quantise(b, b.call(op, *operands), y_scale, y_zero_point, common_dtype(left, right))


_define_binary("Add")
_define_binary("Mul")


def _unary(op: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Define a QLinear operator of one operand by what it does to floats."""

    def define(on_floats: Callable[..., Value]) -> Callable[..., Value]:
        @composite(f"com.microsoft.QLinear{op}")
        @takes_attributes_of(on_floats)
        def unary(
            b: Builder,
            x: Value,
            x_scale: Value,
            x_zero_point: Value | None,
            y_scale: Value,
            y_zero_point: Value | None = None,
            **attributes: Any,
        ) -> Value:
            result = on_floats(b, dequantise(b, x, x_scale, x_zero_point), **attributes)
            return _quantise(b, result, y_scale, y_zero_point, x.dtype)

        return on_floats

    return define


@_unary("Sigmoid")
def _sigmoid(b: Builder, x: Value) -> Value:
    return b.Sigmoid(x)


@_unary("LeakyRelu")
def _leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return b.LeakyRelu(x, alpha=alpha)


@_unary("Softmax")
def _softmax(b: Builder, x: Value, *, opset: int, axis: int = -1) -> Value:
    if opset >= 13:
        return b.Softmax(x, axis=axis)
    return reshape(b, b.Softmax(b.Flatten(x, axis=axis_index(axis, x.rank)), axis=1), x.shape)


@_unary("ReduceMean")
def _reduce_mean(b: Builder, x: Value, *, axes: list[int], keepdims: int) -> Value:
    return b.ReduceMean(x, axes, keepdims=keepdims)


@_unary("GlobalAveragePool")
def _global_average_pool(b: Builder, x: Value, *, channels_last: int = 0) -> Value:
    return on_channels_first(b, x, channels_last, b.GlobalAveragePool)


@_unary("AveragePool")
@takes_attributes_of(average_pool)
def _average_pool(b: Builder, x: Value, *, channels_last: int = 0, **window: Any) -> Value:
    return on_channels_first(b, x, channels_last, lambda image: b.AveragePool(image, **window))


@composite("com.microsoft.QLinearConcat")
def qlinear_concat(b: Builder, y_scale: Value, y_zero_point: Value, *inputs: Value, axis: int) -> Value:
    require(inputs and len(inputs) % 3 == 0 and all(inputs), "each tensor must come with a scale and a zero point")
    parts = [dequantise(b, *inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    dtype = common_dtype(*inputs[::3])
    return b.Concat(*(_quantise(b, part, y_scale, y_zero_point, dtype) for part in parts), axis=axis)


@composite("com.microsoft.QLinearWhere")
def qlinear_where(
    b: Builder,
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    y: Value,
    y_scale: Value,
    y_zero_point: Value,
    z_scale: Value,
    z_zero_point: Value,
) -> Value:
    chosen = b.Where(condition, dequantise(b, x, x_scale, x_zero_point), dequantise(b, y, y_scale, y_zero_point))
    return _quantise(b, chosen, z_scale, z_zero_point, common_dtype(x, y))


@composite("com.microsoft.QLinearConv")
@takes_attributes_of(integer_products.qlinear_conv)
def qlinear_conv(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Value:
    others = x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, bias
    return on_channels_first(b, x, channels_last, lambda image: b.QLinearConv(image, *others, **window))
