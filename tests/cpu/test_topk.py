import ml_dtypes
import numpy as np
import pytest
from kernel_support import TILINGS, check_kernel, small_numbers
from support import single_node
from tracing import normal


def check(cases, target=None, **attributes):
    runs = [{"x": x, "k": np.int64([count])} for x, count in cases]
    check_kernel("topk", single_node("TopK", runs[0], 2, opset=24, **attributes), *runs, target=target)


@pytest.mark.parametrize("target", TILINGS)
def test_counts_and_lengths(target):
    sizes = [(3, 70, 5), (1, 1, 1), (2, 33, 33), (2, 34, 2), (4, 9, 0), (0, 9, 2), (40, 5000, 100)]
    check([(normal(rows, length), count) for rows, length, count in sizes], target)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_first_of_equal_elements_wins(axis, largest):
    check([(small_numbers(40, 37, 21), 11)], axis=axis, largest=largest)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_nan_is_the_greatest_and_zeros_are_equal(dtype, largest):
    x = np.tile([0.0, np.nan, -0.0, np.inf, -np.nan, -np.inf, 1.5, -2.0], 7).astype(dtype)
    check([(x, 9), (x, 30), (x, 56)], largest=largest)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_integers_over_their_whole_range(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (3, 50), dtype, endpoint=True)
    x[:, 30:32] = limits.min, limits.max
    check([(x, 4), (x, 50)])


def test_rows_whose_groups_say_little():
    rising = np.arange(9000, dtype=np.float32)
    one_group_has_the_best = np.where(rising % 32 < 15, rising, 0)
    check([(rising, 17), (np.ones_like(rising), 17), (one_group_has_the_best, 16), (rising[::-1] // 7, 9000)])
