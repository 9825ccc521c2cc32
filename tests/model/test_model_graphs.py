"""Names, order, subgraphs, functions, validation and the manifest."""

import pickle
import random

import numpy as np
import onnx
import pytest
from onnx import helper
from support import assert_same, loaded, parse, plain, session

from onnxjit import errors, limits
from onnxjit.graph.ir import Declared
from onnxjit.model import inference
from onnxjit.model.load import load
from onnxjit.model.source import ModelSource

X = np.float32([1, -2, 3])
NESTED = """(bool c, float[3] x) => (float[n] y) {
    y = If<then_branch = t () => (float[3] u) {
               u = If<then_branch = tt () => (v) { v = Add(late, w) }, else_branch = te () => (float[7] x) {}>(c)
           },
           else_branch = e () => (float[3] w) {}>(c)
    late = LeakyRelu<alpha = 0.5>(x)
}"""


def with_functions(body, *functions):
    header = '<domain: "f", opset_import: ["": 21, "f": 1]>'
    model = parse(f"(float[3] x) => (y) {{ {body} }}")
    model.opset_import.add(domain="f", version=1)
    model.functions.extend(onnx.parser.parse_function(f if f[0] == "<" else f"{header} {f}") for f in functions)
    return model


def test_inputs_declare_only_fixed_sizes():
    model = parse("(float[2,n,?,-1,m] a, string b, int64[] c, seq(float[2]) d) => (a) {}")
    result = loaded(model, fixed_dims={"m": 5})
    assert [value.declared for value in result.graph.inputs] == [
        Declared(np.dtype("float32"), (2, None, None, None, 5)),
        Declared(np.dtype(object), None),
        Declared(np.dtype("int64"), None),
        Declared(),
    ]
    assert [(port.type, port.shape, port.dtype) for port in result.manifest.inputs] == [
        ("tensor(float)", [2, "n", None, None, 5], "float32"),
        ("tensor(string)", [], "object"),
        ("tensor(int64)", None, "int64"),
        ("seq(tensor(float))", None, "float32"),
    ]


@pytest.mark.parametrize(("ir_version", "overridable"), [(3, []), (4, ["w"])])
def test_initializers_that_are_inputs(ir_version, overridable):
    model = parse("(float[3] x, float[3] w) => (float[3] y) { y = Add(x, w) }", w=X)
    model.ir_version = ir_version
    result = loaded(model)
    assert [port.name for port in result.manifest.inputs] == ["x"]
    assert [port.name for port in result.manifest.overridable] == [v.name for v in result.graph.bound] == overridable
    assert_same(plain(model, {"x": X}), [X + X])


def test_subgraphs_capture_outer_values_and_are_ordered_after_them():
    model = parse(NESTED, w=X)
    graph = loaded(model).graph
    assert [node.op for node in graph.nodes] == ["LeakyRelu", "If"]
    assert {value.name for value in graph.nodes[1].captures} == {"c", "x", "late"}
    inner = graph.nodes[1].attributes["then_branch"].nodes[0]
    assert inner.attributes["else_branch"].outputs[0].declared.shape == (7,)
    assert graph.inputs[1].declared.shape == (3,)
    assert_same(plain(model, {"c": np.array(True), "x": X}), [np.float32([2, -3, 6])])


def test_a_long_chain_in_reverse_order():
    model, count = parse("(float[3] v0) => (v20000) {}"), 20_000
    model.graph.node.extend(helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(count)))
    assert [node.output.name for node in loaded(model).graph.nodes] == [f"v{i + 1}" for i in range(count)]


