"""A convolution's error is small beside the values in each output's own window, whatever lies outside it."""

import itertools

import numpy as np
import pytest
from comparing import normal, on_every_target, whole
from support import assert_same, parse, plain, run_with_kernels, session, single_node, with_open_dims

# The kernel, its dilation, and the input's sizes.
TILED = {
    "3x3": ([3, 3], 1, [19, 22]),
    "2x2": ([2, 2], 1, [21, 17]),
    "5x5": ([5, 5], 1, [17, 18]),
    "dilated": ([3, 3], 2, [21, 23]),
    "column": ([7, 1], 1, [40, 5]),
    "3d": ([3, 1, 3], 1, [10, 3, 13]),
    "short": ([3], 1, [150]),
    "segments": ([9], 1, [150]),
    "overlapping-segments": ([13], 3, [400]),
    "long": ([70], 1, [700]),
}
# The weights' shape, and the attributes.
PLAIN = {
    "odd-depth": ([17, 5, 3, 2], {"pads": [1, 0, 1, 1]}),
    "strided": ([16, 3, 1, 2], {"strides": [2, 3]}),
    "grouped": ([32, 3, 2, 3], {"group": 2, "dilations": [2, 2]}),
    "depthwise": ([19, 1, 3, 3], {"group": 19, "pads": [2, 3, 1, 4], "strides": [1, 2], "dilations": [1, 2]}),
    "one-filter": ([1, 20, 3, 3], {"pads": [1, 1, 1, 1]}),
}
TRANSPOSED = {
    "uneven": ([3, 5, 3, 3], {"strides": [2, 2]}),
    "gaps": ([3, 5, 2, 1], {"strides": [3, 2], "output_padding": [2, 1]}),
    "dilated": ([4, 3, 3, 2], {"dilations": [2, 3], "group": 2}),
    "both": ([2, 17, 4, 3], {"strides": [4, 3], "dilations": [6, 2], "pads": [3, 1, 0, 2]}),
    "depthwise": ([17, 1, 3, 4], {"strides": [2, 3], "dilations": [3, 1], "group": 17}),
    "tiled": ([32, 16, 5, 7], {"strides": [2, 2]}),
}


def scattered(x, values, count=6):
    """With each of these values in a few places."""
    x, places = x.copy(), np.random.default_rng(0).choice(x.size, (len(values), count), replace=False)
    x.flat[places] = np.c_[values]
    return x


def awkward_inputs(shape):
    x, pixels = normal(*shape), np.random.default_rng(0).random((shape[0], 1, *shape[2:]))
    yield scattered(x, [1e9, -1e4, 300])
    yield scattered(x, [np.nan, np.inf, -np.inf], 2)
    yield np.sign(x) * np.float32(1e37)  # too large for the transforms alone
    for scale in (1, 1e-37):
        yield x * (pixels < 0.02) * np.float32(scale)
    yield x * np.float32(10 ** (24 * pixels**8 - 12))


def assert_within_windows(got, op, x, w, attributes):
    def exactly(x, w):
        operands = {"x": x.astype(np.float64), "w": w.astype(np.float64)}
        with np.errstate(all="ignore"):
            return plain(single_node(op, operands, **attributes), operands)[0]

    want = exactly(x, w)
    is_finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    # Zero where the window is. The second term is for products that underflow.
    scale = exactly(np.abs(x) + 1e-38 * (x != 0), np.full_like(w, np.abs(w).max()))
    assert (np.abs(got[is_finite] - want[is_finite]) <= 2e-5 * scale[is_finite]).all()


def check_tiled(case, *, is_open=False, target=None):
    kernel, dilation, space = TILED[case]
    shape, w = [2, 48, *space], normal(80, 48, *kernel) / np.float32(200)
    attributes = {"dilations": [dilation] * len(kernel), "pads": [size // 2 for size in kernel] * 2}
    model = single_node("Conv", {"x": normal(*shape), "w": w}, constants="w", **attributes)
    alone, team = (session(with_open_dims(model) if is_open else model, target=target, threads=n) for n in (1, 3))
    for x in awkward_inputs(shape):
        (got,), kernels = run_with_kernels(alone, {"x": x})
        assert "winograd" in kernels
        assert_within_windows(got, "Conv", x, w, attributes)
        assert team.run(None, {"x": x})[0].tobytes() == got.tobytes()


@pytest.mark.parametrize("case", TILED)
def test_winograd(case):
    check_tiled(case)


@on_every_target
def test_winograd_with_open_sizes(target):
    check_tiled("3x3", is_open=True, target=target.name)


def test_a_hole_in_a_mask_shrinks_by_a_pixel():
    text = """(float[1,64,40,40] x) => (y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w) b = Clip(a, zero, one)
        c = Conv<pads = [1, 1, 1, 1]>(b, w) y = Clip(c, zero, one) }"""
    model = parse(text, w=np.ones((64, 64, 3, 3), np.float32), zero=np.float32(0), one=np.float32(1))
    mask, want = np.ones((2, 1, 64, 40, 40), np.float32)
    mask[..., 7:32, 9:31] = want[..., 9:30, 11:29] = 0
    assert_same(session(model).run(None, {"x": mask}), [want], 0, 0)


@pytest.mark.parametrize("weight", [np.inf, np.nan, 1e38])
@pytest.mark.parametrize(("op", "attributes"), [("Conv", {}), ("ConvTranspose", {"strides": [2, 2]})])
def test_weights_that_are_huge_or_not_finite(op, attributes, weight):
    operands = {"x": np.abs(normal(1, 32, 18, 18)) / 8, "w": np.abs(normal(32, 32, 3, 3))}
    operands["w"][0, 0, 0, 0] = weight
    model = single_node(op, operands, constants="w", **attributes)
    assert_same(session(model).run(None, {"x": operands["x"]}), plain(model, operands))


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize("case", [*PLAIN, *(f"transposed-{name}" for name in TRANSPOSED)])
def test_the_other_kernels(case, target):
    op = "Conv" if case in PLAIN else "ConvTranspose"
    weights, attributes = PLAIN.get(case) or TRANSPOSED[case.removeprefix("transposed-")]
    shape = [2, weights[1] * attributes.get("group", 1) if op == "Conv" else weights[0], 15, 18]
    w = whole(*weights) / np.float32(200)
    model = single_node(op, {"x": normal(*shape), "w": w}, constants="w", **attributes)
    model = with_open_dims(model) if target == "avx2" else model
    layouts = [session(model, target=target, disabled=off) for off in ([[], ["planar"]] if op == "Conv" else [[]])]
    for compiled, x in itertools.product(layouts, awkward_inputs(shape)):
        (got,), kernels = run_with_kernels(compiled, {"x": x})
        assert "numpy" not in kernels
        assert_within_windows(got, op, x, w, attributes)
