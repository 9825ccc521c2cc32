import numpy as np
import pytest
from support import parse, plain, run_with_kernels, session, single_node, with_open_dims

import onnxjit
from onnxjit.codegen.targets import TARGETS


def network(kernel, channels, filters, dilation=1):
    rng = np.random.default_rng(0)
    space = ",".join(f"d{axis}" for axis in range(len(kernel)))
    pads = [size // 2 * dilation for size in kernel] + [(size - 1) // 2 * dilation for size in kernel]
    text = f"""(float[n,{channels},{space}] x) => (y) {{
        a = Conv(x, first)
        b = LeakyRelu(a)
        c = Conv<pads = {pads}, dilations = {[dilation] * len(kernel)}>(b, w, bias)
        y = Relu(c)
    }}"""
    return parse(
        text,
        first=np.eye(channels, dtype=np.float32).reshape(channels, channels, *[1] * len(kernel)),
        w=rng.standard_normal((filters, channels, *kernel), np.float32),
        bias=rng.standard_normal(filters, np.float32),
    )


def check(model, channels, shapes, target=None):
    compiled = session(model, target=target)
    for batch, *space in shapes:
        feeds = {"x": np.random.default_rng(1).standard_normal((batch, channels, *space), np.float32)}
        (got,), kernels = run_with_kernels(compiled, feeds)
        (want,) = plain(model, feeds)
        assert "winograd" in kernels and got.shape == want.shape
        assert np.linalg.norm(got - want) <= 5e-6 * np.linalg.norm(want)


@pytest.mark.parametrize("dilation", [1, 3])
@pytest.mark.parametrize("taps", [2, 3, 4, 5, 7, 9, 11])
def test_one_axis(taps, dilation):
    check(network([taps], 48, 40, dilation), 48, [(1, 2), (2, 4), (1, 5), (1, 47), (3, 301), (0, 3)])


@pytest.mark.parametrize(
    ("kernel", "dilation"), [([3, 3], 1), ([3, 3], 2), ([5, 5], 1), ([3, 1], 1), ([1, 7], 1), ([2, 3], 1)]
)
def test_two_axes(kernel, dilation):
    check(network(kernel, 48, 35, dilation), 48, [(1, 1, 2), (2, 4, 5), (1, 7, 8), (1, 23, 30)])


@pytest.mark.parametrize("target", [target.name for target in TARGETS])
def test_every_target(target):
    check(network([3, 3], 32, 96), 32, [(2, 9, 13)], target)


def test_small_images_take_smaller_tiles():
    model = network([3, 3], 32, 32)
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, 32, 7, 7), strict=True):
        dim.dim_value = size
    check(model, 32, [(1, 7, 7)])


def test_the_thread_count_changes_no_bit():
    model, feeds = network([3, 3], 32, 96), {"x": np.random.default_rng(0).standard_normal((1, 32, 40, 40), np.float32)}
    results = {session(model, threads=threads).run(None, feeds)[0].tobytes() for threads in (1, 2, 5)}
    assert len(results) == 1


def test_it_can_be_switched_off():
    model = with_open_dims(network([3], 48, 32)).SerializeToString()
    compiled = onnxjit.InferenceSession(model, disabled_optimizers=["winograd"])
    assert "winograd" not in run_with_kernels(compiled, {"x": np.ones((1, 48, 50), np.float32)})[1]


@pytest.mark.parametrize("target", ["avx2", "neon"])
@pytest.mark.parametrize(("kernel", "space"), [([3, 3], [13, 18]), ([3, 3], [7, 7]), ([3], [70]), ([1, 3], [5, 11])])
@pytest.mark.parametrize("zero", [0, 255])
def test_integers_stay_exact_at_the_extremes(target, kernel, space, zero):
    rng = np.random.default_rng(0)
    inputs = {
        "x": rng.choice(np.uint8([0, 255]), (2, 32, *space)),
        "w": rng.choice(np.int8([-128, 127]), (19, 32, *kernel)),
        "zero": np.uint8(zero),
    }
    inputs["x"][0], inputs["w"][0] = 255 - zero, -128
    model = single_node("ConvInteger", inputs, constants=["w", "zero"], pads=[size // 2 for size in kernel] * 2)
    (got,), kernels = run_with_kernels(session(model, target=target), inputs)
    assert "winograd" in kernels
    np.testing.assert_array_equal(got, plain(model, inputs)[0])


def test_integer_sums_too_large_to_recover_are_left_to_the_plain_product():
    inputs = {"x": np.full((1, 128, 16, 16), 255, np.uint8), "w": np.full((16, 128, 3, 3), 127, np.int8)}
    (got,) = session(single_node("ConvInteger", inputs, constants="w")).run(None, {"x": inputs["x"]})
    assert (got == 255 * 127 * 128 * 9).all()


def test_the_untransformed_weights_are_stored_after_those_that_every_run_reads(empty_cache):
    w, v = np.random.default_rng(0).standard_normal((2, 32, 32, 3, 3), np.float32)
    compiled = session(parse("(float[1,32,20,20] x) => (y) { h = Conv(x, w) y = Conv(h, v) }", w=w, v=v))
    compiled.run(None, {"x": np.ones((1, 32, 20, 20), np.float32)})
    (plan,) = compiled._engine.plans()
    sizes = [weight.size for weight in sorted(plan.weights, key=lambda weight: weight.offset)]
    assert sizes == [4 * w.nbytes, 4 * w.nbytes, w.nbytes, w.nbytes]
