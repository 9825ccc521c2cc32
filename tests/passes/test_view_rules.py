import pytest
from rewriting import check
from support import assert_same, parse, plain, run_with_kernels, session
from tracing import normal

X = {"x": normal(2, 3, 4)}
IMAGE = {"x": normal(1, 2, 5, 6)}


def test_reshapes_merge():
    check("t = Reshape(x, s); y = Reshape(t, r)", X, "Reshape", s=[-1, 2], r=[0, 2, 1])


def test_reshapes_cancel():
    check("t = Unsqueeze(x, a); y = Squeeze(t, a)", X, "", a=[1])


def test_a_literal_zero_survives_a_chain():
    body = "t = Reshape(x, s); y = Reshape<allowzero=1>(t, r)"
    check(body, {"x": normal(2, 0, 5)}, "Reshape", s=[10, -1], r=[0, 7, 0])


def test_moving_axes_of_size_one_is_a_reshape_only_if_they_are_fixed():
    check("y = Transpose<perm=[1,0,2]>(x)", {"x": normal(1, 3, 4)}, "Reshape", when_open="Transpose")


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


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm=[2,0,1]>(x) u = Transpose<perm=[1,2,0]>(t) y = Exp(u)",
        "t = Transpose<perm=[2,0,1]>(x) s = Sigmoid(t) u = Mul(t, s) y = Transpose<perm=[1,2,0]>(u)",
        "t = Slice(x, one, four, two) u = Slice(t, one, two, two) y = Exp(u)",
        "t = Gather<axis=1>(x, one) y = Exp(t)",
        "t = Expand(x, wide) u = Expand(t, wider) y = Exp(u)",
    ],
)
def test_other_chains_of_views_need_no_rule_to_be_one_kernel(body):
    lists = {"one": [1], "two": [2], "four": [4], "wide": [2, 1, 1, 1], "wider": [3, 1, 1, 1, 1]}
    model = parse(f"(float[2,3,4] x) => (y) {{ {body} }}", **lists)
    outputs, kernels = run_with_kernels(session(model), X)
    assert kernels == ["loop"]
    assert_same(outputs, plain(model, X))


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
