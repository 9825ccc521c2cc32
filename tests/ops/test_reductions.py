import ml_dtypes
import numpy as np
import pytest
from tracing import check, check_refused, check_with_peer, normal

X = np.abs(normal(2, 3, 4))
EMPTY_RESULTS = {"Sum": 0, "Prod": 1, "Max": -np.inf, "Min": np.inf, "Mean": 0}
EMPTY_RESULTS |= {"L1": 0, "L2": 0, "SumSquare": 0, "LogSum": -np.inf, "LogSumExp": -np.inf}


@pytest.mark.parametrize("name", EMPTY_RESULTS)
def test_against_onnxruntime(name):
    check_with_peer(f"Reduce{name}", [X])
    check_with_peer(f"Reduce{name}", [X, [-1, 0]], keepdims=0)


@pytest.mark.parametrize(("name", "result"), EMPTY_RESULTS.items())
def test_reducing_nothing(name, result):
    check(f"Reduce{name}", [normal(2, 0), [1]], np.full((2, 1), result, np.float32))


def test_no_axes_still_applies_the_other_steps():
    check("ReduceSum", [X, np.int64([])], X, noop_with_empty_axes=1)
    check("ReduceSumSquare", [X], X * X, noop_with_empty_axes=1)
    check("ReduceL1", [np.float32(-2)], np.float32(2))


def test_integers_and_booleans():
    check("ReduceMean", [np.int32([[2**31 - 1, 2**31 - 1], [-3, 0]]), [1]], np.int32([2**31 - 1, -1]), keepdims=0)
    check("ReduceMean", [np.uint64([2**63, 2])], np.uint64([2**62 + 1]))
    check("ReduceL2", [np.int32([300000, 400000])], np.int32([500000]))
    check("ReduceMax", [np.int64([2**60, 2**60 + 1])], np.int64([2**60 + 1]))
    check("ReduceMin", [np.zeros(0, bool)], np.array([True]))
    check("ReduceMax", [np.int8([])], np.int8([-128]))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_accumulate_widely(dtype):
    ones = np.ones((4096, 2), dtype)
    check("ReduceSum", [ones, [0]], np.full((1, 2), 4096, dtype))
    check("CumSum", [ones[:, 0], 0], np.arange(1.0, 4097).astype(dtype))


def test_log_sum_exp_of_extreme_values():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]])
    expected = np.float32([1000 + np.log(2), -np.inf, np.inf, np.nan])
    check("ReduceLogSumExp", [x, [1]], expected, keepdims=0)
    check("LogCumSumExp", [x], np.stack([x[:, 0], expected], 1), axis=1)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_softmax(op):
    check_with_peer(op, [X * 100], axis=1)
    check(op, [normal(2, 0)], normal(2, 0))


def test_log_softmax_keeps_small_results_and_counts_ties():
    expected = np.float32([[-np.exp(-30), -30], [-np.log(2), -np.log(2)]])
    check("LogSoftmax", [np.float32([[0, -30], [5, 5]])], expected, atol=0)


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_cum_sum(exclusive, reverse):
    check_with_peer("CumSum", [X, np.int32(-2)], exclusive=exclusive, reverse=reverse)
    check("CumSum", [normal(0), 0], normal(0), exclusive=exclusive, reverse=reverse)


def test_cum_prod():
    check("CumProd", [np.int32([2, 3, 4]), 0], np.int32([12, 4, 1]), exclusive=1, reverse=1)


def test_misfits_are_refused():
    check_refused("ReduceSum", [X, [3]], "out of range")
    check_refused("Softmax", [np.int32([1])], "not defined for int32")
    check_refused("CumSum", [X, [0, 1]], "one element")


@pytest.mark.parametrize("others", [0.0, -16.5])
def test_a_long_float16_softmax_neither_overflows_nor_loses_its_small_terms(others):
    x = np.full(200_000, others, np.float16)
    x[0] = 0
    weights = np.exp(x.astype(np.float64))
    check("Softmax", [x], (weights / weights.sum()).astype(np.float16), rtol=1e-3, atol=0)
