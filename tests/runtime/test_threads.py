import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime.serving import Dense, finish, start
from support import parse, session

import onnxjit

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux about the process")
ENDLESS = """(int64 n, bool go, float x) => (float y) {
    y = Loop<body = b (int64 i, bool c, float v) => (bool d, float w) { d = Identity(c) w = Neg(v) }>(n, go, x)
}"""
# One kernel that would take minutes, in almost no memory.
HUGE_KERNEL = """(float[n,1] x) => (y) {
    t = Transpose(x) d = Sub(x, t) e = Erf(d) f = Sin(e) y = ReduceSum(f, axes)
}"""


def test_many_threads_share_a_session_from_its_first_run():
    dense = Dense(seed=1)
    compiled = session(dense.model, threads=3)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: dense.check(compiled, 1 + i * 7 % 97), range(300)))


def test_sessions_with_different_thread_counts_share_the_pool():
    def serve(count):
        dense = Dense(64 + count, seed=count)
        compiled = session(dense.model, threads=count)
        for rows in range(1, 400, 9):
            dense.check(compiled, rows)

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(serve, range(1, 6)))


def test_a_failing_thread_does_not_disturb_the_others():
    table = np.arange(400, dtype=np.float32).reshape(4, 100)
    compiled = session(parse("(int64[n] i) => (y) { y = Gather(table, i) }", table=table), threads=2)

    def look_up(index):
        feed = {"i": np.full(2000, index)}
        if index < 4:
            np.testing.assert_array_equal(compiled.run(None, feed)[0], table[feed["i"]])
            return
        with pytest.raises(onnxjit.Fail, match="Gather"):
            compiled.run(None, feed)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(look_up, [0, 9, 1, 2, 4, 3] * 20))


def test_outputs_are_identical_at_any_thread_count():
    model = parse(
        """(float[n,8,h,w] x) => (y, z) {
            c = Conv<pads=[1,1,1,1]>(x, k) y = Softmax<axis=1>(c) f = Flatten<axis=2>(y)
            t = Transpose(f) p = MatMul(f, t) s = ReduceSum(c) z = Add(p, s)
        }""",
        k=np.random.default_rng(0).standard_normal((24, 8, 3, 3), np.float32),
    )
    feed = {"x": np.random.default_rng(1).standard_normal((3, 8, 50, 61), np.float32)}
    results = {b"".join(y.tobytes() for y in session(model, threads=n).run(None, feed)) for n in (1, 2, 3, 7)}
    assert len(results) == 1


@pytest.mark.parametrize("count", [1, 3])
def test_a_step_that_is_cut_into_rounds_runs_every_task(count):
    code = f"""
        import tempfile, onnxjit
        from onnxjit.compiler.plan import steps
        steps.WORK_BETWEEN_PAUSES = 1
        with tempfile.TemporaryDirectory() as os.environ["ONNXJIT_CACHE_DIR"]:
            dense, options = Dense(), onnxjit.RunOptions()
            compiled = session(dense.model, threads={count})
            result, events = dense.check(compiled, 3001), []
            options.observe = events.append
            assert np.array_equal(compiled.run(None, dense.feed(3001), options)[0], result)
            print(len(events))
    """
    assert finish(start(code)) == "2"


@pytest.fixture(params=["loop", "kernel"])
def long_run(request):
    """A session, a feed that keeps it busy, and a check that it still works."""
    if request.param == "loop":
        compiled = session(parse(ENDLESS))
        short = {"n": np.array(3), "go": np.array(True), "x": np.array(1, np.float32)}
        long = short | {"n": np.array(2**62)}
    else:
        compiled = session(parse(HUGE_KERNEL, axes=np.int64([1])))
        short = {"x": np.linspace(0, 1, 300, dtype=np.float32)[:, None]}
        long = {"x": np.ones((250_000, 1), np.float32)}
    (expected,) = compiled.run(None, short)
    yield compiled, long
    np.testing.assert_array_equal(compiled.run(None, short)[0], expected)


def test_terminate_stops_a_run(long_run):
    compiled, feed = long_run
    options = onnxjit.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(onnxjit.Fail, match="terminate"):
        compiled.run(None, feed, options)


def test_ctrl_c_stops_a_run(long_run):
    compiled, feed = long_run
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            compiled.run(None, feed)
    finally:
        signal.signal(signal.SIGINT, previous)


@on_linux
def test_idle_workers_sleep_and_are_not_python_threads():
    finish(
        start("""
        import threading
        from pathlib import Path
        def status(task):
            lines = Path(f"/proc/self/task/{task}/status").read_text().splitlines()
            return [line.split()[1] for line in lines if line.startswith("State") or "ctxt_switches" in line]
        def rests(task):
            first = status(task)
            time.sleep(0.2)
            return first[0] == "S" and status(task) == first
        dense, before = Dense(), set(os.listdir("/proc/self/task"))
        for _ in range(2):
            dense.check(session(dense.model, threads=3))
            workers = set(os.listdir("/proc/self/task")) - before
            assert len(workers) == 2 and threading.active_count() == 1
            eventually(lambda: all(map(rests, workers)))
        """)
    )
