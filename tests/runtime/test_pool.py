"""The pool by itself, with a kernel that shows which threads work at the same time."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from runtime.serving import PATIENCE_SECONDS, eventually

from onnxjit.codegen import host, llvm, targets
from onnxjit.codegen.function import Function
from onnxjit.codegen.vectors import I32, I64, U8
from onnxjit.compiler.plan import pool, steps
from onnxjit.runtime import threads
from onnxjit.runtime.layout import Frame, Pool, Run, Sleeper, Status
from onnxjit.runtime.memory import address_of

# The words of the frame that the kernel uses.
TASKS, VISITS, SEATS, GATE, SIZE = range(Frame.SIZE, Frame.SIZE + 5)
ARRIVED, IS_OPEN = range(2)


def _kernel(target):
    """Notes its task and its seat, and waits at a gate."""
    f = Function("visit", target)
    frame, _, task, scratch = f.pointer_parameter(I64), f.pointer_parameter(I32), f.parameter(), f.pointer_parameter(U8)
    (frame.pointer(VISITS, I64) + task).fetch_add(1)
    frame.pointer(SEATS, I64)[task] = (scratch.address() - frame[Frame.SCRATCH]) >> 3
    gate = frame.pointer(GATE, I64)
    (gate + ARRIVED).fetch_add(1)
    with f.forever() as leave_if:
        leave_if((gate + IS_OPEN).atomic_load() != 0)
    return f.finish()


@pytest.fixture(scope="module")
def code():
    target = targets.select()
    writers = {"entry": steps.entry, "launch": pool.launch, "finish": steps.finish, "kernel": _kernel}
    routines = {role: write(target) for role, write in (writers | {"worker": pool.worker}).items()}
    parts = {part.name: part for routine in routines.values() for part in routine.with_callees()}
    objects = {name: llvm.compile_object(part.source, target.machine) for name, part in parts.items()}
    loaded = host.load(objects.values())
    addresses = {role: loaded.address(routines[role].name) for role in writers}
    return SimpleNamespace(**addresses, worker=routines["worker"].name, code=objects, loaded=loaded)


@pytest.fixture
def workers(code):
    made = threads.ThreadPool(code)
    yield made
    made.words[Pool.IS_CLOSED] = 1


def launch(code, workers, tasks, thread_count, gate):
    """Gives the seat that ran each task."""
    visits, seats, scratch = np.zeros(tasks, np.int64), np.zeros(tasks, np.int64), np.zeros(thread_count, np.int64)
    operands = np.int32([TASKS, TASKS, 0, 0])
    rows = np.int64([code.launch, address_of(operands), code.kernel, code.finish, address_of(operands[2:]), 0])
    frame, run = np.zeros(SIZE, np.int64), np.zeros(Run.SIZE, np.int64)
    frame[[Frame.THREADS, Frame.SCRATCH_BYTES, TASKS]] = thread_count, 8, tasks
    frame[[Frame.STEPS, Frame.SCRATCH, VISITS, SEATS, GATE]] = [*map(address_of, (rows, scratch, visits, seats, gate))]
    run[[Run.FRAME, Run.POOL]] = address_of(frame), workers.address
    entry = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(code.entry)
    while (status := entry(address_of(run))) != Status.DONE:
        assert status == Status.PAUSED
    assert (visits == 1).all() and (seats < thread_count).all()
    return seats.tolist()


def together(code, workers, runs, tasks, thread_count, expected):
    """Start runs one by one, and hold their tasks until `expected` threads are in them."""
    gate = np.zeros(2, np.int64)
    with ThreadPoolExecutor(runs) as callers:
        try:
            futures = []
            for number in range(runs):
                futures.append(callers.submit(launch, code, workers, tasks, thread_count, gate))
                eventually(lambda: workers.words[Pool.CALLERS] > number)  # noqa: B023 (called at once)
            eventually(lambda: gate[ARRIVED] >= expected)
            time.sleep(0.05)
            assert gate[ARRIVED] == expected
        finally:
            gate[IS_OPEN] = 1
        return [future.result(PATIENCE_SECONDS) for future in futures]


def test_sleeping_workers_wake_one_another_and_each_takes_its_own_seat(code, workers):
    workers.grow(8)
    eventually(lambda: workers._sleepers[:7, Sleeper.IS_ASLEEP].all())
    assert together(code, workers, 1, tasks=8, thread_count=8, expected=8) == [[*range(8)]]


def test_runs_that_overlap_each_get_workers_if_there_are_cores(code, workers, monkeypatch):
    monkeypatch.setattr(threads, "default_count", lambda: 6)
    workers.grow(3)
    together(code, workers, 2, tasks=3, thread_count=3, expected=4)
    assert workers.grow(3) == 2
    assert together(code, workers, 2, tasks=3, thread_count=3, expected=6) == [[0, 1, 2]] * 2


def test_a_worker_that_is_done_with_one_run_helps_another(code, workers):
    workers.grow(4)
    first, second = np.zeros(2, np.int64), np.zeros(2, np.int64)
    with ThreadPoolExecutor(2) as callers:
        try:
            callers.submit(launch, code, workers, 4, 4, first)
            eventually(lambda: first[ARRIVED] == 4)
            later = callers.submit(launch, code, workers, 3, 4, second)
            eventually(lambda: second[ARRIVED] == 1)
            first[IS_OPEN] = 1
            eventually(lambda: second[ARRIVED] == 3)
        finally:
            first[IS_OPEN] = second[IS_OPEN] = 1
    assert sorted(later.result()) == [0, 1, 2]


def test_every_task_runs_once_however_launches_overlap(code, workers):
    workers.grow(7)

    def serve(seed):
        rng, gate = np.random.default_rng(seed), np.int64([0, 1])
        for _ in range(300):
            launch(code, workers, int(rng.choice([0, 1, 2, 5, 64, 1000, 20_000])), int(rng.integers(1, 8)), gate)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(serve, range(4)))
    assert workers.words[Pool.CALLERS] == 0
