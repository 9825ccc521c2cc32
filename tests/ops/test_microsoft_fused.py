"""Fused activations, products and normalisations, and the operators that converters emit."""

import numpy as np
import pytest
from microsoft_support import check, evaluate, floats, integers, rejects
from support import assert_same, peer, single_node


def standard(op, inputs, **attributes):
    """A standard operator's result by onnxruntime, for those that it has no CPU kernel for."""
    return peer(single_node(op, inputs, **attributes), inputs)[0]


def test_gelu_family():
    x, bias = floats(2, 3, 8), floats(8)
    check("Gelu", {"x": x})
    check("QuickGelu", {"x": x}, alpha=1.3)
    check("FastGelu", {"x": x})
    check("FastGelu", {"x": x, "bias": bias})
    (activated,) = check("BiasGelu", {"x": x, "bias": bias})
    assert_same(evaluate("BiasSplitGelu", {"x": x, "bias": bias}), [(x + bias)[..., :4] * activated[..., 4:]])
    weights = floats(8, 8)
    assert_same(evaluate("GemmFastGelu", {"x": x, "w": weights}), check("FastGelu", {"x": x @ weights}))
    rejects("BiasGelu", {"x": x, "bias": floats(1)}, "bias")


def test_bias_add():
    inputs = {"x": floats(2, 3, 8), "bias": floats(8), "skip": floats(2, 3, 8)}
    assert_same(evaluate("BiasAdd", inputs), [sum(inputs.values())])


@pytest.mark.parametrize(("is_inner", "shape"), [(1, (2, 1, 1, 5)), (0, (1, 1, 4, 5))])
def test_bias_softmax(is_inner, shape):
    x, bias = floats(2, 3, 4, 5), floats(*shape)
    got = evaluate("BiasSoftmax", {"x": x, "bias": bias}, axis=3, is_inner_broadcast=is_inner)
    assert_same(got, [standard("Softmax", {"x": x + bias})])


@pytest.mark.parametrize("flags", list(np.ndindex(2, 2, 2, 2)))
def test_fused_matmul(flags):
    attributes = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
    check("FusedMatMul", {"a": floats(3, 3, 3, 3), "b": floats(3, 3, 3, 3)}, alpha=0.5, **attributes)


def test_vectors_are_not_transposed():
    check("FusedMatMul", {"a": floats(4), "b": floats(2, 5, 4)}, transA=1, transB=1)
    matrix, vector = floats(4, 3), floats(4)
    assert_same(evaluate("TransposeMatMul", {"a": matrix, "b": vector}, transA=1, transB=1), [matrix.T @ vector])


@pytest.mark.parametrize(
    ("activation", "names"),
    [
        ("Relu", []),
        ("Softsign", []),
        ("LeakyRelu", ["alpha"]),
        ("HardSigmoid", ["alpha", "beta"]),
        ("Selu", ["alpha", "gamma"]),
        ("ScaledTanh", ["alpha", "beta"]),
        ("ParametricSoftplus", ["alpha", "beta"]),
    ],
)
def test_fused_gemm(activation, names):
    parameters = {f"activation_{name}": value for name, value in zip(names, (0.3, 0.6), strict=False)}
    inputs = {"a": floats(3, 4), "b": floats(5, 4), "c": floats(5)}
    check("FusedGemm", inputs, alpha=0.5, beta=2.0, transB=1, activation=activation, **parameters)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("LeakyRelu", [0.2]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.6])],
)
def test_fused_conv(activation, parameters):
    inputs = {"x": floats(2, 4, 5, 5), "w": floats(6, 2, 3, 3), "bias": floats(6), "z": floats(2, 6, 5, 5)}
    check("FusedConv", inputs, group=2, pads=[1] * 4, activation=activation, activation_params=parameters)


def test_an_activation_cannot_name_any_operator():
    rejects("FusedGemm", {"a": floats(2, 2), "b": floats(2, 2)}, "activation", activation="Shape")


