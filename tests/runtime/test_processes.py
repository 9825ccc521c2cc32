import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from runtime.serving import Dense, finish, start
from support import session

# A thread that never rests: it either runs one session, or compiles one after another.
BUSY_THREAD = """
        import itertools, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, on forking with threads
        dense, has_begun = Dense(), threading.Event()
        shared = session(dense.model, threads=3)
        dense.check(shared)
        def run():
            feed = dense.feed(2000)
            while True:
                has_begun.set()
                shared.run(None, feed)
        def compile_():
            for size in itertools.count(17):
                has_begun.set()
                other = Dense(size)
                session(other.model).run(None, other.feed())
        threading.Thread(target={work}, daemon=True).start()
        has_begun.wait()
"""


@pytest.mark.parametrize("work", ["run", "compile_"])
@pytest.mark.posix
def test_a_child_forked_at_any_moment_runs_and_compiles(work):
    forks = """
        import multiprocessing
        def child(size):
            # NumPy's own products are left out, since its BLAS need not survive a fork.
            assert shared.run(None, dense.feed())[0].tobytes() == expected
            other = Dense(size)
            session(other.model).run(None, other.feed())
        expected = shared.run(None, dense.feed())[0].tobytes()
        for size in range(3, 7):
            process = multiprocessing.get_context("fork").Process(target=child, args=[size])
            process.start()
            process.join()
            assert process.exitcode == 0
    """
    finish(start(BUSY_THREAD.format(work=work) + forks))


@pytest.mark.parametrize("work", ["run", "compile_"])
def test_the_interpreter_exits_while_another_thread_works(work):
    assert finish(start(BUSY_THREAD.format(work=work) + "        time.sleep(0.2); print('end')")) == "end"


def test_a_session_runs_in_an_exit_handler():
    code = """
        import atexit
        atexit.register(lambda: print(Dense(40).check(session(Dense(40).model, threads=4)).shape))
        Dense().check()
    """
    assert finish(start(code)) == "(200, 40)"


def test_a_session_goes_to_a_spawned_process():
    dense = Dense()
    compiled = session(dense.model)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(dense.check, compiled).result().tobytes() == dense.check(compiled).tobytes()
