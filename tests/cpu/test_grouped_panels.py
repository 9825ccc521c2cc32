import numpy as np
import pytest
from support import assert_same, parse, plain, session, single_node


@pytest.mark.parametrize("target", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("width", [8, 16, 24, 32])
def test_groups_that_each_fill_a_panel(target, width):
    rng = np.random.default_rng(0)
    inputs = {"x": rng.random((2, 5 * 6, 7, 9), np.float32), "w": rng.random((5 * width, 6, 3, 3), np.float32)}
    model = single_node("Conv", inputs, constants="w", group=5, pads=[1] * 4)
    assert_same(session(model, target=target, disabled=["planar"]).run(None, {"x": inputs["x"]}), plain(model, inputs))


@pytest.mark.parametrize(("groups", "filters"), [(4, 1), (4, 3), (20, 1)])
def test_channels_that_are_a_product_of_open_sizes(groups, filters):
    rng = np.random.default_rng(0)
    text = f"(float[1,a,b,9] x) => (y) {{ flat = Reshape(x, shape) y = Conv<group = {groups}>(flat, w) }}"
    model = parse(text, shape=[1, -1, 9], w=rng.random((groups * filters, 20 // groups, 3), np.float32))
    feeds = {"x": rng.random((1, 5, 4, 9), np.float32)}
    assert_same(session(model).run(None, feeds), plain(model, feeds))
