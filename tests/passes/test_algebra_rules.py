import numpy as np
import pytest
from rewriting import check, integers, model_of, optimised
from tracing import compiled, normal, run_typed

X = {"x": normal(2, 3)}
SPECIAL = {"x": np.float32([-np.inf, -2, -0.0, 0, 0.5, 3, 1e30, np.inf, np.nan])}


@pytest.mark.parametrize(
    ("body", "c", "expected"),
    [
        ("y = Mul(x, c)", 1.0, ""),
        ("y = Mul(c, x)", [1.0, 1.0, 1.0], ""),
        ("y = Div(x, c)", 1.0, ""),
        ("y = Add(c, x)", -0.0, ""),
        ("y = Add(c, x)", 0.0, "Add"),
        ("y = Add(x, c)", [-0.0, 0.0, -0.0], "Add"),
        ("y = Sub(x, c)", -0.0, "Add"),
        ("y = Sub(x, c)", 0.0, ""),
        ("y = Sub(c, x)", 0.0, "Sub"),
        ("y = Div(c, x)", 1.0, "Div"),
        ("y = Mul(x, c)", 0.0, "Mul"),
        ("y = Mul(x, c)", [1.0, 1.0, 2.0], "Mul"),
        ("y = Mul(x, c)", np.ones((4, 1, 1), np.float32), "Expand"),
        ("y = Add(x, c)", [[[-0.0]]], "Expand"),
        ("s = Shape(x); z = ConstantOfShape(s); y = Sub(x, z)", 0.0, ""),
        ("y = Sub(x, c)", 3.0, "Add"),
    ],
)
def test_neutral_operands(body, c, expected):
    check(body, X, expected, c=c)


def test_adding_zero_to_integers_does_nothing():
    check("y = Add(x, c)", {"x": integers(3, dtype=np.int32)}, "", c=np.int32(0))


def test_adding_zero_clears_the_sign_of_zero():
    feeds = {"x": np.float32([-0.25, 0.5])}
    model = model_of("t = Ceil(x); u = Add(t, c); y = Reciprocal(u)", feeds, c=[0.0, 0.0])
    np.testing.assert_array_equal(compiled(model, feeds)[0], [np.inf, 1])


def test_minus_one_is_not_the_greatest_unsigned_number():
    check("y = Pow(x, c)", {"x": np.float32([1, 0.5])}, "Pow", c=np.uint8(255))


@pytest.mark.parametrize(
    ("c", "expected"), [(-4.0, "Mul"), *((c, "Div") for c in (3.0, 0.0, np.inf, 2.0**-140, 2.0**127, np.nan))]
)
def test_division_by_a_constant(c, expected):
    check("y = Div(x, c)", SPECIAL, expected, c=c)


@pytest.mark.parametrize("dtype", [np.int32, np.float16])
def test_division_stays_in_other_types(dtype):
    check("y = Div(x, c)", {"x": np.arange(9, dtype=dtype)}, "Div", c=dtype(3))


@pytest.mark.parametrize(
    ("c", "tail", "expected"),
    [
        (49, "y = Floor(q)", "Div Floor"),
        (49, "n = Neg(q); y = Cast<to=7>(n)", "Div Neg Cast"),
        (4, "y = Floor(q)", "Mul Floor"),
    ],
)
def test_quotients_that_are_rounded_stay_exact(c, tail, expected):
    check(f"q = Div(x, c); {tail}", {"x": np.arange(50.0) * 49}, expected, c=np.float64(c))


@pytest.mark.parametrize(
    "between",
    [
        "p = Pad(q, pads)",
        "p, places = TopK<largest=0>(q, count)",
        "p = If(flag) <then_branch = t () => (a) { a = Identity(q) }, else_branch = e () => (b) { b = Neg(q) }>",
    ],
)
def test_a_quotient_is_exact_whatever_follows(between):
    whole = np.arange(1, 2001, dtype=np.float32)
    feeds = {"x": 41 * whole}
    body = f"total = ReduceMin(x); flag = Equal(c, total); q = Div(x, c); {between}; y = Floor(p)"
    model = model_of(body, feeds, c=41.0, pads=[0, 1], count=[2000])
    np.testing.assert_array_equal(compiled(model, feeds)[0][:2000], whole)


@pytest.mark.parametrize(
    ("tail", "outputs", "expected"),
    [
        ("y = Erf(q)", "y", "Mul Erf"),
        ("y = Erf(q)", "y, q", "Div Erf"),
        ("t = Add(q, x); y = Tanh(t)", "y", "Div Add Tanh"),
        ("t = Add(x, q); u = Where(seen, t, c); y = Softmax(u)", "y", "Mul Add Where Softmax"),
        ("t = Add(x, q); y = Softmax(t)", "y, t", "Div Add Softmax"),
    ],
)
def test_a_quotient_that_only_an_inexact_function_reads_is_a_product(tail, outputs, expected):
    check(f"q = Div(x, c); {tail}", X, expected, outputs=outputs, c=3.0, seen=[True, False, True])


