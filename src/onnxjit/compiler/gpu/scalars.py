"""The code for each elementwise term. No operand, however bad, makes any of it undefined."""

import functools
import math
import operator
from collections.abc import Callable

from onnxjit.compiler.gpu import maths, storage
from onnxjit.compiler.gpu.language import Value
from onnxjit.compiler.loops.terms import Apply
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import BOOL, FLOAT32, INT32, UINT32, DType


def _extreme(x: Value, y: Value, *, largest: bool) -> Value:
    if x.dtype == BOOL:
        return x | y if largest else x & y
    result = x.at_least(y) if largest else x.at_most(y)
    return x.is_nan().select(x, y.is_nan().select(y, result)) if x.dtype == FLOAT32 else result


def _compare(relation: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    if x.dtype == BOOL:
        return relation(x.to(UINT32), y.to(UINT32))
    return relation(x, y) & ~(x.is_nan() | y.is_nan()) if x.dtype == FLOAT32 else relation(x, y)


def _safe_divisor(y: Value) -> Value:
    """Zero has been reported by a check, and the least integer over -1 would overflow."""
    return ((y == 0) | (y == -1) if y.dtype.kind == "i" else y == 0).select(1, y)


def _divide(x: Value, y: Value) -> Value:
    if x.dtype == FLOAT32:
        return x / y
    quotient = x // _safe_divisor(y)
    return (y == -1).select(-x, quotient) if x.dtype.kind == "i" else quotient


def _remainder(x: Value, y: Value) -> Value:
    if x.dtype == FLOAT32:
        return maths.function("fmod", x, y)
    # Vulkan leaves the remainder of negative operands undefined.
    y = _safe_divisor(y)
    return x - x // y * y


def _sign(x: Value) -> Value:
    result = (x > 0).select(1, x if x.dtype.kind == "u" else (x < 0).select(-1, x))
    return x.is_nan().select(x, result) if x.dtype == FLOAT32 else result


def _sigmoid(x: Value) -> Value:
    small = maths.function("exp", -abs(x))
    return (x < 0).select(small, 1) / (small + 1)


def _round_between(x: Value, low: Value, high: Value) -> Value:
    return x.is_nan().select(low, x.at_least(low).at_most(high)).call("round")


def _shift(x: Value, amount: Value, bits: int, *, left: bool) -> Value:
    steps = amount.to(UINT32) & bits - 1
    fill = x >> bits - 1 if x.dtype.kind == "i" and not left else 0
    return ((amount >= 0) & (amount < bits)).select(x << steps if left else x >> steps, fill)


def _truncated(x: Value, dtype: DType) -> Value:
    """A float as an integer, saturating, with 0 for NaN."""
    low, high = dtypes.integer_range(dtype)
    inside = x.at_least(low).at_most((high + 1) * (1 - 2.0**-24))
    return (x >= float(high + 1)).select(high, x.is_nan().select(0, inside).to(storage.held_as(dtype)))


def _convert(x: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return (abs(x).view(UINT32) if x.dtype == FLOAT32 else x) != 0
    if dtype.kind == "f":
        return x.to(storage.held_as(dtype))
    return _truncated(x, dtype) if x.dtype == FLOAT32 else storage.wrapped(x, dtype)


_maximum, _minimum = functools.partial(_extreme, largest=True), functools.partial(_extreme, largest=False)
_RELATIONS = {
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_PLAIN: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "remainder": _remainder,
    "neg": operator.neg,
    "abs": abs,
    "sign": _sign,
    "max": _maximum,
    "min": _minimum,
    "at_least": _maximum,
    "at_most": _minimum,
    **{name: functools.partial(_compare, relation) for name, relation in _RELATIONS.items()},
    "and": operator.and_,
    "or": operator.or_,
    "xor": lambda x, y: x != y if x.dtype == BOOL else x ^ y,
    "not": operator.invert,
    "is_nan": Value.is_nan,
    "select": Value.select,
    "round_to_int32": lambda x, low, high: _round_between(x, low, high).to(INT32),
    "round_between": _round_between,
    "sqrt": lambda x: (x < 0).select(math.nan, x.call("root")),
    "sigmoid": _sigmoid,
    "softmax_exp": functools.partial(maths.function, "exp"),
}


def compute(term: Apply, operands: list[Value]) -> Value:
    match term.function:
        case "convert":
            return _convert(operands[0], term.dtype)
        case "round_to_float16" | "round_to_bfloat16":
            narrow = term.function.removeprefix("round_to_")
            return storage.WIDEN[narrow](storage.NARROW[narrow](operands[0].to(FLOAT32)))
        case "shift_left" | "shift_right":
            result = _shift(operands[0], operands[1], 8 * term.dtype.itemsize, left=term.function == "shift_left")
        case op if op in _PLAIN:
            result = _PLAIN[op](*operands)
        case _:
            return maths.function(term.function, *operands)
    return in_range(result, term.dtype)


def in_range(x: Value, dtype: DType) -> Value:
    return storage.wrapped(x, dtype) if dtype.kind in "iu" and dtype.itemsize < 4 else x


def combiner(name: str) -> Callable[[Value, Value], Value]:
    return _PLAIN[name]
