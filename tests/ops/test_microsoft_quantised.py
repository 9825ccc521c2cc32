"""The quantised operators, against onnxruntime. Weights are small, since its 8-bit products may saturate."""

import ml_dtypes
import numpy as np
import pytest
from microsoft_support import check, evaluate, floats, integers, model_of, rejects
from support import assert_same, peer
from tracing import compiled

BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def codes(dtype, *shape):
    return integers(dtype, np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape)


def weights(*shape):
    return integers(np.int8, -60, 60, *shape)


def scales(*shape):
    return np.asarray(np.abs(floats(*shape)) / 50 + np.float32(0.01))


def quantisation(name, dtype, scale=0.03):
    return {f"{name}_scale": np.float32(scale), f"{name}_zero": dtype(100 if dtype == np.uint8 else -7)}


def quantised(name, dtype, *shape, scale=0.03):
    return {name: codes(dtype, *shape)} | quantisation(name, dtype, scale)


def check_codes(op, inputs, **attributes):
    """A result that falls next to a rounding boundary may land on either side."""
    model = model_of(op, inputs, **attributes)
    (want,) = peer(model, inputs)
    for (got,) in (evaluate(op, inputs, compiles=False, **attributes), compiled(model, inputs)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        differences = np.abs(got.astype(int) - want)
        assert differences.max() <= 1
        assert differences.mean() <= 0.1


@pytest.mark.parametrize("columns", [(), (1,), (7,)])
def test_products_to_float(columns):
    right = {"b": weights(16, 7), "b_scale": scales(*columns), "b_zero": integers(np.int8, -3, 3, *columns)}
    check("DynamicQuantizeMatMul", {"a": floats(2, 3, 16)} | right | {"bias": floats(7)})
    inputs = {"a": codes(np.uint8, 2, 3, 16), "b": right["b"], "a_scale": scales(1), "b_scale": right["b_scale"]}
    check("MatMulIntegerToFloat", inputs)
    check("MatMulIntegerToFloat", inputs | {"a_zero": np.uint8([9]), "b_zero": right["b_zero"], "bias": floats(7)})


def test_16_bit_product():
    check("MatMulInteger16", {"a": integers(np.int16, -999, 999, 3, 4), "b": integers(np.int16, -999, 999, 4, 5)})


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("columns", [(), (7,)])
def test_gemm(transposed, columns):
    order = -1 if transposed else 1
    inputs = quantised("a", np.uint8, *(5, 16)[::order])
    inputs |= {"b": weights(*(16, 7)[::order]), "b_scale": scales(*columns), "b_zero": np.zeros(columns, np.int8)}
    inputs["c"] = integers(np.int32, -4000, 4000, 7)
    attributes = {"alpha": 0.5, "transA": transposed, "transB": transposed}
    check("QGemm", inputs, **attributes)
    check_codes("QGemm", inputs | quantisation("y", np.uint8, 0.11), **attributes)


@pytest.mark.parametrize("columns", [(), (16,)])
def test_lstm(columns):
    inputs = {"x": floats(3, 2, 5), "w": weights(2, 5, 16), "r": weights(2, 4, 16), "bias": floats(2, 32)}
    inputs |= dict.fromkeys(["lengths", "h", "c", "p"])
    for name in "wr":
        inputs |= {f"{name}_scale": scales(2, *columns) / 3, f"{name}_zero": np.zeros((2, *columns), np.int8)}
    # onnxruntime also rounds the input and the state to 8 bits.
    check("DynamicQuantizeLSTM", inputs, 3, hidden_size=4, direction="bidirectional", atol=0.02)


@BYTES
@pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
def test_binary(op, dtype):
    inputs = quantised("a", dtype, 4, 3, 5) | quantised("b", dtype, 3, 1, scale=0.017) | quantisation("y", dtype, 0.047)
    check_codes(op, inputs)
    zeros = ["a_zero", "b_zero", "y_zero"]
    assert_same(evaluate(op, inputs | dict.fromkeys(zeros)), evaluate(op, inputs | dict.fromkeys(zeros, dtype(0))))


@BYTES
@pytest.mark.parametrize(
    ("op", "scale", "attributes"),
    [
        ("QLinearSigmoid", 1 / 256, {}),
        ("QLinearLeakyRelu", 0.023, {"alpha": 0.2}),
        ("QLinearSoftmax", 1 / 256, {"opset": 13, "axis": 1}),
        ("QLinearSoftmax", 1 / 256, {"opset": 11, "axis": 2}),
        ("QLinearGlobalAveragePool", 0.013, {}),
        ("QLinearGlobalAveragePool", 0.013, {"channels_last": 1}),
        ("QLinearAveragePool", 0.023, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}),
        (
            "QLinearAveragePool",
            0.023,
            {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1, "channels_last": 1},
        ),
    ],
)
def test_unary(op, scale, attributes, dtype):
    check_codes(op, quantised("x", dtype, 3, 4, 5, 6) | quantisation("y", dtype, scale), **attributes)


def test_reduce_mean():
    inputs = quantised("x", np.uint8, 2, 3, 4, 5) | quantisation("y", np.uint8, 0.013)
    assert_same(
        evaluate("QLinearReduceMean", inputs, axes=[2, 3], keepdims=1), evaluate("QLinearGlobalAveragePool", inputs)
    )


