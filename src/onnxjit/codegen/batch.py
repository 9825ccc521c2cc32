"""Compiling a plan's routines on several threads, while the caller writes more of them.

The caller does every short step itself. A helper thread would wait milliseconds for the GIL after each one.
"""

import contextlib
import queue
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Self

from onnxjit import forking
from onnxjit.codegen.function import Routine
from onnxjit.codegen.llvm import Machine, Module

# More would wait for the caller.
_MAX_THREADS = 6
# Beyond this many, the caller helps, since a parsed module takes far more memory than its text.
_MAX_WAITING = 24
_MAX_REMEMBERED = 512

# Later plans, and other models, need many of the same routines.
_remembered: OrderedDict[tuple[str, Machine], bytes] = OrderedDict()


class Batch:
    """A context manager. No helper thread outlives its exit, nor any work that it has."""

    @classmethod
    def resumed(cls, machine: Machine, threads: int) -> "Batch":
        """The one that has begun ahead, or else a new one."""
        batch = _begun.pop(machine, None) or cls(machine, threads)
        batch._max_helpers = min(threads, _MAX_THREADS) - 1
        return batch

    def __init__(self, machine: Machine, threads: int) -> None:
        self._machine, self._max_helpers = machine, min(threads, _MAX_THREADS) - 1
        self._helpers: list[threading.Thread] = []
        self._objects: dict[str, bytes] = {}  # empty until it is emitted
        # The longest first, so that all threads finish at about the same time.
        self._waiting: queue.PriorityQueue[tuple[int, str, Module]] = queue.PriorityQueue()
        self._emitted: deque[tuple[str, Module]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting = queue.PriorityQueue()
        self._join()

    def start(self, routine: Routine) -> None:
        """Begin on a routine and those that it calls."""
        if routine.name in self._objects:
            return
        self._objects[routine.name] = _remembered.get((routine.name, self._machine), b"")
        if not self._objects[routine.name]:
            self._waiting.put((-len(routine.source), routine.name, Module(routine.source, self._machine)))
            self._add_helper()
            self._emit(leaving=_MAX_WAITING if self._helpers else 0)
            self._collect()
        for callee in routine.callees:
            self.start(callee)

    def objects(self, routines: Iterable[Routine]) -> dict[str, bytes]:
        """The object code of each, by its name."""
        routines = list(routines)
        for routine in routines:
            self.start(routine)
        self._emit()
        self._join()
        self._collect()
        return {routine.name: self._objects[routine.name] for routine in routines}

    def _add_helper(self) -> None:
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        if len(self._helpers) < self._max_helpers:
            # Not a daemon, since the process must not destroy LLVM's statics under it.
            helper = threading.Thread(target=self._emit, name="onnxjit-compiler", daemon=False)
            with contextlib.suppress(RuntimeError):  # at the limit of threads, or at exit, the caller works alone
                helper.start()
                self._helpers.append(helper)

    def _emit(self, leaving: int = 0) -> None:
        with contextlib.suppress(queue.Empty):
            while self._waiting.qsize() > leaving:
                _, name, module = self._waiting.get_nowait()
                try:
                    module.emit()
                finally:
                    self._emitted.append((name, module))

    def _join(self) -> None:
        for helper in self._helpers:
            helper.join()

    def _collect(self) -> None:
        while self._emitted:
            name, module = self._emitted.popleft()
            self._objects[name] = _remembered[name, self._machine] = module.take_object()
            if len(_remembered) > _MAX_REMEMBERED:
                _remembered.popitem(last=False)


_begun: dict[Machine, Batch] = {}


def begin(routines: Iterable[Routine], machine: Machine, threads: int) -> None:
    """Have spare threads compile these for the next batch. They end by themselves if none comes."""
    if threads > 1:
        batch = Batch.resumed(machine, threads)
        for routine in routines:
            batch.start(routine)
        if _begun.setdefault(machine, batch) is not batch:
            batch.objects(())


def _wait_for_begun() -> None:
    """What they have made is remembered. One that Ctrl-C interrupts here may lack an object, so none is kept."""
    while _begun:
        _begun.popitem()[1].objects(())


forking.wait_first(_wait_for_begun)
