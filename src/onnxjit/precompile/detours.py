"""Reaching the programs that an example does not, by running it again with one call changed.

A detour enters the other branch of an If, or has a size from data be 0, 1 or 2. The run goes on from there, so it also
reaches whatever follows, and offers further detours. Its results mean nothing, and it may well fail.
"""

import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnxjit.engine.frames import FrameHandle
from onnxjit.engine.program import Program
from onnxjit.engine.workspace import Workspace
from onnxjit.errors import Error
from onnxjit.graph.dims import Expr, concrete, depends_on_data, simplify
from onnxjit.graph.dtypes import Array
from onnxjit.graph.specialise import Region
from onnxjit.runtime.layout import UNROUNDED, Descriptor
from onnxjit.runtime.memory import WORDS
from onnxjit.runtime.plan import Call
from onnxjit.settings import Control

# Detours multiply, so there is a limit for each example. Those that change the fewest calls come first.
_MAX_DETOURS = 64
_SIZES_WITH_OWN_CODE = (0, 1, 2)
# A changed run may never end. It gets a few times the turns in Python that the example took, and these besides.
_SPARE_TURNS = 100


class Place(NamedTuple):
    """Where a program reads a size: the length of an axis of an argument, or one of its elements."""

    argument: int
    position: int
    is_element: bool


class _Resize(NamedTuple):
    places: tuple[Place, ...]
    size: int


# For a program that is called: the branch to enter in its place, or the change to its arguments.
_Route: TypeAlias = dict[Program, Program | _Resize]


def sizes_from_data(region: Region) -> list[list[Place]]:
    """Those that are equal are together, since they are likely to be one count."""
    by_value: dict[int, list[Place]] = {}
    for argument, symbols in enumerate(region.inputs):
        if symbols is None or symbols.type is None:
            continue
        elements = () if symbols.elements is None else symbols.elements.flat
        for is_element, dims in ((False, symbols.type.shape), (True, elements)):
            for position, dim in enumerate(dims):
                # Any other value that a guard has fixed is part of the graph's structure.
                if depends_on_data(dim) and (isinstance(simplify(dim), Expr) or concrete(dim) in (0, 1)):
                    by_value.setdefault(concrete(dim), []).append(Place(argument, position, is_element))
    return list(by_value.values())


class Leash(Control):
    """Stops a run that has come back to Python more than so many times."""

    def __init__(self, limit: float = float("inf")) -> None:
        self.turns, self._limit = 0, limit

    @property
    def terminate(self) -> bool:  # type: ignore[override]
        self.turns += 1
        return self.turns > self._limit

    def for_changed_run(self) -> "Leash":
        return Leash(4 * self.turns + _SPARE_TURNS)


class _NothingNew(Exception):
    """A detour leads to a plan that is there already."""


class Exploration:
    """Of one example."""

    def __init__(
        self, program: Program, inputs: Sequence[Any], sizes: Mapping[Program, list[list[Place]]], threads: int
    ) -> None:
        """`sizes` has each program's sizes from data, once it has a plan."""
        self._program, self._inputs, self._sizes, self._threads = program, inputs, sizes, threads
        self._queue: deque[tuple[_Route, Program, Program | _Resize]] = deque()
        self._offered: set[tuple[Program, Program | _Resize]] = set()
        self._reached: set[Program] = set()

    def explore(self) -> dict[Program, str]:
        """Run the example and its detours. Gives why each branch that failed or was left out was."""
        honest, missed, taken = Leash(), {}, 0
        self._run({}, honest)
        while self._queue:
            route, program, change = self._queue.popleft()
            if change in self._reached:
                continue
            failure = f"there are more than {_MAX_DETOURS} ways through the model"
            if taken < _MAX_DETOURS:
                try:
                    self._run(route | {program: change}, honest.for_changed_run())
                except _NothingNew:
                    continue
                except (Error, MemoryError) as error:
                    failure = str(error)
                taken += 1
            if isinstance(change, Program):
                missed[change] = failure
        return missed

    def _run(self, route: _Route, leash: Leash) -> None:
        workspace = _Detouring(self._threads, route, [])
        try:
            with np.errstate(all="ignore") if route else contextlib.nullcontext():
                workspace.run(self._program, self._inputs, leash)
        finally:
            for program, other_branch in workspace.calls:
                self._reached.add(program)
                changes: list[Program | _Resize] = [other_branch] if other_branch else []
                for places in self._sizes.get(program, ()):
                    changes += (_Resize(tuple(places), size) for size in _SIZES_WITH_OWN_CODE)
                self._offer(route, program, changes)

    def _offer(self, route: _Route, program: Program, changes: Sequence[Program | _Resize]) -> None:
        for change in changes:
            if program not in route and (program, change) not in self._offered:
                self._offered.add((program, change))
                self._queue.append((route, program, change))


class _Detouring(Workspace):
    """It is new, so the first call of each program comes to Python."""

    def __init__(self, threads: int, route: _Route, calls: list[tuple[Program, Program | None]]) -> None:
        super().__init__(threads)
        self._route, self._resized = route, set[Program]()
        self.calls = calls  # each program that was entered, with the other branch if it is one

    def _another(self) -> Workspace:
        return _Detouring(self._threads, self._route, self.calls)

    def _callee(self, frame: FrameHandle, call: Call) -> Program:
        program = super()._callee(frame, call)
        other_branch = None if call.other_branch is None else frame.variant.program(call.other_branch)
        if isinstance(change := self._route.get(program), Program):
            program, other_branch = change, None
        if isinstance(change := self._route.get(program), _Resize) and program not in self._resized:
            self._resized.add(program)
            for place in change.places:
                self._resize(frame, call.arguments[place.argument], place, change.size)
            is_last_change = program is next(reversed(self._route))
            if is_last_change and program.loaded(frame.address + 8 * call.arguments.start):
                raise _NothingNew
        self.calls.append((program, other_branch))
        return program

    def _resize(self, frame: FrameHandle, slot: int, place: Place, size: int) -> None:
        old = frame.words[slot]
        value, is_unrounded = self.heap.view(old), WORDS[(old >> 3) + Descriptor.TYPE] > UNROUNDED
        # Python cannot lend what is unrounded, and the place may be that of another of the program's plans.
        if is_unrounded or not isinstance(value, np.ndarray):
            raise _NothingNew
        if place.position >= (value.size if place.is_element else value.ndim):
            raise _NothingNew
        if place.is_element:
            value = value.copy()
            value.flat[place.position] = size
        else:
            value = resized(value, place.position, size)
        frame.words[slot] = new = self.heap.lend(value)
        WORDS[(new >> 3) + Descriptor.FIXED_AXES] = WORDS[(old >> 3) + Descriptor.FIXED_AXES]
        self.heap.release(old)


def resized(array: Array, axis: int, size: int) -> Array:
    """Cut or repeated along an axis, so that its elements stay valid."""
    if array.shape[axis]:
        return array.take(np.arange(size), axis, mode="wrap")
    shape = (*array.shape[:axis], size, *array.shape[axis + 1 :])
    return np.full(shape, "" if array.dtype == object else 0, array.dtype)
