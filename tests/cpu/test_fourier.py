import numpy as np
import pytest
from comparing import normal
from kernel_support import check_kernel
from support import assert_same, parse, plain, session, single_node


def transform(length, parts, **attributes):
    """With any number of signals, of any length."""
    settings = ", ".join(f"{name}={value}" for name, value in attributes.items())
    return parse(f"(float[n,m,{parts}] x) => (y) {{ y = DFT<{settings}>(x, length) }}", length=np.int64(length))


@pytest.mark.parametrize("length", [1, 2, 64, 3 * 5 * 7 * 8, 11 * 13])
def test_lengths_of_small_factors(length):
    runs = [{"x": normal(*shape, 2)} for shape in ((19, length), (1, length + 3), (5, length // 2), (0, length))]
    check_kernel("fourier", transform(length, 2, inverse=0), *runs, tolerance=5e-5)


@pytest.mark.parametrize(("length", "onesided"), [(12, 0), (12, 1), (15, 1)])
def test_inverses(length, onesided):
    runs = [{"x": normal(24, bins, 2)} for bins in (7, 3, 20)]
    check_kernel("fourier", transform(length, 2, inverse=1, onesided=onesided), *runs, tolerance=1e-6)


def test_an_inner_axis_of_doubles():
    model = parse("(double[2,24,5,2] x) => (y) { y = DFT(x, length, axis) }", length=np.int64(24), axis=np.int64(1))
    feeds = {"x": normal(2, 24, 5, 2).astype(np.float64)}
    assert_same(session(model).run(None, feeds), plain(model, feeds), 1e-13, 1e-13)


@pytest.mark.parametrize("shape", [(2, 3000), (1, 700, 2)])
def test_frames(shape):
    feeds = {"x": normal(*shape), "step": np.int64(100), "window": np.hanning(600).astype(np.float32)}
    model = single_node("STFT", feeds, constants=["window"], onesided=int(len(shape) == 2))
    check_kernel("fourier", model, feeds, feeds | {"step": np.int64(7)}, tolerance=5e-5)
