import itertools

import numpy as np
import pytest
from rewriting import check, model_of, operators, optimised
from tracing import normal, run_typed

X = {"x": normal(2, 3, 4)}
IMAGE = {"x": normal(1, 2, 5, 6)}


def test_reshapes_merge():
    check("t = Reshape(x, s); y = Reshape(t, r)", X, "Reshape", s=[-1, 2], r=[0, 2, 1])


def test_reshapes_cancel():
    check("t = Unsqueeze(x, a); y = Squeeze(t, a)", X, "", a=[1])


def test_a_literal_zero_survives_a_chain():
    body = "t = Reshape(x, s); y = Reshape<allowzero=1>(t, r)"
    check(body, {"x": normal(2, 0, 5)}, "Reshape", s=[10, -1], r=[0, 7, 0])


def test_expands_merge():
    check("t = Expand(x, s); y = Expand(t, r)", X, "Expand", s=[2, 1, 1, 1], r=[3, 1, 1, 1, 1])


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("y = Expand(x, c)", {"c": [1, 1]}),
        ("y = Pad(x, c)", {"c": [0] * 6}),
        ("y = Concat<axis=1>(x)", {}),
        ("y = Cast<to=1>(x)", {}),
        ("y = Slice(x, s, e)", {"s": [0], "e": [2**63 - 1]}),
    ],
)
def test_copies_go(body, constants):
    check(body, X, "", **constants)


def test_moves_that_keep_the_shape_stay():
    check("y = Slice(x, s, e, s, s)", X, "Slice", s=[-1], e=[-(2**63)])


@pytest.mark.parametrize(("index", "expected"), [(1, "Slice Reshape"), ([-1], "Slice"), ([0, 1], "Gather")])
def test_one_constant_index_is_a_slice(index, expected):
    check("y = Gather<axis=1>(x, i)", X, expected, when_open="Gather", i=index)


def test_an_index_out_of_range_is_left_to_the_run():
    assert operators(optimised(model_of("y = Gather(x, i)", X, i=2), X)) == "Gather"


def test_slices_of_different_axes_merge():
    check("t = Slice(x, s, e, a); y = Slice(t, r, s, r, r)", X, "Slice", s=[1], e=[3], a=[1], r=[-1])


def test_slices_of_one_fixed_axis_merge():
    feeds = {"x": normal(11)}
    ranges = [(1, 9, 1), (0, 99, 3), (-1, -99, -1), (8, 1, -2), (4, 4, 1), (-99, 2, 1)]
    for first, second in itertools.product(ranges, repeat=2):
        constants = {name: [number] for name, number in zip("bcdefg", first + second, strict=True)}
        model = model_of("t = Slice(x, b, c, a, d); y = Slice(t, e, f, a, g)", feeds, a=[0], **constants)
        graph = optimised(model, feeds)
        assert operators(graph) in ("Slice", "")
        np.testing.assert_array_equal(run_typed(graph, [feeds["x"]])[0], feeds["x"][slice(*first)][slice(*second)])


def test_slices_of_one_open_axis_stay():
    check("t = Slice(x, s, e); y = Slice(t, s, e)", {"x": normal(9)}, "Slice", when_open="Slice Slice", s=[1], e=[-1])


@pytest.mark.parametrize("attributes", ["pads=[1,0,0,2]", 'auto_pad="VALID"', "strides=[2,2], dilations=[1,2]"])
def test_zero_padding_joins_a_convolution(attributes):
    body = f"t = Pad(x, p); y = Conv<{attributes}>(t, w)"
    check(body, IMAGE, "Conv", p=[0, 0, 1, 2, 0, 0, 0, 3], w=normal(3, 2, 3, 2))


@pytest.mark.parametrize(
    ("pad", "p", "channels"),
    [
        ("Pad(x, p, one)", [0, 0, 1, 1, 0, 0, 1, 1], 2),
        ('Pad<mode="edge">(x, p)', [0, 0, 1, 1, 0, 0, 1, 1], 2),
        ("Pad(x, p)", [0, 1, 1, 1, 0, 0, 1, 1], 3),
        ("Pad(x, p)", [1, 0, 1, 1, 0, 0, 1, 1], 2),
    ],
)
def test_other_padding_stays(pad, p, channels):
    check(f"t = {pad}; y = Conv<pads=[1,1,1,1]>(t, w)", IMAGE, "Pad Conv", p=p, one=1.0, w=normal(3, channels, 3, 3))


def test_cropping_does_not_use_up_the_padding_of_a_convolution():
    body = "t = Pad(x, p); y = Conv<pads=[1,1,1,1]>(t, w)"
    check(body, IMAGE, "Slice Conv", p=[0, 0, -1, 1, 0, 0, 1, 1], w=normal(3, 2, 3, 3))


def test_zero_padding_takes_part_in_pooling():
    check("t = Pad(x, p); y = MaxPool<kernel_shape=[2,2]>(t)", IMAGE, "Pad MaxPool", p=[0, 0, 1, 1, 0, 0, 1, 1])
