"""Pools of planar images, and the operators that undo a window."""

import numpy as np
import pytest
from comparing import check, normal, whole
from kernel_support import check_kernel
from support import session, single_node, with_open_dims

from onnxjit.errors import Fail

WINDOWS = {
    "halving": ((2, 3, 8, 37), {"kernel_shape": [2, 2], "strides": [2, 2]}),
    "wide": ((1, 2, 9, 20), {"kernel_shape": [5, 7], "pads": [2, 3, 1, 3]}),
    "overhanging": (
        (1, 2, 40),
        {"kernel_shape": [3], "strides": [3], "dilations": [2], "pads": [1, 0], "ceil_mode": 1},
    ),
    "volume": ((1, 1, 3, 4, 18), {"kernel_shape": [2, 3, 2], "pads": [1, 0, 1, 0, 1, 0]}),
}


@pytest.mark.parametrize("case", WINDOWS)
def test_where_the_maxima_are(case):
    shape, attributes = WINDOWS[case]
    x = whole(*shape)
    x.flat[::17], x.flat[1::13], x[..., :2] = np.nan, np.inf, -np.inf
    model = single_node("MaxPool", {"x": x}, 2, storage_order=len(shape) % 2, **attributes)
    check_kernel("loop", model, {"x": x})


@pytest.mark.parametrize(("case", "p"), [("halving", 1), ("wide", 2), ("overhanging", 3)])
def test_norms_of_windows(case, p):
    shape, attributes = WINDOWS[case]
    check(single_node("LpPool", {"x": normal(*shape)}, p=p, **attributes), {"x": normal(*shape)}, tolerance=1e-6)


def test_unpooling():
    feeds = {"x": normal(2, 3, 4, 5), "indices": np.random.default_rng(0).integers(480, size=(2, 3, 4, 5))}
    model = single_node("MaxUnpool", feeds, kernel_shape=[2, 2], strides=[2, 2])
    check_kernel("scatter", model, feeds)
    for index in (-1, 480):
        with pytest.raises(Fail, match=f"outside the result: {index}"):
            session(model).run(None, feeds | {"indices": np.full((2, 3, 4, 5), index)})


@pytest.mark.parametrize(
    ("image", "block", "blocks", "attributes"),
    [
        ([5, 19], [3, 3], 95, {"pads": [1, 1, 1, 1]}),
        ([1, 71], [1, 7], 22, {"strides": [1, 3]}),
        ([9, 8], [2, 2], 15, {"dilations": [4, 1], "strides": [1, 3], "pads": [0, 1, 0, 0]}),
    ],
)
def test_overlapping_columns(image, block, blocks, attributes):
    feeds = {"x": whole(2, 3 * np.prod(block), blocks), "image": np.int64(image), "block": np.int64(block)}
    check_kernel("loop", single_node("Col2Im", feeds, constants=["block"], **attributes), feeds)


@pytest.mark.parametrize(
    "attributes",
    [{"strides": [2, 2], "pads": [1, 0, 1, 2], "group": 2}, {"strides": [1, 4], "output_padding": [0, 3]}],
)
def test_a_transposed_convolution_with_fed_weights(attributes):
    feeds = {"x": whole(2, 4, 5, 17), "w": whole(4, 3, 4, 3), "bias": whole(3 * attributes.get("group", 1))}
    model = single_node("ConvTranspose", feeds, **attributes)
    check(model, feeds)
    check(with_open_dims(model), feeds)


@pytest.mark.parametrize(("group", "parts", "has_mask"), [(1, 1, True), (2, 3, False)])
def test_deformable_convolution(group, parts, has_mask):
    offsets = 3 * normal(2, parts * 12, 4, 9)
    offsets.flat[:3] = np.nan, np.inf, -np.inf
    feeds = {"x": normal(2, 18, 7, 10), "w": normal(4, 18 // group, 3, 2), "offsets": offsets, "bias": normal(4)}
    feeds["mask"] = normal(2, parts * 6, 4, 9) if has_mask else None
    attributes = {"group": group, "offset_group": parts, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 1, 0]}
    model = single_node("DeformConv", feeds, constants=["w"], **attributes)
    check(model, feeds, tolerance=1e-4)
    check(with_open_dims(model), feeds, tolerance=1e-4)
