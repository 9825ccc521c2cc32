import itertools
import operator

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tracing import guards_hold, value_at

from onnxjit.graph.dims import (
    Scope,
    bounds,
    concrete,
    exact_quotient,
    fix,
    maximum,
    minimum,
    provably_at_most,
    same,
    scale,
    simplify,
)

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, minimum, maximum]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
ALL_SIZES = list(itertools.product(range(6), repeat=2))

formulas = st.recursive(
    st.sampled_from(["n", "m"]) | st.integers(-4, 6),
    lambda operands: st.tuples(st.sampled_from(ARITHMETIC), operands, operands),
    max_leaves=6,
)
questions = st.lists(st.tuples(st.sampled_from(COMPARISONS), formulas, formulas), max_size=3)


def compute(formula, n, m):
    if isinstance(formula, tuple):
        function, left, right = formula
        return function(compute(left, n, m), compute(right, n, m))
    return {"n": n, "m": m}.get(formula, formula)


def symbols(*sizes):
    scope = Scope()
    return scope, *map(scope.symbol, sizes)


@settings(max_examples=400)
@given(questions, formulas, st.sampled_from(ALL_SIZES))
def test_answers_and_dims_hold_wherever_the_guards_do(asked, formula, sizes):
    scope, n, m = symbols(*sizes)
    try:
        answers = [compute(question, n, m) for question in asked]
        dim = simplify(compute(formula, n, m))
    except ZeroDivisionError:
        assume(False)
    assert guards_hold(scope, sizes)
    assert concrete(dim) == compute(formula, *sizes)
    low, high = bounds(dim)
    for other in ALL_SIZES:
        if guards_hold(scope, other):
            assert [compute(question, *other) for question in asked] == answers
            assert low <= value_at(dim, other) == compute(formula, *other) <= high


def test_equal_polynomials_are_the_same_without_guards():
    scope, n, m = symbols(3, 3)
    assert same((n + 1) * (2 * n - 1), 2 * n * n + n - 1)
    assert same((6 * n * m + 3) // 3, 2 * m * n + 1)
    assert same(n // 2 // 3, n // 6)
    assert not same(n, m)
    assert n + 1 > 0
    assert n != -1
    assert not scope.guards


def test_exact_quotient():
    _, n, m = symbols(3, 4)
    assert same(exact_quotient(2 * n * n + n - 1, n + 1), 2 * n - 1)
    assert exact_quotient(n * m + 1, n) is None
    assert exact_quotient(n, 0) is None


def test_an_equality_substitutes():
    scope, n, m = symbols(4, 8)
    assert m == 2 * n
    assert same(m // 2, n)
    assert len(scope.guards) == 1


def test_a_frozen_scope_guards_but_does_not_substitute():
    scope, n = symbols(4)
    scope.frozen = True
    assert fix(n) == 4
    assert not same(n, 4)
    assert not guards_hold(scope, [5])


def test_a_guard_answers_the_questions_it_implies():
    scope, n = symbols(9)
    assert n >= 5
    assert provably_at_most(3, n)
    assert same(maximum(n - 2, 0), n - 2)
    assert len(scope.guards) == 1


def test_clamps_need_no_guards():
    scope, n = symbols(9)
    clamped = minimum(maximum(n - 2, 0), 512)
    assert [value_at(clamped, [size]) for size in (0, 9, 600)] == [0, 7, 512]
    assert not scope.guards


def test_a_symbol_is_never_fixed_by_accident():
    _, n = symbols(3)
    with pytest.raises(TypeError):
        int(n)
    with pytest.raises(TypeError):
        range(n)


@pytest.mark.parametrize("factor", [2.0, 0.5, float(np.float32(0.6))])
def test_scaling_rounds_as_float32_does(factor):
    _, n = symbols(7)
    scaled = scale(n, factor)
    assert [value_at(scaled, [size]) for size in range(50)] == (np.arange(50, dtype="f") * factor).astype(int).tolist()
