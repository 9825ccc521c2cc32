"""What all three tools do with awkward graphs."""

from functools import partial

import numpy as np
import onnx
import pytest
import support
from quantising import TOOLS, checked, dynamic, normal, operators, perceptron, residual_network, static, weights_only

from onnxjit.compiler.pipeline import first_region
from onnxjit.errors import InvalidArgument
from onnxjit.quantization import QuantType
from onnxjit.settings import Settings

every_tool = pytest.mark.parametrize("tool", TOOLS)


def float_matrices(model):
    floats = [tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    return [tensor.name for tensor in floats if np.prod(tensor.dims) >= 400]


@every_tool
@pytest.mark.parametrize("opset", [7, 11, 21])
def test_any_opset(tool, opset, path):
    model, feeds = perceptron(opset)
    tool(model, path, feeds)
    assert not float_matrices(checked(path, model, feeds))


@every_tool
def test_float16(tool, path):
    model, feeds = perceptron(dtype=np.float16)
    tool(model, path, feeds)
    assert {"w", "v"}.isdisjoint(tensor.name for tensor in checked(path, model, feeds).graph.initializer)


@every_tool
@pytest.mark.parametrize("ir_version", [3, 8])
def test_weights_listed_as_inputs(tool, ir_version, path):
    model, feeds = perceptron(opset=8)
    model.ir_version = ir_version
    model.graph.input.extend(onnx.helper.make_tensor_value_info(w.name, 1, w.dims) for w in model.graph.initializer)
    tool(model, path, feeds)
    assert {"w", "v"}.isdisjoint(info.name for info in checked(path, model, feeds).graph.input)


@every_tool
def test_excluded_node_keeps_its_weight(tool, path):
    model, feeds = perceptron()
    tool(model, path, feeds, nodes_to_exclude=["second"])
    assert float_matrices(checked(path, model, feeds)) == ["v"]
    with pytest.raises(InvalidArgument, match="list of names"):
        tool(model, path, feeds, nodes_to_exclude="second")


# Unsigned, since onnxruntime's exact mode fails on a signed weight that two products share.
@pytest.mark.parametrize(
    "tool", [*(partial(tool, weight_type=QuantType.QUInt8) for tool in (dynamic, static)), weights_only]
)
def test_shared_weight_is_stored_once_and_stays_for_other_readers(tool, path):
    text = "(float[n, 32] x) => (float[n, 32] y, float[32, 32] z) { h = MatMul(x, w) y = MatMul(h, w) z = Neg(w) }"
    model, feeds = support.parse(text, w=normal(32, 32)), {"x": normal(8, 32)}
    tool(model, path, feeds)
    sizes = [np.prod(tensor.dims) for tensor in checked(path, model, feeds).graph.initializer]
    assert sizes.count(32 * 32) == 2


@every_tool
def test_weight_behind_constant_and_transpose(tool, path):
    model = support.parse("(float[n, 32] x) => (float[n, 20] y) { i = Identity(w) t = Transpose(i) y = MatMul(x, t) }")
    value = onnx.numpy_helper.from_array(normal(20, 32))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=value))
    feeds = {"x": normal(8, 32)}
    tool(model, path, feeds)
    assert operators(checked(path, model, feeds)).keys().isdisjoint(["Constant", "Identity", "Transpose"])


@every_tool
def test_new_names_collide_with_nothing(tool, path):
    text = """(float[n, 32] x) => (float[n, 32] y) {
        x_quantized = Neg(x)
        w_scale = MatMul(x, w)
        w_scales = Add(w_scale, x_quantized)
        y = Add(w_scales, w_quantized)
    }"""
    model, feeds = support.parse(text, w=normal(32, 32), w_quantized=normal(32)), {"x": normal(8, 32)}
    tool(model, path, feeds)
    checked(path, model, feeds)


