import numpy as np
import pytest
from support import assert_same, parse, peer, plain
from tracing import compiled

from onnxjit.errors import Fail

DOUBLING = """(int64 n, bool go, float[2] x) => (float[2] y, float[?, 2] trace) {
    y, trace = Loop<body = step (int64 i, bool c, float[2] v) => (bool more, float[2] w, float[2] seen) {
        w = Add(v, v)
        seen = Identity(v)
        more = Less(i, last)
    }>(n, go, x)
}"""


@pytest.mark.parametrize(("trips", "go"), [(0, True), (-1, True), (2, True), (2**62, True), (3, False)])
def test_loop_ends_by_count_or_condition(trips, go):
    model = parse(DOUBLING, last=np.int64(4))
    feeds = {"n": np.int64(trips), "go": np.bool_(go), "x": np.float32([1, 2])}
    assert_same(plain(model, feeds), peer(model, feeds))


def test_loop_refuses_a_scan_output_that_changes_shape():
    model = parse("""(int64 n, float[1] x) => (float[?] y, float[?, ?] trace) {
        y, trace = Loop<body = step (int64 i, bool c, float[?] v) => (bool more, float[?] w, float[?] seen) {
            w = Concat<axis = 0>(v, v)
            seen = Identity(v)
            more = Identity(c)
        }>(n, "", x)
    }""")
    with pytest.raises(Fail, match="one shape in every iteration"):
        plain(model, {"n": np.int64(2), "x": np.float32([1])})


def running_sum(attributes):
    return parse(f"""(float[3] start, float[3, n] x) => (float[3] total, float[?, ?] sums) {{
        total, sums = Scan<num_scan_inputs = 1, scan_input_axes = [-1], {attributes},
            body = step (float[3] before, float[3] column) => (float[3] after, float[3] seen) {{
                after = Add(before, column)
                seen = Identity(after)
            }}>(start, x)
    }}""")


@pytest.mark.parametrize(
    "attributes", ["scan_input_directions = [1]", "scan_output_directions = [1]", "scan_output_axes = [-1]"]
)
def test_scan_axes_and_directions(attributes):
    feeds = {"start": np.ones(3, np.float32), "x": np.arange(12, dtype=np.float32).reshape(3, 4)}
    assert_same(plain(running_sum(attributes), feeds), peer(running_sum(attributes), feeds))


def test_scan_of_nothing_gives_the_declared_shape():
    feeds = {"start": np.ones(3, np.float32), "x": np.ones((3, 0), np.float32)}
    assert_same(plain(running_sum("scan_output_axes = [1]"), feeds), [feeds["start"], feeds["x"]])


def test_scan_hands_arrays_to_its_body():
    model = parse("""(float[n] x) => (float[n] y) {
        y = Scan<num_scan_inputs = 1, body = step (float v) => (float w) { w = Softsign(v) }>(x)
    }""")
    assert_same(plain(model, {"x": np.float32([1, -3])}), [np.float32([0.5, -0.75])])


@pytest.mark.parametrize("length", [0, 3])
def test_sequence_map_repeats_tensor_operands(length):
    model = parse("""(seq(float[?]) items, float[1] shift) => (seq(float[?]) moved) {
        moved = SequenceMap<body = step (float[?] v, float[1] s) => (float[?] w) { w = Add(v, s) }>(items, shift)
    }""")
    items = [np.zeros(size, np.float32) for size in range(length)]
    assert_same(plain(model, {"items": items, "shift": np.float32([2])}), [[item + 2 for item in items]])


def test_a_body_may_declare_its_iteration_number_as_a_vector():
    model = parse("""(int64 n, bool go, int64[1] x) => (int64[?] y) {
        y = Loop<body = step (int64[1] i, bool c, int64[?] v) => (bool more, int64[?] w) {
            w = Concat<axis = 0>(v, i)
            more = Identity(c)
        }>(n, go, x)
    }""")
    for run in (plain, compiled):
        assert_same(run(model, {"n": np.int64(3), "go": np.bool_(True), "x": np.int64([7])}), [np.int64([7, 0, 1, 2])])


@pytest.mark.parametrize("node", ["Softsign(items)", "MatMul(items, items)", "Add(items, items)"])
def test_a_sequence_is_not_a_tensor(node):
    # The constructor cannot tell the type that this gives.
    model = parse(f"(float[?] x) => (float[?] y) {{ items = SequenceConstruct(x) y = {node} }}")
    for run in (plain, compiled):
        with pytest.raises(Fail, match="not a tensor"):
            run(model, {"x": np.float32([1])})
