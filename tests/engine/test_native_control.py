"""Loops, branches, sequences and sizes from data: in one native call, and with nothing compiled for new values."""

import numpy as np
import pytest
from support import assert_same, parse, plain, run_with_kernels, session
from tracing import normal

import onnxjit
from onnxjit.engine.evaluator import Evaluator

CONSTANTS = {
    "w": normal(8, 8) / 4,
    "zero": np.int64(0),
    "front": np.int64([0]),
    "second": np.int64([1]),
    "naught": np.float32(0),
    "eos": np.int64(3),
}


def loop(body, results, *initial):
    return f"{results} = Loop<body = b {body}>(count, {', '.join(['', *initial])})"


def branch(condition, then, otherwise, result="y"):
    return f"{result} = If({condition}) <then_branch = t () => {then}, else_branch = e () => {otherwise}>"


GOES_ON = "again = Identity(go)"
APPENDING = f"(int64 i, bool go, items) => (again, more) {{ {GOES_ON} {{}} more = SequenceInsert(items, item) }}"
GRAPHS = {
    "recurrence": loop(
        f"(int64 i, bool go, h) => (again, g, row) {{ {GOES_ON} p = MatMul(h, w) g = Tanh(p) row = Neg(g) }}",
        "h, y",
        "x",
    ),
    "growing history": loop(
        f"(int64 i, bool go, h) => (again, g) {{ {GOES_ON} m = ReduceMean(h, front) g = Concat<axis=0>(h, m) }}",
        "y",
        "x",
    ),
    "early exit": loop(
        "(int64 i, bool go, h) => (again, g) { id = Gather(ids, i) again = Less(id, eos) g = Add(h, h) }", "y", "x"
    ),
    "slice by the iteration": loop(
        f"""(int64 i, bool go) => (again, row) {{
            {GOES_ON} end = Unsqueeze(i, front) part = Slice(x, front, end) row = ReduceSum(part, front)
        }}""",
        "y",
    ),
    "scan": """first = Gather(w, zero) h, y = Scan<num_scan_inputs=1,
        scan_input_directions=[1], scan_output_axes=[-1], scan_output_directions=[1],
        body = b (s, e) => (t, o) { t = Add(s, e) o = Mul(t, t) }>(first, x)""",
    "stacked sequence": "none = SequenceEmpty() one = SequenceInsert(none, x) "
    + loop(APPENDING.replace("{}", "f = Cast<to=1>(i) item = Mul(x, f)"), "all", "one")
    + " y = ConcatFromSequence<axis=1, new_axis=1>(all)",
    "ragged sequence": "one = SequenceConstruct(x, x) "
    + loop(APPENDING.replace("{}", "end = Unsqueeze(i, front) item = Slice(x, front, end, second)"), "all", "one")
    + " y = ConcatFromSequence<axis=-1>(all)",
    "any id": "same = Equal(ids, eos) ones = Cast<to=7>(same) hits = ReduceMax(ones) c = Greater(hits, zero) "
    + branch("c", "(p) { p = MatMul(x, w) }", "(q) { q = Neg(x) }", "z")
    + " y = Add(z, x)",
    "trimmed by its ids": """real = Less(ids, eos) ones = Cast<to=7>(real) length = ReduceSum(ones)
        kept = Slice(x, front, length) y = MatMul(kept, w)""",
    "mask": """top = ReduceMax<keepdims=0>(x, second) mask = Greater(top, naught)
        kept = Compress<axis=0>(x, mask) y = Exp(kept)""",
    "branch on a count": "mask = Greater(x, naught) at = NonZero(mask) n = Size(at) c = Greater(n, count) "
    + branch("c", "(p) { p = Neg(at) }", "(q) { q = Identity(at) }"),
}


def model_of(text):
    return parse(f"(float[n,8] x, int64[m] ids, int64 count) => (y) {{ {text} }}", **CONSTANTS)


def forbid_steps_in_python(monkeypatch):
    for method in ("run", "run_with"):
        monkeypatch.setattr(Evaluator, method, lambda *_: pytest.fail("a step went to Python"))


def request(seed):
    rng = np.random.default_rng(seed)
    x, ids = rng.standard_normal((rng.integers(2, 12), 8), np.float32), rng.integers(5, size=rng.integers(9, 30))
    return {"x": x, "ids": ids, "count": np.array(rng.integers(2, 9))}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("optimise", [True, False])
