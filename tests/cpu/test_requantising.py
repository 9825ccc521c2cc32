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


@pytest.mark.parametrize("scale", [6, 14, 4.4, 22.5, 82, 17.348213, 40002 / 4096, 0.125])
def test_integer_sums_are_divided_by_the_scale(scale):
    for got, want in zip(*both(scale), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
def test_the_floats_around_every_tie_round_as_their_quotients_do(dtype):
    limits = np.iinfo(dtype)
    steps = np.arange(limits.min - 8, limits.max + 8) + 0.5
    scales = np.float32([*np.exp(np.random.default_rng(0).uniform(-12, 6, 12)), 1, 3, 2**-70, 1 - 2**-24])
    for scale in scales:
        around = (steps * scale).astype(np.float32).view(np.int32)[:, None] + np.arange(-4, 5, dtype=np.int32)
        x = np.append(around.view(np.float32), np.float32([np.inf, -np.inf, np.nan, 3e38, -3e38, 0, 1e-44]))
        model = parse("(float[n] x) => (y) { y = QuantizeLinear(x, s, z) }", s=scale, z=dtype(5))
        with np.errstate(over="ignore"):
            want = np.fmin(np.fmax(np.rint(x / scale) + 5, limits.min), limits.max)
        np.testing.assert_array_equal(session(model).run(None, {"x": x})[0], want)


def test_an_unknown_precision_is_refused():
    model = parse("(float[2] x) => (y) { y = QuantizeLinear<precision = -3>(x, s) }", opset=23, s=np.float32(1))
    with pytest.raises(Fail, match=r"QuantizeLinear .*-3 is not an ONNX element type"):
        session(model).run(None, {"x": np.ones(2, np.float32)})
