"""A graph with the plans that have been made for it, and finding the one that serves some inputs.

A plan covers one region. What comes after it, and each subgraph in it, is a program of its own,
so plans form a tree. A program that was found in the cache has no graph until it needs a new
plan; it then gets one by specialising its parent again, to the inputs that the parent's plan recorded.
"""

from __future__ import annotations

import functools
import os
import random
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from blake3 import blake3

from onnxjit import forking
from onnxjit.engine.encoding import decode
from onnxjit.engine.settings import Settings
from onnxjit.graph import dtypes
from onnxjit.graph.ir import Graph
from onnxjit.graph.streams import Streams, with_stream
from onnxjit.providers.interface import Delegate, Device, Provider, failures_of
from onnxjit.runtime.cache import Cache
from onnxjit.runtime.executable import Binder, Executable
from onnxjit.runtime.plan import Delegation, Input, Plan
from onnxjit.runtime.weights import Weights

if TYPE_CHECKING:
    from onnxjit.graph.specialise import Region

# Beyond this many plans, a program forgets the oldest. It stays in the cache, until that has its fill too.
_MAX_VARIANTS = 64
_MAX_CACHED_VARIANTS = 256
# Specialising a region walks all the rest, so after this many regions the rest is cut into parts.
_REGIONS_BEFORE_PARTS = 32


class Continuations(NamedTuple):
    """The graphs that a plan leads to."""

    rest: Graph | None
    subgraphs: list[Graph]

    @classmethod
    def of(cls, region: Region) -> Continuations:
        from onnxjit.engine.planner import subgraphs_of

        return cls(region.rest, subgraphs_of(region))


@dataclass(eq=False)
class Context:
    """What all the programs of a model share."""

    settings: Settings
    cache: Cache
    weights: Weights
    providers: Sequence[Provider] = ()  # those that are preferred to the CPU
    streams: Streams = field(default_factory=dict)
    # Held while plans are loaded or made.
    lock: threading.RLock = field(default_factory=threading.RLock)
    # By the name of the plan. They hold the unpacked weights, so they are kept only while a run may need them.
    continuations: dict[str, Continuations] = field(default_factory=dict)
    # The threads whose present runs have loaded or made a plan.
    loaders: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        _contexts.add(self)


_contexts: weakref.WeakSet[Context] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    for context in _contexts:
        context.lock = threading.RLock()
        context.loaders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


class Program:
    def __init__(self, context: Context, path: str, graph: Callable[[], Graph], regions_before: int = 0) -> None:
        self._context, self._graph, self._regions_before = context, graph, regions_before
        self._prefix = f"plan-{blake3(path.encode()).hexdigest()}-"
        self._variants: list[Variant] = []
        self._latest: Variant | None = None

    def select(self, inputs: Sequence[Any]) -> tuple[Variant, tuple[int, ...]]:
        """A plan that serves these inputs, and its numbers for them."""
        if not (found := self._loaded(inputs)):
            with self._context.lock, forking.postponed():
                # Another thread may have added the plan while this one waited.
                found = self._loaded(inputs) or self._load(inputs)
        self._latest = found[0]
        return found

    def latest_plans(self) -> Iterator[Plan]:
        """The plan that was last selected, and so on for the programs that it leads to."""
        waiting = [self]
        while waiting:
            if variant := waiting.pop()._latest:
                yield variant.executable.plan
                waiting += filter(None, [variant.rest, *reversed(list(variant.subprograms.values()))])

    def _loaded(self, inputs: Sequence[Any]) -> tuple[Variant, tuple[int, ...]] | None:
        for variant in self._variants:
            if (numbers := variant.binder(inputs)) is not None:
                return variant, numbers
        return None

    def _load(self, inputs: Sequence[Any]) -> tuple[Variant, tuple[int, ...]]:
        """A program's entries are numbered. A new plan takes the place of the first that is missing or of no use."""
        context, useless = self._context, []
        context.loaders.add(threading.get_ident())
        for number in range(_MAX_CACHED_VARIANTS):
            if (data := context.cache.read(f"{self._prefix}{number}")) is None:
                useless.append(number)
                break
            plan = Plan.from_bytes(data)
            binder = Binder(plan, dtypes.from_name)
            if (numbers := binder(inputs)) is not None:
                if (weights := context.weights.open(plan.weights)) is not None:
                    return self._add(_name_of(self._prefix, data), Executable(plan, weights), binder), numbers
                useless.append(number)
        return self._compile(inputs, useless[0] if useless else random.SystemRandom().randrange(_MAX_CACHED_VARIANTS))

    def _compile(self, inputs: Sequence[Any], number: int) -> tuple[Variant, tuple[int, ...]]:
        from onnxjit.engine import compiler

        context = self._context
        region = compiler.first_region(self._graph(), inputs, context.settings)
        plan = compiler.plan(region, inputs, context.settings, context.weights, context.providers)
        data, binder = plan.to_bytes(), Binder(plan, dtypes.from_name)
        numbers, weights = binder(inputs), context.weights.open(plan.weights)
        assert numbers is not None and weights is not None, "a new plan does not serve the inputs that it was made for"
        name = _name_of(self._prefix, data)
        context.continuations[name] = Continuations.of(region)
        context.cache.write(f"{self._prefix}{number}", [data])
        return self._add(name, Executable(plan, weights), binder), numbers

    def _add(self, name: str, executable: Executable, binder: Binder) -> Variant:
        context = self._context
        continuations = functools.partial(_continuations_of, context, name, self._graph, executable.plan.inputs)
        variant = Variant(context, name, executable, binder, continuations, self._regions_before + 1)
        # A new list, since other threads read the old one without the lock.
        self._variants = [*self._variants[1 - _MAX_VARIANTS :], variant]
        if len(self._variants) == _MAX_VARIANTS:
            context.weights.forget_unused()
        return variant