def test_new_values_neither_compile_nor_leave_native_code(name, optimise, empty_cache, compilations, monkeypatch):
    model = model_of(GRAPHS[name])
    compiled = session(model, optimise=optimise)
    for seed in range(2):
        assert_same(compiled.run(None, request(seed)), plain(model, request(seed)), atol=1e-5)
    compilations.clear()
    forbid_steps_in_python(monkeypatch)
    for seed in range(2, 40):
        assert_same(compiled.run(None, request(seed)), plain(model, request(seed)), atol=1e-5)
    assert not compilations


@pytest.mark.parametrize("name", GRAPHS)
def test_no_iterations_and_no_rows(name):
    model = model_of(GRAPHS[name])
    feed = request(0) | {"count": np.array(0), "x": -np.abs(normal(3, 8)), "ids": np.full(4, 9)}
    assert_same(session(model).run(None, feed), plain(model, feed), atol=1e-5)


def test_a_size_that_a_body_refused_does_not_shape_the_rows_of_later_runs():
    body = f"(int64 i, bool go) => (again, row) {{ {GOES_ON} row = ConstantOfShape(ids) }}"
    compiled, feed = session(model_of(loop(body, "y"))), request(0) | {"count": np.array(0)}
    compiled.run(None, feed | {"ids": np.int64([-3])})
    assert compiled.run(None, feed | {"ids": np.int64([3])})[0].shape == (0, 3)


def test_a_scan_of_nothing_has_the_shape_that_its_body_would_give():
    assert session(model_of(GRAPHS["scan"])).run(None, request(0) | {"x": normal(0, 8)})[0].shape == (8, 0)


@pytest.mark.parametrize("name", GRAPHS)
def test_results_are_the_same_at_any_thread_count(name):
    feed = request(3) | {"x": normal(20_000, 8)}
    assert len({session(model_of(GRAPHS[name]), threads=n).run(None, feed)[0].tobytes() for n in (1, 3)}) == 1


def test_nothing_that_was_fed_reaches_the_cache(empty_cache):
    for name in ("any id", "trimmed by its ids", "early exit"):
        session(model_of(GRAPHS[name])).run(None, request(0) | {"ids": np.int64([0, 48213977] * 5)})
    stored = b"".join(path.read_bytes() for path in empty_cache.glob("*/*"))
    assert b"48213977" not in stored and np.int32(48213977).tobytes() not in stored


def test_a_bad_index_in_a_loop_names_its_node_and_harms_no_later_run():
    model = model_of(loop(f"(int64 i, bool go) => (again, row) {{ {GOES_ON} [pick] row = Gather(x, i) }}", "y"))
    compiled, feed = session(model), request(0) | {"x": normal(5, 8), "count": np.array(5)}
    with pytest.raises(onnxjit.Fail, match=r"Gather node 'pick'.*index 5 is out of range"):
        compiled.run(None, feed | {"count": np.array(6)})
    assert_same(compiled.run(None, feed), [feed["x"]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("c = Less(ids, eos) " + branch("c", "(p) { p = Neg(x) }", "(q) { q = Abs(x) }"), "If node 'y'.*one element"),
        (
            loop("(int64 i, bool go, h) => (again, g) { again = Less(ids, i) g = Neg(h) }", "y", "x"),
            "Loop node.*one element",
        ),
        (GRAPHS["slice by the iteration"].replace("ReduceSum(part, front)", "Neg(part)"), "Loop node 'y'.*one shape"),
        ("none = SequenceEmpty() y = ConcatFromSequence<axis=0>(none)", "ConcatFromSequence node 'y'.*empty"),
    ],
    ids=["condition", "loop condition", "rows of two shapes", "empty sequence"],
)
def test_control_flow_refuses_what_does_not_fit(text, message):
    with pytest.raises(onnxjit.Fail, match=message):
        session(model_of(text)).run(None, request(0))


def test_rows_that_two_values_share_are_not_changed_in_place():
    text = """one = SequenceConstruct(x, x, x) n = Neg(x) left = SequenceInsert(one, x) right = SequenceInsert(one, n)
        a = ConcatFromSequence<axis=0>(left) b = ConcatFromSequence<axis=0>(right) y = Sub(a, b)"""
    assert_same(session(model_of(text)).run(None, request(0)), plain(model_of(text), request(0)))


