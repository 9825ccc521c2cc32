"""Comparisons, boolean and bitwise logic, and selection."""

from operator import eq, ge, gt, le, lt, not_

import numpy as np

from onnxjit.graph.dtypes import BOOL, Array, is_float
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import operator, require
from onnxjit.ops.common import BOOLEANS, INTEGERS, NUMBERS, as_value, broadcast, common_dtype, widened
from onnxjit.ops.elementwise import binary, each_dim, elementwise, unary

binary("Equal", np.equal, (*NUMBERS, "bool", "string"), result=BOOL, on_dims=eq, compares_dims=True)
binary("Less", np.less, NUMBERS, result=BOOL, on_dims=lt, compares_dims=True)
binary("LessOrEqual", np.less_equal, NUMBERS, result=BOOL, on_dims=le, compares_dims=True)
binary("Greater", np.greater, NUMBERS, result=BOOL, on_dims=gt, compares_dims=True)
binary("GreaterOrEqual", np.greater_equal, NUMBERS, result=BOOL, on_dims=ge, compares_dims=True)

binary("And", np.logical_and, BOOLEANS, on_dims=lambda p, q: bool(p and q), compares_dims=True)
binary("Or", np.logical_or, BOOLEANS, on_dims=lambda p, q: bool(p or q), compares_dims=True)
binary("Xor", np.logical_xor, BOOLEANS, on_dims=lambda p, q: bool(p) != bool(q), compares_dims=True)
unary("Not", np.logical_not, BOOLEANS, on_dims=not_, compares_dims=True)

binary("BitwiseAnd", np.bitwise_and, INTEGERS)
binary("BitwiseOr", np.bitwise_or, INTEGERS)
binary("BitwiseXor", np.bitwise_xor, INTEGERS)
unary("BitwiseNot", np.invert, INTEGERS)


@elementwise("BitShift", INTEGERS, choices={"direction": ("LEFT", "RIGHT")})
def bit_shift(x: Array, amount: Array, *, direction: str) -> Array:
    # As ONNX asks, NumPy leaves only the sign's fill when the amount is negative or at least the width.
    return np.left_shift(x, amount) if direction == "LEFT" else np.right_shift(x, amount)


@operator("IsNaN", elementwise=True)
def is_nan(x: Array) -> Array:
    _classified_type(as_value(x))
    return np.isnan(widened(x))


@operator("IsInf", elementwise=True)
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    _classified_type(as_value(x))
    x = widened(x)
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


@is_nan.infer
@is_inf.infer
def _classified_type(x: Value, **_: int) -> TensorType:
    require(is_float(x.dtype), "the operand must hold floats")
    return TensorType(BOOL, x.shape)


@operator("Where", elementwise=True, compares_dims=True)
def where(condition: Array, if_true: Array, if_false: Array) -> Array:
    _where_type(as_value(condition), as_value(if_true), as_value(if_false))
    return np.where(condition, if_true, if_false)


@where.infer
def _where_type(condition: Value, if_true: Value, if_false: Value) -> TensorType:
    require(condition.dtype == BOOL, "the condition must be boolean")
    return TensorType(common_dtype(if_true, if_false), broadcast(condition.shape, if_true.shape, if_false.shape))


where.on_dims(each_dim(lambda condition, if_true, if_false: if_true if condition else if_false))
