import ml_dtypes
import numpy as np
import pytest
from tracing import check, check_refused, check_with_peer, normal

SPECIAL = np.float32([-np.inf, -0.0, 0, 1, np.inf, np.nan])


@pytest.mark.parametrize("op", ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
def test_comparisons_of_special_values(op):
    check_with_peer(op, [SPECIAL, SPECIAL[:, None]])


@pytest.mark.parametrize("op", ["And", "Or", "Xor"])
def test_truth_tables(op):
    check_with_peer(op, [[False, True], [[False], [True]]])


def test_strings_compare_and_are_selected():
    words = np.array(["a", "b"], object)
    check("Equal", [words, np.array("b", object)], np.array([False, True]))
    check("Where", [[True, False], words, np.array("z", object)], np.array(["a", "z"], object))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_shifts_beyond_the_width_leave_the_sign(dtype):
    bits = np.iinfo(dtype).bits
    x, amounts = np.array([[-3], [3]], dtype), np.array([1, bits, -1], dtype)
    check("BitShift", [x, amounts], np.array([[-2, -1, -1], [1, 0, 0]], dtype), direction="RIGHT", opset=28)
    check("BitShift", [x, amounts], np.array([[-6, 0, 0], [6, 0, 0]], dtype), direction="LEFT", opset=28)


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_classifying_floats(dtype):
    check("IsNaN", [SPECIAL.astype(dtype)], np.isnan(SPECIAL))
    check("IsInf", [SPECIAL.astype(dtype)], np.isneginf(SPECIAL), detect_positive=0)


def test_misfits_are_refused():
    check_refused("Where", [normal(2), normal(2), normal(2)], "must be boolean")
    check_refused("And", [np.int32([1]), np.int32([1])], "not defined for int32")
    check_refused("BitShift", [np.uint8([1]), np.uint8([1])], "direction must be", direction="UP")
