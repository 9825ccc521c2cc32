import ml_dtypes
import numpy as np
import pytest
from comparing import check
from support import assert_same, plain, session, single_node, with_unknown_types


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("MaxPool", ml_dtypes.float8_e5m2),
        ("MaxPool", ml_dtypes.int4),
        ("AveragePool", ml_dtypes.float8_e4m3fn),
        ("Conv", ml_dtypes.float8_e4m3fn),
    ],
)
@with_unknown_types()
def test_no_kernel_computes_on_their_bits(op, dtype):
    feeds = {"x": np.array([[[-2, 1, -1, -3, 2]]], np.float32).astype(dtype)}
    if op == "Conv":
        feeds["w"] = np.ones((1, 1, 2), dtype)
    model = single_node(op, feeds, kernel_shape=[2])
    assert_same(session(model).run(None, feeds), plain(model, feeds))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn"])
def test_small_floats_are_decoded_by_a_kernel(name):
    dtype = getattr(ml_dtypes, name)
    feed = {"x": np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)}
    check(single_node("Cast", feed, opset=24, to=1), feed)
    if "e8m0" not in name:
        feed["scale"] = np.float32(0.3)
        check(single_node("DequantizeLinear", feed, opset=24), feed)
