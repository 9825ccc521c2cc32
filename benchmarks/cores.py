"""A bound on the speed-up from many cores, which is all that a machine with few can say.

A session is given so many threads, and cuts its steps into tasks for them. One core then runs and times every task,
each thread's share from a fresh start, so whatever a finer grid reads or works out twice is counted. Two bounds follow,
both over the time that one thread takes with its own grid:

    by counts   of the kernels alone: each lasts its time x ceil(tasks / cores) / tasks
    by times    of the whole run: a kernel lasts until its last task ends, when they are dealt out as the pool deals
                them, and Python and all else between the kernels is not shared

Both leave out shared memory bandwidth, moving values between cores and handing tasks over, so a real machine gains
less. A recurrent cell's tasks work as a team, which the counts flatter and the times take for one task.
"""

import argparse
import contextlib
import heapq
import math
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import onnxjit
from benchmarks import models
from benchmarks.contestant import OURS, open_session, perform
from benchmarks.workloads import NETWORKS, WORKLOADS, Calls, Feed
from onnxjit.codegen.vectors import I32, I64, U8, Index
from onnxjit.compiler.plan import pool, steps
from onnxjit.runtime.layout import Frame, Row, Status

# An entry of the log is what begins then, and the clock's seconds and nanoseconds. The first holds only their count.
_log = np.zeros((1 << 22, 3), np.int64)
_BETWEEN_STEPS = -1  # otherwise, a task's number


@steps.step
def timed_launch(here: steps.Here) -> None:
    """Stands in for the pool's `launch`, and has its operands."""
    f, _, frame, row = here
    log = f.stack(I64, 1)
    log[0] = _log.ctypes.data
    log = log.pointer(0, I64)

    def note(what: Index) -> None:
        log[0] += 1
        entry = log + log[0].at_most(len(_log) - 1) * _log.shape[1]
        entry[0] = what
        f.external("clock_gettime", [f.constant(time.CLOCK_MONOTONIC, I32), entry + 1], I32)

    tasks, scratch = frame[here.operand(0)], frame.pointer(Frame.SCRATCH, U8)
    team, arguments = frame[Frame.THREADS].at_most(tasks), row.pointer(Row.OPERANDS, I32) + 2
    for thread in f.range(team):
        scratch.view(I64)[0] = -1  # nothing is left there from an earlier task
        for task in f.range((tasks * thread + team - 1) // team, (tasks * (thread + 1) + team - 1) // team):
            note(task)
            f.fail_if(f.call_through(row.pointer(Row.KERNEL, U8), frame, arguments, task, scratch) != 0, Status.FAILED)
    note(_BETWEEN_STEPS)


class Timing(NamedTuple):
    """In seconds."""

    steps: list[np.ndarray]  # the time of each task
    between_steps: float

    def by_counts(self, cores: int) -> float:
        return sum(tasks.mean() * math.ceil(len(tasks) / cores) for tasks in self.steps)

    def by_times(self, cores: int) -> float:
        return self.between_steps + sum(last_end(tasks, cores) for tasks in self.steps)


def last_end(tasks: np.ndarray, cores: int) -> float:
    team = min(cores, len(tasks))
    bounds = -(-len(tasks) * np.arange(1, team) // team)
    shares = [deque(share) for share in np.split(tasks, bounds)]
    free = [(0.0, thread) for thread in range(team)]
    for _ in tasks:
        now, thread = free[0]
        others = (shares[(thread + distance) % team] for distance in range(1, team))
        task = shares[thread].popleft() if shares[thread] else next(filter(None, others)).pop()
        heapq.heapreplace(free, (now + task, thread))
    return max(free)[0]


@contextlib.contextmanager
def timing_tasks() -> Iterator[None]:
    """Plans that are compiled meanwhile serve only this process, and so get a cache of their own."""
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, ONNXJIT_CACHE_DIR=cache),
        mock.patch.object(pool, "launch", timed_launch),
    ):
        yield


def _intervals(session: onnxjit.InferenceSession, calls: Calls) -> np.ndarray:
    """A row of what begins, and a row of how many nanoseconds it lasts."""
    parts = []

    def run(feed: Feed) -> list[np.ndarray]:
        _log[0] = 0
        begin = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        outputs = session.run(None, feed)
        end = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        if _log[0, 0] >= len(_log):
            raise MemoryError("the run has more tasks than the log holds")
        what, seconds, nanoseconds = _log[1 : _log[0, 0] + 1].T
        parts.append([np.append(_BETWEEN_STEPS, what), np.diff(seconds * 10**9 + nanoseconds, 1, 0, begin, end)])
        return outputs

    perform(calls, run)
    return np.hstack(parts)


def measure(model: str | bytes, calls: Callable[[], Calls], counts: Sequence[int], repeats: int) -> list[Timing]:
    """For each count of threads. They take turns, and each task has the least of its times."""
    with timing_tasks():
        sessions = [open_session(OURS, model, threads) for threads in counts]
        for session in sessions:
            _intervals(session, calls())  # which compiles
        turns = [[_intervals(session, calls()) for session in sessions] for _ in range(repeats)]
    timings = []
    for runs in zip(*turns, strict=True):
        what, nanoseconds = np.min(runs, axis=0)
        seconds, is_task = nanoseconds / 1e9, what != _BETWEEN_STEPS
        by_step = np.split(seconds[is_task], np.flatnonzero(what[is_task] == 0))[1:]
        timings.append(Timing(by_step, seconds[~is_task].sum()))
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--models", type=Path, default=models.FOLDER, help="holds <model>/model.onnx, or will")
    parser.add_argument("--cores", nargs="+", type=int, default=[4, 16, 64])
    parser.add_argument("--repeats", type=int, default=20)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    print("| Workload | Cores | Work, over one thread's | Bound by counts | Bound by times |\n|---|--:|--:|--:|--:|")
    for name in arguments.workloads or NETWORKS:
        model, calls, *_ = WORKLOADS[name]
        path, counts = str(models.provide(model, arguments.models)), [1, *arguments.cores]
        alone, *teams = measure(path, lambda: calls(np.random.default_rng(0)), counts, arguments.repeats)  # noqa: B023
        for cores, timing in zip(arguments.cores, teams, strict=True):
            work = timing.by_counts(1) / alone.by_counts(1)
            by_counts, by_times = (
                alone.by_counts(1) / timing.by_counts(cores),
                alone.by_times(1) / timing.by_times(cores),
            )
            print(f"| {name} | {cores} | {work:.2f} | {by_counts:.1f}x | {by_times:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
