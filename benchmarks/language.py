"""Tokens a second for 4-bit language models at short and long contexts, beside onnxruntime.

Through `run`, each call's cache is fed to the next. When it is `bound`, past and present share one buffer, as in
onnxruntime-genai. Every figure comes from a fresh process, with its plans already in the cache.
"""

import argparse
import math
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import decoding, llama, models
from benchmarks.contestant import OURS, PEER, relative_error
from benchmarks.decoding import STEPS, Rates, Trial
from benchmarks.transcript import Transcript
from onnxjit.runtime.cores import default_count

MODELS = {"smollm": "SmolLM2-135M", "billion": "A Llama of a billion random weights"}
COLUMNS = [(runtime, way) for runtime in (OURS, PEER) for way in ("run", "bound")]
ROOMY = 16384  # the capacity of a cache that is mostly empty
SECONDS_FOR_TURNS = 60  # a context that has taken longer gets no further turn
TOLERANCE = 0.1  # for the whole model; `compare` checks its layers one by one
Column = tuple[str, str]
Outcomes = dict[Column, Rates | str]  # or why there are none


def _in_fresh_process(trial: Trial) -> Rates | str:
    command, root = [sys.executable, "-m", decoding.__name__], Path(__file__).parents[1]
    done = subprocess.run(command, input=pickle.dumps(tuple(trial)), stdout=subprocess.PIPE, cwd=root)
    if done.returncode:
        return f"ended with status {done.returncode}"
    answer = pickle.loads(done.stdout)
    return answer if isinstance(answer, str) else Rates(*answer)


def measure(trials: dict[Column, Trial], turns: int) -> Outcomes:
    taken: dict[Column, list[Rates]] = {column: [] for column in trials}
    outcomes: Outcomes = {}
    begin = time.perf_counter()
    for _ in range(turns):
        for column in [column for column in trials if column not in outcomes]:
            outcome = _in_fresh_process(trials[column])
            if isinstance(outcome, str):
                outcomes[column] = outcome
            else:
                taken[column].append(outcome)
        if time.perf_counter() - begin > SECONDS_FOR_TURNS:
            break
    return {column: _median(own) for column, own in taken.items() if own} | outcomes


def _median(turns: list[Rates]) -> Rates:
    prompt, steps, peak, logits = zip(*turns, strict=True)
    return Rates(statistics.median(prompt), statistics.median(steps), max(peak), logits[0])


def _finished(outcomes: Outcomes, runtime: str) -> list[Rates]:
    return [rates for (name, _), rates in outcomes.items() if name == runtime and isinstance(rates, Rates)]


def _errors(outcomes: Outcomes, position: int) -> list[float]:
    """Of each of our ways, from the first of the peer's that finished."""
    pairs = [(ours, peer) for peer in _finished(outcomes, PEER)[:1] for ours in _finished(outcomes, OURS)]
    return [relative_error(ours.logits[position], peer.logits[position]) for ours, peer in pairs]


def _is_right(errors: list[float]) -> bool:
    return all(error <= TOLERANCE for error in errors)


def _cells(outcomes: Outcomes, show: Callable[[Rates], str]) -> Iterator[str]:
    for column in COLUMNS:
        outcome = outcomes.get(column, "")
        yield show(outcome) if isinstance(outcome, Rates) else outcome


def _rate_row(title: str, outcomes: Outcomes, phase: str) -> str:
    ours, peer = ([getattr(rates, phase) for rates in _finished(outcomes, runtime)] for runtime in (OURS, PEER))
    speed = f"{max(ours) / max(peer):.2f}x" if ours and peer else ""
    errors = _errors(outcomes, position=0 if phase == "prompt" else 1)
    verdict = f"{max(errors):.0e}" + ("" if _is_right(errors) else " WRONG") if errors else "unchecked"
    return _row(title, *_cells(outcomes, lambda rates: f"{getattr(rates, phase):,.1f}"), speed, verdict)


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def tabulate(model: Path, arguments: argparse.Namespace, say: Callable[[str], None]) -> bool:
    """Whether no result was wrong."""

    def trial(column: Column, context: int, capacity: int) -> Trial:
        runtime, way = column
        seconds, size = (arguments.seconds, int(arguments.memory * 2**30)) if runtime == PEER else (math.inf, 2**63)
        bound = capacity if way == "bound" else None
        return Trial(runtime, model, arguments.threads, context, bound, arguments.chunk, seconds, size)

    shortest = min(arguments.contexts)
    for way in ("run", "bound"):  # to compile
        _in_fresh_process(trial((OURS, way), 8, 8 + STEPS))
    say(_row("Tokens a second", *(f"{runtime}, {way}" for runtime, way in COLUMNS), "Best over best", "Error"))
    say(f"|---|{'--:|' * (len(COLUMNS) + 2)}")
    measured = []
    for context in sorted(arguments.contexts):
        outcomes = measure({column: trial(column, context, context + STEPS) for column in COLUMNS}, arguments.turns)
        measured.append(outcomes)
        say(_rate_row(f"Prompt of {context:,}", outcomes, "prompt"))
        say(_rate_row(f"Decoding at {context:,}", outcomes, "decoding"))
        if context == shortest and context + STEPS < ROOMY:
            trials = {column: trial(column, context, ROOMY) for column in COLUMNS if column[1] == "bound"}
            measured.append(measure(trials, arguments.turns))
            say(_rate_row(f"Decoding at {context:,}, with room for {ROOMY:,}", measured[-1], "decoding"))
        peaks = _cells(outcomes, lambda rates: f"{rates.peak_bytes >> 20:,}")
        say(_row(f"Peak MiB at {context:,}", *peaks, "", ""))
    all_ran = all(isinstance(o, Rates) for outcomes in measured for (name, _), o in outcomes.items() if name == OURS)
    return all_ran and all(_is_right(_errors(outcomes, position)) for outcomes in measured for position in (0, 1))


def _write_model(name: str, positions: int, folder: Path, path: Path) -> None:
    if name == "billion":
        llama.write_random(llama.BILLION, positions, path)
    else:
        llama.write_lengthened(models.provide("smollm-int4", folder), positions, path)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)} (default: both)")
    parser.add_argument("--contexts", type=int, nargs="+", default=[64, 2048, 16000], help="the prompts' lengths")
    parser.add_argument("--chunk", type=int, default=2048, help="the most tokens of a prompt in one call")
    parser.add_argument("--seconds", type=float, default=240, help=f"leave {PEER} out if a prompt needs more")
    parser.add_argument("--memory", type=float, default=8, metavar="GIB", help=f"leave {PEER} out if it needs more")
    parser.add_argument("--models", type=Path, default=models.FOLDER, help="holds smollm-int4/model.onnx, or will")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="for language.md")
    parser.add_argument("--threads", type=int, default=default_count())
    parser.add_argument("--turns", type=int, default=3, help=f"or as many as start in {SECONDS_FOR_TURNS} s")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()}")
    if min(*arguments.contexts, arguments.chunk, arguments.turns) < 1:
        parser.error("contexts, --chunk and --turns must be at least 1")
    return arguments


def main() -> int:
    arguments = _arguments()
    transcript = Transcript(arguments.output / "language.md", [OURS, PEER], arguments.threads)
    is_right = True
    for name in arguments.names or MODELS:
        transcript.say(f"\n{MODELS[name]}, in 4 bits:\n")
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ONNXJIT_CACHE_DIR"], model = str(Path(scratch, "cache")), Path(scratch, "model.onnx")
            _write_model(name, max(ROOMY, max(arguments.contexts) + STEPS), arguments.models, model)
            is_right &= tabulate(model, arguments, transcript.say)
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
