"""Time each operator beside onnxruntime, and check its results. The slowest are printed first.

`speed` is onnxruntime's time over onnxjit's.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import onnxjit
from benchmarks.operator_cases import CASES, Case

SECONDS_IN_TURN = 0.01
# After a run, a runtime's threads spin for a while, and would slow the next one down.
SECONDS_TO_SETTLE = 0.05
TOLERANCE = 1e-4


class Race(NamedTuple):
    name: str
    ours: float
    theirs: float
    leaves_native_code: bool

    @property
    def speed(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        note = "  NumPy" if self.leaves_native_code else ""
        return f"{self.name:40}{self.ours * 1e6:12.1f}{self.theirs * 1e6:14.1f}{self.speed:8.2f}{note}"


def disagreement(got: NDArray[Any], want: NDArray[Any], *, is_random: bool = False) -> str | None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)} is not {want.dtype}{list(want.shape)}"
    ours, theirs = got.astype(np.float64), want.astype(np.float64)
    if is_random:
        # Six standard errors of the difference of two means.
        gap = max(abs(ours.mean() - theirs.mean()), abs(ours.std() - theirs.std()))
        is_close = gap <= 6 * theirs.std() * np.sqrt(2 / theirs.size)
    elif got.dtype.kind == "f":
        tolerance = max(TOLERANCE, float(np.finfo(got.dtype).eps))
        is_close = np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)
    elif got.dtype.itemsize == 1 and got.dtype.kind != "b":
        # A quantised value that lies at a tie may round either way.
        is_close = np.abs(ours - theirs).max() <= 1 and np.mean(ours != theirs) < 0.02
    else:
        is_close = np.array_equal(got, want)
    return None if is_close else "the results differ"


def _session(runtime: Any, model: bytes, threads: int) -> Any:
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _seconds(run: Callable[[], object], threads: int) -> float:
    """One thread is timed by its own clock, which other work on the machine disturbs less."""
    clock = time.thread_time if threads == 1 else time.perf_counter
    if threads > 1:
        time.sleep(SECONDS_TO_SETTLE)
    run()
    start, runs = clock(), 0
    while (elapsed := clock() - start) < SECONDS_IN_TURN:
        run()
        runs += 1
    return elapsed / max(runs, 1)


def race(name: str, case: Case, *, threads: int, turns: int, is_open: bool) -> Race:
    model, feeds = case.build(is_open=is_open)
    ours, theirs = (_session(runtime, model, threads) for runtime in (onnxjit, onnxruntime))
    events: list[Any] = []
    options = onnxjit.RunOptions()
    options.observe = events.append
    if fault := disagreement(ours.run(None, feeds, options)[0], theirs.run(None, feeds)[0], is_random=case.is_random):
        raise ValueError(fault)
    runs = [lambda: ours.run(None, feeds), lambda: theirs.run(None, feeds)]
    our_time, their_time = np.min([[_seconds(run, threads) for run in runs] for _ in range(turns)], axis=0)
    return Race(name, our_time, their_time, any(event.kernel == "numpy" for event in events))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose names contain one of these")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument(
        "--fixed", action="store_true", help="fix the first axis of each input, which is otherwise open"
    )
    parser.add_argument("--worst", type=float, default=0, help="fail if any speed is lower")
    arguments = parser.parse_args()
    names = [name for name in CASES if not arguments.names or any(part in name for part in arguments.names)]
    if not names:
        parser.error("no case has such a name")

    races = []
    with tempfile.TemporaryDirectory() as os.environ["ONNXJIT_CACHE_DIR"]:
        for name in names:
            try:
                settings = {"threads": arguments.threads, "turns": arguments.turns, "is_open": not arguments.fixed}
                races.append(race(name, CASES[name], **settings))
            except Exception as error:
                print(f"{name} FAILED: {str(error).splitlines()[0]}", flush=True)
    races.sort(key=lambda result: result.speed)
    print(f"{'':40}{'onnxjit us':>12}{'onnxruntime':>14}{'speed':>8}", *races, sep="\n")
    speeds = np.array([result.speed for result in races])
    if races:
        mean, losses = np.exp(np.log(speeds).mean()), np.sum(speeds < 1)
        print(f"{len(races)} of {len(names)} right; geometric mean {mean:.2f}x; {losses} under 1x")
    return 0 if len(races) == len(names) and speeds.min() >= arguments.worst else 1


if __name__ == "__main__":
    sys.exit(main())
