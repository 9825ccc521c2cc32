"""The scalar functions that terms apply: for each, its cost, its code, and the operators that are just that function.

The CPU's and the GPU's languages are spelt alike, so most code here serves both. No operand, however bad,
makes any of it undefined. Conversions between types are not here: each evaluator has its own.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from onnxjit.codegen import maths
from onnxjit.codegen.vectors import Vector
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import BOOL, FLOAT32, INT32, UINT32, DType
from onnxjit.graph.threefry import threefry

if TYPE_CHECKING:
    from onnxjit.compiler.gpu.language import Value

N = TypeVar("N", Vector, "Value")


class Scalar(NamedTuple):
    code: Callable[..., Any]
    operators: Sequence[str] = ()
    cost: int = 1  # roughly, in vector instructions
    # If a GPU needs other code: that, or a name that `gpu/maths.py` looks up. A GPU that lacks it declines the node.
    gpu: Callable[..., Any] | str | None = None
    takes_integers: bool = True


def neutral(combine: str, dtype: DType) -> float:
    """What a reduction by "add", "mul", "max", "at_least" or "min" starts from."""
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else dtypes.integer_range(dtype)
    return {"add": 0, "mul": 1, "max": low, "at_least": low, "min": high}[combine]


def _maximum(x: N, y: N) -> N:
    if x.dtype == BOOL:
        return x | y
    return y.is_nan().select(y, x.at_least(y)) if x.dtype.kind == "f" else x.at_least(y)


def _minimum(x: N, y: N) -> N:
    if x.dtype == BOOL:
        return x & y
    return y.is_nan().select(y, x.at_most(y)) if x.dtype.kind == "f" else x.at_most(y)


def _sign(x: N) -> N:
    positive = (x > 0).select(1, x)
    return positive if x.dtype.kind == "u" else (x < 0).select(-1, positive)


def _safe_divisor(y: N) -> N:
    """Zero has been reported by a check, and the least integer over -1 would overflow."""
    is_unsafe = (y == 0) | (y == -1) if y.dtype.kind == "i" else y == 0
    return is_unsafe.select(1, y)


def _divide(x: N, y: N) -> N:
    if x.dtype.kind == "f":
        return x / y
    quotient = x // _safe_divisor(y)
    return (y == -1).select(-x, quotient) if x.dtype.kind == "i" else quotient


def _remainder(x: N, y: N) -> N:
    if x.dtype.kind == "f":
        return maths.fmod(x, y) if isinstance(x, Vector) else x % y
    y = _safe_divisor(y)
    return x - x // y * y  # Vulkan leaves the remainder of negative operands undefined


def _shift_left(x: N, amount: N, bits: N) -> N:
    return ((amount >= 0) & (amount < bits)).select(x << (amount & bits - 1), 0)


def _shift_right(x: N, amount: N, bits: N) -> N:
    fill = x >> bits - 1 if x.dtype.kind == "i" else 0
    return ((amount >= 0) & (amount < bits)).select(x >> (amount & bits - 1), fill)


def _clamp(x: Vector, low: Vector, high: Vector) -> Vector:
    """NaN gives the lower bound."""
    return (x > low).select(x, low).at_most(high)


def _random_bits(counter: Vector, key: Vector) -> Vector:
    low, high = threefry(*(word.to(UINT32) for x in (counter, key) for word in (x, x >> 32)))
    return high.to(counter.dtype) << 32 | low.to(counter.dtype)


def _reinterpreted(kind: str) -> Scalar:
    return Scalar(lambda x: x.view(np.dtype(f"{kind}{x.dtype.itemsize}")))


# A shader compiler may assume that there is no NaN, so the GPU's code looks for it in the bits.


def _gpu_round_between(x: Value, low: Value, high: Value) -> Value:
    return x.is_nan().select(low, x.at_least(low).at_most(high)).call("round")


def _keeps_nan(code: Callable[..., Any], *operators: str, gpu: Callable[..., Any] | None = None) -> Scalar:
    def on_gpu(x: Value, *others: Value) -> Value:
        result = (gpu or code)(x, *others)
        return x.is_nan().select(x, result) if x.dtype == FLOAT32 else result

    return Scalar(code, operators, gpu=on_gpu)


def _comparison(relation: Callable[[Any, Any], Any], name: str) -> Scalar:
    def on_gpu(x: Value, y: Value) -> Value:
        if x.dtype == BOOL:
            return relation(x.to(UINT32), y.to(UINT32))
        return relation(x, y) & ~(x.is_nan() | y.is_nan()) if x.dtype == FLOAT32 else relation(x, y)

    return Scalar(relation, [name], gpu=on_gpu)


def _fitted(code: Callable[[Vector], Vector], name: str) -> Scalar:
    return Scalar(code, [name], cost=18, gpu=name.lower())


def _from_c_library(name: str) -> Scalar:
    code = functools.partial(maths.library, name.lower())
    return Scalar(code, [name], cost=200, gpu=name.lower(), takes_integers=False)


_C_LIBRARY = ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh")

SCALARS = {
    "add": Scalar(operator.add, ["Add"]),
    "sub": Scalar(operator.sub, ["Sub"]),
    "mul": Scalar(operator.mul, ["Mul"]),
    "div": Scalar(_divide, cost=8),
    "remainder": Scalar(_remainder, cost=16),
    "neg": Scalar(operator.neg, ["Neg"]),
    "abs": Scalar(abs, ["Abs"]),
    "sign": _keeps_nan(_sign, "Sign"),
    "max": _keeps_nan(_maximum),
    "min": _keeps_nan(_minimum),
    # For a bound that is known not to be NaN.
    "at_least": _keeps_nan(Vector.at_least, gpu=_maximum),
    "at_most": _keeps_nan(Vector.at_most, gpu=_minimum),
    "equal": _comparison(operator.eq, "Equal"),
    "less": _comparison(operator.lt, "Less"),
    "less_equal": _comparison(operator.le, "LessOrEqual"),
    "greater": _comparison(operator.gt, "Greater"),
    "greater_equal": _comparison(operator.ge, "GreaterOrEqual"),
    "is_nan": Scalar(lambda x: x.is_nan(), ["IsNaN"]),
    "select": Scalar(lambda condition, chosen, other: condition.select(chosen, other)),
    "and": Scalar(operator.and_, ["And", "BitwiseAnd"]),
    "or": Scalar(operator.or_, ["Or", "BitwiseOr"]),
    "xor": Scalar(lambda x, y: x != y if x.dtype == BOOL else x ^ y, ["Xor", "BitwiseXor"]),
    "not": Scalar(operator.invert, ["Not", "BitwiseNot"]),
    # The last operand is the type's width, which a GPU's register may exceed.
    "shift_left": Scalar(_shift_left),
    "shift_right": Scalar(_shift_right),
    "floor": Scalar(lambda x: x.intrinsic("floor"), ["Floor"], gpu="floor"),
    "ceil": Scalar(lambda x: x.intrinsic("ceil"), ["Ceil"], gpu="ceil"),
    "round": Scalar(lambda x: x.intrinsic("rint"), ["Round"], gpu="round"),
    "sqrt": Scalar(lambda x: x.intrinsic("sqrt"), ["Sqrt"], cost=8, gpu="sqrt"),
    "exp": _fitted(maths.exp, "Exp"),
    "log": _fitted(maths.log, "Log"),
    "log1p": _fitted(maths.log1p, "Log1p"),
    "tanh": _fitted(maths.tanh, "Tanh"),
    "erf": _fitted(maths.erf, "Erf"),
    "sigmoid": _fitted(maths.sigmoid, "Sigmoid"),
    "sin": _fitted(maths.sin, "Sin"),
    "cos": _fitted(maths.cos, "Cos"),
    "expm1": _fitted(maths.expm1, "Expm1"),
    "tan": _fitted(maths.tan, "Tan"),
    "asin": _fitted(maths.asin, "Asin"),
    "acos": _fitted(maths.acos, "Acos"),
    "atan": _fitted(maths.atan, "Atan"),
    "pow": Scalar(maths.power, ["Pow"], cost=100, gpu="pow"),
    "softmax_exp": Scalar(maths.exp_of_nonpositive, cost=18, gpu="exp"),
    **{name.lower(): _from_c_library(name) for name in _C_LIBRARY},
    # For the CPU alone.
    "threefry": Scalar(_random_bits, cost=80),
    "to_bits": _reinterpreted("u"),
    "from_bits": _reinterpreted("f"),
    # For quantisation. The first needs a fused multiply-add, and the second floats that are small whole numbers.
    "mul_by_sum": Scalar(lambda x, high, low: x.intrinsic("fma", high, x * low)),
    "whole_to_int32": Scalar(lambda x: x.to(INT32)),
    # To the nearest whole number between small whole bounds.
    "round_between": Scalar(lambda *xs: _clamp(*xs) + maths.ROUNDER - maths.ROUNDER, gpu=_gpu_round_between),
    "round_to_int32": Scalar(
        lambda *xs: maths.nearest_int32(_clamp(*xs)), gpu=lambda *xs: _gpu_round_between(*xs).to(INT32)
    ),
}
