"""Time real models on onnxjit and its rivals, and check the results.

Each runtime has a process of its own and the same number of threads. They take turns, on new inputs each turn.
"""

import argparse
import contextlib
import functools
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks import layers, models, report
from benchmarks.contestant import OURS, PEER, REFERENCE, Contestant, ContestantError, Turn, relative_error
from benchmarks.report import Figures, Measurement
from benchmarks.transcript import Transcript
from benchmarks.workloads import GROUPS, WORKLOADS
from onnxjit.runtime.cores import default_count

SECONDS_IN_TURN = 0.2
# After a run, a runtime's threads spin for a while, and would slow the next one down.
SECONDS_TO_SETTLE = 0.1
STARTS = 3


def measure(name: str, model: Path, rivals: Sequence[str], threads: int, turns: int) -> Measurement:
    workload, layer_error = WORKLOADS[name], None
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as running:
        launch = functools.partial(Contestant, workload=name, model=model, threads=threads, cache=cache)
        cold_start = _start_time(launch, OURS)
        starts, contestants = {}, {}
        for runtime in (OURS, *rivals):
            try:
                earlier = [_start_time(launch, runtime) for _ in range(STARTS - 1)]
                time.sleep(SECONDS_TO_SETTLE)
                contestants[runtime] = running.enter_context(launch(runtime))
                starts[runtime] = min(*earlier, contestants[runtime].seconds_to_first_result)
            except ContestantError:
                if runtime in (OURS, PEER):
                    raise
        taken = _take_turns(contestants, turns)
        oracle = running.enter_context(launch(REFERENCE)) if workload.is_quantised else contestants[PEER]
        pairs = [(contestants[OURS].first, oracle.first)]
        pairs.append((contestants[OURS].take_turn(turns + 1, 1), oracle.take_turn(turns + 1, 1)))
    error = float(np.max([relative_error(ours.result, expected.result) for ours, expected in pairs]))
    is_right = error <= workload.tolerance
    if workload.is_quantised:
        layer_error = layers.worst_error(model, workload.calls(np.random.default_rng(0)), threads)
        is_right &= layer_error <= layers.TOLERANCE
    figures = {who: Figures([t.seconds for t in own], starts[who], own[-1].peak_bytes) for who, own in taken.items()}
    return Measurement(name, figures, cold_start, error, layer_error, is_right)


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


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--models", type=Path, default=models.FOLDER, help="holds <model>/model.onnx, or will")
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
    chosen = arguments.workloads or WORKLOADS
    paths = {name: models.provide(WORKLOADS[name].model, arguments.models) for name in chosen}
    say = Transcript(arguments.output / "speed.md", [OURS, *rivals], arguments.threads).say
    say(f"\n{report.header(rivals)}")
    groups: report.Groups = {}
    for title, members in GROUPS.items():
        if names := [name for name in members if name in paths]:
            say(f"| **{title}** |")
        for name in names:
            try:
                measurement = measure(name, paths[name], rivals, arguments.threads, arguments.turns)
            except ContestantError as error:
                say(f"| {name} | {error} |")
            else:
                groups.setdefault(title, []).append(measurement)
                say(report.row(measurement, rivals))
    say(f"\n{report.summary(groups, rivals)}")
    if groups:
        report.chart(groups, rivals, arguments.output / "speed.svg")
    return 0 if sum(m.is_right for group in groups.values() for m in group) == len(paths) else 1


if __name__ == "__main__":
    sys.exit(main())
