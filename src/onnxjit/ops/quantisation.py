"""Linear quantisation, per tensor, per axis and in blocks."""

from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Shape, ceil_div, concrete, same
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.cast import convert
from onnxjit.ops.common import Tensor, axis_index, is_single, widened, with_size
from onnxjit.ops.layers import along, narrow, reshape
from onnxjit.ops.matmul import numeric_dtype


def parameter_axis(shape: Shape, x_shape: Shape, axis: int, block_size: int) -> int | None:
    """The axis along which a scale or zero point of this shape varies, or None if one number serves all of x."""
    require(block_size >= 0, "block_size must not be negative")
    if is_single(shape):
        return None
    axis = axis_index(axis, len(x_shape))
    expected = with_size(x_shape, axis, ceil_div(x_shape[axis], block_size)) if block_size else (x_shape[axis],)
    if tuple(shape) != expected:
        raise ValueError(f"a scale or zero point must be a scalar or have the shape {list(map(concrete, expected))}")
    return axis


def align_parameter(b: Builder, parameter: Value, x_shape: Shape, axis: int, block_size: int) -> Value:
    """A scale or zero point made broadcastable against x."""
    varying = parameter_axis(parameter.shape, x_shape, axis, block_size)
    if varying is None:
        return reshape(b, parameter, [])
    if not block_size:
        return along(b, parameter, varying, len(x_shape))
    shape, blocks = parameter.shape, parameter.shape[varying]
    if same(blocks, 1):
        return parameter
    repeated = b.Expand(
        reshape(b, parameter, with_size(shape, varying, blocks, 1)), with_size(shape, varying, blocks, block_size)
    )
    return narrow(b, reshape(b, repeated, with_size(shape, varying, blocks * block_size)), varying, 0, x_shape[varying])


def _aligned(parameter: Array, x: Array, axis: int, block_size: int) -> Array:
    varying = parameter_axis(parameter.shape, x.shape, axis, block_size)
    if varying is None:
        return parameter.reshape(())
    if block_size:
        return parameter.take(np.arange(x.shape[varying]) // block_size, varying)
    return parameter.reshape(len(parameter), *[1] * (x.ndim - varying - 1))


def _check_parameters(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int) -> None:
    for operand in (x, scale, zero):
        if operand is not None:
            numeric_dtype(operand)
    for parameter in (scale, zero):
        if parameter is not None:
            parameter_axis(parameter.shape, x.shape, axis, block_size)


def division_dtype(scale: DType, precision: int) -> DType:
    """The type in which QuantizeLinear divides by its scale."""
    dtype = dtypes.from_code(precision) if precision else scale
    if not dtypes.is_float(dtype):
        return dtypes.FLOAT64
    return dtype if dtype.itemsize > 1 else dtypes.FLOAT32


@operator("QuantizeLinear")
def quantize_linear(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = _quantized_type(x, scale, zero, axis=axis, block_size=block_size, output_dtype=output_dtype).dtype
    division = division_dtype(scale.dtype, precision)
    divisor = _aligned(widened(scale).astype(division), x, axis, block_size)
    y = widened(np.asarray(widened(x).astype(division, copy=False) / divisor))
    if dtypes.is_integer(dtype):
        y = np.rint(y)
    if zero is not None:
        offset = _aligned(zero.astype(y.dtype), x, axis, block_size)
        # Adding a zero would turn -0 into +0, which the float types tell apart.
        y = (
            y + offset
            if dtypes.is_integer(dtype) or dtypes.element(dtype).bits < 8
            else np.where(offset, y + offset, y)
        )
    if dtypes.is_float(dtype):
        return convert(np.asarray(y), dtype, saturate)
    low, high = dtypes.integer_range(dtype)
    # NaN has no integer; `fmax` makes it the least.
    return np.minimum(np.fmax(y, low), high).astype(np.int32).astype(dtype)


@quantize_linear.infer
def _quantized_type(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int,
    block_size: int,
    output_dtype: int,
    precision: int = 0,
    **_: Any,
) -> TensorType:
    division_dtype(scale.dtype, precision)
    _check_parameters(x, scale, zero, axis, block_size)
    implied = dtypes.UINT8 if zero is None else zero.dtype
    dtype = dtypes.from_code(output_dtype) if output_dtype else implied
    require(zero is None or dtype == implied, f"output_dtype is {dtype}, but the zero point is {implied}")
    is_quantised = dtype.itemsize <= 2 if dtypes.is_integer(dtype) else dtypes.is_float(dtype) and dtype.itemsize == 1
    require(is_quantised, f"{dtype} is not a quantised type")
    return TensorType(dtype, x.shape)


@operator("DequantizeLinear", foldable=False)
def dequantize_linear(
    x: Array, scale: Array, zero: Array | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    dtype = _dequantized_type(x, scale, zero, axis=axis, block_size=block_size, output_dtype=output_dtype).dtype
    working = dtypes.widened(dtype)
    y = x.astype(working)
    if zero is not None:
        y = y - _aligned(zero.astype(working), x, axis, block_size)
    return (y * _aligned(scale.astype(working), x, axis, block_size)).astype(dtype, copy=False)


@dequantize_linear.infer
def _dequantized_type(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int, block_size: int, output_dtype: int
) -> TensorType:
    _check_parameters(x, scale, zero, axis, block_size)
    require(zero is None or zero.dtype == x.dtype, "the zero point must have the type of the input")
    dtype = dtypes.from_code(output_dtype) if output_dtype else scale.dtype
    require(dtypes.is_float(dtype) and dtype.itemsize > 1, f"the result cannot be {dtype}")
    return TensorType(dtype, x.shape)


@composite("com.microsoft.QuantizeLinear")
def contrib_quantize_linear(b: Builder, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Value:
    return b.QuantizeLinear(x, scale, zero, axis=axis)


@composite("com.microsoft.DequantizeLinear")
def contrib_dequantize_linear(b: Builder, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Value:
    return b.DequantizeLinear(x, scale, zero, axis=axis)


@composite("DynamicQuantizeLinear")
def dynamic_quantize_linear(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    require(x.dtype == dtypes.FLOAT32, "the input must be float32")
    low, high = b.Min(b.ReduceMin(x, keepdims=0), 0), b.Max(b.ReduceMax(x, keepdims=0), 0)
    scale = b.Where(b.Equal(low, high), 1, b.Div(b.Sub(high, low), 255))
    zero = b.QuantizeLinear(b.Neg(low), scale)
    return b.QuantizeLinear(x, scale, zero), scale, zero
