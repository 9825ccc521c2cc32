"""Profiles in Chrome's trace format, which chrome://tracing and Perfetto open, laid out as onnxruntime's are."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnxjit.files import write_atomically
from onnxjit.labels import Label
from onnxjit.settings import Control, StepEvent

# A profile that is never ended must not fill the memory.
MAX_EVENTS = 1_000_000


class Trace:
    """Pass `add_step` as `Control.observe`, and then `write`. Times count from when the trace was made."""

    def __init__(self) -> None:
        self.start_time_ns = time.time_ns()
        self._origin = time.perf_counter()
        self._events: list[dict[str, Any]] = []

    def add_step(self, step: StepEvent) -> None:
        # A step is named after the first node that it computes.
        first = Label.of((step.nodes or [step.kernel])[0])
        details = {
            "op_name": first.op_type,
            "provider": step.provider,
            "kernel": step.kernel,
            "nodes": step.nodes,
            "multiply_adds": step.multiply_adds,
        }
        self._add("Node", f"{first.name or first.op_type}_kernel_time", step.start, step.seconds, details)

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._add("Session", name, start, time.perf_counter() - start, {})

    def watching(self, control: Control | None) -> Control:
        """A control that records each step here, and otherwise follows `control`."""
        return _Watching(self, control or Control())

    def write(self, path: str | os.PathLike[str]) -> None:
        # An event a line, since some readers parse the file that way.
        lines = ",\n".join(map(json.dumps, list(self._events)))
        write_atomically(Path(path), [f"[\n{lines}\n]\n".encode()])

    def _add(self, category: str, name: str, start: float, seconds: float, details: dict[str, Any]) -> None:
        if len(self._events) < MAX_EVENTS:
            where = {"pid": os.getpid(), "tid": threading.get_native_id()}
            when = {"ts": _microseconds(start - self._origin), "dur": _microseconds(seconds)}
            self._events.append({"cat": category, "name": name, "ph": "X", **where, **when, "args": details})


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)


class _Watching(Control):
    def __init__(self, trace: Trace, followed: Control) -> None:
        self._trace = trace
        self._followed = followed
        self.observe = self._record

    @property
    def terminate(self) -> bool:
        return self._followed.terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._followed.terminate = value

    def _record(self, step: StepEvent) -> None:
        self._trace.add_step(step)
        if self._followed.observe:
            self._followed.observe(step)
