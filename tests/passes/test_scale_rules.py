import numpy as np
import pytest
from rewriting import check
from tracing import normal

IMAGE = {"x": normal(2, 4, 6, 6)}
ROWS = {"x": normal(2, 5, 4)}


@pytest.mark.parametrize("bias", ["", ", b"])
@pytest.mark.parametrize(
    ("op", "group", "shape"),
    [
        ("Conv", 1, (6, 4, 3, 3)),
        ("Conv", 2, (6, 2, 3, 3)),
        ("ConvTranspose", 1, (4, 6, 2, 2)),
        ("ConvTranspose", 2, (4, 3, 2, 2)),
    ],
)
def test_batch_normalisation_folds(op, group, shape, bias):
    body = f"t = {op}<group={group}>(x, w{bias}); y = BatchNormalization(t, g, h, m, v)"
    b, g, h, m, v = normal(5, 6)
    check(body, IMAGE, op, w=normal(*shape), b=b, g=g, h=h, m=m, v=v**2 + 1)


@pytest.mark.parametrize("op", ["Mul", "Div", "Add"])
@pytest.mark.parametrize(
    ("c", "folds"),
    [
        (2.0, True),
        (normal(6, 1, 1), True),
        (normal(6), False),
        (normal(2, 1, 1, 1), False),
        (normal(1, 6, 6, 6), False),
        (normal(1, 1, 1, 1, 1), False),
        (np.nan, False),
    ],
)
def test_only_finite_constants_for_each_channel_fold(op, c, folds):
    check(f"t = Conv(x, w); y = {op}(t, c)", IMAGE, "Conv" if folds else f"Conv {op}", w=normal(6, 4, 1, 1), c=c)


@pytest.mark.parametrize(("op", "c"), [("Mul", np.inf), ("Add", np.inf), ("Div", 0.0)])
def test_no_weight_becomes_infinite(op, c):
    check(f"t = Conv(x, w); y = {op}(t, c)", IMAGE, f"Conv {op}", w=normal(6, 4, 1, 1), c=c)


def test_dividing_by_a_product_stays():
    check("t = Conv(x, w); y = Div(c, t)", IMAGE, "Conv Div", w=normal(6, 4, 1, 1), c=3.0)


@pytest.mark.parametrize(("op", "feeds", "shape"), [("Conv", IMAGE, (6, 4, 3, 3)), ("MatMul", ROWS, (4, 3))])
def test_a_product_that_may_be_counting_is_divided_afterwards(op, feeds, shape):
    check(f"t = {op}(x, w); y = Div(t, c)", feeds, f"{op} Div", w=np.ones(shape, np.float32), c=41.0)


def test_a_constant_that_adds_channels_stays():
    check("t = Conv(x, w); y = Mul(t, c)", IMAGE, "Conv Mul", w=normal(1, 4, 1, 1), c=normal(6, 1, 1))


def test_a_result_that_is_read_twice_stays():
    check("t = Conv(x, w); y = Mul(t, c)", IMAGE, "Conv Mul", outputs="y, t", w=normal(6, 4, 1, 1), c=2.0)


def test_a_bias_that_is_fed_stays():
    check("t = Conv(x, w, b); y = Mul(t, c)", {**IMAGE, "b": normal(6)}, "Conv Mul", w=normal(6, 4, 1, 1), c=2.0)


def test_shared_weights_are_not_changed():
    body = "t = Conv(x, w); y = Mul(t, c); z = Conv<strides=[2,2]>(x, w)"
    check(body, IMAGE, "Conv Conv", outputs="y, z", w=normal(6, 4, 1, 1), c=2.0)


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_weights_never_overflow_or_vanish(scale):
    feeds = {"x": ROWS["x"] / np.float32(scale)}
    check("t = MatMul(x, w); y = Mul(t, c)", feeds, "MatMul Mul", w=normal(4, 3) * np.float32(scale), c=scale)


def test_scales_and_shifts_fold_into_a_product():
    body = "t = MatMul(x, w); u = Add(t, b); v = Mul(c, u); y = Sub(v, c)"
    check(body, ROWS, "MatMul Add", w=normal(4, 3), b=normal(1, 3), c=normal(3))


@pytest.mark.parametrize(("w", "c"), [((4, 5), (5, 1)), ((4, 5), (1, 1, 1, 1)), ((4,), (5,)), ((4, 1), (5,))])
def test_scales_that_are_not_for_columns_stay(w, c):
    check("t = MatMul(x, w); y = Mul(t, c)", ROWS, "MatMul Mul", w=normal(*w), c=normal(*c))


def test_half_precision_stays():
    feeds = {"x": normal(2, 4, dtype=np.float16)}
    check("t = MatMul(x, w); y = Mul(t, c)", feeds, "MatMul Mul", w=normal(4, 3, dtype=np.float16), c=np.float16(3))
