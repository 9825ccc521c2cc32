"""Elementary functions and narrow floats on vectors. LLVM has no vector maths library.

The float32 functions are minimax fits. `ERROR_BOUNDS` states how far each may be from the true
result, relative to it; NaN and the infinities follow IEEE 754. In float64, the exponential, the logarithm and
what is made of them are series, good to a few units in the last place. The rest call the C library lane by lane.
"""

import math
from collections.abc import Callable, Sequence

from onnxjit.codegen.vectors import F16, F32, F64, I32, I64, U16, U32, Vector, fma, join, where

ERROR_BOUNDS = {"exp": 2e-7, "log": 3e-7, "tanh": 3e-7, "erf": 5e-7, "sigmoid": 3e-7, "sin": 3e-7, "cos": 3e-7}
ERROR_BOUNDS |= {"expm1": 3e-7, "tan": 5e-7, "atan": 3e-7, "asin": 4e-7, "acos": 4e-7}
ATTENTION_WEIGHT_ERROR = 2e-7

# Adding this to a float32 of under 2**22 rounds it to a whole number, which then sits in the low bits.
ROUNDER = 1.5 * 2**23
# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
LN2_HIGH = 0.693359375
LN2_LOW = math.log(2) - LN2_HIGH
# The same for float64.
_WIDE_ROUNDER = 1.5 * 2**52
_WIDE_LN2_HIGH, _WIDE_LN2_LOW = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")

_EXP = (1, 1, 0.499999934, 0.166665201, 0.0416683942, 0.00836878071, 0.00138144664)
_EXP2 = (1, 0.693146978, 0.240222421, 0.0555073375, 0.0096715131, 0.00132647264)
_ATANH = (0.333333885, 0.199887216, 0.149373004)
_SIN = (-0.166666594, 0.00833306206, -0.000198092756, 2.6050169e-06)
_ATAN = (-0.333331527, 0.199937728, -0.142110549, 0.10666003, -0.0755221056, 0.0432118147, -0.0163678984, 0.00292068453)
_TANH = (-0.333331484, 0.133259872, -0.0530529459, 0.0172569805)
ERF_ABOVE = (1.12837915, 0.189667386, 0.0526681593, 0.00373837073, 0.000285062848, 2.06647025e-06)
ERF_BELOW = (1, 0.501421126, 0.113819192, 0.0149143264, 0.00115738232, 3.82700234e-05)


def library(name: str, *operands: Vector) -> Vector:
    """A function of the C library, applied to each lane."""
    operands = tuple(operands[0].unify(*operands[1:]))
    first = operands[0]
    symbol = name if first.dtype == F64 else f"{name}f"
    lanes = range(first.lanes)
    return join([first.function.external(symbol, [x[lane] for x in operands], first.dtype) for lane in lanes])


def _for_float32(fit: Callable[[Vector], Vector]) -> Callable[[Vector], Vector]:
    return lambda x: fit(x) if x.dtype == F32 else library(fit.__name__, x)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def nearest_int32(x: Vector) -> Vector:
    """For magnitudes under 2**22. Ties go to even."""
    return (x + ROUNDER).view(I32) - 0x4B400000


def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """`exp(x)` as a fraction near 1, and `ROUNDER` plus a power of two."""
    shifted = fma(x, 1 / math.log(2), ROUNDER)
    power = shifted - ROUNDER
    return _polynomial(fma(power, -LN2_LOW, fma(power, -LN2_HIGH, x)), _EXP), shifted


def _wide_exp_parts(x: Vector, degree: int = 13) -> tuple[Vector, Vector]:
    """`exp(x)` in float64, as 1 plus a small number, and a power of two."""
    shifted = fma(x, 1 / math.log(2), _WIDE_ROUNDER)
    power = shifted - _WIDE_ROUNDER
    rest = fma(power, -_WIDE_LN2_LOW, fma(power, -_WIDE_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(2, degree + 1)])
    return fma(rest * rest, series, rest), shifted.view(I64) - 0x4338000000000000


