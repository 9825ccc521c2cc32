import numpy as np
import pytest
import support
from quantising import checked, normal, operators, perceptron, residual_network, static

from onnxjit import quantization
from onnxjit.quantization import QuantFormat, QuantizationMode, QuantType
from onnxjit.quantization.onnx_quantizer import ONNXQuantizer
from onnxjit.quantization.registry import QLinearOpsRegistry

SIGNED, UNSIGNED = QuantType.QInt8, QuantType.QUInt8


def written(model, feeds, path, tolerance=0.03, **settings):
    static(model, path, feeds, **{"quant_format": QuantFormat.QOperator, "activation_type": UNSIGNED} | settings)
    return [node.op_type for node in checked(path, model, feeds, tolerance).graph.node]


@pytest.mark.parametrize(
    ("activations", "weights", "per_channel"),
    [(UNSIGNED, SIGNED, True), (SIGNED, SIGNED, False), (UNSIGNED, UNSIGNED, False)],
)
def test_a_network_stays_in_integers(activations, weights, per_channel, path):
    settings = {"activation_type": activations, "weight_type": weights, "per_channel": per_channel}
    inner = "QLinearConv MaxPool QLinearConv QLinearAdd QLinearGlobalAveragePool Flatten QGemm"
    assert written(*residual_network(), path, **settings) == ["QuantizeLinear", *inner.split(), "DequantizeLinear"]


def test_a_clamp_stays_where_the_grid_reaches_beyond_it(path):
    assert written(*perceptron(), path) == ["QuantizeLinear", "QLinearMatMul", "QGemm", "DequantizeLinear"]
    assert "Relu" in written(*perceptron(), path, extra_options={"ActivationSymmetric": True})
    text = "(float[n, 8] x) => (float[n, 8] y) { h = MatMul(x, w) y = Clip(h, low, high) }"
    for low, stays in (-1, False), (1, True):
        model = support.parse(text, w=normal(8, 8), low=np.float32(low), high=np.float32(6))
        assert ("Clip" in written(model, {"x": normal(32, 8)}, path)) == stays


def test_operators_on_request(path):
    text = """(float[n, 4, 6, 6] x) => (float[n, 4, 3, 3] y, float[n, 4, 6, 6] s) {
        m = Mul(x, k) s = Sigmoid(m) l = LeakyRelu<alpha = 0.2>(x) c = Concat<axis = 1>(s, l)
        a, b = Split<axis = 1, num_outputs = 2>(c) d = Add(a, b)
        p = AveragePool<kernel_shape = [2, 2], strides = [2, 2], dilations = [1, 1]>(d) y = Softmax<axis = 1>(p)
    }"""
    model, feeds = support.parse(text, 19, k=normal(6)), {"x": normal(2, 4, 6, 6)}
    types = set(operators(model))
    got = written(model, feeds, path, op_types_to_quantize=types)
    assert set(got) == {f"QLinear{op}" for op in types - {"Split"}} | {"Split", "QuantizeLinear", "DequantizeLinear"}
    assert (got.count("QuantizeLinear"), got.count("DequantizeLinear")) == (1, 2)


@pytest.mark.parametrize(
    ("nodes", "settings"),
    [
        ("y = Gemm<alpha = 2.0>(x, w, b)", {}),
        ("y = Gemm(x, w, x)", {}),
        ("y = Gemm(x, w, b)", {"activation_type": SIGNED, "weight_type": UNSIGNED}),
        (
            "h = Gemm(x, v) y = MatMul(h, u)",
            {"per_channel": True, "extra_options": {"QDQOpTypePerChannelSupportToAxis": {"Gemm": 0}}},
        ),
    ],
)
def test_what_has_no_integer_operator_is_written_with_pairs(nodes, settings, path):
    model = support.parse(
        f"(float[n, 8] x) => (float[n, 8] y) {{ {nodes} }}", w=normal(8, 8), v=normal(8, 5), u=normal(5, 8), b=normal(8)
    )
    assert "Gemm" in written(model, {"x": normal(16, 8)}, path, **settings)


def test_float16_is_written_with_pairs(path):
    assert "MatMul" in written(*perceptron(dtype=np.float16), path)


def test_the_steps_as_optimum_takes_them(path):
    model, feeds = perceptron()
    calibrater = quantization.create_calibrator(model, list(QLinearOpsRegistry))
    calibrater.collect_data([feeds])
    mode, ranges = QuantizationMode.QLinearOps, calibrater.compute_data()
    quantiser = ONNXQuantizer(model, True, False, mode, True, SIGNED, UNSIGNED, ranges, [], [], QLinearOpsRegistry)
    quantiser.quantize_model()
    quantiser.model.save_model_to_file(path)
    assert operators(checked(path, model, feeds)).keys() >= {"QLinearMatMul", "QGemm"}
