"""Who runs which node, and what passes between pieces."""

import numpy as np
import pytest
from mock_provider import MOCK, OTHER
from mocked import on_mock, placement
from support import assert_same, parse, plain

import onnxjit
from onnxjit.graph.builder import DIMS

pytestmark = pytest.mark.usefixtures("mock")

CPU = "CPUExecutionProvider"
X = np.random.default_rng(0).standard_normal((2, 3)).astype(np.float32)
STRICT = {"session.disable_cpu_ep_fallback": "1"}
SANDWICH = parse("(float[n,3] x) => (y) { a = Exp(x) b = Sin(a) y = Add(a, b) }")


def check(model, session, **feeds):
    assert_same(session.run(None, feeds), plain(model, feeds), atol=1e-5)
    return placement(session)


def operators(piece):
    return [node.op for node in piece.nodes]


def test_a_piece_is_not_cut_by_unrelated_nodes():
    model = parse("(float[n,3] x) => (y, z) { a = Exp(x) b = Sin(x) c = Abs(a) d = Cos(b) y = Add(c, d) z = Tan(d) }")
    assert check(model, on_mock(model, "Exp Abs Add"), x=X) == ["CPU: Sin Cos Tan", "Mock: Exp Abs Add"]


def test_a_piece_is_cut_where_it_would_wait_for_itself():
    assert check(SANDWICH, on_mock(SANDWICH, "Exp Add"), x=X) == ["Mock: Exp", "CPU: Sin", "Mock: Add"]


def test_the_cpu_gets_as_few_pieces_as_it_can():
    model = parse("(float[n,3] x) => (y) { a = Sin(x) b = Exp(x) y = Add(a, b) }")
    assert check(model, on_mock(model, "Exp"), x=X) == ["Mock: Exp", "CPU: Sin Add"]


def test_providers_are_asked_in_order():
    def placed(*providers):
        session = onnxjit.InferenceSession(SANDWICH.SerializeToString(), providers=providers)
        return check(SANDWICH, session, x=X)

    first, second = (MOCK, {"ops": "Exp Sin"}), (OTHER, {"ops": "Sin Add"})
    assert placed(first, second) == ["Mock: Exp Sin", "Other: Add"]
    assert placed(second, first) == ["Mock: Exp", "Other: Sin Add"]
    assert placed(CPU, first) == ["CPU: Exp Sin Add"]


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_agree_with_plain_evaluation(seed):
    random, names, lines = np.random.default_rng(seed), ["x", "w"], []
    unary, binary = ["Sin", "Cos", "Tanh", "Neg"], ["Add", "Sub", "Max", "Min"]
    for number in range(25):
        op = random.choice(unary + binary)
        lines.append(f"v{number} = {op}({', '.join(random.choice(names[-6:], 1 + (op in binary)))})")
        names.append(f"v{number}")
    model = parse(f"(float[n,3] x) => (v24, v20, v3, x) {{ {' '.join(lines)} }}", w=X[0])
    narrow = {"narrow": ""} if seed % 2 else {}
    providers = [(name, {"ops": " ".join(random.choice(unary + binary, 4)), **narrow}) for name in (MOCK, OTHER)]
    options = onnxjit.SessionOptions()
    options.graph_optimization_level = 99 * (seed % 3 > 0)
    session = onnxjit.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=False)
    for x in (X, X[:1], X[:0]):
        check(model, session, x=x)


RESHAPES = parse(
    """(float[n,6] x) => (y) {
        n = Shape<end = 1>(x)  shape = Concat<axis = 0>(n, rest)
        a = Reshape(x, shape)  b = Sin(a)  c = Expand(one, shape)  d = Mul(b, c)  e = Cos(d)  y = Expand(e, shape)
    }""",
    rest=[2, 3],
    one=np.float32([1, 2, 3]),
)


@pytest.mark.parametrize("takes_dims", [True, False])
def test_shapes_do_not_tie_pieces_together(mock, takes_dims, compilations):
    session = on_mock(RESHAPES, "Reshape Expand Mul" + f" {DIMS}" * takes_dims)
    for rows in (2, 5):
        check(RESHAPES, session, x=np.ones((rows, 6), np.float32))
    assert len(compilations) == 1
    assert len(mock.pieces) > 1
    for piece in mock.pieces:
        shapes = [node.input(1) for node in piece.nodes if node.op in ("Reshape", "Expand")]
        assert all(shape.ints()[1:] == [2, 3] for shape in shapes)
        assert all((shape in piece.inputs) != takes_dims for shape in shapes)
        assert not any(value.producer for value in piece.inputs)


