import math

import ml_dtypes
import numpy as np
import pytest
from tracing import check, check_refused, check_with_peer, normal

INT64_MIN = np.iinfo(np.int64).min


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Min", "Max"])
@pytest.mark.parametrize("shapes", [((), ()), ((2, 1, 3), (4, 1)), ((0, 3), (1,))])
def test_broadcasting(op, shapes):
    check_with_peer(op, [normal(*shapes[0]), normal(*shapes[1]) + np.float32(5)])


@pytest.mark.parametrize("op", ["Sqrt", "Reciprocal", "Log", "Tan", "Asin", "Acosh", "Atanh", "Sigmoid", "Round"])
def test_functions_at_special_values(op):
    check_with_peer(op, [np.float32([-np.inf, -100, -2.5, -1, 0, 0.5, 1, 1.5, 100, np.inf, np.nan])])


def test_erf_is_accurate_in_float64():
    x = np.concatenate([np.linspace(-7, 7, 20001), np.logspace(-300, 0, 500), [np.inf, -np.inf, np.nan]])
    check("Erf", [x], np.array([math.erf(number) for number in x]), rtol=1e-15, atol=0)


def test_erf_of_a_scalar():
    check("Erf", [np.float32(-0.5)], np.float32(math.erf(-0.5)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_sums_round_once(dtype):
    parts = [np.array([value], dtype) for value in (4096, 1, -4096)]
    check("Sum", parts, np.array([1], dtype))
    check("Mean", parts, np.array([1 / 3], dtype))


def test_integer_division_truncates():
    dividend, divisor = np.int64([7, -7, 7, -7, 2**62 + 1, INT64_MIN]), np.int64([2, 2, -2, -2, 1, -1])
    check("Div", [dividend, divisor], np.int64([3, -3, -3, 3, 2**62 + 1, INT64_MIN]))
    check("Mod", [dividend, divisor], np.int64([1, 1, -1, -1, 0, 0]))
    check("Mod", [dividend, divisor], np.int64([1, -1, 1, -1, 0, 0]), fmod=1)


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integer_division_by_zero(op):
    check_refused(op, [np.int32([1, 2]), np.int32([1, 0])], "division by zero")
    check(op, [np.int32([]), np.int32([0])], np.int32([]))


def test_powers_of_mixed_types():
    check("Pow", [np.int32([2, 1, -1, -1, 3]), np.int64([-1, -5, -3, -2, 4])], np.int32([0, 1, -1, 1, 81]))
    check("Pow", [np.int64([3]), np.uint64([39])], np.int64([3**39]))
    check("Pow", [np.int64([10]), np.float32([0.5])], np.int64([3]))
    check("Pow", [np.float16([-2]), np.int64([3])], np.float16([-8]))


def test_extremes_propagate_nan_and_take_any_number_of_operands():
    operands = [np.float32([np.nan, 1, 2]), np.float32([0, np.nan, 5]), np.float32(3)]
    check("Max", operands, np.float32([np.nan, np.nan, 5]))
    check("Min", operands, np.float32([np.nan, np.nan, 2]))
    check("Min", operands[:1], operands[0])


def test_misfits_are_refused():
    check_refused("Add", [normal(2), normal(3)], "do not broadcast")
    check_refused("Add", [normal(2), np.int64([1, 2])], "one element type")
    check_refused("Sqrt", [np.int32([4])], "not defined for int32")
    check_refused("Mod", [np.int32([4]), np.int32([3])], "fmod must be", fmod=2)
