import ml_dtypes
import numpy as np
import pytest
from kernel_support import TILINGS, check_kernel, small_numbers
from support import parse, single_node
from tracing import normal


def check(op, arrays, axis, target=None, **attributes):
    runs = [{"x": x, "axis": np.int64(axis)} for x in arrays]
    check_kernel("scan", single_node(op, runs[0], constants=["axis"], **attributes), *runs, target=target)


@pytest.mark.parametrize("target", TILINGS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_sums_are_taken_in_order(target, axis):
    shapes = [(3, 5, 33), (1, 1, 1), (2, 0, 4), (2, 3, 0), (3, 300, 515), (1, 2, 1100)]
    check("CumSum", [normal(*shape) for shape in shapes], axis, target)


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("op", ["CumSum", "CumProd"])
def test_exclusive_and_reverse(op, exclusive, reverse):
    check(op, [normal(7, 32), normal(1, 9)], 0, exclusive=exclusive, reverse=reverse)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int32, np.uint64])
def test_narrow_floats_accumulate_in_float32_and_integers_wrap(dtype):
    check("CumSum", [small_numbers(900, 17, dtype=dtype, most=100)], 0)


def test_neighbouring_work_joins_the_scan():
    model = parse(
        """(int64[9, 20] ids) => (y) {
            wanted = Greater(ids, zero)
            mask = Cast<to = 7>(wanted)
            turned = Transpose(mask)
            counts = CumSum<reverse = 1>(turned, zero)
            y = Mul(counts, turned)
        }""",
        zero=np.int64(0),
    )
    check_kernel("scan", model, {"ids": small_numbers(9, 20, dtype=np.int64)})
