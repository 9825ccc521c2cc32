"""Changing an element type."""

from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder, holds_dims
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import as_value, require_choice, widened

# The largest finite value of each type that `saturate` clamps to.
FLOAT8_LIMITS = {"float8e4m3fn": 448.0, "float8e4m3fnuz": 240.0, "float8e5m2": 57344.0, "float8e5m2fnuz": 57344.0}
_E8M0_BIAS, _E8M0_NAN = 127, 255
_SPECIAL_TEXTS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def convert(array: Array, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Array:
    """The array in another element type, by the rules of Cast.

    A float becomes an integer by truncating and saturating, and NaN becomes 0.
    For integers under 8 bits, ONNX's tests expect whatever ml_dtypes makes of a float that is out of range.
    """
    if array.dtype == dtype:
        return array
    target = dtypes.element(dtype)
    if array.dtype == dtypes.STRING:
        array = _parsed(array, dtype)
    # NumPy has no direct conversion between every two of the narrow types.
    array = array.astype(np.int8) if _is_sub_byte_integer(array.dtype) else widened(array)
    with np.errstate(all="ignore"):
        if target.kind == "string":
            array = np.array([_text(number) for number in array.flat], object).reshape(array.shape)
        elif dtypes.is_integer(dtype) and target.bits >= 8 and dtypes.is_float(array.dtype):
            array = _truncated(array, dtype)
        elif target.onnx_name == "float8e8m0":
            array = _biased_exponents(array, saturate, round_mode).view(dtype)
        elif saturate and target.onnx_name in FLOAT8_LIMITS:
            limit = FLOAT8_LIMITS[target.onnx_name]
            array = np.clip(array, -limit, limit)
        return np.asarray(array).astype(dtype, copy=False)


def _is_sub_byte_integer(dtype: DType) -> bool:
    return dtypes.is_integer(dtype) and dtypes.element(dtype).bits < 8


def _truncated(floats: Array, dtype: DType) -> Array:
    low, high = dtypes.integer_range(dtype)
    # Both of these bounds are exact as floats, which `high` itself is not.
    too_low, too_high = floats < float(low), floats >= float(high + 1)
    integers = np.where(too_low | too_high | np.isnan(floats), 0, floats).astype(dtype)
    integers[too_low], integers[too_high] = low, high
    return integers


def _biased_exponents(array: Array, saturate: int, round_mode: str) -> Array:
    """The bytes of float8e8m0, which holds the powers of two from 2**-127 to 2**127."""
    magnitude = np.abs(array.astype(np.float64))
    clamped = np.clip(magnitude, 2.0**-_E8M0_BIAS, 2.0**_E8M0_BIAS)
    fraction, exponent = np.frexp(clamped)  # the fraction is in [0.5, 1)
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    is_nan = np.isnan(magnitude) if saturate else clamped != magnitude
    return np.where(is_nan, _E8M0_NAN, exponent - 1 + rounds_up + _E8M0_BIAS).astype(np.uint8)


def _text(number: Any) -> str:
    if not isinstance(number, np.floating):
        return str(int(number))
    text = np.format_float_positional(number, trim="-")
    return _SPECIAL_TEXTS.get(text, text)


def _parsed(texts: Array, dtype: DType) -> Array:
    if dtypes.is_integer(dtype):
        return np.array([_integer(text) % 2**64 for text in texts.flat], np.uint64).reshape(texts.shape)
    return np.array([float(text) for text in texts.flat], np.float64).reshape(texts.shape)


def _integer(text: str) -> int:
    try:
        return int(text)  # exact beyond 2**53, unlike a float
    except ValueError:
        return int(_truncated(np.array(float(text)), dtypes.INT64))


@operator("Cast", elementwise=True)
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up", implicit: int = 0) -> Array:
    """`implicit` is not ONNX's. It marks a Cast that an expansion added only to keep a type, which need not round."""
    dtype = _cast_type(as_value(x), to=to, saturate=saturate, round_mode=round_mode).dtype
    return convert(x, dtype, saturate, round_mode)


@cast.infer
def _cast_type(x: Value, *, to: int, saturate: int, round_mode: str, implicit: int = 0) -> TensorType:
    require_choice("round_mode", round_mode, ("up", "down", "nearest"))
    dtype = dtypes.from_code(to)
    is_complex = "complex" in (dtypes.element(x.dtype).kind, dtypes.element(dtype).kind)
    require(x.dtype == dtype or not is_complex, "complex numbers cannot be cast")
    return TensorType(dtype, x.shape)


@cast.expand
def _simplify_cast(b: Builder, x: Value, **attributes: Any) -> Value | None:
    dtype = _cast_type(x, **attributes).dtype
    if dtype == x.dtype:
        return x
    # As a comparison, this adds guards only if a shape turns out to depend on it.
    return b.Not(b.Equal(x, 0)) if dtype == dtypes.BOOL and holds_dims(x.dtype) else None


@cast.on_dims
def _cast_dims(x: Array, **_: Any) -> Array:
    return x  # the builder wraps every result to its type


@composite("CastLike")
def cast_like(b: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return b.Cast(x, to=dtypes.element(like.dtype).code, saturate=saturate, round_mode=round_mode)


@operator("BitCast", elementwise=True)
def bit_cast(x: Array, *, to: int) -> Array:
    dtype = _bit_cast_type(as_value(x), to=to).dtype
    bits = dtypes.element(dtype).bits
    if bits < 8:
        x = np.asarray(x.view(np.uint8) & (1 << bits) - 1)
    # Kernels take a boolean's byte to be 0 or 1.
    return x.view(np.uint8) != 0 if dtype == dtypes.BOOL else x.view(dtype)


@bit_cast.infer
def _bit_cast_type(x: Value, *, to: int) -> TensorType:
    dtype = dtypes.from_code(to)
    require(dtypes.STRING not in (x.dtype, dtype), "strings have no bit pattern")
    require(dtypes.element(x.dtype).bits == dtypes.element(dtype).bits, f"{x.dtype} and {dtype} differ in width")
    return TensorType(dtype, x.shape)
