"""Running programs. A workspace holds what one run in flight needs, and is reused by later runs."""

import functools
import importlib
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit import forking
from onnxjit.engine.encoding import SubgraphReference
from onnxjit.engine.program import Program, Variant
from onnxjit.engine.settings import Control, StepEvent
from onnxjit.errors import Fail
from onnxjit.graph import dtypes
from onnxjit.graph.ir import Declared, describe
from onnxjit.providers.registry import CPU
from onnxjit.runtime.executable import Frame
from onnxjit.runtime.memory import Arena
from onnxjit.runtime.plan import Allocation, Delegation, Evaluation

_MAX_RUNS_MISSED = 64
_ndarray, _asarray, _empty = np.ndarray, np.asarray, np.empty


class Binding:
    """A plan set up for the inputs that it last saw. While they keep their types, a run skips the guards."""

    def __init__(self, variant: Variant, threads: int) -> None:
        self.variant = variant
        self.frame = Frame(variant.executable, threads)
        self.types: list[Any] | None = None
        # Those of the rest and of the subgraphs. They are held here so that they go when the plan does.
        self.followers: dict[Program, Binding] = {}

    def bind(self, numbers: tuple[int, ...], inputs: Sequence[Any], types: list[Any]) -> None:
        self.types = None  # so that a binding that is interrupted here is never taken for valid
        self.frame.bind(numbers)
        segments = self.variant.executable.plan.segments
        self.allocations = [self._sized(segment.allocations) for segment in segments]
        steps = (segment.evaluation or segment.delegation for segment in segments)
        self.promised = [self._sized(step.promised) if step else [] for step in steps]
        self.elements = [(index, inputs[index].tolist()) for index in self.variant.binder.read]
        self.types = types

    def _sized(self, allocations: list[Allocation]) -> list[tuple[int, tuple[int, ...], dtypes.DType]]:
        word = self.frame.words.__getitem__
        return [(slot, tuple(map(word, shape)), dtypes.from_name(dtype)) for slot, dtype, shape in allocations]


class Workspace:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.bindings: dict[Program, Binding] = {}
        self.arena = Arena()
        # A subgraph runs while its parent's values are still in this arena.
        self._inner: Workspace | None = None
        self._runs_missed = 0
        # The outputs of the next run that may stay on a device.
        self.kept: Collection[int] = ()

    def run(
        self, program: Program, bindings: dict[Program, Binding], inputs: Sequence[Any], control: Control
    ) -> tuple[list[Any], list[bool]]:
        """The outputs, and for each whether it is memory that nothing else refers to."""
        while True:
            binding = self._bind(program, bindings, inputs)
            inputs = self._run_region(binding, inputs, control)
            if binding.variant.rest is None:
                return inputs, binding.variant.executable.plan.fresh
            program, bindings = binding.variant.rest, binding.followers

    def sits_idle(self) -> bool:
        """Note a run that did without this workspace, and say whether there have been many in a row."""
        self._runs_missed += 1
        return self._runs_missed > _MAX_RUNS_MISSED

    def end_run(self) -> None:
        self._runs_missed = 0
        self.arena.end_run()
        if self._inner:
            self._inner.end_run()

    def _bind(self, program: Program, bindings: dict[Program, Binding], inputs: Sequence[Any]) -> Binding:
        types = [(x.dtype, x.shape) if type(x) is _ndarray else None for x in inputs]
        binding = bindings.get(program)
        if binding is not None and binding.types == types:
            for index, elements in binding.elements:
                if inputs[index].tolist() != elements:
                    break
            else:
                return binding
        variant, numbers = program.select(inputs)
        if binding is None or binding.variant is not variant:
            binding = bindings[program] = Binding(variant, self._threads)
        binding.bind(numbers, inputs, types)
        return binding

    def _run_region(self, binding: Binding, inputs: Sequence[Any], control: Control) -> list[Any]:
        variant, frame = binding.variant, binding.frame
        plan = variant.executable.plan
        objects = [_asarray(x, order="C") if type(x) is _ndarray else x for x in inputs] + variant.objects
        frame.prepare(self.arena)
        if control.terminate:
            raise terminated()
        step = 0
        for index, (_, kernels, evaluation, delegation, releases) in enumerate(plan.segments):
            for slot, shape, dtype in binding.allocations[index]:
                objects[slot] = _empty(shape, dtype)
            stop = step + len(kernels)
            while step < stop:
                step = _observed(frame, objects, step, control) if control.observe else frame.run(objects, step, stop)
                if control.terminate:
                    raise terminated()
            if evaluation:
                self._evaluate(binding, index, evaluation, objects, control)
            elif delegation:
                self._delegate(binding, index, delegation, objects, control)
            for slot in releases:
                objects[slot] = None
        return [objects[slot] for slot in plan.outputs]

    def _delegate(self, binding: Binding, index: int, step: Delegation, objects: list[Any], control: Control) -> None:
        raise SystemError("a plan with delegate steps needs a DelegatingWorkspace")

    def _evaluate(self, binding: Binding, index: int, step: Evaluation, objects: list[Any], control: Control) -> None:
        variant = binding.variant
        attributes = variant.attributes[index]
        bodies = {}
        for name, reference in attributes.items():
            if isinstance(reference, SubgraphReference):
                self._inner = self._inner or type(self)(self._threads)
                program, captured = variant.subprogram(reference.number), [objects[slot] for slot in step.captures]
                bodies[name] = _Body(
                    self._inner, program, binding.followers, captured, control, reference.declared_outputs
                )
        start = time.perf_counter()
        operands = [None if slot is None else objects[slot] for slot in step.inputs]
        results = _node_runner()(step.op, step.label, operands, attributes | bodies, len(step.outputs))
        for slot, result in zip(step.outputs, results, strict=True):
            objects[slot] = _asarray(result, order="C") if isinstance(result, _ndarray) else result
        # Kernels read these on trust.
        for slot, shape, dtype in binding.promised[index]:
            result = objects[slot]
            if type(result) is not _ndarray or result.shape != shape or result.dtype != dtype:
                raise SystemError(f"{step.label} gave {describe(result)} where {dtype}{list(shape)} was planned")
        if control.observe and not bodies:
            control.observe(StepEvent("numpy", step.provider, [step.label], start, time.perf_counter() - start, 0))
        if control.terminate:
            raise terminated()


@dataclass
class _Body:
    workspace: Workspace
    program: Program
    bindings: dict[Program, Binding]
    captured: list[Any]
    control: Control
    declared_outputs: list[Declared]

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.workspace.run(self.program, self.bindings, [*inputs, *self.captured], self.control)[0]


@functools.cache
@forking.postponed()
def _node_runner() -> Callable[..., list[Any]]:
    """The operators are slow to import, and a plan of kernels alone does without them."""
    importlib.import_module("onnxjit.ops")
    return importlib.import_module("onnxjit.graph.interpreter").run_node


def _observed(frame: Frame, objects: list[Any], step: int, control: Control) -> int:
    start = time.perf_counter()
    while frame.run(objects, step, step + 1) == step:
        if control.terminate:
            raise terminated()
    seconds = time.perf_counter() - start
    kernel = frame.executable.kernels[step]
    assert control.observe is not None
    control.observe(StepEvent(kernel.name, CPU, kernel.labels, start, seconds, frame.words[kernel.multiply_adds]))
    return step + 1


def terminated() -> Fail:
    return Fail("the run was stopped because its terminate flag was set")
