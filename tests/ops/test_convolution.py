import numpy as np
import pytest
from layer_support import check, check_one_plan, check_rejected, normal, reference

from onnxjit.ops.convolution import conv_window, transposed_window
from onnxjit.ops.window import Window


def geometry(rng, rank):
    def numbers(low, high, count=rank):
        return rng.integers(low, high + 1, count).tolist()

    return numbers(1, 3), {"strides": numbers(1, 3), "dilations": numbers(1, 2), "pads": numbers(0, 2, 2 * rank)}


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_random_geometry(op, seed):
    rng = np.random.default_rng(seed)
    rank, (group, depth, width) = 1 + seed % 3, rng.integers(1, 4, 3).tolist()
    kernel, attributes = geometry(rng, rank)
    channels = (group * width, depth) if op == "Conv" else (group * depth, width)
    if op == "ConvTranspose":
        attributes["output_padding"] = [int(rng.integers(stride)) for stride in attributes["strides"]]
    x = normal(rng, 2, group * depth, *rng.integers(5, 8, rank))
    check(
        op, {"x": x, "w": normal(rng, *channels, *kernel), "b": normal(rng, group * width)}, group=group, **attributes
    )


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_automatic_padding(op, auto_pad):
    rng = np.random.default_rng(0)
    check(op, {"x": normal(rng, 1, 2, 6, 7), "w": normal(rng, 2, 2, 3, 4)}, auto_pad=auto_pad, strides=[2, 3])


def test_same_padding_covers_the_dilated_kernel():
    window = conv_window((1, 2, 5, 6), (2, 2, 2, 3), auto_pad="SAME_UPPER", dilations=[3, 3])
    assert window == Window([2, 3], [1, 1], [3, 3], [1, 3], [2, 3], [5, 6])


def test_a_larger_output_shape_grows_at_the_end():
    assert transposed_window((1, 1, 3), (1, 1, 3), strides=[3], output_shape=[10]) == Window(
        [3], [3], [1], [0], [-1], [10]
    )


def test_deformable_convolution():
    rng = np.random.default_rng(0)
    inputs = {"x": normal(rng, 2, 4, 5, 5), "w": normal(rng, 6, 2, 2, 2), "offset": 2 * normal(rng, 2, 16, 3, 3)}
    inputs |= {"b": normal(rng, 6), "mask": normal(rng, 2, 8, 3, 3)}
    check("DeformConv", inputs, group=2, offset_group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 0])


@pytest.mark.parametrize("length", [0, 1, 9])
def test_causal_convolution(length):
    rng = np.random.default_rng(0)
    inputs = {"x": normal(rng, 2, 3, length), "w": normal(rng, 3, 1, 3), "b": None, "past": normal(rng, 2, 3, 4)}
    check("CausalConvWithState", inputs, outputs=2, opset=29, dilation=2, activation="silu", oracle=reference)


def test_col2im():
    inputs = {"x": normal(np.random.default_rng(0), 2, 12, 9), "image": np.int64([5, 6]), "block": np.int64([2, 3])}
    check("Col2Im", inputs, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1])


@pytest.mark.parametrize(
    ("cause", "attributes"),
    [
        ("strides must be at least 1", {"strides": [0]}),
        ("pads must have 2", {"pads": [1]}),
        ("does not fit", {"dilations": [3]}),
        ("input channels", {"group": 2}),
        ("kernel_shape", {"kernel_shape": [2]}),
        ("auto_pad", {"auto_pad": "SAME"}),
    ],
)
def test_misfits_are_rejected(cause, attributes):
    check_rejected(cause, "Conv", {"x": np.ones((1, 2, 6), "f"), "w": np.ones((2, 2, 3), "f")}, **attributes)


@pytest.mark.parametrize("auto_pad", ["NOTSET", "SAME_LOWER"])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_new_sizes_share_a_plan(op, auto_pad):
    def inputs(batch, size):
        return {"x": np.ones((batch, 2, size), "f"), "w": np.ones((2, 2, 3), "f")}

    check_one_plan(op, inputs, [(1, 3), (2, 8), (3, 13)], constants=["w"], strides=[2], auto_pad=auto_pad)
