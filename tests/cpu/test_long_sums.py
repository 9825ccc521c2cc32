"""Flat data rounds the same way at every step, which is the worst case for a running sum."""

import numpy as np
import pytest
from comparing import check, on_every_target, whole
from kernel_support import check_kernel
from support import parse, plain, session, single_node, with_open_dims

from onnxjit.codegen import targets
from onnxjit.compiler.cpu.lower.products import max_uncut_depth

LONG = 1_000_003


def flat(*shape, dtype=np.float32):
    return np.full(shape, 0.9, dtype)


def assert_accurate(model, feeds, want, rtol=4e-6):
    for variant in (model, with_open_dims(model)):
        for optimise in (True, False):
            alone, team = (session(variant, optimise=optimise, threads=n).run(None, feeds)[0] for n in (1, 3))
            np.testing.assert_allclose(alone, want, rtol=rtol)
            np.testing.assert_array_equal(alone, team)


def summing(x, axes):
    return single_node("ReduceSum", {"x": x, "axes": np.array(axes)}, constants=["axes"])


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((LONG,), [0]),
        ((9, 200_000), [1]),
        ((200_000, 9), [0]),
        ((50_000, 9, 3), [0, 2]),
        ((30_000, 9, 3, 8), [0, 2]),
        ((500, 9, 500), [0, 2]),
    ],
)
def test_sums_in_any_layout(shape, axes):
    x = flat(*shape)
    want = x.sum(tuple(axes), np.float64, keepdims=True)
    assert_accurate(summing(x, axes), {"x": x}, want)
    np.testing.assert_allclose(plain(summing(x, axes), {"x": x})[0], want, rtol=1e-7)


def test_sums_of_doubles():
    x = flat(LONG, 4, dtype=np.float64)
    assert_accurate(summing(x, [0]), {"x": x}, np.full((1, 4), 0.9 * LONG), rtol=1e-14)


@on_every_target
@pytest.mark.parametrize("axis", [0, 1])
def test_every_element_counts_once_around_the_ends_of_blocks(axis, target):
    lengths = [257, 0, 1, 255, 256, 4095, 4097, 8191, 8192, 8193, 16385]
    runs = [{"x": whole(*np.roll([length, 9], axis))} for length in lengths]
    check_kernel("loop", summing(runs[0]["x"], [axis]), *runs, target=target.name)


def test_infinities_and_nan_survive_compensation():
    x = flat(1000, 8)
    x[3, :4], x[700, 3], x[:, 4] = [np.inf, -np.inf, np.nan, np.inf], -np.inf, 3e38
    check(summing(x, [0]), {"x": x}, tolerance=1e-5)


def test_normalising_a_flat_frame():
    x = np.random.default_rng(0).random((1, 3, 1000, 1000), np.float32)
    x[:, :, :750] = 0.9
    w = np.random.default_rng(1).standard_normal((8, 3, 1, 1), np.float32)
    text = "(float[1,3,h,v] x) => (y) { c = Conv(x, w) r = Reshape(c, shape) y = InstanceNormalization(r, s, b) }"
    model = parse(text, w=w, shape=np.array([1, 8, -1]), s=np.ones(8, np.float32), b=np.zeros(8, np.float32))
    c = w.reshape(8, 3).astype(float) @ x.reshape(3, -1)
    want = (c - c.mean(1, keepdims=True)) / np.sqrt(c.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(session(model).run(None, {"x": x})[0][0], want, atol=1e-4)


@pytest.mark.parametrize("columns", [1, 8])
def test_deep_products(columns):
    feeds = {"x": flat(7, 300_001), "w": np.ones((300_001, columns), np.float32)}
    assert_accurate(single_node("MatMul", feeds), feeds, np.full((7, columns), 300_001 * float(np.float32(0.9))))


@on_every_target
def test_deep_products_miss_no_step(target):
    runs = [{"x": whole(9, depth), "w": whole(depth, 35)} for depth in (8193, 8192, 8448, 5)]
    check_kernel("unpackedproduct", single_node("MatMul", runs[0]), *runs, target=target.name)
    check_kernel("deepproduct", single_node("MatMul", runs[2], constants=["w"]), runs[2], target=target.name)


@on_every_target
@pytest.mark.parametrize(("beyond", "columns", "dtype"), [(1, 35, "f4"), (1024, 129, "f4"), (2047, 50, "f8")])
def test_deep_products_with_stored_weights_at_the_edges_of_chunks_and_blocks(target, beyond, columns, dtype):
    depth = max_uncut_depth(target) + beyond
    text = f"({'float' if dtype == 'f4' else 'double'}[b,m,{depth}] x) => (y) {{ p = MatMul(x, w) y = Relu(p) }}"
    runs = [{"x": whole(*rows, depth, dtype=dtype)} for rows in [(3, 43), (1, 1), (0, 2), (1, 9)]]
    check_kernel("deepproduct", parse(text, w=whole(depth, columns, dtype=dtype)), *runs, target=target.name)


def test_deep_products_with_a_batch_of_narrow_weights():
    depth = max_uncut_depth(targets.select()) + 28
    model = parse(f"(float16[2,m,{depth}] x) => (y) {{ y = MatMul(x, w) }}", w=whole(2, depth, 70, dtype=np.float16))
    check_kernel("deepproduct", model, {"x": whole(2, 11, depth, dtype=np.float16)})


def test_the_error_of_a_deep_product_with_stored_weights_does_not_grow():
    feeds = {"x": flat(7, 300_001), "w": np.ones((300_001, 64), np.float32)}
    model = single_node("MatMul", feeds, constants=["w"])
    assert_accurate(model, {"x": feeds["x"]}, np.full((7, 64), 300_001 * float(np.float32(0.9))))


@on_every_target
@pytest.mark.parametrize("channels", [3, 300])
def test_deep_convolutions(target, channels):
    side = 60 if channels == 3 else 6
    feeds = {"x": whole(1, channels, side + 4, side + 4), "w": whole(12, channels, side, side)}
    model = single_node("Conv", feeds, constants=["w"], strides=[2, 2])
    check_kernel("product", model, feeds, target=target.name, disabled=["planar"])


def test_attention_over_many_keys():
    text = "(float[8,4] q, float[4,n] k, float[n,4] v) => (y) { s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"
    feeds = {"q": flat(8, 4), "k": flat(4, 20_000), "v": flat(20_000, 4)}
    assert_accurate(parse(text), feeds, flat(8, 4))


def test_softmax_totals():
    x = flat(200_000, 8)
    x[0] = 1
    weights = np.exp(x.astype(float))
    assert_accurate(single_node("Softmax", {"x": x}, axis=0), {"x": x}, weights / weights.sum(0))


@pytest.mark.parametrize("width", [1, 9])
def test_running_totals(width):
    feeds = {"x": flat(200_000, width), "axis": np.array(0)}
    model, want = single_node("CumSum", feeds, constants=["axis"]), feeds["x"].cumsum(0, np.float64)
    assert_accurate(model, {"x": feeds["x"]}, want, rtol=1e-7)
    np.testing.assert_allclose(plain(model, feeds)[0], want, rtol=1e-7)


def test_a_pool_as_large_as_its_image():
    feeds = {"x": flat(1, 8, 200, 200)}
    model = single_node("AveragePool", feeds, kernel_shape=[200, 200])
    assert_accurate(model, feeds, flat(1, 8, 1, 1))
    np.testing.assert_allclose(plain(model, feeds)[0], 0.9, rtol=2e-7)
