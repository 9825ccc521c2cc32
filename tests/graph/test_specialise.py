import itertools

import numpy as np
import pytest
from support import assert_same, parse, plain
from tracing import live_ops, normal, present_shape, run_region, serves, staged, trace

from onnxjit.errors import Fail, InvalidArgument

WEIGHTS = {"zero": [0], "one": [1], "two": [2], "five": [5], "minus": [-1], "pads": [1, 0], "fill": np.int64(2)}
# Each computes the shape `r` from the shape `s`, which is `[n, m]`.
SHAPE_CHAINS = [
    "r = Add(s, one)",
    "a = Sub(s, five) r = Abs(a)",
    "a = Sub(s, five) b = Div(a, two) c = Neg(b) r = Add(c, five)",
    "a = Sub(s, five) r = Mod(a, two)",
    "a = Sub(s, five) b = Mod<fmod=1>(a, two) r = Add(b, two)",
    "a = Add(n, one) r = Div(m, a)",
    "r = Min(s, five, m)",
    "r = Clip(s, two, five)",
    "a = Cast<to=6>(s) b = Mul(a, a) r = Cast<to=7>(b)",
    "a = Cast<to=9>(s) r = Cast<to=7>(a)",
    "a = ReduceProd(s) b = ReduceSum(s) c = ReduceMax(s) d = ReduceMin(s) r = Concat<axis=0>(a, b, c, d)",
    "a = Unsqueeze(s, zero) b = Transpose(a) c = Mul(a, b) d = ReduceSum(c) r = Squeeze(d, zero)",
    "r = ReduceMean(s)",
    "a = Equal(s, minus) r = Where(a, one, s)",
    "a = Less(n, m) b = GreaterOrEqual(n, two) c = And(a, b) d = Xor(c, a) e = Or(d, b) r = Where(e, n, m)",
    "a, b = Split<num_outputs=2>(s) r = Concat<axis=0>(b, a)",
    "a = Slice(s, one, two) r = Tile(a, two)",
    "r = Pad(s, pads, fill)",
    "r = GatherElements(s, minus)",
]


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize("chain", SHAPE_CHAINS)
def test_shape_chains_vanish_and_serve_other_sizes(chain, fold):
    text = f"""(float[n,m] x, float v) => (y) {{
        s = Shape(x) n = Gather(s, zero) m = Gather(s, one) {chain} y = Expand(v, r)
    }}"""
    model, v = parse(text, **WEIGHTS), np.float32(1)
    region = trace(model, normal(3, 4), v, fold=fold)
    assert region.rest is None
    assert live_ops(region.graph) == ["Expand"]
    served = [x for x in itertools.starmap(normal, itertools.product(range(7), repeat=2)) if serves(region, x, v)]
    assert len(served) >= 10
    for x in served:
        assert_same(run_region(region, x, v), plain(model, {"x": x, "v": v}))


def test_broadcasting_guards_that_sizes_are_equal():
    region = trace(parse("(float[n] x, float[m] z) => (y) { y = Add(x, z) }"), normal(1), normal(1))
    assert serves(region, normal(7), normal(7))
    assert not serves(region, normal(7), normal(1))


def test_contents_become_symbols_only_when_a_shape_needs_them():
    model = parse("(int64[1] data, int64[1] size) => (y) { a = Neg(data) y = Expand(a, size) }")
    region = trace(model, [3], [4])
    assert [symbols.elements is not None for symbols in region.inputs] == [False, True]
    assert_same(run_region(region, [5], [2]), [np.int64([-5, -5])])


def test_a_size_from_data_ends_a_region_as_late_as_it_can():
    model = parse("(float[n] x) => (y) { i = NonZero(x) a = Gather(x, i) b = ReduceSum(x) y = Div(a, b) }")
    x = np.float32([1, 0, 3])
    region = trace(model, x)
    assert live_ops(region.graph) == ["NonZero", "ReduceSum"]
    assert [node.op for node in region.rest.nodes] == ["Gather", "Div"]
    assert_same(staged(model, {"x": x}), [np.float32([[0.25, 0.75]])])


BRANCHES = "y = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>"


def test_a_branch_on_a_shape_folds_under_a_guard():
    region = trace(parse(f"(float[n] x) => (y) {{ n = Size(x) c = Greater(n, k) {BRANCHES} }}", k=2), normal(5))
    assert live_ops(region.graph) == ["Neg"]
    assert [serves(region, normal(length)) for length in (2, 3, 100)] == [False, True, True]


def test_a_branch_on_data_is_left_to_the_run():
    model = parse(f"(float[n] x) => (y) {{ t = ReduceSum(x) c = Greater(t, k) {BRANCHES} }}", k=np.float32(0))
    region = trace(model, normal(2))
    branch = region.graph.nodes[-1]
    assert (branch.op, branch.output.type, branch.captures) == ("If", None, region.graph.inputs)


def test_declared_output_shapes_and_dim_names_are_not_trusted():
    region = trace(parse("(float[n,n] x) => (float[1] y) { y = Transpose(x) }"), normal(2, 3))
    assert present_shape(region.graph.outputs[0]) == (3, 2)


def test_errors_name_the_input_or_the_node():
    model = parse("(float[n,2] x, float[m] z) => (y) { y = Add(x, z) }")
    with pytest.raises(InvalidArgument, match=r"'x' must be float32\[\?,2\], not float32\[2,3\]"):
        trace(model, normal(2, 3), normal(3))
    with pytest.raises(Fail, match=r"Add node .*float32\[4,2\], float32\[3\].*do not broadcast"):
        trace(model, normal(4, 2), normal(3))
