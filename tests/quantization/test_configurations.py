"""`quantize` with each kind of configuration, and overrides for single tensors."""

import numpy as np
import pytest
import support
from quantising import checked, dynamic, error, normal, operators, perceptron, residual_network, static, stored

from onnxjit import quantization
from onnxjit.errors import InvalidArgument
from onnxjit.quantization import QuantFormat, QuantType
from onnxjit.quantization import matmul_nbits_quantizer as nbits
from onnxjit.quantization.blocks import quantise_rows


def overridden(path, tolerance=0.03, quant_format=QuantFormat.QDQ, **overrides):
    model, feeds = perceptron()
    static(model, path, feeds, quant_format=quant_format, extra_options={"TensorQuantOverrides": overrides})
    return checked(path, model, feeds, tolerance)


def test_static_and_dynamic_configurations(path):
    model, feeds = perceptron()
    quantization.quantize(model, path, quantization.StaticQuantConfig([feeds], quant_format=QuantFormat.QOperator))
    assert "QGemm" in operators(checked(path, model, feeds))
    config = quantization.DynamicQuantConfig(per_channel=True)
    config.nodes_to_exclude.append("first")
    quantization.quantize(model, path, config)
    assert operators(checked(path, model, feeds))["MatMulInteger"] == 1
    with pytest.raises(InvalidArgument, match="configuration"):
        quantization.quantize(model, path, {"per_channel": True})


@pytest.mark.parametrize("activations", [QuantType.QUInt8, QuantType.QUInt16])
def test_the_qdq_configuration_rounds_from_input_to_output(activations, path):
    model, feeds = residual_network()
    quantization.quantize(model, path, quantization.get_qdq_config(model, [feeds], activation_type=activations))
    nodes = checked(path, model, feeds).graph.node
    assert [node.op_type for node in nodes if "x" in node.input] == ["QuantizeLinear"]
    assert (nodes[-1].op_type, nodes[-1].output) == ("DequantizeLinear", ["y"])


def test_the_qdq_configuration_takes_a_function_and_calibration_arguments():
    model, feeds = perceptron()
    config = quantization.get_qdq_config(
        model, [feeds], calibrate_args={"percentile": 99}, nodes_to_exclude=lambda _, node: node.op_type == "Gemm"
    )
    assert (config.nodes_to_exclude, config.extra_options["CalibPercentile"]) == (["second"], 99)
    assert config.op_types_to_quantize == ["Gemm", "MatMul", "Relu"]


@pytest.mark.parametrize("quant_format", QuantFormat)
def test_a_grid_or_a_range_is_dictated(quant_format, path):
    x, y = [{"scale": np.float32(1 / 32), "zero_point": np.int8(3)}], [{"rmin": -127, "rmax": 128}]
    model = overridden(path, 0.05, quant_format, x=x, y=y)
    assert [stored(model, f"{name}_{part}") for name in "xy" for part in ("scale", "zero_point")] == [1 / 32, 3, 1, -1]


def test_types_and_channels(path):
    wide = [{"quant_type": QuantType.QUInt16}]
    channels = [{"axis": 0, "rmin": -5, "rmax": 5}, *[{}] * 9]
    model = overridden(path, x=wide, h=wide, w=[{"quant_type": QuantType.QInt16, "axis": 1}], v=channels, b=wide)
    types = [stored(model, f"{name}_zero_point").dtype.name for name in "xhwrb"]
    assert types == ["uint16", "uint16", "int16", "int8", "uint16"]
    assert stored(model, "w_scale").shape == (40,)
    assert stored(model, "v_scale")[0] == pytest.approx(5 / 127) != stored(model, "v_scale")[1]


