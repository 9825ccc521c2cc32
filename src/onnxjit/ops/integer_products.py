"""Matrix products and convolutions of quantised operands. Their sums are exact and wrap only at 32 bits."""

from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Shape, concrete
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import Tensor, float_dtype, is_single, require_broadcast, require_shape
from onnxjit.ops.convolution import conv_window, convolve
from onnxjit.ops.layers import along, reshape
from onnxjit.ops.matmul import product_shape
from onnxjit.ops.quantisation import align_parameter, parameter_axis


def row_parameter_shape(shape: Shape, left: Shape) -> Shape:
    """The shape in which a scale or zero point, per tensor or per row, broadcasts against the left operand."""
    if is_single(shape):
        return ()
    aligned = (*shape, 1) if len(shape) == 1 else shape
    require_broadcast("a parameter of the rows", aligned, (*left[:-1], 1))
    return aligned


def column_parameter_shape(shape: Shape, right: Shape) -> Shape:
    """The same for the right operand, per tensor or per column."""
    if is_single(shape):
        return ()
    require_broadcast("a parameter of the columns", shape, (*right[:-2], 1, right[-1]) if len(right) > 1 else ())
    return shape


def _require_bytes(operand: Tensor, zero: Tensor | None) -> None:
    require(operand.dtype in (dtypes.INT8, dtypes.UINT8), f"the operands must be int8 or uint8, not {operand.dtype}")
    require(zero is None or zero.dtype == operand.dtype, "a zero point must have the type of its operand")


def _centred(x: Array, zero: Array | None, shape: Shape) -> Array:
    """In float64, which holds every sum of byte products exactly and has fast matrix products."""
    wide = x.astype(np.float64)
    return wide if zero is None else wide - zero.reshape([concrete(size) for size in shape])


def _wrapped(sums: Array) -> Array:
    return sums.astype(np.int64).astype(np.int32)


def _shape(zero: Tensor | None) -> Shape:
    return () if zero is None else zero.shape


@operator("MatMulInteger")
def matmul_integer(left: Array, right: Array, left_zero: Array | None = None, right_zero: Array | None = None) -> Array:
    _matmul_integer_type(left, right, left_zero, right_zero)
    left = _centred(left, left_zero, row_parameter_shape(_shape(left_zero), left.shape))
    right = _centred(right, right_zero, column_parameter_shape(_shape(right_zero), right.shape))
    return _wrapped(left @ right)


@matmul_integer.infer
def _matmul_integer_type(
    left: Tensor, right: Tensor, left_zero: Tensor | None = None, right_zero: Tensor | None = None
) -> TensorType:
    _require_bytes(left, left_zero)
    _require_bytes(right, right_zero)
    shape = product_shape(left.shape, right.shape)
    row_parameter_shape(_shape(left_zero), left.shape)
    column_parameter_shape(_shape(right_zero), right.shape)
    return TensorType(dtypes.INT32, shape)


@operator("ConvInteger")
def conv_integer(
    x: Array,
    w: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    geometry: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    _conv_integer_type(x, w, x_zero, w_zero, group=group, kernel_shape=kernel_shape, **geometry)
    window = conv_window(x.shape, w.shape, group=group, **geometry)
    per_filter = (*_shape(w_zero)[:1], *[1] * (w.ndim - 1))
    return _wrapped(convolve(_centred(x, x_zero, ()), _centred(w, w_zero, per_filter), window, group))


@conv_integer.infer
def _conv_integer_type(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attributes: Any
) -> TensorType:
    _require_bytes(x, x_zero)
    _require_bytes(w, w_zero)
    window = conv_window(x.shape, w.shape, **attributes)
    require(is_single(_shape(x_zero)), "the input's zero point must be a scalar")
    parameter_axis(_shape(w_zero), w.shape, 0, 0)
    return TensorType(dtypes.INT32, (x.shape[0], w.shape[0], *window.output))


def requantise(b: Builder, sums: Value, left_scale: Value, right_scale: Value, scale: Value, zero: Value) -> Value:
    """Quantises the sums of a product afresh. The operands' scales must broadcast against the sums."""
    require(is_single(scale.shape) and is_single(zero.shape), "the output's scale and zero point must be scalars")
    float_dtype(left_scale, right_scale, scale)
    left_scale, right_scale, scale = (b.cast(s, dtypes.FLOAT32) for s in (left_scale, right_scale, scale))
    factor = b.Div(b.Mul(left_scale, right_scale), reshape(b, scale, []))
    return b.QuantizeLinear(b.Mul(b.cast(sums, dtypes.FLOAT32), factor), np.float32(1), reshape(b, zero, []))


@composite("QLinearMatMul")
def qlinear_matmul(
    b: Builder,
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    shape = product_shape(left.shape, right.shape)
    # The scales broadcast against a product that has both its rows and its columns.
    left = reshape(b, left, [1, *left.shape]) if left.rank == 1 else left
    right = reshape(b, right, [*right.shape, 1]) if right.rank == 1 else right

    def by_row(parameter: Value) -> Value:
        return reshape(b, parameter, row_parameter_shape(parameter.shape, left.shape))

    def by_column(parameter: Value) -> Value:
        return reshape(b, parameter, column_parameter_shape(parameter.shape, right.shape))

    def centred(x: Value, x_zero: Value) -> Value:
        return b.Sub(b.cast(x, dtypes.FLOAT32), b.cast(x_zero, dtypes.FLOAT32))

    if dtypes.is_integer(left.dtype) and dtypes.is_integer(right.dtype):
        sums = b.MatMulInteger(left, right, left_zero, right_zero)
    else:
        sums = b.MatMul(centred(left, by_row(left_zero)), centred(right, by_column(right_zero)))
    return reshape(b, requantise(b, sums, by_row(left_scale), by_column(right_scale), scale, zero), shape)


@composite("QLinearConv")
def qlinear_conv(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    geometry = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    sums = b.ConvInteger(x, w, x_zero, w_zero, group=group, kernel_shape=kernel_shape, **geometry)
    if bias is not None:
        require_shape("the bias", bias, w.shape[:1])
        sums = b.Add(sums, along(b, bias, 1, sums.rank))
    require(is_single(x_scale.shape), "the input's scale must be a scalar")
    return requantise(b, sums, reshape(b, x_scale, []), align_parameter(b, w_scale, sums.shape, 1, 0), scale, zero)
