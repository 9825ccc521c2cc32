"""One runtime in a process of its own. Run as a module, this is that process: it answers requests on its pipes."""

import importlib
import math
import os
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from benchmarks.workloads import WORKLOADS, Calls, Feed

OURS, PEER = "onnxjit", "onnxruntime"
# onnxruntime with its 8-bit products kept from saturating, which by default they do on processors without VNNI.
REFERENCE = "reference"
Run = Callable[[Feed], list[np.ndarray]]


class Turn(NamedTuple):
    seconds: float  # the median over the repeats
    result: np.ndarray  # of the last one
    peak_bytes: int


class ContestantError(Exception):
    """The runtime cannot run the workload. It has said why on the error stream."""


class Contestant:
    def __init__(self, runtime: str, workload: str, model: Path, threads: int, cache: str) -> None:
        self._runtime = runtime
        environment = os.environ | {"ONNXJIT_CACHE_DIR": cache}
        command = [sys.executable, "-m", __name__, runtime, workload, str(model.absolute()), str(threads)]
        begin = time.perf_counter()
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, cwd=Path(__file__).parents[1]
        )
        self.first = self.take_turn(seed=0, repeats=1)
        self.seconds_to_first_result = time.perf_counter() - begin

    def take_turn(self, seed: int, repeats: int) -> Turn:
        try:
            pickle.dump((seed, repeats), self._process.stdin)
            self._process.stdin.flush()
            return Turn(*pickle.load(self._process.stdout))
        except (EOFError, BrokenPipeError):
            raise ContestantError(f"{self._runtime} ended with status {self._process.wait()}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()


def open_session(runtime: str, model: str | bytes, threads: int) -> Any:
    module = importlib.import_module("onnxruntime" if runtime == REFERENCE else runtime)
    options = module.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if runtime == REFERENCE:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return module.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def open_model(runtime: str, model: str | bytes, threads: int) -> Run:
    if runtime == "openvino":
        sys.modules["openvino_telemetry"] = None  # importing it would report usage
        hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        compiled = importlib.import_module(runtime).Core().compile_model(model, "CPU", hints)
        return lambda feed: list(compiled(feed).to_tuple())
    session = open_session(runtime, model, threads)
    return lambda feed: session.run(None, feed)


def perform(calls: Calls, run: Run) -> tuple[float, np.ndarray]:
    seconds, feed = 0.0, next(calls)
    while True:
        begin = time.perf_counter()
        outputs = run(feed)
        seconds += time.perf_counter() - begin
        try:
            feed = calls.send(outputs)
        except StopIteration as end:
            return seconds, end.value


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    if result.shape != expected.shape:
        return math.inf
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(result - expected) / (np.linalg.norm(expected) or 1))


def peak_bytes() -> int:
    if sys.platform == "linux":
        # `getrusage` would count what the parent held when it started this process.
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(status["VmHWM"].removesuffix("kB")) << 10
    return importlib.import_module("resource").getrusage(0).ru_maxrss


def answer_pipe() -> BinaryIO:
    """The standard output. From now on, whatever a runtime prints goes to the error stream instead."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return answers


def _serve(runtime: str, workload: str, model: str, threads: str) -> None:
    answers = answer_pipe()
    run, calls = open_model(runtime, model, int(threads)), WORKLOADS[workload].calls
    while sys.stdin.buffer.peek(1):
        seed, repeats = pickle.load(sys.stdin.buffer)
        times = []
        for repeat in range(repeats):
            seconds, result = perform(calls(np.random.default_rng([seed, repeat])), run)
            times.append(seconds)
        pickle.dump((statistics.median(times), result, peak_bytes()), answers)
        answers.flush()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