@pytest.mark.parametrize(
    ("c", "expected"),
    [(1, ""), (2, "Mul"), (3.0, "Mul Mul"), (-1.0, "Reciprocal"), (2.5, "Pow"), ([[2.0]], "Mul Expand")],
)
def test_powers(c, expected):
    check("y = Pow(x, c)", SPECIAL, expected, c=c)


def test_the_power_of_a_half_is_not_quite_a_square_root():
    graph = optimised(model_of("y = Pow(x, c)", SPECIAL, c=0.5), SPECIAL)
    (y,) = run_typed(graph, [SPECIAL["x"]])
    assert "Pow" not in [node.op for node in graph.nodes]
    np.testing.assert_allclose(y, [np.inf, np.nan, 0, 0, 0.5**0.5, 3**0.5, 1e15, np.inf, np.nan], rtol=1e-6)
    assert not np.signbit(y[2])


@pytest.mark.parametrize(
    ("op", "c", "d", "merges"),
    [
        ("Mul", 2.0, -3.0, True),
        ("Mul", 0.5, 0.1, True),
        ("Mul", 1e30, 1e-30, False),
        ("Mul", 1e30, 1e30, False),
        ("Mul", 1e-30, 1e-30, False),
        ("Mul", [[2.0], [3.0]], [2.0] * 9, False),
        ("Mul", 0.1, 0.7, False),
        ("Mul", 2.0**100, 2.0**-100, False),
        ("Mul", 2.0**100, 2.0**100, False),
        ("Add", 1.0, 2.5, False),
        ("Add", 12582912.0, -12582912.0, False),
        ("Add", 2.0, 1e-12, False),
        ("Add", 3e38, 3e38, False),
    ],
)
def test_constant_chains(op, c, d, merges):
    check(f"t = {op}(c, x); y = {op}(t, d)", SPECIAL, op if merges else f"{op} {op}", c=c, d=d)


def test_integer_chains_wrap_alike():
    check("t = Mul(x, c); y = Mul(t, c)", {"x": integers(9, dtype=np.int32)}, "Mul", c=np.int32(100_003))


def test_a_chain_that_is_read_halfway_stays():
    graph = check("t = Mul(x, c); y = Mul(t, c)", X, "Mul Mul", outputs="y, t", c=2.0)
    assert graph.nodes[1].input(0) is graph.outputs[1]


@pytest.mark.parametrize(
    ("source", "middle", "target", "casts"),
    [
        (np.float32, 11, 1, 0),
        (np.float16, 1, 10, 0),
        (np.int32, 7, 6, 0),
        (np.int32, 11, 1, 1),
        (np.int8, 7, 2, 1),
        (np.bool_, 7, 1, 1),
        (np.float32, 10, 1, 2),
        (np.float16, 16, 10, 2),
        (np.int64, 6, 7, 2),
        (np.int64, 11, 7, 2),
        (np.int32, 1, 6, 2),
        (np.int8, 2, 6, 2),
        (np.int16, 1, 7, 2),
    ],
)
def test_cast_pairs(source, middle, target, casts):
    feeds = {"x": (normal(100) * 3).astype(source)}
    check(f"t = Cast<to={middle}>(x); y = Cast<to={target}>(t)", feeds, " ".join(["Cast"] * casts))


def test_a_fraction_cast_through_an_integer_is_false():
    check("t = Cast<to=6>(x); y = Cast<to=9>(t)", {"x": np.float32([0.5, 0, 2])}, "Cast Equal Not")


def test_double_negation():
    check("t = Not(x); y = Not(t)", {"x": normal(4) > 0}, "")


@pytest.mark.parametrize(("c", "expected"), [(True, ""), (False, "Expand"), ([True, False, True], "Where")])
def test_where_with_a_constant_condition(c, expected):
    check("y = Where(c, x, w)", {**X, "w": normal(3)}, expected, c=c)


def test_an_expand_to_sizes_that_the_other_operand_has_goes():
    check("s = Shape(x); e = Expand(w, s); y = Mul(x, e)", {**X, "w": normal(3)}, "Mul")


@pytest.mark.parametrize("shape", [[4, 2, 3], [1, 1, 3]])
def test_an_expand_that_shapes_the_result_stays(shape):
    check("e = Expand(w, s); y = Mul(x, e)", {**X, "w": normal(3)}, "Expand Mul", s=shape)


def test_constants_are_computed_before_they_are_expanded():
    body = "s = Shape(x); e = Expand(c, s); t = Exp(e); y = Add(t, c)"
    check(body, X, "", when_open="Expand", c=[1.0, 2.0, 3.0])
