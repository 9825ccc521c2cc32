import numpy as np
import onnx
import pytest
import support
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from onnxjit.errors import InvalidArgument
from onnxjit.quantization import quantize_dynamic
from onnxjit.transformers.float16 import convert_float_to_float16, convert_np_to_float16

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
W = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)
FULL, HALF = TensorProto.FLOAT, TensorProto.FLOAT16


def converted(model, feeds, **options):
    """Once it is seen to be valid, and to give nearly the original's results on both runtimes."""
    before = model.SerializeToString()
    half = convert_float_to_float16(model, **options)
    assert model.SerializeToString() == before
    assert [info.name for info in half.graph.output] == [info.name for info in model.graph.output]
    onnx.checker.check_model(half, full_check=True)
    types = {
        info.name: onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type) for info in half.graph.input
    }
    narrow = {name: np.asarray(array, types[name]) for name, array in feeds.items()}
    for outputs in (support.session(half).run(None, narrow), support.peer(half, narrow)):
        for got, want in zip(outputs, support.peer(model, feeds), strict=True):
            np.testing.assert_allclose(got, want, rtol=0.01, atol=0.01)
    return half


def operators(graph):
    return [node.op_type for node in graph.node]


def element_types(infos):
    return [info.type.tensor_type.elem_type for info in infos]


def layers():
    return support.parse("(float[n, 4] x) => (float[n, 4] y) { [a] h = MatMul(x, w) [b] y = MatMul(h, v) }", w=W, v=W)


@pytest.mark.parametrize(
    ("keep", "ports", "casts"), [(False, [HALF, HALF], 0), (True, [FULL, FULL], 2), (["y"], [HALF, FULL], 1)]
)
def test_inputs_and_outputs(keep, ports, casts):
    graph = converted(layers(), {"x": X}, keep_io_types=keep).graph
    assert element_types([*graph.input, *graph.output]) == ports
    assert operators(graph).count("Cast") == casts
    assert [tensor.data_type for tensor in graph.initializer] == [HALF, HALF]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"node_block_list": ["b"]}, [HALF, FULL]),
        ({"op_block_list": ["MatMul"]}, [FULL, FULL]),
        ({"op_block_list": ["MatMul"], "force_fp16_initializers": True}, [HALF, HALF]),
    ],
)
def test_blocked_nodes_keep_their_weights(options, weights):
    assert [tensor.data_type for tensor in converted(layers(), {"x": X}, **options).graph.initializer] == weights


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    "nodes",
    [
        "s = Constant<value = float[2] {1, 2}>() y = Resize(x, , s)",
        "s = Shape(x) c = ConstantOfShape(s) k = Constant<value_float = 2.0>() a = Add(c, k) y = Mul(x, a)",
        "i = Cast<to = 7>(x) f = Cast<to = 1>(i) y = Add(f, x)",
        "e = EyeLike<dtype = 1>(x) y = Add(e, x)",
        "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
        "g = Constant<value = float[4] {1, 2, 3, 4}>() n, m = LayerNormalization(x, g) y = Add(n, m)",
        "s = SequenceConstruct(x, x) y = ConcatFromSequence<axis = 0>(s)",
        "g = com.microsoft.FastGelu(x) y = Max(g, x)",
        "y = Identity(w)",
    ],
)
def test_operators_with_types_of_their_own(nodes, keep):
    converted(support.parse(f"(float[n, 4] x) => (float[?, ?] y) {{ {nodes} }}", w=W), {"x": X}, keep_io_types=keep)


def test_an_output_that_is_also_read_or_is_a_weight():
    text = "(float[n, 4] x) => (float[n, 4] h, float[n, 4] y, float[4, 4] w) { h = MatMul(x, w) y = Neg(h) }"
    for force in (False, True):
        converted(support.parse(text, w=W), {"x": X}, keep_io_types=True, force_fp16_initializers=force)


def test_subgraphs():
    text = """(float[3, 4] x, int64 count, bool c) => (float[3, 4] y) {
        m = Max(x, x)
        y = Loop<body = b (int64 i, bool go, float[3, 4] s) => (bool again, float[3, 4] t) {
            again = Identity(go)
            t = If<then_branch = t () => (float[3, 4] p) { p = MatMul(s, w) },
                   else_branch = e () => (float[3, 4] q) { q = Min(s, m) }>(c)
        }>(count, , m)
    }"""
    for c in (True, False):
        half = converted(support.parse(text, w=W), {"x": X, "count": np.array(2), "c": np.array(c)}, keep_io_types=True)
    assert half.graph.initializer[0].data_type == HALF


