"""The kernel for products in which data picks each row's matrix."""

import numpy as np
import pytest
from kernel_support import TILINGS, check_kernel, small_numbers
from support import session, single_node

from onnxjit.errors import Fail

GROUPS = 6


def feeds(rows, count, depth, most=GROUPS, dtype=np.float32):
    choices = np.random.default_rng(rows).integers(0, most, (rows, count))
    return {"x": small_numbers(rows, depth, dtype=dtype), "choices": choices}


def model_of(example, weights, bias=None, constants=("w", "b"), **attributes):
    inputs = {"x": example["x"], "w": weights, "choices": example["choices"], "b": bias}
    return single_node("GroupedMatMul", inputs, constants=constants, **attributes)


@pytest.mark.parametrize("target", TILINGS)
def test_groups_of_any_size(target):
    runs = [feeds(40, 2, 19), feeds(1, 1, 19), feeds(9, 3, 19, most=1), feeds(0, 2, 19)]
    model = model_of(runs[0], small_numbers(GROUPS, 19, 301), small_numbers(GROUPS, 301))
    check_kernel("groupedproduct", model, *runs, target=target)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_types(dtype):
    run = feeds(7, 2, 8, dtype=dtype)
    check_kernel("groupedproduct", model_of(run, small_numbers(GROUPS, 33, 8, dtype=dtype), transB=1), run)


def test_weights_that_are_fed():
    run = feeds(7, 2, 21) | {"w": small_numbers(GROUPS, 5, 21)}
    check_kernel("loop", model_of(run, run["w"], constants=(), transB=1), run)


@pytest.mark.parametrize("index", [-1, GROUPS, 2**40])
def test_a_group_out_of_range_is_refused(index):
    run = feeds(3, 2, 8)
    run["choices"][1, 1] = index
    with pytest.raises(Fail, match=f"group index {index} is out of range"):
        session(model_of(run, small_numbers(GROUPS, 8, 8))).run(None, run)


@pytest.mark.parametrize("target", ["avx512", "baseline"])
def test_quantised_experts_of_an_odd_depth(target):
    def routed(rows):
        return {"x": small_numbers(rows, 18), "router": small_numbers(rows, GROUPS) / 4}

    inputs = routed(30) | {"w1": small_numbers(GROUPS, 34, 9, dtype=np.uint8), "s1": small_numbers(GROUPS, 34) / 64}
    inputs |= {"b1": None, "w2": small_numbers(GROUPS, 18, 17, dtype=np.uint8), "s2": small_numbers(GROUPS, 18) / 64}
    model = single_node("com.microsoft.QMoE", inputs, constants=["w1", "s1", "w2", "s2"], k=2)
    check_kernel("groupedproduct", model, routed(30), routed(1), target=target, tolerance=1e-5)
