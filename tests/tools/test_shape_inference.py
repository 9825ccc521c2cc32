import math

import numpy as np
import onnx
import pytest
import support

from onnxjit.errors import InvalidArgument, InvalidGraph
from onnxjit.tools.protos import all_graphs
from onnxjit.tools.symbolic_shape_infer import SymbolicShapeInference


def sizes(info):
    if info.type.tensor_type.HasField("shape"):
        return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]
    return None


def shapes(model, **options):
    inferred = SymbolicShapeInference.infer_shapes(model, **options)
    return {info.name: sizes(info) for graph in all_graphs(inferred.graph) for info in graph.value_info}


def ints(*numbers):
    return np.array(numbers, np.int64)


WEIGHTS = {
    "zero": ints(0),
    "one": ints(1),
    "two": ints(2),
    "ten": ints(10),
    "end": ints(2**31 - 1),
    "rest": ints(-1),
    "filters": np.ones((5, 1, 3), np.float32),
    "doubling": np.array([1, 2, 1], np.float32),
}


@pytest.mark.parametrize(
    ("nodes", "want"),
    [
        ("y = Concat<axis = 0>(x, x)", ["2*n", "m", 4]),
        ("t = Transpose<perm = [1, 0, 2]>(x) f = Flatten<axis = 2>(t) y = Concat<axis = 1>(f, f)", ["m*n", 8]),
        ("s = Shape<end = 1>(x) c = Concat<axis = 0>(s, rest) y = Reshape(x, c)", ["n", "4*m"]),
        ("s = Shape<end = 1>(x) q = Squeeze(s) u = Unsqueeze(q, zero) y = ConstantOfShape(u)", ["n"]),
        ("y = Slice(x, one, end, one)", ["n", "m - 1", 4]),
        ("y = Slice(x, zero, ten, one)", ["n", "Min(10, m)", 4]),
        ("s = Shape(x) d = Div(s, two) y = ConstantOfShape(d)", ["floor(n/2)", "floor(m/2)", 2]),
        ("u = ReduceSum(x, two) t = Transpose<perm = [0, 2, 1]>(u) y = Conv<pads = [1, 1], strides = [2]>(t, filters)",
         ["n", 5, "floor((m + 1)/2)"]),
        ("y = Resize(x, , doubling)", ["n", "2*m", 4]),
        ("g = com.microsoft.FastGelu(x) y = Concat<axis = 1>(g, x)", ["n", "2*m", 4]),
    ],
)  # fmt: skip
def test_sizes_are_formulas_that_hold_in_a_run(nodes, want):
    model = support.parse(f"(float[n, m, 4] x) => (y) {{ {nodes} }}", 18, **WEIGHTS)
    inferred = SymbolicShapeInference.infer_shapes(model)
    assert sizes(inferred.graph.output[0]) == want
    for n, m in (1, 7), (3, 12):
        (y,) = support.peer(inferred, {"x": np.ones((n, m, 4), np.float32)})
        assert y.shape == tuple(eval(str(size), {"n": n, "m": m, "floor": math.floor, "Min": min}) for size in want)


def test_sizes_from_data_get_names_of_their_own():
    text = """(float[n, 4] x, int64[1] k) => (y) {
        found = NonZero(x) again = NonZero(x) y = Concat<axis = 1>(found, found) cut = Slice(x, zero, k, zero)
    }"""
    found = shapes(support.parse(text, **WEIGHTS))
    assert found["y"] == [2, f"2*{found['found'][1]}"]
    assert found["cut"][1] == 4
    assert len({found["found"][1], found["again"][1], found["cut"][0], "n"}) == 4


def test_no_size_is_taken_from_the_example():
    model = support.parse("(float[n] x) => (y) { y = Add(x, w) z = Neg(x) }", w=np.ones(96, np.float32))
    assert shapes(model) == {"y": [96], "z": ["n"]}


