"""A graph with the plans that have been made for it, and finding the one that serves some arguments.

A plan covers one region. What comes after it, and each subgraph in it, is a program of its own, so plans form a tree.
A program has no graph until it needs a new plan. It then cuts one from its parent's, as the parent's plan describes.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from blake3 import blake3

from onnxjit import collector, forking, log
from onnxjit.engine.evaluator import Evaluator
from onnxjit.engine.store import Store
from onnxjit.errors import Error, Fail
from onnxjit.graph import dtypes
from onnxjit.graph.ir import Graph, describe
from onnxjit.graph.streams import Streams, with_stream
from onnxjit.providers.interface import Delegate, Device, Provider, failures_of
from onnxjit.runtime.cache import Cache
from onnxjit.runtime.executable import Binder, Executable
from onnxjit.runtime.plan import Delegation, Evaluation, Plan, Stored, Strings
from onnxjit.runtime.weights import Weights
from onnxjit.settings import Settings

if TYPE_CHECKING:
    from onnxjit.codegen.function import Routine
    from onnxjit.graph.excerpts import Numbering
    from onnxjit.graph.specialise import Region

# Beyond this many plans, a program forgets the oldest. It stays in the cache, until that has its fill too.
MAX_VARIANTS = 64
_MAX_CACHED_VARIANTS = 256


class Arguments(NamedTuple):
    """What a program is called with."""

    address: int  # of an array of descriptors
    examples: Sequence[Any]
    fixed_axes: Sequence[int]  # as in their descriptors
    unrounded: Sequence[bool]


class _Search(NamedTuple):
    found: tuple[bytes, Executable] | None
    free_number: int
    refusals: int


@dataclass(eq=False)
class Context:
    """What all the programs of a model share."""

    settings: Settings
    store: Store
    providers: Sequence[Provider] = ()  # those that are preferred to the CPU
    streams: Streams = field(default_factory=dict)
    # Held while plans are loaded or made.
    lock: threading.RLock = field(default_factory=threading.RLock)
    # By the name of the program. They are kept only while a run may need them.
    graphs: dict[str, Graph] = field(default_factory=dict)
    # Of those graphs. One may have hundreds of others cut from it.
    numberings: dict[Graph, Numbering] = field(default_factory=dict)
    # The threads whose runs have loaded or made a plan, and have not ended yet.
    loaders: set[int] = field(default_factory=set)
    compilations: int = 0
    routines: dict[str, Routine] | None = None  # which collects the IR of new plans, if anyone wants it
    # What is still to be logged. A fork takes `logging`'s lock and then waits for the compiler, so that must not log.
    news: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.weights = Weights(self.store.cache, self.store.precompiled)
        _contexts.add(self)

    def obtain(self, program: Program, arguments: Arguments) -> tuple[bytes, Executable]:
        """A stored plan that serves these arguments, or else a new one, with its bytes."""
        self.loaders.add(threading.get_ident())
        refusals = 0
        for folder in self.store.folders:
            search = self._search(folder, program, arguments)
            if search.found:
                self.store.report_faults()
                return search.found
            refusals += search.refusals

        wanted = f"{'a branch, loop or later region of ' if program.is_nested else ''}{self.store.name}"
        wanted += f" for ({', '.join(map(describe, arguments.examples))})"
        cause = "no plan for it serves these inputs" if refusals or program.variants else "no plan is stored for it"
        cause, start = self.store.allow_compiling(wanted, cause), time.perf_counter()
        _, data = self.compile(program, arguments, replace(self.settings, processor=self.store.processor))
        executable = self.link(data, arguments)
        self.store.add(program.entry(search.free_number), data)
        self.compilations += 1
        self.news.append(f"compiled {wanted} in {time.perf_counter() - start:.2f} s: {cause}")
        return data, executable

    def _search(self, folder: Cache, program: Program, arguments: Arguments) -> _Search:
        """A program's entries are numbered. A new plan takes the place of the first that is missing or of no use."""
        free_numbers, refusals = [], 0
        for number in range(_MAX_CACHED_VARIANTS):
            if (data := folder.read(program.entry(number))) is None:
                free_numbers.append(number)
                break
            plan = Plan.from_bytes(data)
            self.weights.learn(plan.weights)
            if (binder := Binder(plan))(arguments.address) is None:
                refusals += 1
            elif (weights := self.weights.open(plan.weights)) is not None:
                return _Search((data, Executable(plan, binder, weights)), number, refusals)
            else:
                folder.fault = folder.fault or "a file of weights is missing"
                free_numbers.append(number)
        return _Search(None, min(free_numbers, default=random.SystemRandom().randrange(_MAX_CACHED_VARIANTS)), refusals)

    def compile(self, program: Program, arguments: Arguments, settings: Settings) -> tuple[Region, bytes]:
        from onnxjit.compiler import pipeline

        graph = program.graph()
        region = pipeline.first_region(graph, arguments.examples, settings, arguments.fixed_axes)
        numbering = functools.partial(self.numbering, graph)
        providers, unrounded = self.providers, arguments.unrounded
        plan = pipeline.plan(region, graph, numbering, settings, self.weights, providers, unrounded, self.routines)
        return region, plan.to_bytes()

    def numbering(self, graph: Graph) -> Numbering:
        from onnxjit.graph.excerpts import Numbering

        if graph not in self.numberings:
            self.numberings[graph] = Numbering(graph)
        return self.numberings[graph]

    def link(self, data: bytes, arguments: Arguments) -> Executable:
        """A new plan is loaded from its bytes, so that a first run is just like those of later processes."""
        plan = Plan.from_bytes(data)
        binder, weights = Binder(plan), self.weights.open(plan.weights)
        assert weights is not None
        if binder(arguments.address) is None:
            raise Fail("the sizes that these inputs lead to do not fit in 64 bits")
        return Executable(plan, binder, weights)


