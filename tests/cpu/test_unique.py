import numpy as np
import pytest
from kernel_support import check_kernel, small_numbers
from support import assert_same, plain, session, single_node


@pytest.mark.parametrize(("dtype", "is_sorted"), [(np.int64, 1), (np.float32, 0), (np.int8, 1), (np.bool_, 1)])
def test_any_length(dtype, is_sorted):
    sizes = [(40, 4), (1, 1), (0, 1), (3000, 900)]
    runs = [{"x": small_numbers(3, length, dtype=dtype, most=most)} for length, most in sizes]
    check_kernel("unique", single_node("Unique", runs[0], 4, sorted=is_sorted), *runs)


def test_nans_are_one_element_and_so_are_zeros():
    feeds = {"x": np.float32([np.nan, 0, 3, -0.0, -np.nan, -np.inf, 3])}
    check_kernel("unique", single_node("Unique", feeds, 4), feeds)
    check_kernel("unique", single_node("com.microsoft.Unique", feeds, 3), feeds)


def test_strings():
    feeds = {"x": np.array([["b", "a"], ["c", "b"]], object)}
    model = single_node("Unique", feeds, 4)
    assert_same(session(model).run(None, feeds), plain(model, feeds))
