"""Elementary functions for dialects whose own are too loose.

WGSL allows `sin` an absolute error of 2**-11, leaves `pow` of negatives undefined, and lets `tanh` overflow.
These use only arithmetic, and nothing that depends on a compiler keeping the order of additions.
"""

import math
from collections.abc import Callable, Sequence

from onnxjit.codegen.maths import ERF_ABOVE, ERF_BELOW, LN2_HIGH, LN2_LOW
from onnxjit.compiler.gpu.language import Unsupported, Value
from onnxjit.graph.dtypes import FLOAT32, INT32, UINT32

_EXPM1 = [1 / math.factorial(n) for n in range(1, 8)]
_ATANH = [2 / n for n in range(1, 15, 2)]
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
# 1 / (2 pi) in binary, after a word of zeros.
_TURNS_PER_RADIAN = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)
# Whole exponents of this many bits are multiplied out, which is exact where the result can be.
_WHOLE_EXPONENT_BITS = 5


def function(name: str, x: Value, *others: Value) -> Value:
    """By the dialect's own function if it has one."""
    if x.dtype.kind != "f":
        raise Unsupported(f"{name} is only for floats on a GPU")
    if name in x.k.dialect.functions or name not in _FUNCTIONS:
        return x.call(name, *others)
    result = _FUNCTIONS[name](x, *others)
    return result if others else x.is_nan().select(x, result)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127).to(UINT32) << 23).view(FLOAT32)


def _with_sign_of(magnitude: Value, x: Value) -> Value:
    return (magnitude.view(UINT32) ^ x.view(UINT32) & 1 << 31).view(FLOAT32)


def _exp(x: Value) -> Value:
    x = x.at_least(-104).at_most(89)
    whole = (x * (1 / math.log(2))).call("round")
    rest = x - whole * x.k.opaque(LN2_HIGH) - whole * LN2_LOW
    power = whole.to(INT32)
    # Scaling in two steps reaches zero and infinity.
    half = power >> 1
    scaled = ((rest * _polynomial(rest, _EXPM1) + 1).view(UINT32) + (half.to(UINT32) << 23)).view(FLOAT32)
    return scaled * _power_of_two(power - half)


def _expm1(x: Value) -> Value:
    return (abs(x) < 0.35).select(x * _polynomial(x, _EXPM1), _exp(x) - 1)


def _log_near_one(excess: Value) -> Value:
    ratio = excess / (excess + 2)
    return ratio * _polynomial(ratio * ratio, _ATANH)


def _log(x: Value) -> Value:
    bits = abs(x).view(UINT32)
    # A subnormal's bits are its multiple of 2**-149.
    is_subnormal = bits < 1 << 23
    normal = is_subnormal.select(bits.to(FLOAT32).view(UINT32), bits).to(INT32)
    power = (normal - 0x3F3504F3) >> 23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = (normal - (power << 23)).to(UINT32).view(FLOAT32)
    result = is_subnormal.select(power - 149, power).to(FLOAT32) * math.log(2) + _log_near_one(mantissa - 1)
    result = (x.view(UINT32) > 1 << 31).select(math.nan, (bits >= 0x7F800000).select(x, result))
    return (bits == 0).select(-math.inf, result)


def _log1p(x: Value) -> Value:
    return (abs(x) < 0.4).select(_log_near_one(x), _log(x + 1))


def _tanh(x: Value) -> Value:
    grown = _expm1(abs(x).at_most(10) * 2)
    return _with_sign_of((abs(x) < 0.5).select(grown / (grown + 2), x.like(1) - x.like(2) / (grown + 2)), x)


def _sigmoid(x: Value) -> Value:
    small = function("exp", -abs(x))
    return (x < 0).select(small, 1) / (small + 1)


def _erf(x: Value) -> Value:
    x = x.at_least(-5).at_most(5)
    return (x * _polynomial(x * x, ERF_ABOVE) / _polynomial(x * x, ERF_BELOW)).at_least(-1).at_most(1)


def _turns(x: Value) -> Value:
    """The fraction of a turn that an angle's magnitude ends on, in units of 2**-32. Any size is reduced exactly."""
    bits = abs(x).view(UINT32)
    mantissa, skipped = bits & 0x7FFFFF | 1 << 23, (bits >> 23).at_least(118) - 118
    word, shift = skipped >> 5, skipped & 31
    table = [bits.like(0)] * 3
    for first in range(len(_TURNS_PER_RADIAN) - 2):
        table = [(word == first).select(_TURNS_PER_RADIAN[first + i], table[i]) for i in range(3)]
    high, low = (table[i] << shift | table[i + 1] >> 1 >> (shift ^ 31) for i in range(2))
    carried = (mantissa >> 16) * (low >> 16) + ((mantissa & 0xFFFF) * (low >> 16) >> 16)
    reduced = mantissa * high + carried + ((mantissa >> 16) * (low & 0xFFFF) >> 16)
    return (abs(x) < 1).select((abs(x).at_most(1) * (2**31 / math.pi)).to(UINT32), reduced)


def _sine_of_turns(turns: Value, x: Value) -> Value:
    is_behind = (turns + (1 << 30)) >= 1 << 31
    angle = is_behind.select(turns.like(1 << 31) - turns, turns).to(INT32).to(FLOAT32) * (math.pi / 2**31)
    return (abs(x).view(UINT32) == 0x7F800000).select(math.nan, angle * _polynomial(angle * angle, _SIN))


def _sin(x: Value) -> Value:
    return (abs(x) < 1).select(x * _polynomial(x * x, _SIN), _with_sign_of(_sine_of_turns(_turns(x), x), x))


def _cos(x: Value) -> Value:
    return (abs(x) < 2.0**-12).select(1, _sine_of_turns(_turns(x) + (1 << 30), x))


def _pow(x: Value, y: Value) -> Value:
    is_whole, count = y.call("floor") == y, abs(y).at_most(2.0**24).to(UINT32)
    multiplied, square = x.like(1), abs(x)
    for bit in range(_WHOLE_EXPONENT_BITS):
        multiplied, square = ((count & 1 << bit) == 0).select(multiplied, multiplied * square), square * square
    multiplied = (y < 0).select(x.like(1) / multiplied, multiplied)
    result = (is_whole & (count < 1 << _WHOLE_EXPONENT_BITS)).select(multiplied, _exp(y * _log(abs(x))))
    result = (abs(x) == 1).select(1, result)
    result = (is_whole & ((count & 1) == 1)).select(_with_sign_of(result, x), result)
    is_undefined = x.is_nan() | y.is_nan() | ((x < 0) & (x > -math.inf) & ~is_whole)
    is_one = (x.view(UINT32) == 0x3F800000) | (abs(y).view(UINT32) == 0)
    return is_one.select(1, is_undefined.select(math.nan, result))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "sqrt": lambda x: (x < 0).select(math.nan, x.call("root")),
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "erf": _erf,
    "sin": _sin,
    "cos": _cos,
    "pow": _pow,
}
