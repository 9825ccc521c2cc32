import numpy as np
import pytest
import support
from onnxruntime.quantization import matmul_nbits_quantizer as theirs
from quantising import checked, error, normal, operators, perceptron

from onnxjit.errors import InvalidArgument
from onnxjit.quantization import QuantFormat, quantize_weights
from onnxjit.quantization import matmul_nbits_quantizer as ours
from onnxjit.quantization.blocks import quantise_rows

TOLERANCES = {2: 0.6, 4: 0.15, 8: 0.01}


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
def test_closer_than_onnxruntimes_tool(bits, symmetric):
    weights, errors = normal(200, 48), []
    for module in (ours, theirs):
        model = support.parse("(float[n, 200] x) => (float[n, 48] y) { y = MatMul(x, w) }", w=weights)
        quantiser = module.MatMulNBitsQuantizer(model, bits=bits, block_size=32, is_symmetric=symmetric)
        quantiser.process()
        (restored,) = support.peer(quantiser.model.model, {"x": np.eye(200, dtype=np.float32)})
        errors.append(error(restored, weights))
    assert errors[0] < errors[1]


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
def test_sizes_that_blocks_do_not_divide(bits, symmetric, path):
    model, feeds = perceptron()
    quantize_weights(model, path, bits=bits, block_size=16, is_symmetric=symmetric)
    assert operators(checked(path, model, feeds, TOLERANCES[bits]))["MatMulNBits"] == 2


@pytest.mark.parametrize("quant_format", QuantFormat)
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("width", [64, 40])
def test_tied_embeddings(quant_format, symmetric, width, path):
    text = "(int64[n] i) => (float[n, 50] y) { e = Gather(table, i) t = Transpose(table) y = MatMul(e, t) }"
    model, feeds = support.parse(text, 17, table=normal(50, width)), {"i": np.array([3, 49, 0])}
    settings = {"is_symmetric": symmetric, "quant_format": quant_format, "accuracy_level": 4}
    quantize_weights(model, path, op_types_to_quantize=["MatMul", "Gather"], **settings)
    tables = [tensor for tensor in checked(path, model, feeds, 0.15).graph.initializer if len(tensor.raw_data) > 900]
    assert len(tables) == (1 if quant_format is QuantFormat.QOperator else 2)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("value", [0, 1e-30, 7, -3e37])
def test_constant_blocks_are_exact(symmetric, value):
    rows = np.full((2, 16), value, np.float32)
    codes, scales, zero_points = quantise_rows(rows, 4, 16, symmetric)
    restored = (codes - zero_points[..., None].astype(np.float32)) * scales[..., None]
    np.testing.assert_allclose(restored.reshape(2, 16), rows, rtol=1e-6)


def test_configuration_and_included_nodes():
    config = ours.DefaultWeightOnlyQuantConfig(block_size=16, accuracy_level=4)
    quantiser = ours.MatMulNBitsQuantizer(perceptron()[0], nodes_to_include=["second"], algo_config=config)
    quantiser.process()
    nodes = [node for node in quantiser.model.model.graph.node if node.op_type == "MatMulNBits"]
    settings = [{attribute.name: attribute.i for attribute in node.attribute} for node in nodes]
    assert [(each["block_size"], each["accuracy_level"]) for each in settings] == [(16, 4), (16, 4)]


@pytest.mark.parametrize(
    "settings",
    [{"bits": 3}, {"block_size": 24}, {"accuracy_level": 5}, {"quant_axes": (("MatMul", 1),)}, {"algo_config": "GPTQ"}],
)
def test_refusals(settings):
    with pytest.raises(InvalidArgument, match="not supported"):
        ours.MatMulNBitsQuantizer(perceptron()[0], **settings)
