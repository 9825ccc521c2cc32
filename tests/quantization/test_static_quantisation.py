import inspect

import numpy as np
import onnx
import onnxruntime
import pytest
import support
from onnxruntime import quantization as theirs
from quantising import checked, dynamic, error, normal, operators, perceptron, residual_network, static, stored

from onnxjit import quantization
from onnxjit.errors import InvalidArgument
from onnxjit.quantization import CalibrationMethod, QuantFormat, QuantType
from onnxjit.quantization.registry import QDQRegistry
from onnxjit.quantization.statistics import PercentileHistogram


class Reader(quantization.CalibrationDataReader):
    def __init__(self, *batches):
        self.batches = ({"x": np.asarray(batch, np.float32)} for batch in batches)

    def get_next(self):
        return next(self.batches, None)


def ranges(*batches, method=CalibrationMethod.MinMax, **options):
    model = support.parse("(float[n] x) => (float[n] y) { y = Relu(x) }")
    calibrater = quantization.create_calibrator(model, calibrate_method=method, extra_options=options)
    calibrater.collect_data(Reader(*batches))
    return {name: tuple(map(float, data.range_value)) for name, data in calibrater.compute_data().items()}


def rounded(model):
    return [node.input[0] for node in model.graph.node if node.op_type == "QuantizeLinear"]


@pytest.mark.parametrize(
    "name",
    [
        "quantize",
        "quantize_dynamic",
        "quantize_static",
        "quant_pre_process",
        "get_qdq_config",
        "QDQQuantizer",
        "DynamicQuantConfig",
        "StaticQuantConfig",
    ],
)
def test_signatures_are_onnxruntimes(name):
    def described(package):
        parameters = inspect.signature(getattr(package, name)).parameters.values()
        return [(parameter.name, getattr(parameter.default, "name", parameter.default)) for parameter in parameters]

    assert described(quantization) == described(theirs)


def test_min_max():
    batches = [-1, 2], [], [-3, 0, 1]
    assert ranges(*batches) == {"x": (-3, 2), "y": (0, 2)}
    assert ranges(*batches, symmetric=True)["x"] == (-3, 3)
    assert ranges(*batches, moving_average=True, averaging_constant=0.5)["x"] == (-2, 1.5)


def test_percentile_drops_outliers():
    batches = np.linspace(-1, 1, 5000), [30]
    assert ranges(*batches, method=CalibrationMethod.Percentile, percentile=99.9)["x"] == pytest.approx((-1, 1), 0.02)


def test_entropy_drops_outliers_and_keeps_the_rest():
    found = ranges(normal(100_000), [60], method=CalibrationMethod.Entropy, num_bins=2048)
    assert -5 < found["x"][0] < -3 < 3 < found["x"][1] < 8
    assert found["y"][0] == 0 < 3 < found["y"][1] < 8
    assert ranges(normal(100_000), [60], method=CalibrationMethod.Entropy)["x"][1] == 60


@pytest.mark.parametrize("values", [[-1, 0.1, 30], np.zeros(9000), np.full(9000, 2), np.linspace(-1, 3, 90_000)])
def test_entropy_cuts_nothing_from_few_or_even_values(values):
    assert ranges(values, method=CalibrationMethod.Entropy, num_bins=2048)["x"] == pytest.approx(
        (min(values), max(values)), 0.01
    )


@pytest.mark.parametrize("symmetric", [False, True])
def test_histogram_follows_a_growing_range(symmetric):
    batches = [(normal(4000, seed=seed) + 0.5) * size for seed, size in enumerate([0, 1e-6, 1, 9, 3])]
    histogram, values = PercentileHistogram(percentile=98, bins=2048), np.concatenate(batches)
    for batch in batches:
        histogram.add(batch, float(batch.min()), float(batch.max()))
    want = np.percentile(abs(values), 98) * np.array([-1, 1]) if symmetric else np.percentile(values, [1, 99])
    assert histogram.bounds(symmetric) == pytest.approx(want, abs=0.05)


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min, np.nan])
def test_masked_tensor_gets_no_range(mask):
    assert "x" not in ranges([1, 2], [mask, 0], [3])


def test_convolutional_network_stays_in_integers(path):
    model, feeds = residual_network()
    static(model, path, feeds, activation_type=QuantType.QUInt8)
    assert rounded(checked(path, model, feeds)) == ["x", "r", "p", "d", "t", "g", "f"]