def test_a_loop_carries_strings_and_lists():
    body = f"""(int64 i, bool go, text, items) => (again, longer, more, row) {{
        {GOES_ON} digit = Cast<to=8>(i) longer = StringConcat(text, digit) more = SequenceInsert(items, x, zero)
        row = Identity(longer)
    }}"""
    text = "start = Cast<to=8>(count) none = SequenceEmpty() " + loop(body, "last, all, y", "start", "none")
    model = parse(f"(float[n,8] x, int64 count) => (last, all, y) {{ {text} }}", **CONSTANTS)
    feed = {"x": normal(2, 8), "count": np.array(3)}
    assert_same(session(model).run(None, feed), plain(model, feed))


@pytest.mark.parametrize(
    "between",
    [
        "at = NonZero(x) last = ReduceMax<keepdims=0>(at) picked = Gather(squares, last)",
        "total = ReduceSum<keepdims=0>(x) c = Equal(total, total) "
        + branch("c", "(p) { p = Add(squares, squares) }", "(q) { q = Identity(squares) }", "picked"),
    ],
    ids=["size from data", "branch"],
)
def test_narrow_floats_are_not_rounded_between_regions(between):
    text = f"(float16[n] x, int64 count) => (y, squares) {{ squares = Mul(x, x) {between} y = Sqrt(picked) }}"
    x, count = np.float16([2, 300, 400]), np.array(3)
    y, squares = session(parse(text)).run(None, {"x": x, "count": count})
    wide = session(parse(text.replace("float16", "float"))).run(None, {"x": x.astype(np.float32), "count": count})[0]
    assert_same([y, squares], [wide.astype(np.float16), np.float16([4, np.inf, np.inf])])


STEP_IN_BRANCH = "c = Less(i, count) " + branch("c", "(p) { p = Add(h, x) }", "(q) { q = Neg(h) }", "chosen")


@pytest.mark.parametrize(
    "step",
    [
        "g = Add(h, x)",
        f"{STEP_IN_BRANCH} g = Identity(chosen)",
        "g = Add(h, x) at = NonZero(g) n = Size(at) goes = Greater(n, zero)",
        branch("go", "(p) { p = Identity(third) }", "(q) { q = Neg(h) }", "g"),
    ],
    ids=["computed", "in a branch", "before a size from data", "passed through"],
)
def test_a_loop_rounds_the_narrow_floats_that_it_carries(step, monkeypatch):
    again = "again = Identity(goes)" if "goes" in step else GOES_ON
    body = f"(int64 i, bool go, h) => (again, g, row) {{ {step} {again} row = Identity(h) }}"
    text = f"third = Div(x, three) first = Div(x, three) {loop(body, 'last, rows', 'first')} y = Mul(last, three)"
    model = parse(f"(float16[n] x, int64 count) => (y, rows) {{ {text} }}", zero=np.int64(0), three=np.float16(3))
    feed = {"x": np.float16([0.1, 10]), "count": np.array(1000)}
    third = h = feed["x"] / np.float16(3)
    rows = []
    for _ in range(1000):
        rows.append(h)
        h = third if "third" in step else h + feed["x"]
    forbid_steps_in_python(monkeypatch)
    assert_same(session(model).run(None, feed), [h * np.float16(3), np.stack(rows)], rtol=0, atol=0)


def test_a_sequence_that_cannot_be_joined_fails_only_where_it_is():
    text = "none = SequenceEmpty() "
    text += loop(APPENDING.replace("{}", "end = Unsqueeze(i, front) item = Slice(x, front, end)"), "all", "none")
    text += " c = Less(count, eos) " + branch(
        "c", "(p) { [join] p = ConcatFromSequence<axis=0, new_axis=1>(all) }", "(q) { q = Neg(x) }"
    )
    compiled, feed = session(model_of(text)), request(0)
    assert_same(compiled.run(None, feed | {"count": np.array(5)}), [-feed["x"]])
    with pytest.raises(onnxjit.Fail, match=r"ConcatFromSequence node 'join'.*one shape"):
        compiled.run(None, feed | {"count": np.array(2)})


def test_each_kernel_in_a_loop_is_observed():
    _, kernels = run_with_kernels(session(model_of(GRAPHS["recurrence"])), request(0) | {"count": np.array(5)})
    assert kernels.count("product") == 5
