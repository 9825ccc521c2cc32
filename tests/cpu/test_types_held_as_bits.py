import ml_dtypes
import numpy as np
import pytest
from support import assert_same, plain, session, single_node


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("MaxPool", ml_dtypes.float8_e5m2),
        ("MaxPool", ml_dtypes.int4),
        ("AveragePool", ml_dtypes.float8_e4m3fn),
        ("Conv", ml_dtypes.float8_e4m3fn),
    ],
)
def test_no_kernel_computes_on_their_bits(op, dtype):
    feeds = {"x": np.array([[[-2, 1, -1, -3, 2]]], np.float32).astype(dtype)}
    if op == "Conv":
        feeds["w"] = np.ones((1, 1, 2), dtype)
    model = single_node(op, feeds, kernel_shape=[2])
    assert_same(session(model).run(None, feeds), plain(model, feeds))