@pytest.mark.parametrize("takes_them", [True, False])
def test_weights_are_not_sent_on_every_run(mock, takes_them):
    model = parse(
        "(float[n,64] x) => (y) { w = DequantizeLinear(q, s) a = MatMul(x, w) b = Sin(a) y = MatMul(b, w) }",
        q=np.random.default_rng(0).integers(-9, 9, (64, 64), np.int8),
        s=np.float32(0.01),
    )
    session = on_mock(model, "MatMul" + " DequantizeLinear" * takes_them, off="fold_small_dequantised_operand")
    check(model, session, x=np.ones((2, 64), np.float32))
    assert [operators(piece) for piece in mock.pieces] == [["DequantizeLinear"] * takes_them + ["MatMul"]] * 2
    assert [len(piece.inputs) for piece in mock.pieces] == [1, 1]


def test_a_value_is_converted_once_for_all_its_readers():
    model = parse(
        "(int64[n] i) => (y) { a = Gather(v, i) b = Gather(w, i) c = Sin(a) d = Gather(c, i) y = Add(b, d) }",
        v=X[0],
        w=X[1],
    )
    placed = check(model, on_mock(model, "Gather Add", narrow=""), i=np.int64([2, 0, 1]))
    assert placed == ["CPU: Convert", "Mock: Gather Gather", "CPU: Sin", "Mock: Gather Add"]


def test_the_nodes_in_subgraphs_and_later_regions_are_placed():
    model = parse(
        """(float[n,3] x, int64 count) => (y, z) {
            y = Loop(count, , x) <body = g (int64 i, bool go, float[n,3] a) => (go, b) { b = Tanh(a) }>
            found = NonZero(x)  z = Neg(found)
        }"""
    )
    placed = check(model, on_mock(model, "Tanh Neg Loop NonZero"), x=X, count=np.array(3))
    assert placed == ["CPU: Loop NonZero", "Mock: Tanh", "CPU: NonZero", "Mock: Neg"]


def test_a_warm_start_knows_why_a_node_was_declined(mock):
    for _ in range(2):
        session = on_mock(SANDWICH, "Exp Add")
        session.run(None, {"x": X})
        nodes = [node for piece in session.get_provider_graph_assignment_info() for node in piece.get_nodes()]
        assert [(node.name, node.domain, node.declined) for node in nodes] == [
            ("a", "", {}),
            ("b", "", {MOCK: "it has no Sin"}),
            ("y", "", {}),
        ]
    assert mock.counts["questions"] == 1


def test_placement_before_the_first_run_needs_fixed_inputs():
    assert placement(on_mock(parse("(float[2] x) => (y) { y = Exp(x) }"), "Exp")) == ["Mock: Exp"]
    with pytest.raises(onnxjit.InvalidArgument, match=r"first run.*'x'"):
        placement(on_mock(SANDWICH, "Exp"))


def test_fallback_can_be_forbidden():
    on_mock(SANDWICH, "Exp Add").run(None, {"x": X})
    with pytest.raises(onnxjit.Fail, match=f"Sin node 'b' was declined by {MOCK}: it has no Sin"):
        on_mock(SANDWICH, "Exp Add", config=STRICT).run(None, {"x": X})
    check(RESHAPES, on_mock(RESHAPES, "Reshape Expand Mul Sin Cos", config=STRICT), x=np.ones((2, 6), np.float32))
    with pytest.raises(onnxjit.Fail, match="driver is missing"):
        on_mock(SANDWICH, "", config=STRICT, fault="create")

    session = on_mock(SANDWICH, "Exp Sin Add", config=STRICT, fault="run")
    session.enable_fallback()
    with pytest.raises(onnxjit.EPFail):
        session.run(None, {"x": X})
    with pytest.raises(onnxjit.InvalidArgument, match="conflicts"):
        session.set_providers([MOCK, CPU])
