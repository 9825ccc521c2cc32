"""Convolutions and pools."""

import numpy as np
import pytest
from comparing import check, full_range, on_every_target, whole
from support import single_node, with_open_dims

from onnxjit.codegen.targets import TARGETS

# The input's shape, the weights' shape, and the attributes.
CONVOLUTIONS = {
    "1d": ([2, 5, 23], [17, 5, 3], {"pads": [2, 1], "dilations": [2]}),
    "pointwise": ([2, 9, 5, 7], [33, 9, 1, 1], {}),
    "strided": ([1, 3, 13, 12], [16, 3, 5, 3], {"strides": [2, 3], "pads": [2, 0, 1, 1]}),
    "grouped": ([2, 6, 7, 6], [10, 3, 2, 3], {"group": 2, "dilations": [2, 1]}),
    "depthwise": ([2, 19, 7, 9], [19, 1, 3, 3], {"group": 19, "pads": [1, 1, 1, 1]}),
    "depthwise-twice": ([1, 8, 9, 9], [16, 1, 5, 5], {"group": 8, "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    "one-filter": ([2, 20, 30], [1, 20, 7], {"pads": [3, 3]}),
    "3d": ([1, 4, 5, 6, 4], [7, 4, 3, 2, 3], {"strides": [1, 2, 1], "auto_pad": "SAME_LOWER"}),
}
TRANSPOSED = {
    "1d": ([2, 6, 9], [6, 5, 8], {"strides": [4], "pads": [2, 2]}),
    "2d": ([1, 3, 4, 5], [3, 17, 3, 3], {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
    "gaps": ([1, 4, 4, 3], [4, 3, 2, 1], {"strides": [3, 2], "dilations": [2, 1], "group": 2}),
    "depthwise": ([2, 9, 4, 3], [9, 1, 2, 2], {"strides": [2, 2], "group": 9}),
    "3d": ([1, 2, 3, 2, 3], [2, 3, 2, 3, 2], {"strides": [1, 2, 2], "auto_pad": "SAME_UPPER"}),
}
POOLS = {
    "1d": ([2, 3, 21], {"kernel_shape": [4], "strides": [3], "pads": [1, 2], "ceil_mode": 1}),
    "2d": ([1, 19, 9, 8], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
    "dilated": ([2, 2, 9, 37], {"kernel_shape": [2, 5], "dilations": [3, 2], "pads": [1, 0, 0, 3]}),
    "3d": ([1, 4, 5, 4, 5], {"kernel_shape": [2, 3, 2], "strides": [2, 1, 2], "auto_pad": "SAME_LOWER"}),
}


def other_shapes(shape):
    batch, channels, *space = shape
    return [shape, [batch + 1, channels, *(size + 3 for size in space)], [0, channels, *space]]


def alternately_open(model, shape, target):
    """Fixed dims for every other target, and open ones for the rest. Gives the model and the shapes to try."""
    return (with_open_dims(model), other_shapes(shape)) if TARGETS.index(target) % 2 else (model, [shape])


@on_every_target
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(case, target):
    shape, weights, attributes = CONVOLUTIONS[case]
    operands = {"x": whole(*shape), "w": whole(*weights), "b": whole(weights[0])}
    model, shapes = alternately_open(single_node("Conv", operands, constants=["w", "b"], **attributes), shape, target)
    check(model, *({"x": whole(*each)} for each in shapes), target=target)


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution_with_fed_weights(case):
    shape, weights, attributes = CONVOLUTIONS[case]
    feed = {"x": whole(*shape), "w": whole(*weights)}
    check(with_open_dims(single_node("Conv", feed, **attributes)), feed)


@on_every_target
@pytest.mark.parametrize("case", TRANSPOSED)
def test_transposed_convolution(case, target):
    shape, weights, attributes = TRANSPOSED[case]
    operands = {"x": whole(*shape), "w": whole(*weights), "b": whole(weights[1] * attributes.get("group", 1))}
    model = single_node("ConvTranspose", operands, constants=["w", "b"], **attributes)
    model, shapes = alternately_open(model, shape, target)
    check(model, *({"x": whole(*each)} for each in shapes), target=target)


@on_every_target
@pytest.mark.parametrize(
    ("case", "left", "right", "zeros", "constants"),
    [
        ("1d", np.uint8, np.int8, "none", ["w"]),
        ("pointwise", np.int8, np.int8, "single", ["w", "x_zero", "w_zero"]),
        ("strided", np.uint8, np.uint8, "each", ["w", "w_zero"]),
        ("grouped", np.int8, np.uint8, "each", []),
        ("depthwise", np.uint8, np.int8, "each", ["w"]),
    ],
)
def test_integer_convolution_is_exact(case, left, right, zeros, constants, target):
    shape, weights, attributes = CONVOLUTIONS[case]
    feed = {"x": full_range(left, *shape), "w": full_range(right, *weights)}
    if zeros != "none":
        feed |= {"x_zero": full_range(left), "w_zero": full_range(right, *weights[: zeros == "each"])}
    check(single_node("ConvInteger", feed, constants=constants, **attributes), feed, target=target)


@on_every_target
@pytest.mark.parametrize("case", POOLS)
def test_pools(case, target):
    shape, attributes = POOLS[case]
    for op, extra in [("MaxPool", {}), ("AveragePool", {"count_include_pad": len(shape) % 2})]:
        model, shapes = alternately_open(single_node(op, {"x": whole(*shape)}, **attributes, **extra), shape, target)
        check(model, *({"x": whole(*each)} for each in shapes), target=target, tolerance=1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_max_pool_of_integers(dtype):
    shape, attributes = POOLS["2d"]
    feed = {"x": full_range(dtype, *shape)}
    check(single_node("MaxPool", feed, **attributes), feed)
