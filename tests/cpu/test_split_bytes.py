import numpy as np
import pytest
from support import plain, session, single_node, with_open_dims

from onnxjit.codegen import targets
from onnxjit.compiler.cpu.kernels.integer_tiles import SplitByteTile, integer_tile


def trained(rng, shape):
    """Mostly small weights, with a few neighbours whose products overflow 16 bits together."""
    weights = rng.integers(-40, 41, shape, np.int8)
    for extreme in (127, -128, 127):
        weights[rng.integers(shape[0]), :2] = weights[rng.integers(shape[0]), -3:] = extreme
    return weights


@pytest.mark.parametrize("target", ["avx", "avx2", "avx512"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("depth", "columns"), [(128, 16), (131, 41), (258, 5)])
def test_products_are_exact(target, dtype, depth, columns):
    rng, limits = np.random.default_rng(depth), np.iinfo(dtype)
    weights = trained(rng, (columns, depth))
    assert isinstance(integer_tile(targets.select(target), weights), SplitByteTile)
    inputs = {"a": np.zeros((1, depth), dtype), "b": weights.T, "zero": dtype(3)}
    model = with_open_dims(single_node("MatMulInteger", inputs, constants=["b", "zero"]))
    compiled = session(model, target=target)
    for rows in (1, 4, 5, 6, 23):
        feeds = {"a": rng.choice(np.array([limits.max, limits.max, limits.min], dtype), (rows, depth))}
        np.testing.assert_array_equal(compiled.run(None, feeds)[0], plain(model, feeds)[0])


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (10, 2), (24, 1)])
def test_excess_in_any_tap_of_a_convolution(channels, groups):
    rng = np.random.default_rng(0)
    inputs = {
        "x": rng.choice(np.uint8([255, 255, 0]), (2, channels * groups, 9, 11)),
        "w": trained(rng, (20, channels, 5, 5)) if channels > 3 else rng.integers(-64, 65, (20, 3, 5, 5), np.int8),
        "zero": np.uint8(7),
    }
    inputs["w"][:, :2] //= 2
    inputs["w"][3, :2, 4, 1] = inputs["w"][17, :2, 2, 3] = -128
    model = single_node("ConvInteger", inputs, constants=["w", "zero"], group=groups, strides=[2, 1], pads=[2] * 4)
    got = session(model, target="avx2").run(None, {"x": inputs["x"]})
    np.testing.assert_array_equal(got[0], plain(model, inputs)[0])
