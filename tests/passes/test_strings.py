"""Strings as codes, and the steps that are left to Python."""

import numpy as np
import pytest
from support import assert_same, parse, plain, run_with_kernels, session

from onnxjit.errors import Fail, InvalidArgument

WORDS = np.array([["a", "", "?"], ["b", "a", "!"]], object)
CONSTANTS = {
    "names": np.array(["a", "b", "c"], object),
    "blank": np.array([""], object),
    "one": np.int64([1]),
    "two": np.int64([2]),
    "flat": np.int64([-1]),
}
LABELS = 'ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b", "a"], values_int64s = [1, 2, 0], default_int64 = 1>'
RENAMES = 'ai.onnx.ml.LabelEncoder<keys_strings = ["a", ""], values_strings = ["b", "z"]>'
ONE_HOT = 'ai.onnx.ml.OneHotEncoder<cats_strings = ["b", "a"]>'
MAPPER = 'ai.onnx.ml.CategoryMapper<cats_strings = ["b", "a"], cats_int64s = [1, 2]>'


def model_of(outputs, nodes):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    return parse(f"(string[n, 3] x, string[n, 3] w) => ({outputs}) {{ {nodes} }}", **used)


@pytest.mark.parametrize(
    ("outputs", "nodes", "in_python"),
    [
        ("float[] y", f"c = Concat<axis = 1>(x, w) g = Gather<axis = 1>(c, flat) y = {ONE_HOT}(g)", 1),
        ("int64[] y", f"e = Equal(x, blank) f = Where(e, names, w) y = {LABELS}(f)", 1),
        ("int64[] y, int64[] z", f"p, q = Split<axis = 1, num_outputs = 2>(x) y = {MAPPER}(q) z = Shape(p)", 1),
        ("bool[] y", f"r = {RENAMES}(x) y = Equal(r, w)", 1),
        ("string[] y, float[] z", f"r = {RENAMES}(x) y = Transpose(r) z = {ONE_HOT}(r)", 2),
        ("string[] y", f"i = {LABELS}(x) g = Gather(names, i) y = Reshape(g, flat)", 2),
        (
            "string[] y",
            f"i = {LABELS}(x) m = ReduceMax<keepdims = 0>(i) c = Max(m, one) s = Squeeze(c) y = Gather(names, s)",
            2,
        ),
        # Unknown strings share a code, so these must stay strings.
        ("bool[] y", "y = Equal(x, w)", 1),
        ("string[] y, int64[] z", f"y = Concat<axis = 0>(x, w) z = {LABELS}(y)", 2),
        ("string[] y", "e = Equal(x, blank) y = Where(e, names, w)", 2),
        ("int64[] y", f"s = Slice(x, one, two, one) j = StringConcat(s, w) y = {LABELS}(j)", 3),
        ("string[] y", f"i = {LABELS}(x) y = {MAPPER}(i)", 2),
        ("string[] y, string[] z", "y = Identity(x) z = Reshape(y, flat)", 1),
    ],
)
def test_results_are_those_of_plain_evaluation(outputs, nodes, in_python):
    model = model_of(outputs, nodes)
    runner = session(model)
    for x in (WORDS, WORDS[1:], WORDS, WORDS[:0]):
        feeds = {"x": x, "w": x[::-1, ::-1]}
        watched, kinds = run_with_kernels(runner, feeds)
        assert kinds.count("numpy") == in_python
        for results in (watched, runner.run(None, feeds), runner.run(None, feeds)):
            assert_same(results, plain(model, feeds))
            assert not any(np.shares_memory(result, x) for result in results)


def test_a_branch_reads_strings_that_are_codes_outside():
    branch = "g () => (string[] r) { r = StringConcat(n, x) }"
    nodes = f"""n = {RENAMES}(x) i = {LABELS}(n) m = ReduceMax<keepdims = 0>(i) c = Cast<to = 9>(m)
        y = If<then_branch = {branch}, else_branch = {branch}>(c)"""
    model, feeds = model_of("string[] y", nodes), {"x": WORDS, "w": WORDS}
    assert_same(session(model).run(None, feeds), plain(model, feeds))


def test_results_outlive_later_runs():
    zipped = "s = ReduceSum<keepdims = 0>(h, one) m = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 3]>(s)"
    model = model_of("float[] h, seq(map(int64, float)) m, float[] s", f"h = {ONE_HOT}(x) {zipped}")
    runner, draws = session(model), np.random.default_rng(0)
    feeds = [{"x": draws.choice(WORDS.ravel(), (rows, 3)), "w": WORDS} for rows in (1, 1, 1, 2, 5000, 1, 5000, 1)]
    results = [runner.run(None, feed) for feed in feeds]
    assert_same(results, [plain(model, feed) for feed in feeds])


@pytest.mark.parametrize("last", ["Identity", LABELS])
def test_a_failure_names_the_node_that_moves_strings(last):
    runner = session(model_of("int64[] y" if last == LABELS else "string[] y", f"g = Gather(x, two) y = {last}(g)"))
    with pytest.raises(Fail, match=r"Gather node 'g' .* the index 2 is out of range"):
        runner.run(None, {"x": WORDS, "w": WORDS})
    with pytest.raises(InvalidArgument, match="'x' must be"):
        runner.run(None, {"x": WORDS.T, "w": WORDS})