def test_onnxruntime_fuses_the_convolutions(path):
    model, feeds = residual_network()
    static(model, path, feeds, activation_type=QuantType.QUInt8, per_channel=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("fused.onnx"))
    onnxruntime.InferenceSession(path, options)
    assert operators(onnx.load(options.optimized_model_filepath))["QLinearConv"] == 2


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, ["x", "r"]),
        ({"DedicatedQDQPair": True}, ["x", "r"]),
        ({"AddQDQPairToWeight": True}, ["x", "w_float", "r", "v_float"]),
        ({"ActivationSymmetric": True, "WeightSymmetric": False, "QuantizeBias": False}, ["x", "r"]),
    ],
)
def test_extra_options(options, want, path):
    model, feeds = perceptron()
    static(model, path, feeds, extra_options=options)
    quantised = checked(path, model, feeds)
    assert rounded(quantised) == want
    assert stored(quantised, "r_zero_point") == (0 if options.get("ActivationSymmetric") else -128)


def test_operator_types_on_request(path):
    text = "(float[n, 8] x) => (float[n, 8] y) { m = Mul(x, k) s = Sigmoid(m) y = Neg(s) }"
    model, feeds = support.parse(text, k=normal(8)), {"x": normal(9, 8)}
    static(model, path, feeds, op_types_to_quantize=["Mul", "Sigmoid"])
    assert rounded(checked(path, model, feeds)) == ["x", "m", "s"]
    excluded = {"OpTypesToExcludeOutputQuantization": ["Sigmoid"]}
    static(model, path, feeds, op_types_to_quantize=["Mul", "Sigmoid"], extra_options=excluded)
    assert rounded(checked(path, model, feeds)) == ["x", "m"]


def test_only_the_named_nodes(path):
    model, feeds = perceptron()
    static(model, path, feeds, nodes_to_quantize=["second"])
    assert rounded(checked(path, model, feeds)) == ["r"]


@pytest.mark.parametrize("tool", [dynamic, static])
def test_reduce_range(tool, path):
    model, feeds = perceptron()
    tool(model, path, feeds, reduce_range=True)
    assert abs(stored(checked(path, model, feeds, tolerance=0.05), "w_quantized")).max() == 63


def test_other_widths(path):
    model, feeds = perceptron()
    static(model, path, feeds, activation_type=QuantType.QUInt16, weight_type=QuantType.QInt16)
    checked(path, model, feeds, tolerance=2e-4)
    static(model, path, feeds, weight_type=QuantType.QInt4, per_channel=True)
    assert stored(checked(path, model, feeds, tolerance=0.2), "w_quantized").dtype.name == "int4"


def test_bias_of_a_dead_channel_does_not_overflow(path):
    weights = normal(10, 40)
    weights[3] *= 1e-12
    model, feeds = perceptron(v=weights)
    static(model, path, feeds, per_channel=True)
    got = support.session(checked(path, model, feeds)).run(None, feeds)[0]
    assert error(got[:, 3], support.peer(model, feeds)[0][:, 3]) < 1e-5


def test_calibrater_and_quantiser_apart(path):
    model, feeds = residual_network()
    calibrater = quantization.create_calibrator(model, list(QDQRegistry))
    calibrater.collect_data([feeds])
    types = QuantType.QInt8, QuantType.QUInt8
    quantiser = quantization.QDQQuantizer(model, True, False, *types, calibrater.compute_data(), [], [], QDQRegistry)
    quantiser.quantize_model()
    quantiser.model.save_model_to_file(path)
    assert operators(checked(path, model, feeds))["QuantizeLinear"] == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_format": QuantFormat.QOperator, "weight_type": QuantType.QInt4}, "QuantFormat.QDQ"),
        ({"calibrate_method": CalibrationMethod.Distribution}, "Distribution is not supported"),
        ({"weight_type": QuantType.QFLOAT8E4M3FN}, "weight_type"),
        ({"extra_options": {"SmoothQuant": True}}, "'SmoothQuant' is not supported"),
        ({"calibration_data_reader": Reader()}, "no batches"),
        ({"calibration_data_reader": None}, "needs a calibration_data_reader"),
    ],
)
def test_refusals(settings, message, path):
    model, feeds = perceptron()
    with pytest.raises(InvalidArgument, match=message):
        quantization.quantize_static(model, path, **{"calibration_data_reader": [feeds]} | settings)
    assert not path.exists()
