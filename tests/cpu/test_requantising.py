import numpy as np
import pytest
from support import parse, plain, session

from onnxjit.errors import Fail

TEXT = """(uint8[n,1] a) => (q, y) {
    sums = MatMulInteger(a, b)
    x = Cast<to = 1>(sums)
    q = QuantizeLinear(x, scale, zero)
    r = QuantizeLinear(x, scale, zero)
    y = DequantizeLinear(r, scale, zero)
}"""


def both(scale):
    weights = {"b": np.arange(-20, 20, dtype=np.int8)[None], "scale": np.float32(scale), "zero": np.uint8(100)}
    model, feeds = parse(TEXT, **weights), {"a": np.arange(256, dtype=np.uint8)[:, None]}
    return session(model).run(None, feeds), plain(model, feeds)


@pytest.mark.parametrize("scale", [6, 14, 4.4, 22.5, 82])
def test_ties_under_a_round_scale_go_to_even(scale):
    for got, want in zip(*both(scale), strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_calibrated_scale_is_at_most_rarely_one_step_off():
    (got, _), (want, _) = both(17.348213)
    difference = np.abs(got.astype(int) - want)
    assert difference.max() <= 1 and difference.mean() < 1e-3


def test_an_unknown_precision_is_refused():
    model = parse("(float[2] x) => (y) { y = QuantizeLinear<precision = -3>(x, s) }", opset=23, s=np.float32(1))
    with pytest.raises(Fail, match=r"QuantizeLinear .*-3 is not an ONNX element type"):
        session(model).run(None, {"x": np.ones(2, np.float32)})