def test_what_exporters_write_is_accepted():
    model = parse('(float[3] x) => (y) { y, "" = ai.onnx.Dropout<__note = 1>(x, "", "") }')
    model.opset_import.extend([helper.make_opsetid("ai.onnx", 21), helper.make_opsetid("unused", 3)])
    (node,) = loaded(model).graph.nodes
    assert (node.op, len(node.inputs), len(node.outputs), node.attributes) == ("Dropout", 1, 1, {})
    assert node.label == "Dropout node 'y'"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y) y = Neg(a)", "cycle"),
        ("y = Neg(y)", "cycle"),
        ("y = If<then_branch = t () => (y) {}, else_branch = e () => (x) {}>(c)", "cycle"),
        ("y = Add(x, ghost)", "Add node 'y'.*'ghost'"),
        ("z = Neg(x)", "'y' is not"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("x = Neg(x)", "'x' is defined twice"),
        ("y = Add(x)", "lacks input 1"),
        ('y = Add("", x)', "lacks input 0"),
        ('y = Concat<axis = 0>(x, "", x)', "left out"),
        ("y = Neg(x, x)", "2 inputs"),
        ("y, z = Neg(x)", "2 outputs"),
        ("y = Neg<frob = 1>(x)", "unknown attribute 'frob'"),
        ("y = Concat(x)", "lacks the attribute 'axis'"),
        ("y = Concat<axis = 1.0>(x)", "'axis' must be int, not float"),
        ("y = Concat<axis = 0, axis = 1>(x)", "'axis' twice"),
        ("y = Constant()", "one value"),
        ("y = Swish(x)", "opset 21 does not have"),
        ("y = com.microsoft.QuickGelu<alpha = [1]>(x)", "'alpha' must be float"),
        ("y = com.microsoft.QuickGelu(x, x)", "2 inputs"),
        ("y = If<then_branch = t () => (x, x) {}, else_branch = e () => (x) {}>(c)", "then_branch has"),
        ("y = Add(c, c)", r"Add node 'y'.*input 0 \(A\) cannot be tensor\(bool\)"),
        ("s = Shape(x) y = Add(x, s)", r"input 1 \(B\) is tensor\(int64\), but another is tensor\(float\)"),
        ("h = Cast<to = 10>(x) n = Neg(h) y = Concat<axis = 0>(x, x, n)", r"input 2 .* is tensor\(float16\)"),
        ("s = Shape(x) k = ConstantOfShape<value = int32[1] {1}>(s) y = Mul(x, k)", r"\(B\) is tensor\(int32\)"),
        ("k = Constant<value_float = 1.0>() y = Gather(x, k)", r"\(indices\) cannot be tensor\(float\)"),
        ("y = If<then_branch = t () => (u) { u = Not(x) }, else_branch = e () => (c) {}>(c)", "Not node 'u'"),
    ],
)
def test_graphs_that_make_no_sense(body, cause):
    with pytest.raises(errors.InvalidGraph, match=cause):
        loaded(parse(f"(float[3] x, bool c) => (y) {{ {body} }}"))


def test_an_output_has_the_type_that_it_declares():
    with pytest.raises(errors.InvalidGraph, match=r"'y' is declared as tensor\(float\), but is tensor\(bool\)"):
        loaded(parse("(float[3] x) => (float[3] y) { y = Less(x, x) }"))


def test_an_output_that_no_node_computes_may_be_declared_wrongly():
    model = loaded(parse("(float[3] x) => (int64 y, int64[3] x) { y = Constant<value_float = 2.5>() }"))
    assert model.graph.outputs[0].dtype == np.float32


def test_an_operator_takes_the_types_that_later_opsets_added():
    loaded(parse("(int8[3] x) => (int8[3] y) { y = Add(x, x) }", opset=13))


def test_every_unknown_operator_is_listed():
    body = "a = Frob(x) b = onnxjit.Dims() y = If<then_branch = t () => (u) { u = my.Op(x) }>(x)"
    with pytest.raises(errors.NotImplemented, match=r"Frob, onnxjit\.Dims, my\.Op"):
        loaded(parse(f"(float[3] x) => (y) {{ {body} }}"))


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(errors.NotImplemented, match="opset 999"):
        loaded(parse("(float[3] x) => (y) { y = Neg(x) }", opset=999))


def test_function_attributes_defaults_and_omitted_inputs():
    leaky = "Leaky<a: float = 0.5>(x, low) => (y) { t = LeakyRelu<alpha: float = @a>(x) y = Clip(t, low) }"
    outer = "Outer<b>(x) => (y) { y = f.Leaky<a: float = @b>(x) }"
    for call, slope in (("f.Outer(x)", 0.5), ("f.Outer<b = 2.0>(x)", 2)):
        assert_same(plain(with_functions(f"y = {call}", leaky, outer), {"x": X}), [np.float32([1, -2 * slope, 3])])


def test_a_function_may_return_its_input_a_constant_or_one_value_twice():
    function = "F(x) => (x, k, n, n) { k = Constant<value_float = 2.0>() n = Neg(x) }"
    model = with_functions("a, b, c, d = f.F(x) y = Sum(a, b, c, d)", function)
    assert_same(plain(model, {"x": X}), [2 - X])
    with pytest.raises(errors.InvalidGraph, match="cycle"):
        loaded(with_functions("y = f.F(y)", function))


def test_functions_have_their_own_opsets_overloads_and_names():
    old = '<domain: "f", overload: "old", opset_import: ["": 11]> F(x) => (y) { y = Unsqueeze<axes = [0]>(x) }'
    contrib = '<domain: "com.microsoft", opset_import: ["": 21]> Gelu(x) => (y) { y = Abs(x) }'
    body = "a = f.F:old(x) b = com.microsoft.Gelu(a) y = f.F(b)"
    model = with_functions(body, old, contrib, "F(x) => (y) { y = Neg(x) }")
    assert_same(plain(model, {"x": X}), [-np.abs(X)[None]])


