"""Time real models on onnxjit and its rivals, and check the results.

Each runtime has a process of its own and the same number of threads. They take turns, on new inputs each turn.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import platformdirs
from llvmlite import binding

from benchmarks import models, report
from benchmarks.contestant import REFERENCE, Contestant, ContestantError, Turn
from benchmarks.report import OURS, PEER, Figures, Measurement
from benchmarks.workloads import WORKLOADS
from onnxjit.runtime.threads import default_count

SECONDS_IN_TURN = 0.3
# After a run, a runtime's threads spin for a while, and would slow the next one down.
SECONDS_TO_SETTLE = 0.1
STARTS = 3


def measure(workload: str, model: Path, rivals: Sequence[str], threads: int, turns: int) -> Measurement:
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as running:
        launch = functools.partial(Contestant, workload=workload, model=model, threads=threads, cache=cache)
        cold_start = _start_time(launch, OURS)
        starts, contestants = {}, {}
        for runtime in (OURS, *rivals):
            try:
                starts[runtime] = min(_start_time(launch, runtime) for _ in range(STARTS))
                contestants[runtime] = running.enter_context(launch(runtime))
            except ContestantError:
                if runtime in (OURS, PEER):
                    raise
        taken = _take_turns(contestants, turns)
        with launch(REFERENCE) as reference:
            pairs = [(contestants[OURS].first, reference.first)]
            pairs.append((contestants[OURS].take_turn(turns + 1, 1), reference.take_turn(turns + 1, 1)))
    error = float(np.max([_error(ours.result, expected.result) for ours, expected in pairs]))
    figures = {name: Figures([t.seconds for t in own], starts[name], own[-1].peak_bytes) for name, own in taken.items()}
    return Measurement(workload, figures, cold_start, error, error <= WORKLOADS[workload].tolerance)


def _start_time(launch: Callable[[str], Contestant], runtime: str) -> float:
    with launch(runtime) as contestant:
        return contestant.seconds_to_first_result


def _take_turns(contestants: dict[str, Contestant], turns: int) -> dict[str, list[Turn]]:
    repeats = math.ceil(SECONDS_IN_TURN / contestants[PEER].first.seconds)
    taken: dict[str, list[Turn]] = {runtime: [] for runtime in contestants}
    order = list(contestants)
    for seed in range(1, turns + 1):
        for runtime in order:
            time.sleep(SECONDS_TO_SETTLE)
            taken[runtime].append(contestants[runtime].take_turn(seed, repeats))
        order.reverse()
    return taken


def _error(result: np.ndarray, expected: np.ndarray) -> float:
    if result.shape != expected.shape:
        return math.inf
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} (default: all)")
    default_models = platformdirs.user_cache_path("onnxjit-benchmarks", appauthor=False)
    parser.add_argument("--models", type=Path, default=default_models, help="holds <model>/model.onnx, or will")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="for speed.md and speed.svg")
    parser.add_argument("--openvino", action="store_true", help="time OpenVINO as well")
    parser.add_argument("--threads", type=int, default=default_count())
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    return arguments


def main() -> int:
    arguments = _arguments()
    rivals = [PEER, "openvino"] if arguments.openvino else [PEER]
    paths = {name: models.provide(WORKLOADS[name].model, arguments.models) for name in arguments.workloads or WORKLOADS}
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in (OURS, *rivals))
    lines = [f"{versions}; {arguments.threads} threads on {binding.get_host_cpu_name()}.\n\n{report.header(rivals)}"]
    print(lines[0], flush=True)
    measurements = []
    for name, path in paths.items():
        try:
            measurements.append(measure(name, path, rivals, arguments.threads, arguments.turns))
            lines.append(report.row(measurements[-1], rivals))
        except ContestantError as error:
            lines.append(f"| {name} | {error} |")
        print(lines[-1], flush=True)
    lines.append(f"\n{report.summary(measurements, rivals)}\n")
    print(lines[-1])
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "speed.md").write_text("\n".join(lines))
    report.chart(measurements, rivals, arguments.output / "speed.svg")
    return 0 if sum(measurement.is_right for measurement in measurements) == len(paths) else 1


if __name__ == "__main__":
    sys.exit(main())