def _two_to(power: Vector) -> Vector:
    return ((power + 1023) << 52).view(F64) if power.dtype == I64 else ((power + 127) << 23).view(F32)


def _scaled_at_once(x: Vector, power: Vector) -> Vector:
    """`x * 2**power` by AVX-512's instruction for that, which rounds as scaling in two steps does."""
    f, registers = x.function, x.lanes // 16
    every_lane, usual_rounding = f.constant(0xFFFF, U16), f.constant(4, I32)
    pairs = zip(x.split(registers), power.split(registers), strict=True)
    name = "llvm.x86.avx512.mask.scalef.ps.512"
    return join([f.external(name, [part, twos, part, every_lane, usual_rounding], F32, 16) for part, twos in pairs])


def exp(x: Vector) -> Vector:
    if x.dtype == F64:
        excess, power = _wide_exp_parts(x.clamp(-746.0, 710.0))
        return (excess + 1.0) * _two_to(power >> 1) * _two_to(power - (power >> 1))
    fraction, shifted = _exp_parts(x.clamp(-104.0, 89.0))
    if x.lanes % 16 == 0 and x.function.target.has("avx512f"):
        return _scaled_at_once(fraction, shifted - ROUNDER)
    power = shifted.view(I32) - 0x4B400000
    # Scaling in two steps reaches the subnormals and infinity.
    half = power >> 1
    return fraction * _two_to(half) * _two_to(power - half)


def expm1(x: Vector) -> Vector:
    if x.dtype == F64:
        excess, power = _wide_exp_parts(x.clamp(-40.0, 710.0))
    else:
        inside = x.clamp(-20.0, 89.0)
        shifted = fma(inside, 1 / math.log(2), ROUNDER)
        rest = fma(shifted - ROUNDER, -LN2_LOW, fma(shifted - ROUNDER, -LN2_HIGH, inside))
        excess = fma(rest * rest, _polynomial(rest, [1 / math.factorial(n) for n in range(2, 8)]), rest)
        power = shifted.view(I32) - 0x4B400000
    # The whole power of two could overflow before the result does.
    half = _two_to(power - 1)
    return where(abs(x) < 1e-20, x, fma(half, excess, half - 0.5) * 2.0)


def exp_of_nonpositive(x: Vector) -> Vector:
    """For softmax. Results under 2**-126 become zero, which also spares later products the slow subnormals."""
    if x.dtype != F32:
        return exp(x)
    fraction, shifted = _exp_parts(x.at_least(-88.0))
    return fraction * ((shifted.view(I32) + 127) << 23).view(F32)


def attention_weight(x: Vector) -> Vector:
    """`exp_of_nonpositive` in fewer steps. Its bound is on the error relative to 1, the largest weight of a row."""
    x = x.at_least(-88.0)
    shifted = fma(x, 1 / math.log(2), ROUNDER + 127)
    fraction = _polynomial(fma(x, 1 / math.log(2), (ROUNDER + 127) - shifted), _EXP2)
    return fraction * (shifted.view(I32) << 23).view(F32)


def _at_the_ends(x: Vector, logarithm: Vector) -> Vector:
    """The logarithm, put right where x is not a positive number."""
    logarithm = where(x < math.inf, logarithm, x)
    return where(x <= 0.0, where(x == 0.0, -math.inf, x * 0.0 + math.nan), logarithm)