def test_a_graph_argument_reads_the_names_of_its_caller():
    function = """F<g>(x) => (y) {
        c = Constant<value = bool {1}>()
        y = If<then_branch: graph = @g, else_branch = e () => (x) {}>(c)
    }"""
    model = with_functions("n = Abs(x) y = f.F<g = t () => (u) { u = Neg(x) }>(n)", function)
    assert_same(plain(model, {"x": X}), [-X])


@pytest.mark.parametrize(
    ("levels", "body", "cause"),
    [
        (2, "y = f.F0(x)", "recursive"),
        (limits.MAX_NESTING + 1, "y = f.NEXT(x)", "nested"),
        (40, "t = f.NEXT(x) y = f.NEXT(t)", "limit of 2000000 nodes"),
        (
            40,
            "y = f.NEXT<g = t () => (u) { u = If<then_branch: graph = @g, else_branch: graph = @g>(x) }>(x)",
            "limit of 2000000 nodes",
        ),
    ],
)
def test_inlining_is_bounded(levels, body, cause):
    chain = [f"F{i}<g>(x) => (y) {{ {body.replace('NEXT', f'F{i + 1}')} }}" for i in range(levels)]
    last = f"F{levels}<g>(x) => (y) {{ y = If<then_branch: graph = @g, else_branch: graph = @g>(x) }}"
    with pytest.raises(errors.InvalidGraph, match=cause):
        loaded(with_functions("y = f.F0<g = t () => (x) {}>(x)", *chain, last))


def inferred_outputs(model):
    result = loaded(model)
    return result.inferred(result.manifest).outputs


def test_shapes_are_inferred_only_when_they_are_asked_for_and_then_kept(empty_cache, monkeypatch):
    model, asked, infer = parse("(float[n,3] x) => (float[a,b] y) { y = Neg(x) }"), [], inference.output_types
    monkeypatch.setattr(inference, "output_types", lambda *arguments: asked.append(1) or infer(*arguments))
    first = session(model)
    first.run(None, {"x": np.ones((2, 3), np.float32)})
    (output,) = first.get_outputs()
    assert (output.name, output.type, asked) == ("y", "tensor(float)", [])
    assert pickle.loads(pickle.dumps(output)).shape == output.shape == ["a", 3]
    assert session(model).get_outputs()[0].shape == ["a", 3] and len(asked) == 1


@pytest.mark.parametrize(
    ("output", "shape"),
    [
        ("y", ["n", 3, None]),
        ("float[a,b,c] y", ["a", 3, "c"]),
        ("float[?,-1,5] y", ["n", 3, 5]),
        ("float[?,4,?] y", ["n", None, None]),
        ("float[?] y", None),
    ],
)
def test_output_shapes_merge_stated_and_inferred_dims(output, shape):
    (port,) = inferred_outputs(parse(f"(float[n,3,-1] x) => ({output}) {{ y = Neg(x) }}"))
    assert (port.type, port.shape) == ("tensor(float)", shape)


def test_inferred_dims_keep_the_names_of_subgraphs_but_invent_none():
    branch = "b () => (float[batch,?] u) { u = Neg(x) }"
    model = parse(f"(bool c, float[?,?] x) => (y) {{ y = If<then_branch = {branch}, else_branch = {branch}>(c) }}")
    assert inferred_outputs(model)[0].shape == ["batch", None]


@pytest.mark.parametrize("child", ["import os; os._exit(3)", "import time; time.sleep(60)", "pass"])
def test_failed_inference_leaves_what_is_stated(monkeypatch, child):
    monkeypatch.setattr(inference, "_CHILD", child)
    monkeypatch.setattr(inference, "_TIMEOUT_SECONDS", 0.2)
    assert inferred_outputs(parse("(float[3] x) => (float[n] y) { y = Neg(x) }"))[0].shape == ["n"]


@pytest.mark.parametrize("opset", [6, 21])
def test_damaged_files_raise_only_our_errors(opset):
    whole, generator, accepted = parse(NESTED, opset, w=X).SerializeToString(), random.Random(opset), 0
    for _ in range(3000):
        damaged = bytearray(whole)
        damaged[generator.randrange(len(whole))] = generator.randrange(256)
        try:
            accepted += bool(load(ModelSource(bytes(damaged))))
        except errors.Error as error:
            assert b"the model" in str(error).encode()
    assert 0 < accepted < 3000
