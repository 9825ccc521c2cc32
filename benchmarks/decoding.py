"""Timing one runtime on one prompt and the steps after it. Run as a module, this does one trial from its pipes."""

import importlib
import itertools
import pickle
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contestant import answer_pipe, open_session, peak_bytes

STEPS = 24
HEAD_SIZE = 64  # of both models; the builder's files leave it open
# Takes the new tokens, and how many there are with them. Gives the last one's logits.
Step = Callable[[np.ndarray, int], np.ndarray]


class Trial(NamedTuple):
    runtime: str
    model: Path
    threads: int
    context: int
    capacity: int | None  # of the cache if that is bound in place, and None for plain `run`
    chunk: int  # the most tokens in one call
    most_seconds: float  # for the prompt
    most_bytes: int


class Rates(NamedTuple):
    prompt: float  # tokens a second
    decoding: float
    peak_bytes: int
    logits: np.ndarray  # after the prompt, and after the last step


class TooCostlyError(Exception):
    """A trial was given up. The message says why, in a few words."""


def perform(trial: Trial) -> Rates:
    session = open_session(trial.runtime, str(trial.model), trial.threads)
    _warm_up(_stepper(session, trial._replace(capacity=trial.capacity and 32)))
    step = _stepper(session, trial)
    # The tokens are drawn, not chosen by the model, so that every runtime gets the same ones.
    tokens = np.random.default_rng(trial.context).integers(200, 4000, (1, trial.context + STEPS))

    begin = time.perf_counter()
    for start, end in itertools.pairwise([*range(0, trial.context, trial.chunk), trial.context]):
        after_prompt = step(tokens[:, start:end], end)
        prompt_seconds = time.perf_counter() - begin
        if end < trial.context:
            _check_cost(trial, prompt_seconds * trial.context / end)
    times = []
    for place in range(trial.context, trial.context + STEPS):
        begin = time.perf_counter()
        logits = step(tokens[:, place : place + 1], place + 1)
        times.append(time.perf_counter() - begin)
    prompt_rate, decoding_rate = trial.context / prompt_seconds, 1 / statistics.median(times)
    return Rates(prompt_rate, decoding_rate, peak_bytes(), np.stack([after_prompt, logits]))


def _warm_up(step: Step) -> None:
    """Each kind of call: a prompt's first chunk, a later one, and single tokens."""
    for start, end in itertools.pairwise([0, 8, 20, 21, 22]):
        step(np.arange(start, end, dtype=np.int64)[np.newaxis], end)


def _check_cost(trial: Trial, least_seconds: float) -> None:
    """Later chunks only cost more, so the pace so far gives a lower bound."""
    if least_seconds > trial.most_seconds:
        raise TooCostlyError(f"needs over {trial.most_seconds:g} s")
    if peak_bytes() > trial.most_bytes:
        raise TooCostlyError(f"needs over {trial.most_bytes / 2**30:.3g} GiB")


def _stepper(session: Any, trial: Trial) -> Step:
    slots = [slot for slot in session.get_inputs() if slot.name.startswith("past_key_values.")]
    # Filled, since untouched zeros would count as no memory, and be paid for during the prompt.
    cache = {slot.name: np.full((1, slot.shape[1], trial.capacity or 0, HEAD_SIZE), 0, np.float32) for slot in slots}
    if trial.capacity is None:
        return _through_run(session, cache)
    return _InPlace(session, cache, importlib.import_module(trial.runtime).OrtValue)


def _present(past: str) -> str:
    return past.replace("past_key_values", "present")


def _feed(tokens: np.ndarray, total: int) -> dict[str, np.ndarray]:
    return {"input_ids": np.ascontiguousarray(tokens), "attention_mask": np.ones((1, total), np.int64)}


def _through_run(session: Any, cache: dict[str, np.ndarray]) -> Step:
    wanted = ["logits", *map(_present, cache)]

    def step(tokens: np.ndarray, total: int) -> np.ndarray:
        logits, *present = session.run(wanted, _feed(tokens, total) | cache)
        cache.update(zip(list(cache), present, strict=True))
        return logits[0, -1].copy()

    return step


class _InPlace:
    def __init__(self, session: Any, cache: dict[str, np.ndarray], ort_value: Any) -> None:
        self._session, self._binding = session, session.io_binding()
        self._buffers = {name: ort_value.ortvalue_from_numpy(array) for name, array in cache.items()}
        self._binding.bind_output("logits")
        for name, buffer in self._buffers.items():
            self._binding.bind_ortvalue_input(name, buffer)
            self._binding.bind_ortvalue_output(_present(name), buffer)

    def __call__(self, tokens: np.ndarray, total: int) -> np.ndarray:
        feed = _feed(tokens, total)
        for name, array in feed.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output("logits")  # afresh, since their shape changes
        self._session.run_with_iobinding(self._binding)
        return self._binding.get_outputs()[0].numpy()[0, -1].copy()


if __name__ == "__main__":
    with answer_pipe() as answers:
        try:
            pickle.dump(tuple(perform(Trial(*pickle.load(sys.stdin.buffer)))), answers)
        except TooCostlyError as reason:
            pickle.dump(str(reason), answers)