@pytest.mark.parametrize(
    ("nodes", "want"),
    [
        ("y = Squeeze(x)", None),
        ("y = Resize(x, , shrinking)", ["n", "unk"]),
        ('y = Resize<keep_aspect_ratio_policy = "not_larger">(x, , , square)', ["unk", "unk"]),
        ("s = Shape(x) b = Cast<to = 2>(s) w = Cast<to = 7>(b) y = ConstantOfShape(w)", ["unk", "unk"]),
    ],
)
def test_no_formula_is_given_that_fails_for_some_size(nodes, want):
    weights = {"shrinking": np.array([1, 0.7], np.float32), "square": ints(8, 8)}
    found = shapes(support.parse(f"(float[n, m] x) => (y) {{ {nodes} }}", **weights))["y"]
    assert (found and [size[:3] for size in found]) == want


def test_what_a_branch_demands_does_not_hold_outside_it():
    text = """(float[n] x, bool c) => (y) {
        t = Slice(x, zero, most)
        y = If<then_branch = t () => (a) { a = Add(t, x) }, else_branch = e () => (b) { b = Neg(x) }>(c)
    }"""
    assert shapes(support.parse(text, zero=ints(0), most=ints(512)))["t"] == ["Min(512, n)"]


def test_a_comparison_with_the_example_bounds_no_size():
    text = '(float[n] x) => (y) { p = Pad<mode = "reflect">(x, pads) y = Slice(x, zero, two) }'
    assert shapes(support.parse(text, pads=ints(5, 5), zero=ints(0), two=ints(2)))["y"] == ["Min(2, n)"]


def test_a_default_does_not_fix_the_size_of_its_input():
    assert shapes(support.parse("(float[n] x) => (y) { y = Neg(x) }", x=np.ones(3, np.float32)))["y"] == ["n"]


def test_two_names_merge_only_on_request():
    model = support.parse("(float[n] x, float[m] z) => (y) { y = Add(x, z) u = Neg(z) }")
    assert shapes(model)["y"] not in (["n"], ["m"])
    assert shapes(model, auto_merge=True) == {"y": ["n"], "u": ["n"]}


def test_branches_keep_the_sizes_on_which_they_agree():
    text = """(float[n, m] x, bool c) => (y) {
        y = If<then_branch = t () => (a) { a = Concat<axis = 0>(x, x) }, else_branch = e () => (b) { b = Neg(x) }>(c)
    }"""
    found = shapes(support.parse(text))
    assert (found["a"], found["b"], found["y"][1]) == (["2*n", "m"], ["n", "m"], "m")
    assert found["y"][0].startswith("unk__")


def test_a_loop_keeps_the_sizes_that_its_body_gives_back():
    text = """(float[n, 3] x, int64 count) => (grown, rows) {
        grown, rows = Loop<body = b (int64 i, bool c, float[?, ?] g) => (bool d, h, r) {
            d = Identity(c) h = Concat<axis = 0>(g, x) r = Neg(x)
        }>(count, , x)
    }"""
    found = shapes(support.parse(text))
    assert found["grown"][0].startswith("unk__")
    assert (found["grown"][1], found["rows"][1:]) == (3, ["n", 3])


def test_an_unknown_operator_costs_only_its_own_results():
    model = support.parse("(float[n] x) => (y) { u = com.microsoft.Mystery(x) v = Neg(u) y = Neg(x) }")
    assert shapes(model) == {"y": ["n"]}
    assert len(shapes(model, guess_output_rank=True)["v"]) == 1
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("u", onnx.TensorProto.FLOAT, ["n", 2]))
    assert shapes(model)["v"] == ["n", 2]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(absent)", "'absent' is not"),
        ("z = Neg(x)", "'y' is not"),
        ("y = Conv(x)", "Conv.* lacks input 1"),
        ("y = Loop(x, x)", "lacks the subgraph"),
        ("z = Neg(y) y = Neg(z)", "cycle"),
    ],
)
def test_an_invalid_model_is_explained(nodes, message):
    with pytest.raises(InvalidGraph, match=message):
        shapes(support.parse(f"(float[n] x) => (y) {{ {nodes} }}"))


def test_the_model_is_not_changed_and_its_weights_need_not_be_loaded(tmp_path):
    model = support.parse("(float[n, 40] x) => (y) { y = MatMul(x, w) }", w=np.ones((40, 30), np.float32))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    before = model.SerializeToString()
    assert shapes(model) == {"y": ["n", 30]}
    assert model.SerializeToString() == before
    with pytest.raises(InvalidArgument, match="ModelProto"):
        shapes(tmp_path / "m.onnx")