def test_channels_last_conv():
    x, w = floats(2, 4, 5, 6), floats(3, 4, 2, 3)
    got = evaluate("NhwcConv", {"x": np.moveaxis(x, 1, -1), "w": np.moveaxis(w, 1, -1)}, strides=[2, 1])
    assert_same(got, [np.moveaxis(standard("Conv", {"x": x, "w": w}, strides=[2, 1]), 1, -1)], atol=1e-5)


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
@pytest.mark.parametrize("skip_shape", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 4e-3)])
def test_skip_normalisation(op, skip_shape, dtype, tolerance):
    shapes = {"x": (2, 3, 8), "skip": skip_shape, "gamma": (8,), "beta": (8,), "bias": (8,)}
    inputs = {name: floats(*shape).astype(dtype) for name, shape in shapes.items()}
    if "Simplified" in op:
        del inputs["beta"]
    check(op, inputs, 4, epsilon=1e-3, rtol=tolerance, atol=tolerance)
    check(op, {name: inputs[name] for name in ("x", "skip", "gamma")}, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("positions", [None, np.int32([[3, 1, 0, 5]]), np.int32([[3, 1, 0, 5], [0, 1, 2, 2]])])
@pytest.mark.parametrize("is_bert", [False, True])
def test_embedding(positions, is_bert):
    inputs = {"ids": integers(np.int32, 0, 9, 2, 4), "segment_ids": integers(np.int32, 0, 2, 2, 4)}
    inputs |= {
        "words": floats(9, 8),
        "places": floats(6, 8),
        "segments": floats(2, 8),
        "gamma": floats(8),
        "beta": floats(8),
    }
    inputs |= {"mask": np.int32([[1, 1, 0, 0], [1, 1, 1, 1]]), "positions": positions}
    if not is_bert:
        inputs |= dict.fromkeys(["segment_ids", "segments", "mask"])
    check("EmbedLayerNormalization", inputs, 3)
    rejects("EmbedLayerNormalization", inputs | {"ids": -np.ones((2, 4), np.int32)}, "range|bounds")


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("skip_shape", [(2, 6, 3, 4), (2, 6, 1, 1), (2, 6)])
def test_group_norm(channels_last, skip_shape):
    def laid_out(array):
        return np.moveaxis(array, 1, -1) if channels_last and array.ndim == 4 else array

    x, skip, bias, affine = floats(2, 6, 3, 4), floats(*skip_shape), floats(6), {"gamma": floats(6), "beta": floats(6)}
    total = x + (skip if skip.ndim == 4 else skip[..., None, None]) + bias[:, None, None]
    want = laid_out(standard("GroupNormalization", {"x": total} | affine, num_groups=3))
    attributes = {"groups": 3, "channels_last": channels_last}
    assert_same(evaluate("GroupNorm", {"x": laid_out(total)} | affine, activation=0, **attributes), [want], atol=1e-5)
    inputs = {"x": laid_out(x)} | affine | {"skip": laid_out(skip), "bias": bias}
    got = evaluate("SkipGroupNorm", inputs, 2, activation=1, **attributes)
    assert_same(got, [want / (1 + np.exp(-want)), laid_out(total)], atol=1e-5)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Trilu", {"x": (2, 3, 4), "k": np.int64([1])}, {"upper": 0}),
        ("Range", {"start": np.int32([2]), "limit": np.int32([7])}, {}),
        ("Range", {"start": np.float32(2), "limit": np.float32(-1), "delta": np.float32(-0.5)}, {}),
        ("ExpandDims", {"x": (2, 3), "axis": np.int32(-1)}, {}),
        ("GatherND", {"x": (2, 3, 4), "indices": np.int32([[1, 2], [0, 0]])}, {}),
        ("Pad", {"x": (2, 3), "pads": np.int64([[0, 2, 1, -1]]), "value": np.float32([3])}, {}),
        ("Unique", {"x": np.float32([2, 1, 1, 3, 4, 3])}, {"outputs": 3}),
        ("GridSample", {"x": (1, 2, 4, 5), "grid": (1, 3, 3, 2)}, {"padding_mode": "border"}),
        ("CDist", {"a": (4, 3), "b": (5, 3)}, {"metric": "euclidean"}),
        ("CDist", {"a": (4, 3), "b": (5, 3)}, {"metric": "sqeuclidean"}),
        ("Inverse", {"x": (2, 3, 3)}, {}),
    ],
)
def test_converter_operators(op, inputs, attributes):
    check(op, {name: floats(*x) if isinstance(x, tuple) else x for name, x in inputs.items()}, **attributes)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [(3, 4), (1, 1)])
def test_crop_and_resize(mode, size):
    boxes = np.float32([[0, 0, 1, 1], [0.7, 0.1, 0.2, 0.6], [-0.2, 0.3, 0.9, 1.3]])
    inputs = {"x": floats(2, 3, 6, 8), "boxes": boxes, "images": np.int32([1, 0, 1]), "size": np.int32(size)}
    check("CropAndResize", inputs, mode=mode, extrapolation_value=2.0)
