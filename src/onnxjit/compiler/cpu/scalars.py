"""The code for each elementwise term."""

import math
import operator
from collections.abc import Callable

import numpy as np

from onnxjit.codegen import maths
from onnxjit.codegen.vectors import BOOL, F32, I32, DType, Vector, where
from onnxjit.compiler.loops.terms import Apply
from onnxjit.graph import dtypes

WIDEN = {"float16": maths.from_float16, "bfloat16": maths.from_bfloat16}
NARROW = {"float16": maths.to_float16, "bfloat16": maths.to_bfloat16}


def maximum(x: Vector, y: Vector) -> Vector:
    return where(y.is_nan(), y, x.at_least(y)) if x.dtype.kind == "f" else x.at_least(y)


def minimum(x: Vector, y: Vector) -> Vector:
    return where(y.is_nan(), y, x.at_most(y)) if x.dtype.kind == "f" else x.at_most(y)


def _divide(x: Vector, y: Vector) -> Vector:
    if x.dtype.kind == "f":
        return x / y
    # The least integer over -1 would trap. Zero divisors have been checked for.
    return where(y == -1, -x, x // where(y == -1, 1, y)) if x.dtype.kind == "i" else x // y


def _remainder(x: Vector, y: Vector) -> Vector:
    return x % (where(y == -1, 1, y) if x.dtype.kind == "i" else y)


def _sign(x: Vector) -> Vector:
    positive = where(x > 0, 1, x)
    return positive if x.dtype.kind == "u" else where(x < 0, -1, positive)


def _convert(x: Vector, dtype: DType) -> Vector:
    return _truncated(x, dtype) if x.dtype.kind == "f" and dtype.kind in "iu" else x.to(dtype)


def _truncated(x: Vector, dtype: DType) -> Vector:
    """A float as an integer, saturating, with 0 for NaN. LLVM's own saturating conversion goes lane by lane on x86."""
    low, high = dtypes.integer_range(dtype)
    largest = float(np.nextafter(x.dtype.type(high + 1), x.dtype.type(0)))
    inside = where(x.is_nan(), 0, x.clamp(low, largest))
    whole = inside.to(I32).to(dtype) if dtype.itemsize < 4 else inside.to(dtype)
    # The float may have too few digits to reach the top of the range.
    return whole if largest >= high else where(x > largest, high, whole)


def _clamped(x: Vector, low: Vector, high: Vector) -> Vector:
    """NaN gives the lower bound."""
    return where(x > low, x, low).at_most(high)


def _shift(x: Vector, amount: Vector, *, left: bool) -> Vector:
    bits = 8 * x.dtype.itemsize
    fits = (amount >= 0) & (amount < bits)
    fill = x >> bits - 1 if x.dtype.kind == "i" and not left else 0
    return where(fits, x << (amount & bits - 1) if left else x >> (amount & bits - 1), fill)


_PLAIN: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mul_by_sum": lambda x, high, low: x.intrinsic("fma", high, x * low),
    "div": _divide,
    "remainder": _remainder,
    "neg": operator.neg,
    "abs": abs,
    "sign": _sign,
    "max": maximum,
    "min": minimum,
    # For a bound that is known not to be NaN.
    "at_least": Vector.at_least,
    "at_most": Vector.at_most,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": lambda x, amount: _shift(x, amount, left=True),
    "shift_right": lambda x, amount: _shift(x, amount, left=False),
    "is_nan": Vector.is_nan,
    "select": where,
    "whole_to_int32": lambda x: x.to(I32),  # for floats that are known to be small whole numbers
    # To the nearest whole number between small whole bounds.
    "round_to_int32": lambda x, low, high: maths.nearest_int32(_clamped(x, low, high)),
    "round_between": lambda x, low, high: _clamped(x, low, high) + maths.ROUNDER - maths.ROUNDER,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round": lambda x: x.intrinsic("rint"),
    "softmax_exp": maths.exp_of_nonpositive,
    **{name: getattr(maths, name) for name in ("exp", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos")},
}


def compute(term: Apply, operands: list[Vector]) -> Vector:
    if term.function == "convert":
        return _convert(operands[0], term.dtype)
    if (narrow := term.function.removeprefix("round_to_")) in NARROW:
        return WIDEN[narrow](NARROW[narrow](operands[0].to(F32)))
    return _PLAIN[term.function](*operands) if term.function in _PLAIN else maths.library(term.function, *operands)


def combiner(name: str, dtype: DType) -> tuple[Callable[[Vector, Vector], Vector], float]:
    """A reduction's function and its neutral element."""
    if name in ("add", "mul"):
        return _PLAIN[name], name == "mul"
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else dtypes.integer_range(dtype)
    if dtype == BOOL:
        return (operator.or_, low) if name == "max" else (operator.and_, high)
    return _PLAIN[name], low if name == "max" else high
