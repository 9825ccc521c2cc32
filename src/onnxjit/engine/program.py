"""A graph with the plans that have been made for it, and finding the one that serves some inputs.

A plan covers one region. What comes after it, and each subgraph in it, is a program of its own,
so plans form a tree. A program that was found in the cache has no graph until it needs a new
plan; it then gets one by specialising its parent again, to the inputs that the parent's plan recorded.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from onnxjit.codegen.targets import Target
from onnxjit.engine.encoding import decode
from onnxjit.engine.settings import Settings
from onnxjit.graph import dtypes
from onnxjit.graph.ir import Graph
from onnxjit.runtime.cache import Cache
from onnxjit.runtime.executable import Binder, Executable
from onnxjit.runtime.plan import Input, Plan
from onnxjit.runtime.weights import Weights

if TYPE_CHECKING:
    from onnxjit.graph.specialise import Region

# Beyond this many plans, a program forgets the oldest. It stays in the cache.
_MAX_VARIANTS = 64


@dataclass(eq=False)
class Context:
    """What all the programs of a model share."""

    settings: Settings
    target: Target
    cache: Cache
    weights: Weights
    # Held while plans are loaded or made.
    lock: threading.RLock = field(default_factory=threading.RLock)
    # Kept only until the current run ends, since they hold the unpacked weights.
    regions: dict[str, Region] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _contexts.add(self)


_contexts: weakref.WeakSet[Context] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    for context in _contexts:
        context.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


class Program:
    def __init__(self, context: Context, path: str, graph: Callable[[], Graph]) -> None:
        self._context, self._graph = context, graph
        self._prefix = f"plan-{xxhash.xxh3_64_hexdigest(path.encode())}-"
        self._variants: list[Variant] = []

    def select(self, inputs: Sequence[Any]) -> tuple[Variant, tuple[int, ...]]:
        """A plan that serves these inputs, and its numbers for them."""
        if found := self._loaded(inputs):
            return found
        with self._context.lock:
            # Another thread may have added the plan while this one waited.
            return self._loaded(inputs) or self._load(inputs)

    def _loaded(self, inputs: Sequence[Any]) -> tuple[Variant, tuple[int, ...]] | None:
        for variant in self._variants:
            if (numbers := variant.binder(inputs)) is not None:
                return variant, numbers
        return None

    def _load(self, inputs: Sequence[Any]) -> tuple[Variant, tuple[int, ...]]:
        for name, plan in self._cached_then_new(inputs):
            binder = Binder(plan, dtypes.from_name)
            numbers = binder(inputs)
            if numbers is not None and (weights := self._context.weights.open(plan.weights)) is not None:
                region = functools.partial(_region_of, self._context, name, self._graph, plan.inputs)
                variant = Variant(self._context, name, Executable(plan, weights), binder, region)
                self._variants = [*self._variants[1 - _MAX_VARIANTS :], variant]
                return variant, numbers
        raise AssertionError("a new plan does not serve the inputs that it was made for")

    def _cached_then_new(self, inputs: Sequence[Any]) -> Iterator[tuple[str, Plan]]:
        context = self._context
        for name in context.cache.names(self._prefix):
            if (data := context.cache.read(name)) is not None:
                yield name, Plan.from_bytes(data)

        from onnxjit.engine import compiler

        region = compiler.first_region(self._graph(), inputs, context.settings)
        plan = compiler.plan(region, inputs, context.settings, context.target, context.weights)
        data = plan.to_bytes()
        name = self._prefix + xxhash.xxh3_64_hexdigest(data)
        context.regions[name] = region
        context.cache.write(name, data)
        yield name, plan


class Variant:
    """One plan of a program, with the programs that it leads to."""

    def __init__(
        self, context: Context, name: str, executable: Executable, binder: Binder, region: Callable[[], Region]
    ) -> None:
        self.name, self.executable, self.binder = name, executable, binder
        self._context, self._region = context, region
        plan, weights = executable.plan, executable.weights
        self.rest = Program(context, f"{name}/rest", functools.partial(_rest_of, region)) if plan.has_rest else None
        self._subprograms: dict[int, Program] = {}
        # The objects of a run, after its inputs.
        self.objects: list[Any] = [None] * (plan.slots - len(plan.inputs))
        for slot, constant in plan.stored:
            self.objects[slot - len(plan.inputs)] = decode(constant, weights)
        self.attributes = [
            {key: decode(value, weights) for key, value in segment.evaluation.attributes.items()}
            if segment.evaluation
            else {}
            for segment in plan.segments
        ]

    def subprogram(self, number: int) -> Program:
        if number not in self._subprograms:
            graph = functools.partial(_subgraph_of, self._region, number)
            self._subprograms[number] = Program(self._context, f"{self.name}/{number}", graph)
        return self._subprograms[number]


def _region_of(context: Context, name: str, graph: Callable[[], Graph], inputs: Sequence[Input | None]) -> Region:
    from onnxjit.engine import compiler

    if name not in context.regions:
        context.regions[name] = compiler.first_region(graph(), [x and _example(x) for x in inputs], context.settings)
    return context.regions[name]


def _example(recorded: Input) -> dtypes.Array:
    dtype = dtypes.from_name(recorded.dtype)
    if recorded.elements is None:
        return np.broadcast_to(np.zeros((), dtype), recorded.shape)
    return np.array(recorded.elements, dtype).reshape(recorded.shape)


def _rest_of(region: Callable[[], Region]) -> Graph:
    rest = region().rest
    assert rest is not None
    return rest


def _subgraph_of(region: Callable[[], Region], number: int) -> Graph:
    from onnxjit.engine.planner import subgraphs_of

    return subgraphs_of(region())[number]
