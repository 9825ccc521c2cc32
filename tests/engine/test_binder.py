"""The generated binder against Python's own integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, parse, plain, session

import onnxjit

LEAST, GREATEST = -(2**63), 2**63 - 1
INTEGERS = st.one_of(
    st.integers(-9, 9), st.sampled_from([LEAST, LEAST + 1, GREATEST, 2**62, -(2**62), 2**32, 2**48 + 1])
)
X = np.arange(7, dtype=np.float32)


def agrees_or_both_refuse(model, compiled, feed):
    try:
        expected = plain(model, feed)
    except onnxjit.Fail:
        with pytest.raises(onnxjit.Error):
            compiled.run(None, feed)
    else:
        assert_same(compiled.run(None, feed), expected)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_by_any_integers(step):
    text = "(float[n] x, int64[1] start, int64[1] end) => (y) { part = Slice(x, start, end, axis, step) y = Neg(part) }"
    model = parse(text, axis=np.int64([0]), step=np.int64([step]))
    compiled = session(model)

    @given(st.lists(st.tuples(INTEGERS, INTEGERS), min_size=8, max_size=8))
    def check(bounds):
        for start, end in bounds:
            agrees_or_both_refuse(model, compiled, {"x": X, "start": np.int64([start]), "end": np.int64([end])})

    check()


@pytest.mark.parametrize(
    "shape", [[2**32, 2**32, 1], [2**62, 4, 1], [2**22, 2**21, 2**21], [GREATEST] * 3, [-1, -1, 1]]
)
def test_sizes_whose_product_wraps_around_pass_no_guard(shape):
    compiled = session(parse("(float[1] x, int64[3] s) => (y) { y = Expand(x, s) }"))
    assert compiled.run(None, {"x": X[:1], "s": np.int64([2, 3, 4])})[0].shape == (2, 3, 4)
    with pytest.raises(onnxjit.Fail, match="Expand node"):
        compiled.run(None, {"x": X[:1], "s": np.int64(shape)})


def test_quotients_of_either_sign():
    text = """(float[1] x, int64[1] a, int64[1] b) => (y) {
        q = Div(a, b) r = Mod(a, b) sum = Add(q, r) size = Abs(sum) y = Expand(x, size)
    }"""
    model = parse(text)
    compiled = session(model)
    for a in range(-7, 8):
        for b in range(-3, 4):
            agrees_or_both_refuse(model, compiled, {"x": X[:1], "a": np.int64([a]), "b": np.int64([b])})
