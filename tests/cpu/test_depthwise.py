import numpy as np
import pytest
from support import assert_same, plain, run_with_kernels, session, single_node


@pytest.mark.parametrize("target", [None, "avx512", "baseline"])
@pytest.mark.parametrize(
    ("kernel", "strides", "dilations", "pads"),
    [
        ([3, 3], [1, 1], [1, 1], [1, 1, 1, 1]),
        ([3, 3], [2, 2], [1, 1], [0, 0, 1, 1]),
        ([5, 2], [1, 3], [2, 2], [9, 1, 4, 12]),
        ([7], [1], [3], [9, 9]),
    ],
)
def test_borders_and_tile_edges(target, kernel, strides, dilations, pads):
    rng = np.random.default_rng(0)
    for channels in (16, 21):
        inputs = {"x": np.zeros((1, channels, *kernel), np.float32)}
        inputs |= {"w": rng.standard_normal((channels, 1, *kernel), np.float32), "b": rng.random(channels, np.float32)}
        model = single_node(
            "Conv", inputs, constants="wb", group=channels, strides=strides, dilations=dilations, pads=pads
        )
        for dim in model.graph.input[0].type.tensor_type.shape.dim:
            dim.Clear()
        compiled = session(model, target=target, disabled=["planar"])
        for width in (2, 7, 8, 9, 40):
            feeds = {"x": rng.standard_normal((2, channels, *[5] * (len(kernel) - 1), width), np.float32)}
            feeds["x"][0, 0].flat[0] = np.inf
            got, kernels = run_with_kernels(compiled, feeds)
            assert "depthwise" in kernels
            assert_same(got, plain(model, feeds), atol=1e-5)


@pytest.mark.parametrize("target", ["avx512", "avx2", "baseline"])
@pytest.mark.parametrize(("channels", "filters", "groups"), [(2, 2, 9), (1, 2, 11), (4, 4, 5), (8, 8, 3), (1, 4, 4)])
def test_groups_that_share_a_vector(target, channels, filters, groups):
    rng = np.random.default_rng(0)
    feeds = {"x": rng.standard_normal((2, groups * channels, 5, 21), np.float32)}
    feeds["x"][0, 0, 2, 2] = np.inf
    inputs = feeds | {"w": rng.standard_normal((groups * filters, channels, 3, 3), np.float32)}
    model = single_node("Conv", inputs, constants="w", group=groups, pads=[1] * 4)
    got, kernels = run_with_kernels(session(model, target=target, disabled=["planar"]), feeds)
    assert "depthwise" in kernels or filters >= {"avx512": 16, "avx2": 8, "baseline": 4}[target]
    assert_same(got, plain(model, feeds), atol=1e-5)