def test_an_activation_is_converted_for_some_readers(path):
    text = "(float[n, 8] x) => (float[n, 8] y, float[n, 8] z) { [a] y = MatMul(x, w) [b] z = MatMul(x, v) }"
    model, feeds = support.parse(text, w=normal(8, 8), v=normal(8, 8, seed=1)), {"x": normal(16, 8)}
    convert = {"quant_type": QuantType.QUInt8, "recv_nodes": {"b"}}
    overrides = {"x": [{"quant_type": QuantType.QUInt16, "convert": convert}]}
    static(model, path, feeds, extra_options={"TensorQuantOverrides": overrides})
    result = checked(path, model, feeds)
    producers = {node.output[0]: node for node in result.graph.node}
    zero_points = [stored(result, producers[producers[name].input[0]].input[2]) for name in "yz"]
    assert [each.dtype.name for each in zero_points] == ["uint16", "uint8"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"absent": [{"rmin": 0}]}, "not a tensor"),
        ({"x": {"rmin": 0}}, "list of dictionaries"),
        ({"x": [{"min": 0}]}, "unknown key 'min'"),
        ({"x": [{"scale": 1}]}, "together"),
        ({"x": [{"scale": 1, "zero_point": 0, "symmetric": True}]}, "as well as a scale"),
        ({"x": [{"scale": 1, "zero_point": 200}]}, "from -128 to 127"),
        ({"x": [{"axis": 0}]}, "only weights"),
        ({"w": [{"axis": 2}]}, "no axis 2"),
        ({"w": [{"axis": 1, "rmax": 1}, {"rmax": 2}]}, "2 entries for 40 channels"),
    ],
)
def test_bad_overrides(overrides, message, path):
    with pytest.raises(InvalidArgument, match=message):
        overridden(path, **overrides)
    assert not path.exists()


def test_overrides_are_never_silently_ignored(path):
    model, feeds = perceptron()
    options = {"TensorQuantOverrides": {"w": [{"symmetric": False}]}}
    with pytest.warns(UserWarning, match="no effect"):
        static(model, path, feeds, nodes_to_exclude=["first"], extra_options=options)
    with pytest.raises(InvalidArgument, match="only by static"):
        dynamic(model, path, feeds, extra_options=options)


def test_rtn_takes_the_quantisers_arguments_and_a_nodes_own(path):
    model, feeds = perceptron()
    own = {"second": {"bits": 8, "group_size": 32}}
    config = nbits.RTNWeightOnlyQuantConfig(
        {"w": 0.95}, op_types_to_quantize=("MatMul", "Gemm"), customized_weight_config=own
    )
    quantiser = nbits.MatMulNBitsQuantizer(model, block_size=16, is_symmetric=True, algo_config=config)
    quantiser.process()
    quantiser.model.save_model_to_file(path)
    result = checked(path, model, feeds, tolerance=0.15)
    assert (stored(result, "w_Q4").shape, stored(result, "v_Q8").shape) == ((40, 3, 8), (10, 2, 32))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("bits", "tolerance"), [(2, 0.5), (4, 0.15), (8, 0.01)])
def test_hqq(bits, tolerance, dtype, path):
    model, feeds = perceptron(dtype=dtype)
    quantization.quantize(model, path, nbits.HQQWeightOnlyQuantConfig(block_size=32, bits=bits))
    assert "MatMulNBits" in operators(checked(path, model, feeds, tolerance))


def test_hqq_improves_on_the_plain_grid_and_keeps_constant_blocks():
    rows = np.vstack([normal(64, 32) / 20, np.zeros((1, 32), "f"), np.full((1, 32), -3, "f")])
    codes, scales, zero_points = quantise_rows(rows, 4, 32, False, half_quadratic=True)
    restored = (codes[:, 0] - zero_points) * scales
    low = rows.min(1, keepdims=True)
    step = np.ptp(rows, 1, keepdims=True) / 15 + 1e-9
    assert error(restored, rows) < 0.98 * error(np.rint((rows - low) / step) * step + low, rows)
    np.testing.assert_allclose(restored[-2:], rows[-2:], rtol=1e-6)