@BYTES
def test_concat_and_where(dtype):
    parts = quantised("a", dtype, 4, 5) | quantised("b", dtype, 4, 5, scale=0.017)
    check_codes("QLinearConcat", quantisation("y", dtype) | parts, axis=-1)
    check_codes("QLinearWhere", {"condition": floats(4, 5) > 0} | parts | quantisation("y", dtype))


@pytest.mark.parametrize("channels_last", [0, 1])
def test_convolution(channels_last):
    inputs = quantised("x", np.uint8, 2, 4, 5, 4) | {
        "w": weights(6, 2, 3, 3),
        "w_scale": scales(6),
        "w_zero": np.int8(0),
    }
    inputs |= quantisation("y", np.uint8, 0.2) | {"bias": integers(np.int32, -999, 999, 6)}
    check_codes("QLinearConv", inputs, channels_last=channels_last, group=2, pads=[1, 0, 1, 1])


def test_channels_last_max_pool():
    check("NhwcMaxPool", {"x": codes(np.uint8, 2, 5, 6, 3)}, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1)


def test_embedding():
    tables = {"words": (9, 8), "places": (6, 8), "segments": (2, 8), "gamma": (8,), "beta": (8,)}
    inputs = {"ids": integers(np.int32, 0, 9, 2, 4), "segment_ids": integers(np.int32, 0, 2, 2, 4)}
    inputs |= {name: codes(np.uint8, *shape) for name, shape in tables.items()}
    inputs["mask"] = np.int32([[1, 1, 0, 0], [1, 1, 1, 1]])
    inputs |= {f"{name}_scale": scales() for name in tables} | {f"{name}_zero": codes(np.uint8) for name in tables}
    check("QEmbedLayerNormalization", inputs, 2)


def packed_product(bits, block_size, depth, zero_points=None):
    blocks = -(-depth // block_size)
    inputs = {
        "a": floats(2, 3, depth),
        "b": codes(np.uint8, 5, blocks, block_size * bits // 8),
        "scales": scales(5, blocks),
    }
    kinds = {None: None, "packed": codes(np.uint8, 5, -(-blocks * bits // 8)), "float": floats(5, blocks) + 2}
    return inputs | {"zero": kinds[zero_points]}, {"K": depth, "N": 5, "bits": bits, "block_size": block_size}


@pytest.mark.parametrize(("block_size", "depth"), [(16, 48), (32, 70), (128, 128), (256, 20)])
@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [(2, None), (2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")],
)
def test_packed_product(bits, block_size, depth, zero_points):
    inputs, attributes = packed_product(bits, block_size, depth, zero_points)
    check("MatMulNBits", inputs | {"groups": None, "bias": floats(5)}, atol=1e-4, **attributes)


def test_packed_product_with_flat_parameters():
    inputs, attributes = packed_product(4, 16, 48, "packed")
    check("MatMulNBits", inputs | {name: inputs[name].ravel() for name in ("scales", "zero")}, **attributes)


def test_packed_product_with_groups():
    inputs, attributes = packed_product(4, 16, 48, "packed")
    groups = np.arange(48, dtype=np.int32) // 16
    check("MatMulNBits", inputs | {"zero": None, "groups": groups[::-1]}, **attributes)
    # onnxruntime reads other zero points when it is given groups, even these, which change nothing.
    want = check("MatMulNBits", inputs, **attributes)
    assert_same(evaluate("MatMulNBits", inputs | {"groups": groups}, **attributes), want)
    rejects("MatMulNBits", inputs | {"groups": groups - 1}, "g_idx", **attributes)


def test_packed_product_without_weights():
    inputs, attributes = packed_product(4, 16, 48)
    check("MatMulNBits", inputs | {"b": inputs["b"][:0], "groups": None, "bias": floats(5)}, **attributes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"K": 47}, "last axis"), ({"N": 4}, "B must"), ({"bits": 3}, "bits"), ({"block_size": 24}, "block")],
)
def test_packed_product_refuses_misfits(change, cause):
    inputs, attributes = packed_product(4, 16, 48)
    rejects("MatMulNBits", inputs, cause, **attributes | change)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_gather_from_bytes(bits, has_zero_points):
    inputs = {
        "data": codes(np.uint8, 6, 40 * bits // 8),
        "rows": np.int64([[0, -1, 6], [-7, 3, 3]]),
        "scales": scales(6, 3),
    }
    inputs["zero"] = codes(np.uint8, 6, -(-3 * bits // 8)) if has_zero_points else None
    check("GatherBlockQuantized", inputs, bits=bits, block_size=16)


@pytest.mark.parametrize("gather_axis", [0, 1, 2])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn])
def test_gather_from_narrow_types(gather_axis, dtype):
    inputs = {"data": integers(dtype, 0, 8, 3, 20, 4), "rows": np.int32([[2, -1]]), "scales": scales(3, 2, 4)}
    inputs["zero"] = None if dtype == ml_dtypes.float8_e4m3fn else integers(dtype, 0, 8, 3, 2, 4)
    check("GatherBlockQuantized", inputs, constants=("data", "zero"), block_size=16, gather_axis=gather_axis)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bitsandbytes_product(quant_type):
    inputs = {"a": floats(2, 3, 21), "b": codes(np.uint8, 53), "absmax": scales(7) * 50}
    check("MatMulBnb4", inputs, K=21, N=5, block_size=16, quant_type=quant_type)