def _name_of(prefix: str, plan: bytes) -> str:
    """It depends on the content, so what follows a plan is never taken for what follows the one that replaced it."""
    return prefix + blake3(plan).hexdigest()


class Variant:
    """One plan of a program, with the programs that it leads to."""

    def __init__(
        self,
        context: Context,
        name: str,
        executable: Executable,
        binder: Binder,
        continuations: Callable[[], Continuations],
        regions: int,
    ) -> None:
        self.name, self.executable, self.binder = name, executable, binder
        self._context, self._continuations = context, continuations
        plan, weights = executable.plan, executable.weights
        rest = functools.partial(_rest_of, continuations, regions)
        self.rest = Program(context, f"{name}/rest", rest, regions) if plan.has_rest else None
        self.subprograms: dict[int, Program] = {}
        # The objects of a run, after its inputs.
        self.objects: list[Any] = [None] * (plan.slots - len(plan.inputs))
        for slot, constant in plan.stored:
            self.objects[slot - len(plan.inputs)] = decode(constant, weights)
        self.attributes = [
            with_stream(
                segment.evaluation.op,
                segment.evaluation.label,
                {key: decode(value, weights) for key, value in segment.evaluation.attributes.items()},
                context.streams,
            )
            if segment.evaluation
            else {}
            for segment in plan.segments
        ]
        self.delegates = {
            index: _load_delegate(context, segment.delegation, weights)
            for index, segment in enumerate(plan.segments)
            if segment.delegation
        }

    def subprogram(self, number: int) -> Program:
        if number not in self.subprograms:
            graph = functools.partial(_subgraph_of, self._continuations, number)
            self.subprograms.setdefault(number, Program(self._context, f"{self.name}/{number}", graph))
        return self.subprograms[number]


class LoadedDelegate(NamedTuple):
    call: Delegate
    device: Device | None
    turn: AbstractContextManager[Any]


def _load_delegate(context: Context, step: Delegation, weights: Sequence[dtypes.Array]) -> LoadedDelegate:
    provider = next(provider for provider in context.providers if provider.name == step.provider)
    with failures_of(provider.name):
        delegate = provider.load({key: decode(value, weights) for key, value in step.attributes.items()})
        return LoadedDelegate(delegate, provider.device, nullcontext() if provider.is_reentrant else threading.Lock())


def _continuations_of(
    context: Context, name: str, graph: Callable[[], Graph], inputs: Sequence[Input | None]
) -> Continuations:
    from onnxjit.engine import compiler

    if name not in context.continuations:
        region = compiler.first_region(graph(), [x and _example(x) for x in inputs], context.settings)
        context.continuations[name] = Continuations.of(region)
    return context.continuations[name]


def _example(recorded: Input) -> dtypes.Array:
    dtype = dtypes.from_name(recorded.dtype)
    if recorded.elements is None:
        return np.broadcast_to(np.zeros((), dtype), recorded.shape)
    return np.array(recorded.elements, dtype).reshape(recorded.shape)


def _rest_of(continuations: Callable[[], Continuations], regions: int) -> Graph:
    from onnxjit.engine.parts import in_parts

    rest = continuations().rest
    assert rest is not None
    return in_parts(rest) if regions == _REGIONS_BEFORE_PARTS else rest


def _subgraph_of(continuations: Callable[[], Continuations], number: int) -> Graph:
    return continuations().subgraphs[number]
