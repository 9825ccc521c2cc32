import itertools

import numpy as np
import pytest
from rewriting import check, integers
from tracing import normal

X = {"x": normal(2, 3, 4, 5)}
THERE, BACK = "t = Transpose<perm=[0,3,1,2]>(x);", "; y = Transpose<perm=[0,2,3,1]>(u)"


@pytest.mark.parametrize(("first", "second"), list(itertools.product(itertools.permutations(range(3)), repeat=2)))
def test_pairs_merge_or_cancel(first, second):
    body = f"t = Transpose<perm={list(first)}>(x); y = Transpose<perm={list(second)}>(t)"
    cancels = [first[axis] for axis in second] == [0, 1, 2]
    check(body, {"x": normal(3, 3, 3)}, "" if cancels else "Transpose")


def test_the_default_order_is_reversed():
    check("t = Transpose(x); y = Transpose(t)", X, "")


def test_moving_axes_of_size_one_is_a_reshape_only_if_they_are_fixed():
    check("y = Transpose<perm=[1,0,2]>(x)", {"x": normal(1, 3, 4)}, "Reshape", when_open="Transpose")


@pytest.mark.parametrize(
    ("middle", "weights", "expected"),
    [
        ("u = Exp(t)", {}, "Exp"),
        ("u = Mul(t, t)", {}, "Mul"),
        ("u = Add(c, t)", {"c": normal(5, 1, 4)}, "Add"),
        ("u = Softmax(t)", {}, "Softmax"),
        ("u = ArgMax(t)", {}, "ArgMax"),
        ("u = ArgMin<axis=-3, select_last_index=1>(t)", {}, "ArgMin"),
        ("u = ReduceSum(t, a)", {"a": [1]}, "ReduceSum"),
        ("u = Concat<axis=1>(t, c, t)", {"c": normal(2, 2, 3, 4)}, "Concat"),
        ("u = Slice(t, s, e)", {"s": [0, 1], "e": [2, 4]}, "Slice"),
        ("u = Slice(t, s, e, a, a)", {"s": [3], "e": [0], "a": [-1]}, "Slice"),
        ("u = Pad(t, p)", {"p": [0, 1, 2, 3, 4, 5, 0, 1]}, "Pad"),
        ("u = Pad(t, p, c, a)", {"p": [1, 2], "c": 7.0, "a": [-3]}, "Pad"),
        ('u = Pad<mode="reflect">(t, p, "", a)', {"p": [1, 2], "a": [1]}, "Pad"),
        ("u = QuantizeLinear(t, s)", {"s": 0.1}, "QuantizeLinear"),
        ("u = QuantizeLinear(t, s, z)", {"s": normal(5), "z": integers(5, dtype=np.int8)}, "QuantizeLinear"),
        ("u = QuantizeLinear<axis=-1, block_size=2>(t, s)", {"s": normal(2, 5, 3, 2)}, "QuantizeLinear"),
        ("s = Sigmoid(t); u = Mul(t, s)", {}, "Sigmoid Mul"),
    ],
)
def test_transposes_cancel_across(middle, weights, expected):
    check(THERE + middle + BACK, X, expected, **weights)


def test_transposes_cancel_across_a_normalisation():
    body = """m = ReduceMean(t, a); d = Sub(t, m); s = Mul(d, d); v = ReduceMean(s, a);
        r = Sqrt(v); n = Div(d, r); u = Mul(n, g)"""
    check(THERE + body + BACK, X, "ReduceMean Sub Mul ReduceMean Sqrt Div Mul", a=[-1], g=normal(4))


@pytest.mark.parametrize("axis", ["", "<axis=1>", "<axis=-3>"])
@pytest.mark.parametrize("domain", ["", "com.microsoft."])
def test_transposes_cancel_across_a_dequantise(domain, axis):
    feeds = {"x": integers(2, 3, 4, 5, dtype=np.uint8)}
    body = f"{THERE} u = {domain}DequantizeLinear{axis}(t, s, z) {BACK}"
    check(body, feeds, "DequantizeLinear", s=normal(5), z=integers(5, dtype=np.uint8))


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("ReduceMax<keepdims=0>(t, a)", "ReduceMax Transpose"),
        ("ReduceMax<keepdims=0>(t)", "ReduceMax"),
        ("ArgMax<keepdims=0, axis=2>(t)", "ArgMax Transpose"),
        ("ArgMax<keepdims=0, axis=1>(t)", "ArgMax"),
    ],
)
def test_axes_that_are_dropped(node, expected):
    check(f"{THERE} y = {node}", X, expected, a=[0, -1])


def test_two_transposes_become_one():
    check(THERE + "u = Transpose<perm=[0,3,1,2]>(w); y = Add(t, u)", {**X, "w": X["x"] + 1}, "Add Transpose")


def test_an_operand_of_lower_rank_is_reshaped():
    check(THERE + "u = Add(t, w)" + BACK, {**X, "w": normal(4)}, "Reshape Add")


@pytest.mark.parametrize(
    ("middle", "other", "outputs", "expected"),
    [
        ("y = Add(t, w)", normal(2, 5, 3, 4), "y", "Transpose Add"),
        ("y = Add(t, w)", normal(2, 1, 1, 1, 1), "y", "Transpose Add"),
        ("u = Transpose<perm=[0,2,1,3]>(w); y = Add(t, u)", normal(2, 3, 5, 4), "y", "Transpose Transpose Add"),
        ("y = Exp(t)", normal(), "y, t", "Transpose Exp"),
        ("u = Exp(t)" + BACK, normal(), "y, t, u", "Transpose Exp Transpose"),
    ],
)
def test_the_number_of_transposes_never_grows(middle, other, outputs, expected):
    check(THERE + middle, {**X, "w": other}, expected, outputs=outputs)
