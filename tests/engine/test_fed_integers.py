"""Integers that are fed and reach a shape: they neither compile nor reach the disk, whatever their values."""

import numpy as np
import pytest
from support import assert_same, parse, plain, run_with_kernels, session
from tracing import normal

from onnxjit.compiler.cpu.lowering import CpuLowering
from onnxjit.graph.dims import fix

SECRET = 987654321
MOST = (1 << 63) - 1
ANY = [SECRET, 2, -3, 0, 1, 300, -1, MOST, -MOST - 1, (1 << 32) + 2, 1 << 62, -7]
CONSTANTS = {
    "zero": np.int64([0]),
    "two": np.int64([2]),
    "last": np.int64([-1]),
    "minus": np.int64([-5]),
    "far": np.int64([MOST]),
    "billion": np.int64([10**9]),
    "multiplier": np.int64([6364136223846793005]),
}


def check(text, requests, cache, compilations):
    """Gives the kinds of kernel that ran."""
    model = parse(f"(float[n,m] x, int64[{len(requests[0])}] k) => (y) {{ {text} }}", **CONSTANTS)
    compiled, x = session(model), normal(12, 6)
    for number, k in enumerate(requests):
        feed = {"x": x, "k": np.int64(k)}
        outputs, kernels = run_with_kernels(compiled, feed)
        assert_same(outputs, plain(model, feed), atol=1e-5)
        assert not number or not compilations, f"{k} compiled"
        compilations.clear()
    stored = b"".join(path.read_bytes() for path in cache.glob("*/*"))
    assert str(SECRET).encode() not in stored and np.int32(SECRET).tobytes() not in stored
    return kernels


@pytest.mark.parametrize(
    "arithmetic",
    [
        "e = Add(k, k)",
        "q = Mul(k, k) e = Mul(q, k)",
        "e = Abs(k)",
        "e = Min(k, billion)",
        "e = Div(k, two)",
        "e = Mod(k, minus)",
        "e = Mod<fmod=1>(k, minus)",
        "q = Mul(k, multiplier) e = Mod(q, minus)",
        "q = Cast<to=6>(k) w = Mul(q, q) e = Cast<to=7>(w)",
        "q = Cast<to=2>(k) w = Add(q, q) e = Cast<to=7>(w)",
        "q = Cast<to=13>(k) w = Add(q, q) e = Cast<to=7>(w)",
        "q = Slice(x, zero, k) s = Shape<end=1>(q) d = Add(s, minus) e = Div(d, two)",
    ],
)
def test_arithmetic_wraps_and_truncates_as_a_kernel_would(arithmetic, empty_cache, compilations):
    assert "numpy" not in check(f"{arithmetic} y = Slice(x, zero, e)", [[k] for k in ANY], empty_cache, compilations)


@pytest.mark.parametrize("sign", [1, -1])
def test_only_the_direction_of_a_step_is_guarded(sign, empty_cache, compilations):
    text = "y = Slice(x, zero, far, zero, k)" if sign > 0 else "y = Slice(x, last, minus, zero, k)"
    assert "numpy" not in check(text, [[sign * k] for k in ANY if k > 0], empty_cache, compilations)


def test_the_bounds_of_a_slice_may_have_any_signs(empty_cache, compilations):
    text = "starts, ends = Split<num_outputs=2>(k) y = Slice(x, starts, ends)"
    random = np.random.default_rng(0)
    requests = [*random.choice(ANY, (20, 4)), *random.integers(-14, 14, (40, 4))]
    assert "numpy" not in check(text, requests, empty_cache, compilations)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_may_have_any_signs(mode, empty_cache, compilations):
    requests = [*np.random.default_rng(0).integers(-2, 3, (30, 4)), [0, 0, 0, 0]]
    if mode == "constant":
        requests = [[SECRET, 0, -SECRET, 0], [-14, 9, 3, -8], [0, -SECRET, 0, SECRET], [-12, 0, 0, 0], *requests]
    assert "numpy" not in check(f'y = Pad<mode="{mode}">(x, k)', requests, empty_cache, compilations)


def test_a_window_whose_size_was_fed_is_left_to_numpy(empty_cache, compilations):
    text = "planes = Unsqueeze(x, zero) w = Slice(planes, zero, k, two) y = Conv(planes, w)"
    assert "numpy" in check(text, [[2], [3], [5], [SECRET]], empty_cache, compilations)


def test_a_lowering_cannot_fix_a_size_that_was_fed(empty_cache, compilations, monkeypatch):
    rule = CpuLowering.rules["Neg"]
    fixing = rule._replace(lower=lambda lowering, node: fix(node.output.shape[0]) and rule.lower(lowering, node))
    monkeypatch.setitem(CpuLowering.rules, "Neg", fixing)
    assert "numpy" in check("part = Slice(x, zero, k) y = Neg(part)", [[2], [3], [SECRET]], empty_cache, compilations)


def test_an_axis_that_was_fed_is_structure(compilations, empty_cache):
    compiled, x = session(parse("(float[n,m] x, int64[1] k) => (y) { y = ReduceMax(x, k) }")), normal(3, 4)
    for axis in (0, 1, 0):
        outputs, kernels = run_with_kernels(compiled, {"x": x, "k": np.int64([axis])})
        assert_same(outputs, [x.max(axis, keepdims=True)])
        assert "numpy" not in kernels
    assert len(compilations) == 2
