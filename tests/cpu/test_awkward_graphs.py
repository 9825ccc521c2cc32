"""Graphs at the edges of what symbolic sizes and fusion handle."""

import numpy as np
import pytest
from comparing import check, whole
from support import assert_same, parse, plain, session

pytestmark = pytest.mark.parametrize("optimise", [True, False])


@pytest.fixture(autouse=True)
def _checked(monkeypatch):
    monkeypatch.setenv("ONNXJIT_CHECKED", "1")


@pytest.mark.parametrize("op", ["Add", "MatMul"])
def test_a_product_of_sizes_that_is_one_broadcasts(op, optimise):
    text = (
        f"(float[n,m,4,4] x, float[k,4,4] w) => (y) {{ flat = Reshape(x, shape) y = {op}(flat, w) z = {op}(w, flat) }}"
    )
    feeds = [{"x": whole(n, m, 4, 4), "w": whole(6, 4, 4)} for n, m in [(1, 1), (2, 3)]]
    check(parse(text.replace("(y)", "(y, z)"), shape=[-1, 4, 4]), *feeds, optimise=optimise)


def test_sizes_that_are_one_only_through_another_broadcast(optimise):
    text = """(bool[a,b] x, float[c,d] w, float[k] v) => (y) {
        condition = Reshape(x, flat) chosen = Reshape(w, flat) y = Where(condition, chosen, v) }"""
    check(parse(text, flat=[-1]), {"x": np.ones((1, 1), bool), "w": whole(1, 1), "v": whole(9)}, optimise=optimise)


def test_an_empty_reshape_does_not_stretch_the_other_axes(optimise):
    text = """(float[m] x, float[n,m] like, float[k] other) => (y) {
        wide = Shape(like) spread = Expand(x, wide) rows = Shape<end=1>(like) columns = Shape(other)
        shape = Concat<axis=0>(rows, columns) reshaped = Reshape<allowzero=1>(spread, shape)
        y = ReduceSum(reshaped, first) }"""
    sizes = [(2, 3, 3), (0, 3, 5000)]
    feeds = [{"x": whole(m), "like": whole(n, m), "other": whole(k)} for n, m, k in sizes]
    check(parse(text, first=[0]), *feeds, optimise=optimise)


@pytest.mark.parametrize("step", [2**47, -(2**47), 2**63 - 1, -(2**63)])
def test_huge_steps(step, optimise):
    text = """(float[n,70000] x) => (y) {
        a = Slice(x, start, end, first, step) y = Slice(a, start, end, first, step) }"""
    start, end = (0, 2**63 - 1) if step > 0 else (-1, -(2**63))
    check(parse(text, start=[start], end=[end], first=[0], step=[step]), {"x": whole(3, 70000)}, optimise=optimise)


def test_channels_that_are_a_multiple_of_another_open_size(optimise):
    model = parse("(float[1,c,9] x, float[f,g,k] w) => (y) { y = Conv<group=2>(x, w) }")
    check(
        model,
        {"x": whole(1, 6, 9), "w": whole(10, 3, 2)},
        {"x": whole(1, 2, 9), "w": whole(2, 1, 3)},
        optimise=optimise,
    )


def test_a_long_chain(optimise):
    links = " ".join(f"v{i + 1} = {['Neg', 'Floor', 'Abs'][i % 3]}(v{i})" for i in range(600))
    model = parse(f"(float[n,8] x) => (v600) {{ v0 = MatMul(x, w) {links} }}", w=whole(8, 8))
    check(model, {"x": whole(3, 8)}, optimise=optimise)


def test_a_long_chain_of_stored_weights(optimise):
    links = " ".join(f"w{i + 1} = Neg(w{i})" for i in range(1100))
    model = parse(f"(float[n,9] x) => (y) {{ {links} y = MatMul(x, w1100) }}", w0=whole(9, 9))
    check(model, {"x": whole(3, 9)}, optimise=optimise)


def test_branches_and_captures_after_a_warm_start(optimise):
    model = parse(
        """(float[n] x, int64 count, bool flag) => (y) {
        twice = Add(x, x)
        a = If(flag) <then_branch = t () => (p) { p = Neg(twice) }, else_branch = e () => (q) { q = Mul(twice, x) }>
        y = Loop(count, , a) <body = b (int64 i, bool go, float[?] v) => (more, next) {
            more = Identity(go) total = ReduceSum<keepdims=0>(v) is_low = Less(total, zero)
            next = If(is_low) <
                then_branch = t () => (r) { r = Concat<axis=0>(v, twice) },
                else_branch = e () => (s) { s = Sub(v, one) }>
        }>
    }""",
        zero=np.float32(0),
        one=np.float32(1),
    )
    # Each session finds the earlier ones' plans in the cache, and needs one more.
    for length, count, flag in [(3, 0, True), (4, 1, True), (5, 6, True), (2, 6, False), (0, 2, False)]:
        feed = {"x": -np.abs(whole(length)), "count": np.array(count), "flag": np.array(flag)}
        assert_same(session(model, optimise=optimise).run(None, feed), plain(model, feed))