@every_tool
def test_local_function(tool, path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17, "local": 1]>
        g (float[n, 32] x) => (float[n, 32] y) { y = local.Dense(x, w) }
        <domain: "local", opset_import: ["": 17]> Dense (a, b) => (c) { c = MatMul(a, b) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(32, 32), "w"))
    feeds = {"x": normal(8, 32)}
    tool(model, path, feeds)
    assert not float_matrices(checked(path, model, feeds))


@every_tool
@pytest.mark.parametrize("condition", [False, True])
def test_subgraphs(tool, condition, path):
    text = """(float[n, 32] x, bool c) => (float[n, 32] y) {
        h = MatMul(x, w)
        y = If(c) <
            then_branch = a () => (float[n, 32] t) { t = MatMul(h, w) },
            else_branch = b () => (float[n, 32] e) { e = MatMul(x, v) }
        >
    }"""
    model = support.parse(text, w=normal(32, 32), v=normal(32, 32, seed=1))
    feeds = {"x": normal(8, 32), "c": np.array(condition)}
    tool(model, path, feeds)
    assert float_matrices(checked(path, model, feeds)) == (["w", "v"] if tool is static else [])


@every_tool
def test_zero_weights(tool, path):
    model, feeds = perceptron(w=np.zeros((48, 40), np.float32))
    tool(model, path, feeds)
    assert not float_matrices(checked(path, model, feeds))


@every_tool
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_non_finite_weight_stays_float(tool, bad, path):
    weights = normal(10, 40)
    weights[0, 0] = bad
    model, feeds = perceptron(v=weights)
    with pytest.warns(UserWarning, match="'v' holds NaN or infinity"):
        tool(model, path, feeds)
    assert float_matrices(onnx.load(path)) == ["v"]


@every_tool
def test_warns_when_nothing_is_quantised(tool, path):
    model, feeds = support.parse("(float[n] x) => (float[n] y) { y = Neg(x) }"), {"x": normal(4)}
    with pytest.warns(UserWarning, match="nothing in the model"):
        tool(model, path, feeds)


@pytest.mark.parametrize("tool", [dynamic, static])
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
@pytest.mark.parametrize("per_channel", [False, True])
def test_convolutions(tool, weight_type, per_channel, path):
    model, feeds = residual_network(opset=11)
    tool(model, path, feeds, weight_type=weight_type, per_channel=per_channel)
    checked(path, model, feeds)


@pytest.mark.parametrize("tool", [dynamic, static])
def test_gemm_attributes(tool, path):
    text = "(float[32, n] x) => (float[n, 20] y) { y = Gemm<transA = 1, transB = 1, alpha = 0.5, beta = 3.0>(x, w, b) }"
    model, feeds = support.parse(text, w=normal(20, 32), b=normal(20)), {"x": normal(32, 8)}
    tool(model, path, feeds, per_channel=True)
    assert not float_matrices(checked(path, model, feeds))


@pytest.mark.parametrize("tool", [dynamic, static])
def test_each_row_of_a_table_keeps_its_precision(tool, path):
    table = normal(50, 32)
    table[0] *= 1000
    model = support.parse("(int64[2, n] i) => (float[2, n, 32] y) { y = Gather(table, i) }", table=table)
    feeds = {"i": np.array([[1, 2, -1], [7, 7, 30]])}
    tool(model, path, feeds)
    assert not float_matrices(checked(path, model, feeds, tolerance=0.01))


@pytest.mark.parametrize(
    ("tool", "build", "products"),
    [
        (dynamic, perceptron, {"MatMulInteger"}),
        (static, perceptron, {"MatMulInteger"}),
        (static, residual_network, {"MatMulInteger", "ConvInteger"}),
        (weights_only, perceptron, {"com.microsoft.MatMulNBits"}),
    ],
)
def test_products_run_on_integer_kernels(tool, build, products, path):
    model, feeds = build()
    tool(model, path, feeds)
    quantised = onnx.load(path)
    graph = first_region(support.loaded(quantised).graph, list(feeds.values()), Settings()).graph
    assert {node.op for node in graph.nodes if "MatMul" in node.op or "Conv" in node.op} == products
    assert "numpy" not in support.run_with_kernels(support.session(quantised), feeds)[1]