_contexts: weakref.WeakSet[Context] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    for context in _contexts:
        context.lock = threading.RLock()
        context.loaders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


class Program:
    def __init__(
        self,
        context: Context,
        path: str,
        graph: Callable[[], Graph],
        regions_before: int = 0,
        *,
        is_nested: bool = False,
    ) -> None:
        self._context, self._regions_before, self.is_nested = context, regions_before, is_nested
        self._name = f"plan-{blake3(f'{context.store.processor.name} {path}'.encode()).hexdigest(16)}"
        self.graph = functools.partial(_remembered, context, self._name, graph)
        self.variants: list[Variant] = []

    def entry(self, number: int) -> str:
        """The name under which one of its plans is stored."""
        return f"{self._name}-{number}"

    def select(self, arguments: Arguments, companion: Program | None = None) -> Variant:
        """A plan that serves these arguments. If it has to be made, so is the companion's."""
        if variant := self.loaded(arguments.address):
            return variant
        context = self._context
        with context.lock, forking.postponed(), collector.run_seldom():
            compilations = context.compilations
            variant = self._found(arguments)  # another thread may have added it while this one waited
            if companion and context.compilations > compilations:
                with contextlib.suppress(Error):  # a branch need not be valid while it is not taken
                    companion._found(arguments)
            news, context.news = context.news, []
        for message in news:
            log.info(message, context.settings.log_severity)
        return variant

    def _found(self, arguments: Arguments) -> Variant:
        return self.loaded(arguments.address) or self._add(*self._context.obtain(self, arguments))

    def loaded(self, arguments: int) -> Variant | None:
        """The plan in memory that serves an array of descriptors."""
        return next((x for x in self.variants if x.executable.binder(arguments) is not None), None)

    def _add(self, data: bytes, executable: Executable) -> Variant:
        # By its content, so that what follows a plan is never taken for what follows the one that replaced it.
        name = f"{self._name}-{blake3(data).hexdigest()}"
        variant = Variant(self._context, name, executable, self.graph, self._regions_before)
        # A new list, since other threads read the old one without the lock.
        self.variants = [*self.variants[1 - MAX_VARIANTS :], variant]
        if len(self.variants) == MAX_VARIANTS:
            self._context.weights.forget_unused()
        return variant


class LoadedDelegate(NamedTuple):
    call: Delegate
    device: Device | None
    turn: AbstractContextManager[Any]


class Variant:
    """One plan of a program, with what Python needs for its steps and the programs that it leads to."""

    def __init__(
        self, context: Context, name: str, executable: Executable, graph: Callable[[], Graph], regions_before: int
    ) -> None:
        self.executable, self.plan = executable, executable.plan
        self._context, self._name, self._graph, self._regions_before = context, name, graph, regions_before
        self._types = {weight.key: (weight.dtype, weight.shape) for weight in self.plan.weights}
        self._programs: dict[int, Program] = {}
        self.constants = [(slot, self._resolved(constant)) for slot, constant in self.plan.constants]
        self.evaluators: dict[int, Evaluator] = {}
        self.delegates: dict[int, LoadedDelegate] = {}
        for index, (_, _, detail) in enumerate(self.plan.steps):
            if isinstance(detail, Evaluation):
                attributes = [
                    with_stream(x.op, x.label, self._resolved(x.attributes), context.streams) for x in detail.operations
                ]
                self.evaluators[index] = Evaluator(detail, attributes)
            elif isinstance(detail, Delegation):
                self.delegates[index] = self._load_delegate(detail)

    def program(self, number: int, *, is_rest: bool = False) -> Program:
        if number not in self._programs:
            regions_before = self._regions_before + 1 if is_rest else 0
            graph = functools.partial(_cut, self._context, self._graph, self.plan.programs[number], regions_before)
            program = Program(self._context, f"{self._name}/{number}", graph, regions_before, is_nested=True)
            self._programs.setdefault(number, program)
        return self._programs[number]

    def _resolved(self, value: Any) -> Any:
        match value:
            case Stored(key):
                dtype, shape = self._types[key]
                return self.executable.weights[key].view(dtypes.from_name(dtype)).reshape(shape)
            case Strings(items, shape):
                return np.array(items, object).reshape(shape)
            case dict():
                return {name: self._resolved(item) for name, item in value.items()}
            case list():
                return [item if type(item) in (int, float, str) else self._resolved(item) for item in value]
        return value

    def _load_delegate(self, step: Delegation) -> LoadedDelegate:
        provider = next(provider for provider in self._context.providers if provider.name == step.provider)
        with failures_of(provider.name):
            delegate = provider.load(self._resolved(step.attributes))
        return LoadedDelegate(delegate, provider.device, nullcontext() if provider.is_reentrant else threading.Lock())


def _remembered(context: Context, name: str, make: Callable[[], Graph]) -> Graph:
    if name not in context.graphs:
        context.graphs[name] = make()
    return context.graphs[name]


def _cut(context: Context, whole: Callable[[], Graph], excerpt: Sequence[Any], regions_before: int) -> Graph:
    from onnxjit.compiler import pipeline

    return pipeline.cut(context.numbering(whole()), excerpt, regions_before)
