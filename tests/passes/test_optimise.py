import numpy as np
import pytest
from rewriting import check, model_of, operators, optimised
from support import assert_same, plain, with_open_dims
from tracing import normal, run_typed

from onnxjit.errors import Fail
from onnxjit.graph.dims import concrete
from onnxjit.passes.optimise import rule_names

X = {"x": normal(2, 3)}


def test_rule_names_are_distinct():
    assert len(set(rule_names())) == len(rule_names())


@pytest.mark.parametrize(
    ("name", "body", "on", "off"),
    [
        ("remove_dead_nodes", "t = Exp(x); u = Neg(t); y = Abs(x)", "Abs", "Exp Neg Abs"),
        ("merge_common_subexpressions", "t = Exp(x); u = Exp(x); y = Add(t, u)", "Exp Add", "Exp Exp Add"),
        ("fold_constants", "t = Where(yes, c, x); u = Exp(t); y = Add(x, u)", "Add", "Exp Add"),
        ("drop_neutral_operand", "y = Mul(x, one)", "", "Mul"),
    ],
)
def test_switching_off(name, body, on, off):
    constants = {"c": normal(2, 3), "yes": True, "one": 1.0}
    assert name in rule_names()
    for disabled, expected in (((), on), ([name], off)):
        model = model_of(body, X, **constants)
        graph = optimised(model, X, disabled)
        assert operators(graph) == expected
        assert_same(run_typed(graph, [X["x"]]), plain(model, X))


@pytest.mark.parametrize("name", rule_names())
def test_the_other_rules_need_none(name):
    body = """t = Transpose<perm=[0,3,1,2]>(x); p = Pad(t, pads); c = Conv(p, w); n = BatchNormalization(c, v, v, v, v);
        q = QuantizeLinear(n, s); d = DequantizeLinear(q, s); m = MaxPool<kernel_shape=[2,2]>(d);
        u = Transpose<perm=[0,2,3,1]>(m); k = DequantizeLinear(i, s); y = MatMul(u, k)"""
    feeds = {"x": normal(2, 4, 4, 3)}
    constants = {
        "pads": [0, 0, 1, 1] * 2,
        "w": normal(2, 3, 3, 3),
        "v": [1.5, 2.0],
        "s": 0.25,
        "i": np.int8([[1], [-7]]),
    }
    model = with_open_dims(model_of(body, feeds, **constants))
    graph = optimised(model, feeds, [name], fold=name != "fold_constants")
    assert_same(run_typed(graph, [feeds["x"]]), plain(model, feeds))


@pytest.mark.parametrize(("d", "expected"), [(0.0, "Div Sub"), (-0.0, "Div Div Sub"), ([0.0], "Div Div Sub")])
def test_constants_are_compared_by_their_bits(d, expected):
    check("t = Div(x, c); u = Div(x, d); y = Sub(t, u)", X, expected, c=0.0, d=d)


def test_nodes_with_other_attributes_differ():
    check("t = Softmax<axis=0>(x); u = Softmax<axis=1>(x); y = Sub(t, u)", X, "Softmax Softmax Sub")


def test_random_nodes_are_not_merged():
    graph = optimised(model_of("t = RandomNormalLike(x); u = RandomNormalLike(x); y = Sub(t, u)", X), X)
    assert graph.nodes[-1].input(0) is not graph.nodes[-1].input(1)


def test_equal_dims_merge():
    model = with_open_dims(model_of("y = Shape(x); t = Exp(x); z = Shape(t)", X, outputs="y, z"))
    assert [node.op for node in optimised(model, X).nodes] == ["onnxjit.Dims"]


def test_a_shape_operand_that_was_fed_stays_known():
    feeds = {**X, "s": np.int64([3, 2])}
    graph = optimised(model_of("t = Mul(s, one); y = Reshape(x, t)", feeds, one=1), feeds)
    assert [concrete(dim) for dim in graph.nodes[-1].input(1).ints()] == [3, 2]


def test_a_loop_reads_what_replaced_its_capture():
    body = """t = Mul(x, one); y = Loop(n, "", x) <body = b (int64 i, bool go, float[2,3] v) => (more, w) {
        more = Identity(go); w = Add(v, t) }>"""
    graph = check(body, X, "Loop", one=1.0, n=3)
    assert graph.nodes[0].captures == graph.inputs


def test_new_nodes_keep_the_label():
    graph = optimised(model_of("[cube] y = Pow(x, c)", X, c=3), X)
    assert [node.label for node in graph.nodes] == ["Pow node 'cube'"] * 2


def test_a_fault_that_folding_finds_is_left_to_the_run():
    feeds = {"x": np.array(1)}
    graph = optimised(model_of("t = Where(yes, zero, x); [ratio] y = Div(zero, t)", feeds, yes=True, zero=0), feeds)
    with pytest.raises(Fail, match="ratio"):
        run_typed(graph, [feeds["x"]])


def test_a_long_dead_chain_goes():
    chain = "".join(f"t{i + 1} = Neg(t{i});" for i in range(3000))
    assert operators(optimised(model_of(f"t0 = Exp(x); {chain} y = Abs(x)", X), X)) == "Abs"
