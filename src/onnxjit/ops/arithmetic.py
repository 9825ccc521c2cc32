"""Elementwise arithmetic and the elementary functions."""

import functools
import math
from collections.abc import Callable
from operator import add, mul, neg, sub

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, NeedsData, is_fed_integer, maximum, minimum, negative
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.cast import convert
from onnxjit.ops.common import FLOATS, NUMBERS, as_value, broadcast, common_dtype, require_kind
from onnxjit.ops.elementwise import binary, elementwise, unary

binary("Add", np.add, NUMBERS, on_dims=add)
binary("Sub", np.subtract, NUMBERS, on_dims=sub)
binary("Mul", np.multiply, NUMBERS, on_dims=mul)
unary("Neg", np.negative, NUMBERS, on_dims=neg)
unary("Abs", np.abs, NUMBERS, on_dims=abs)
unary("Sign", np.sign, NUMBERS)

_FLOAT_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
}
for _name, _function in _FLOAT_FUNCTIONS.items():
    unary(_name, _function, FLOATS)


@elementwise("Sigmoid", FLOATS)
def sigmoid(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


# Beyond this, erf rounds to 1 in float64.
_ERF_REACH = 6
# With these, the first term left out of a series is below float64's rounding error.
_ERF_POINTS_PER_UNIT, _ERF_DEGREE = 128, 7


@functools.cache
def _erf_series() -> list[Array]:
    """The Taylor coefficients of erf around evenly spaced points, lowest order first."""
    points = np.arange(_ERF_REACH * _ERF_POINTS_PER_UNIT + 1) / _ERF_POINTS_PER_UNIT
    derivatives = [np.array([math.erf(point) for point in points]), 2 / math.sqrt(math.pi) * np.exp(-(points**2))]
    for order in range(_ERF_DEGREE - 1):
        # From differentiating erf'' = -2x erf' repeatedly.
        derivatives.append(-2 * (points * derivatives[-1] + order * derivatives[-2]))
    return [derivative / math.factorial(order) for order, derivative in enumerate(derivatives)]


@elementwise("Erf", FLOATS)
def erf(x: Array) -> Array:
    magnitude = np.minimum(np.abs(x, dtype=np.float64), _ERF_REACH)
    nearest = np.rint(np.fmin(magnitude, _ERF_REACH) * _ERF_POINTS_PER_UNIT).astype(np.intp)  # fmin drops NaN
    offset = magnitude - nearest / _ERF_POINTS_PER_UNIT
    total = np.zeros(x.shape)
    for coefficients in reversed(_erf_series()):
        total *= offset
        total += coefficients[nearest]
    return np.copysign(total, x)


def _require_dims_divisible(dividend: Dim, divisor: Dim) -> None:
    if is_fed_integer(dividend) or is_fed_integer(divisor):
        raise NeedsData  # a kernel divides these, since a quotient of dims is exact only for numbers as small as sizes
    require(divisor != 0, "integer division by zero")


def _truncated_quotient(dividend: Dim, divisor: Dim) -> Dim:
    _require_dims_divisible(dividend, divisor)
    sign = 1 - 2 * negative(divisor)
    dividend, divisor = dividend * sign, divisor * sign
    return (dividend + (divisor - 1) * negative(dividend)) // divisor


def _remainder(dividend: Dim, divisor: Dim, *, fmod: int) -> Dim:
    _require_dims_divisible(dividend, divisor)
    return dividend - _truncated_quotient(dividend, divisor) * divisor if fmod else dividend % divisor


def _require_divisible(dividend: Array, divisor: Array) -> None:
    require(dtypes.is_float(divisor.dtype) or dividend.size == 0 or divisor.all(), "integer division by zero")


@elementwise("Div", NUMBERS, on_dims=_truncated_quotient)
def divide(dividend: Array, divisor: Array) -> Array:
    _require_divisible(dividend, divisor)
    if dtypes.is_float(dividend.dtype):
        return dividend / divisor
    return (dividend - np.fmod(dividend, divisor)) // divisor


@elementwise("Mod", NUMBERS, choices={"fmod": (0, 1)}, on_dims=_remainder)
def modulo(dividend: Array, divisor: Array, *, fmod: int = 0) -> Array:
    _require_divisible(dividend, divisor)
    return np.fmod(dividend, divisor) if fmod else np.mod(dividend, divisor)


@operator("Pow", elementwise=True)
def power(base: Array, exponent: Array) -> Array:
    _power_type(as_value(base), as_value(exponent))
    working = _power_dtype(base.dtype, exponent.dtype)
    x, y = base.astype(working, copy=False), exponent.astype(working, copy=False)
    if dtypes.is_float(working):
        return convert(np.asarray(np.power(x, y)), base.dtype)
    # A negative power is a fraction, which truncates to 0 unless the base is 1 or -1.
    powers = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, powers).astype(base.dtype)


@power.infer
def _power_type(base: Value, exponent: Value) -> TensorType:
    require_kind(base.dtype, NUMBERS)
    require_kind(exponent.dtype, NUMBERS)
    return TensorType(base.dtype, broadcast(base.shape, exponent.shape))


@power.expand
def _power_in_one_type(b: Builder, base: Value, exponent: Value) -> Value | None:
    if base.dtype == exponent.dtype:
        return None
    _power_type(base, exponent)
    working = _power_dtype(base.dtype, exponent.dtype)
    return b.cast(b.Pow(b.cast(base, working), b.cast(exponent, working)), base.dtype)


def _power_dtype(base: DType, exponent: DType) -> DType:
    if dtypes.is_float(base):
        return dtypes.widened(base)
    return dtypes.FLOAT64 if dtypes.is_float(exponent) else dtypes.INT64


def _define_extreme(name: str, pick: Callable[[Array, Array], Array], pick_dim: Callable[[Dim, Dim], Dim]) -> None:
    @elementwise(name, NUMBERS, on_dims=pick_dim)
    def extreme(*operands: Array) -> Array:
        return functools.reduce(pick, operands)

    @extreme.expand
    def _in_pairs(b: Builder, *operands: Value) -> Value | None:
        require_kind(common_dtype(*operands), NUMBERS)
        return None if len(operands) == 2 else functools.reduce(functools.partial(b.call, name), operands)


_define_extreme("Min", np.minimum, minimum)
_define_extreme("Max", np.maximum, maximum)


def _widened_sum(b: Builder, operands: tuple[Value, ...]) -> Value:
    dtype = common_dtype(*operands)
    require_kind(dtype, NUMBERS)
    return functools.reduce(b.Add, [b.cast(operand, dtypes.widened(dtype)) for operand in operands])


@composite("Sum")
def sum_(b: Builder, *operands: Value) -> Value:
    return b.cast(_widened_sum(b, operands), operands[0].dtype)


@composite("Mean")
def mean(b: Builder, *operands: Value) -> Value:
    return b.cast(b.Div(_widened_sum(b, operands), len(operands)), operands[0].dtype)