def _wide_log(x: Vector, terms: int = 10) -> Vector:
    """Of a float64 that is positive and normal."""
    power = (x.view(I64) - 0x3FE6A09E667F3BCD) >> 52
    mantissa, exponent = (x.view(I64) - (power << 52)).view(F64), power.to(I32).to(F64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    twice, square = ratio + ratio, ratio * ratio
    result = fma(twice * square, _polynomial(square, [1 / (2 * n + 3) for n in range(terms)]), twice)
    return fma(exponent, _WIDE_LN2_HIGH, fma(exponent, _WIDE_LN2_LOW, result))


def log(x: Vector) -> Vector:
    if x.dtype == F64:
        is_subnormal = x < 2.0**-1022
        result = _wide_log(where(is_subnormal, x * 2.0**52, x))
        return _at_the_ends(x, where(is_subnormal, result - 52 * math.log(2), result))
    is_subnormal = x < 2.0**-126
    # Split into a power of two and a mantissa between sqrt(1/2) and sqrt(2).
    bits = where(is_subnormal, x * 2.0**23, x).view(I32)
    power = (bits - 0x3F3504F3) >> 23
    mantissa = (bits - (power << 23)).view(F32)
    exponent = where(is_subnormal, power - 23, power).to(F32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    twice, square = ratio + ratio, ratio * ratio
    result = fma(twice * square, _polynomial(square, _ATANH), twice)
    return _at_the_ends(x, fma(exponent, LN2_HIGH, fma(exponent, LN2_LOW, result)))


def power(x: Vector, y: Vector) -> Vector:
    if x.dtype.kind != "f":
        return _integer_power(x, y)
    if x.dtype != F32:
        return library("pow", x, y)
    result = x.function.variable((x * x).splat(max(x.lanes, y.lanes)))
    with x.function.when((y != 2.0).any()):
        # In float64, so that a result which float32 can hold comes out exactly.
        size = abs(x).to(F64)
        exponent = _at_the_ends(size, _wide_log(size, terms=6)) * y.to(F64)
        excess, twos = _wide_exp_parts(exponent.clamp(-110.0, 90.0), degree=9)
        magnitude = ((excess + 1.0) * _two_to(twos)).to(F32)
        is_whole = y.intrinsic("floor") == y
        is_odd = is_whole & ((y * 0.5).intrinsic("floor") != y * 0.5)
        signed = where(is_odd, magnitude.intrinsic("copysign", x), magnitude)
        is_one = (y == 0.0) | (x == 1.0) | ((x == -1.0) & (abs(y) == math.inf))
        result.value = where(is_one, 1.0, where((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, signed))
    return result.value


def _integer_power(x: Vector, y: Vector) -> Vector:
    """By squaring. A negative power is a fraction, which truncates to 0 unless the base is 1 or -1."""
    f = x.function
    result, square = f.variable(f.constant(1, x.dtype, max(x.lanes, y.lanes))), f.variable(x)
    bits = f.variable(where(y < 0, y & 1, y))
    with f.forever() as leave_if:
        result.update_if(bits.value & 1 != 0, result.value * square.value)
        bits.value >>= 1
        leave_if(~(bits.value != 0).any())
        square.value *= square.value
    return where((y < 0) & (abs(x) != 1), 0, result.value)


def fmod(x: Vector, y: Vector) -> Vector:
    if x.dtype != F32:
        return x % y
    # While the quotient has few digits, none of this is rounded in float64.
    quotient = (x.to(F64) / y.to(F64)).intrinsic("trunc")
    result = x.function.variable((x.to(F64) - quotient * y.to(F64)).to(F32).intrinsic("copysign", x))
    with x.function.when(((abs(quotient) >= 2.0**28) | result.value.is_nan()).any(), rarely=True):
        result.value = x % y
    return result.value


def log1p(x: Vector) -> Vector:
    total = x + 1.0
    # The quotient undoes the rounding of the sum.
    return where((total == 1.0) | (x == math.inf), x, log(total) * (x / (total - 1.0)))


def tanh(x: Vector) -> Vector:
    if x.dtype == F64:
        excess = expm1((abs(x) * 2.0).at_most(40.0))
        return (excess / (excess + 2.0)).intrinsic("copysign", x)
    # Subtracting from 1 last keeps the distance to 1 right, which is what GELU goes on to use.
    small = exp_of_nonpositive(abs(x) * -2.0)
    far = (1.0 - (small + small) / (small + 1.0)).intrinsic("copysign", x)
    square = x * x
    return where(square < 0.25, fma(square, _polynomial(square, _TANH), 1.0) * x, far)


@_for_float32
def erf(x: Vector) -> Vector:
    # By 5 the quotient has passed 1, so the ends are exactly -1 and 1.
    x = x.clamp(-5.0, 5.0)
    square = x * x
    return (x * _polynomial(square, ERF_ABOVE) / _polynomial(square, ERF_BELOW)).clamp(-1.0, 1.0)


def sigmoid(x: Vector) -> Vector:
    small = exp_of_nonpositive(-abs(x))
    return where(x < 0.0, small, 1.0) / (small + 1.0)


def _sine(x: Vector, name: str, half_turns: float) -> Vector:
    """`sin(x + half_turns * pi)`. The angle is reduced in float64, which is enough up to about 10**4."""
    wide = x.to(F64)
    shifted = fma(wide, 1 / math.pi, half_turns) + 1.5 * 2**52
    turns = shifted - 1.5 * 2**52
    angle = fma(turns - half_turns, -math.pi, wide).to(F32)
    square = angle * angle
    sign = shifted.view(U32).shuffle(range(0, 2 * x.lanes, 2)) << 31
    result = x.function.variable((fma(angle * square, _polynomial(square, _SIN), angle).view(U32) ^ sign).view(F32))
    is_far = abs(x) > 1e4
    with x.function.when(is_far.any(), rarely=True):
        result.update_if(is_far, library(name, x))
    return result.value


@_for_float32
def sin(x: Vector) -> Vector:
    return _sine(x, "sin", 0.0)


@_for_float32
def cos(x: Vector) -> Vector:
    return _sine(x, "cos", 0.5)


@_for_float32
def tan(x: Vector) -> Vector:
    return sin(x) / cos(x)


def _angle(y: Vector, x: Vector) -> Vector:
    """Of a point in the first quadrant."""
    is_steep = y > x
    ratio = where(is_steep, x, y) / where(is_steep, y, x)
    square = ratio * ratio
    angle = fma(ratio * square, _polynomial(square, _ATAN), ratio)
    return where(is_steep, math.pi / 2 - angle, angle)


def _other_side(x: Vector) -> Vector:
    """Of a right triangle whose hypotenuse is 1."""
    return ((1.0 - x) * (x + 1.0)).intrinsic("sqrt")


@_for_float32
def atan(x: Vector) -> Vector:
    return _angle(abs(x), x.function.constant(1, F32)).intrinsic("copysign", x)


@_for_float32
def asin(x: Vector) -> Vector:
    return _angle(abs(x), _other_side(x)).intrinsic("copysign", x)


@_for_float32
def acos(x: Vector) -> Vector:
    angle = _angle(_other_side(x), abs(x))
    return where(x < 0.0, math.pi - angle, angle)


def _converts_halves(x: Vector) -> bool:
    return x.function.target.has("f16c") or x.function.target.has("neon")


def from_float16(bits: Vector) -> Vector:
    if _converts_halves(bits):
        return bits.view(F16).to(F32)
    wide = bits.to(U32)
    magnitude = (wide & 0x7FFF) << 13
    finite = (magnitude.view(F32) * 2.0**112).view(U32)
    return (where(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite) | ((wide & 0x8000) << 16)).view(F32)


def to_float16(x: Vector) -> Vector:
    """Rounds to the nearest, ties to even."""
    if _converts_halves(x):
        return x.to(F16).view(U16)
    magnitude = abs(x)
    bits = magnitude.view(U32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Beside one half, the spacing of float32 is that of float16's subnormals.
    subnormal = (magnitude + 0.5).view(U32) - 0x3F000000
    result = where(magnitude < 2.0**-14, subnormal, normal.at_most(0x7C00))
    return (where(x.is_nan(), 0x7E00, result) | ((x.view(U32) >> 16) & 0x8000)).to(U16)


def from_bfloat16(bits: Vector) -> Vector:
    return (bits.to(U32) << 16).view(F32)


def to_bfloat16(x: Vector) -> Vector:
    """Rounds to the nearest, ties to even."""
    bits = x.view(U32)
    return where(x.is_nan(), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(U16)