def test_arithmetic_on_shapes_stays_exact():
    text = """(float[n] x) => (float[?] y) {
        s = Shape(x) f = Cast<to = 1>(s) d = Mul(f, k) e = Cast<to = 7>(d) y = ConstantOfShape(e)
    }"""
    converted(support.parse(text, k=np.float32(3)), {"x": np.ones(2049, np.float32)})


def test_the_sums_of_integer_products_do_not_overflow(tmp_path):
    model = support.parse("(float[n, 64] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=np.ones((64, 4), np.float32))
    quantize_dynamic(model, tmp_path / "int8.onnx", reduce_range=True)
    converted(onnx.load(tmp_path / "int8.onnx"), {"x": np.ones((2, 64), np.float32)})


def test_an_unknown_operator_still_gets_float32():
    model = support.parse(
        "(float[n] x) => (float[n] y) { a = Neg(x) u = com.microsoft.Mystery(a) v = Neg(u) y = Neg(v) }"
    )
    assert operators(convert_float_to_float16(model).graph) == ["Neg", "Cast", "Mystery", "Neg", "Neg", "Cast"]


def test_squares_do_not_overflow_where_each_node_rounds():
    text = """(float[n, 4] x) => (float[n, 4] y) {
        p = Pow(x, two) m = ReduceMean<axes = [1]>(p) e = Add(m, epsilon) r = Sqrt(e) y = Div(x, r)
    }"""
    model, feeds = support.parse(text, 17, two=np.float32(2), epsilon=np.float32(1e-6)), {"x": X * 500}
    half = converted(model, feeds, keep_io_types=True)
    assert {tensor.data_type for tensor in half.graph.initializer} == {HALF}
    np.testing.assert_allclose(ReferenceEvaluator(half).run(None, feeds), support.peer(model, feeds), rtol=0.01)


def test_boxes_that_are_shifted_by_class_keep_their_size():
    text = """(float[n, 4] boxes, int64[n, 1] labels, float[1, 1, n] scores) => (int64[k, 3] kept) {
        c = Cast<to = 1>(labels) shift = Mul(c, width) moved = Add(boxes, shift) batch = Unsqueeze(moved, zero)
        kept = NonMaxSuppression(batch, scores, most, overlap)
    }"""
    model = support.parse(text, width=np.float32(1334), zero=[0], most=[9], overlap=np.float32([0.5]))
    feeds = {"boxes": np.float32([[0, 0, 9, 9]] * 2), "labels": np.full((2, 1), 90), "scores": np.float32([[[2, 1]]])}
    half = converted(model, feeds, keep_io_types=True)
    assert {info.name: info.type.tensor_type.elem_type for info in half.graph.value_info}["moved"] == FULL


def test_an_operator_whose_definition_needs_float32():
    model = support.parse("(float[3, 4] x) => (float[3, 4] y) { y = MeanVarianceNormalization<axes = [0]>(x) }", 17)
    converted(model, {"x": X})


def test_a_weight_that_is_cut_gets_a_warning_unless_it_is_a_mask(recwarn):
    text = "(float[n] x) => (float[n] y) { d = Div(x, million) y = Add(d, mask) }"
    convert_float_to_float16(support.parse(text, million=np.float32(1e6), mask=np.float32(-1e9)))
    assert ["'million' is too large" in str(warning.message) for warning in recwarn] == [True]


def test_magnitudes_are_held_in_range():
    got = convert_np_to_float16(np.array([0, 1e-12, -1e-12, -3e38, 1.5, np.inf, np.nan], np.float32))
    np.testing.assert_array_equal(got, np.array([0, 2**-24, -(2**-24), -65504, 1.5, np.inf, np.nan], np.float16))


@pytest.mark.parametrize(
    "options", [{"use_bfloat16_as_blocked_nodes_dtype": True}, {"max_finite_val": 1e6}, {"op_block_list": "MatMul"}]
)
def test_refusals(options):
    with pytest.raises(InvalidArgument):
        convert_float_to_float16(layers(), **options)
