import gc
import os
import tracemalloc
import weakref

import numpy as np
import pytest
from runtime.serving import Dense, finish, start
from support import parse, session

from onnxjit import mapped
from onnxjit.engine import program, workspace
from onnxjit.graph.ir import Node
from onnxjit.runtime.executable import Executable


@pytest.fixture
def without_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def live(kind):
    return [item for item in gc.get_objects() if type(item) is kind]


def test_the_memory_of_a_large_run_comes_back():
    dense = Dense(64)
    compiled = session(dense.model, disabled=["chain"])  # a chain never stores the whole of the first layer
    dense.check(compiled)
    tracemalloc.start()
    try:
        compiled.run(None, dense.feed(50_000))
        assert tracemalloc.get_traced_memory()[0] > 10 << 20
        for _ in range(8):
            dense.check(compiled)
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.posix
def test_a_closed_session_frees_its_code_weights_and_files_at_once(empty_cache, without_collector):
    Dense(8).check()
    descriptors, others = len(os.listdir("/dev/fd")), live(Executable)
    dense = Dense(601)
    compiled = session(dense.model)
    dense.check(compiled)
    (executable,) = (item for item in live(Executable) if item not in others)
    held = [weakref.ref(item) for item in (executable, executable._code, next(iter(executable.weights.values())).base)]
    del executable, compiled
    assert [reference() for reference in held] == [None] * 3
    assert len(os.listdir("/dev/fd")) == descriptors


@pytest.mark.posix
def test_small_weights_hold_no_file_open(empty_cache):
    Dense(8).check()
    descriptors = len(os.listdir("/dev/fd"))
    dense = Dense(32)
    dense.check(compiled := session(dense.model))
    assert len(os.listdir("/dev/fd")) == descriptors
    dense.check(compiled)


def test_large_constants_are_freed_once_a_graph_is_compiled(empty_cache, without_collector):
    before = len(live(Node))
    model = parse("(int64[n] i) => (y) { t = Neg(table) y = Gather(t, i) }", table=np.ones((5000, 1000), np.float32))
    compiled = session(model)
    compiled.run(None, {"i": np.int64([3])})
    assert len(live(Node)) <= before


def test_a_graph_that_only_views_a_large_file_goes_with_its_session(empty_cache, without_collector):
    before, files = len(live(Node)), len(mapped._files)
    model = parse("(int64[n] i) => (y) { y = Gather(table, i) }", table=np.ones((5000, 1000), np.float32))
    session(model).run(None, {"i": np.int64([3])})
    assert len(live(Node)) <= before and len(mapped._files) <= files


def test_plans_are_bounded_in_memory_and_on_disk(empty_cache, monkeypatch):
    monkeypatch.setattr(program, "MAX_VARIANTS", 3)
    monkeypatch.setattr(workspace, "MAX_VARIANTS", 3)
    monkeypatch.setattr(program, "_MAX_CACHED_VARIANTS", 4)
    gc.collect()
    before = len(live(Executable))
    compiled = session(parse("(float[] x) => (y) { a = NonZero(x) y = Neg(a) }"))
    for rank in range(1, 9):  # each rank needs a plan of its own
        x = np.ones([1] * rank, np.float32)
        np.testing.assert_array_equal(compiled.run(None, {"x": x})[0], np.zeros((rank, 1)))
    assert len(live(Executable)) - before <= 3 * 2
    assert max(int(path.name.rpartition("-")[2]) for path in empty_cache.glob("*/plan-*")) == 3


@pytest.mark.linux
def test_a_run_without_memory_fails_alone():
    code = """
        import resource, onnxjit, pytest
        compiled = session(parse("(float[1] x, int64[1] s) => (y) { y = Expand(x, s) }"))
        feed = {"x": np.ones(1, np.float32), "s": np.int64([3])}
        compiled.run(None, feed)
        resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
        with pytest.raises(onnxjit.RuntimeException, match="not enough memory"):
            compiled.run(None, feed | {"s": np.int64([1 << 34])})
        print(compiled.run(None, feed)[0].sum())
    """
    assert finish(start(code)) == "3.0"


def test_values_that_pass_between_plans_are_freed():
    body = """b (int64 i, bool go, v) => (again, u, row) {
        again = Identity(go) found = NonZero(v) kept = Unique(found) count = Size(kept) row = Cast<to=1>(count)
        u = Add(v, row)
    }"""
    compiled = session(parse(f"(float[n] x, int64 count) => (y, z) {{ y, z = Loop<body = {body}>(count, , x) }}"))
    feed = {"x": np.ones(20_000, np.float32), "count": np.array(5)}
    compiled.run(None, feed)
    tracemalloc.start()
    try:
        for _ in range(20):
            compiled.run(None, feed)
        assert tracemalloc.get_traced_memory()[0] < 60_000
    finally:
        tracemalloc.stop()


APPEND = "(float[n,1024] past, float[1,1024] row) => (a, b) { a = Concat<axis=0>(past, row) b = Neg(a) }"


def appended(compiled, past, number):
    return compiled.run(None, {"past": past, "row": np.full((1, 1024), number, np.float32)})


def test_growing_outputs_reuse_the_memory_of_those_that_died():
    compiled, past = session(parse(APPEND)), np.zeros((1200, 1024), np.float32)
    tracemalloc.start()
    try:
        for number in range(1, 30):
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            past, negated = appended(compiled, past, number)
            assert number < 6 or tracemalloc.get_traced_memory()[1] - before < 1 << 20
            np.testing.assert_array_equal(negated[1199:, -1], -np.arange(number + 1))
    finally:
        tracemalloc.stop()


def test_memory_that_anything_still_views_is_not_reused():
    compiled, past = session(parse(APPEND)), np.zeros((1200, 1024), np.float32)
    rows = [appended(compiled, past, number)[number % 2][-1] for number in range(8)]
    np.testing.assert_array_equal(np.abs(rows)[:, 0], np.arange(8))


@pytest.mark.parametrize("ending", ["small runs", "dropping the session"])
def test_the_memory_of_outputs_comes_back(ending):
    compiled, past = session(parse(APPEND)), np.zeros((1200, 1024), np.float32)
    appended(compiled, past, 0)
    tracemalloc.start()
    try:
        outputs = [appended(compiled, past, number) for number in range(20)]
        del outputs
        assert tracemalloc.get_traced_memory()[0] < 5 * past.nbytes
        if ending == "small runs":
            appended(compiled, past[:2], 0)
        else:
            del compiled
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
