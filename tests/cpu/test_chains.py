"""Neighbouring layers that run as one kernel."""

import numpy as np
import pytest
from comparing import check, normal, whole
from kernel_support import check_kernel
from support import parse, run_with_kernels, session

WEIGHTS = {"e": whole(32, 8, 1, 1), "p": whole(16, 32, 1, 1), "q": whole(16, 16, 1, 1)}
# The input and the output have their channels last, so that neither is transposed.
BLOCK = """(float[b,h,w,8] x) => ({outputs}) {{
    image = Transpose<perm=[0,3,1,2]>(x)
    wide = Conv(image, e)  expanded = Relu(wide)
    mixed = Conv<group=32, {window}>(expanded, d)  active = Relu(mixed)
    narrow = Conv(active, p)  last = Conv(narrow, q)  total = Add(last, narrow)
    y = Transpose<perm=[0,2,3,1]>(total)  z = Transpose<perm=[0,2,3,1]>({exposed})
}}"""


def block(window, taps=3, exposed=None):
    text = BLOCK.format(window=window, outputs="y, z" if exposed else "y", exposed=exposed or "total")
    return parse(text, d=whole(32, 1, taps, taps), **WEIGHTS)


@pytest.mark.parametrize("target", ["avx512", "avx2"])
@pytest.mark.parametrize(
    ("window", "taps"),
    [("pads=[1,1,1,1]", 3), ("strides=[2,2], pads=[0,0,1,1]", 3), ("dilations=[2,1], pads=[9,2,7,2]", 5)],
)
def test_an_inverted_residual_block_at_any_size(target, window, taps):
    runs = [{"x": whole(*sizes, 8)} for sizes in [(1, 70, 90), (3, 2, 5), (0, 9, 9), (2, 31, 17)]]
    model = block(window, taps)
    check_kernel("chain", model, *runs, target=target)
    assert run_with_kernels(session(model, target=target), runs[0])[1] == ["chain"]


@pytest.mark.parametrize("exposed", ["expanded", "active", "narrow"])
def test_a_value_that_others_read_is_stored_whole(exposed):
    assert "chain" in check(block("pads=[1,1,1,1]", exposed=exposed), {"x": whole(2, 40, 30, 8)})


def test_dense_layers_give_the_same_bits_as_they_do_apart():
    text = "(float[n,20] x) => (y) { a = MatMul(x, u) b = Tanh(a) y = MatMul(b, v) }"
    model, feeds = parse(text, u=normal(20, 300), v=normal(300, 40)), {"x": normal(1000, 20)}
    together, kernels = run_with_kernels(session(model), feeds)
    assert kernels == ["chain"]
    np.testing.assert_array_equal(together, session(model, disabled=["chain"]).run(None, feeds))


def test_a_long_run_of_layers_is_several_chains():
    layers = " ".join(f"v{number + 1} = MatMul(v{number}, w)" for number in range(12))
    model = parse(f"(float[n,8] v0) => (v12) {{ {layers} }}", w=np.eye(8, dtype=np.float32)[::-1].copy())
    (y,), kernels = run_with_kernels(session(model), {"v0": (x := normal(100, 8))})
    assert kernels == ["chain"] * 3
    np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize("mixing", ["Transpose(a)", "Slice(a, last, first, zero, back)"])
def test_a_layer_that_reads_other_rows_is_not_chained(mixing):
    text = f"(float[64,64] x) => (y) {{ a = MatMul(x, u) b = MatMul(a, u) other = {mixing} y = Add(b, other) }}"
    model = parse(text, u=whole(64, 64), last=[-1], first=[-99], zero=[0], back=[-1])
    check(model, {"x": whole(64, 64)})
