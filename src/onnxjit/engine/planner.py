"""From a region's steps to a plan: where every buffer lives, and which word of the frame holds each number."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.codegen import llvm
from onnxjit.codegen.targets import Target
from onnxjit.engine import arena, binder
from onnxjit.engine.encoding import encode
from onnxjit.graph.dims import Dim, Expr, maximum, present, simplify
from onnxjit.graph.dtypes import STRING, Array
from onnxjit.graph.ir import Graph
from onnxjit.graph.specialise import Region
from onnxjit.providers.interface import Buffer, DelegateCall, KernelCall, NodeCall, Step
from onnxjit.runtime import runner
from onnxjit.runtime.plan import (
    Allocation,
    Delegation,
    Evaluation,
    Failure,
    Header,
    Input,
    Kernel,
    Plan,
    Segment,
    Slot,
    Word,
)
from onnxjit.runtime.weights import Weights


def subgraphs_of(region: Region) -> list[Graph]:
    return [subgraph for node in region.graph.nodes for subgraph in node.subgraphs().values()]


def _attributes(step: Step) -> Mapping[str, Any]:
    if isinstance(step, KernelCall):
        return {}
    return step.node.attributes if isinstance(step, NodeCall) else step.attributes


class Planner:
    def __init__(self, region: Region, inputs: Sequence[Buffer], steps: Sequence[Step], outputs: Sequence[Buffer]):
        self._region, self._inputs, self._steps, self._outputs = region, inputs, steps, outputs
        self._subgraphs = {subgraph: number for number, subgraph in enumerate(subgraphs_of(region))}
        self._calls = [step for step in steps if isinstance(step, KernelCall)]
        self._last_use = {buffer: index for index, step in enumerate(steps) for buffer in step.buffers()}
        self._last_use |= dict.fromkeys(outputs, len(steps))

        self._read_on_host = {b for step in steps if not isinstance(step, DelegateCall) for b in step.buffers()}
        self._last_delegated = {
            (step.provider, buffer): index
            for index, step in enumerate(steps)
            if isinstance(step, DelegateCall)
            for buffer in step.inputs
        }

        from_python = [step for step in steps if not isinstance(step, KernelCall)]
        touched_by_python = [*outputs, *(buffer for step in from_python for buffer in step.buffers())]
        self._objects = dict.fromkeys([*inputs, *touched_by_python])
        read_by_kernels = dict.fromkeys(buffer for call in self._calls for buffer in call.buffers())
        in_stored_order = sorted(read_by_kernels, key=lambda buffer: buffer.is_rarely_read)
        constants = {buffer: buffer.contents for buffer in in_stored_order if buffer.contents is not None}
        self._weight_numbers = {buffer: number for number, buffer in enumerate(constants)}
        self._arrays: list[Array] = list(constants.values())
        in_arena = read_by_kernels.keys() - constants.keys() - self._objects.keys()
        self._offsets, self._arena_bytes = arena.place(
            [[buffer for buffer in step.buffers() if buffer in in_arena] for step in steps], self._last_use
        )
        self._scratch_bytes = functools.reduce(maximum, [0, *(arena.round_up(c.scratch_bytes) for c in self._calls)])

        stored = [(buffer, buffer.contents) for buffer in self._objects if buffer.contents is not None]
        self._slots = {buffer: slot for slot, buffer in enumerate([*inputs, *(buffer for buffer, _ in stored)])}
        self._stored = [(self._slots[buffer], self._encode(contents)) for buffer, contents in stored]
        self._slot_count = len(self._slots)
        self._allocated: dict[Buffer, None] = {}
        self._attributes = [{name: self._encode(x) for name, x in _attributes(step).items()} for step in steps]
        self._series = self._assign_slots()
        self._varying: dict[Expr, int] = {}
        self._fixed: dict[int, int] = {}

    def _encode(self, value: Any) -> Any:
        return encode(value, self._arrays, self._subgraphs)

    def _assign_slots(self) -> list[tuple[list[Buffer], range, list[Slot]]]:
        """For each segment: the arrays to allocate, its steps, and the slots that it is the last to need."""
        ends = [index + 1 for index, step in enumerate(self._steps) if not isinstance(step, KernelCall)]
        series: list[tuple[list[Buffer], range, list[Slot]]] = []
        free: list[Slot] = []
        for start, end in zip([0, *ends], [*ends, len(self._steps)], strict=True):
            steps = self._steps[start:end]
            touched = dict.fromkeys(buffer for step in steps for buffer in step.buffers() if buffer in self._objects)
            if len(series) == len(ends):
                touched |= dict.fromkeys(self._outputs)  # nothing writes an empty one
            new = [buffer for buffer in touched if buffer not in self._slots]
            for buffer in new:
                self._slots[buffer] = free.pop() if free else self._slot_count
                self._slot_count = max(self._slot_count, self._slots[buffer] + 1)
            last = steps[-1] if steps else None
            evaluated = last.outputs if isinstance(last, NodeCall | DelegateCall) else []
            allocated = [buffer for buffer in new if buffer not in evaluated]
            released = [self._slots[buffer] for buffer in touched if self._last_use[buffer] < end < len(self._steps)]
            free += released
            self._allocated |= dict.fromkeys(new if isinstance(last, DelegateCall) else allocated)
            series.append((allocated, range(start, end), released))
        return series

    def plan(
        self, examples: Sequence[Any], target: Target, weights: Weights, refusals: list[tuple[str, str, str]]
    ) -> Plan:
        # The fixed numbers follow the varying ones, so a first pass counts those.
        self._segments()
        self._word(self._arena_bytes), self._word(self._scratch_bytes)
        segments = self._segments()
        routines = {routine.name: routine for call in self._calls for routine in call.routine.with_callees()}
        runner_routines = runner.routines(target)
        return Plan(
            inputs=[
                Input(
                    x.dtype.name, list(x.shape), None if symbols.elements is None else [*map(present, symbols.elements)]
                )
                if isinstance(x, np.ndarray)
                else None
                for x, symbols in zip(examples, self._region.inputs, strict=True)
            ],
            binder=binder.source(self._region, list(self._varying)),
            varying=len(self._varying),
            fixed=[*map(binder.wrapped, self._fixed)],
            arena_bytes=self._word(self._arena_bytes),
            scratch_bytes=self._word(self._scratch_bytes),
            slots=self._slot_count,
            stored=self._stored,
            weights=weights.store(self._arrays),
            segments=segments,
            outputs=[self._slots[buffer] for buffer in self._outputs],
            fresh=[self._allocated.pop(buffer, False) is None for buffer in self._outputs],
            read_on_host=[slot for slot, buffer in enumerate(self._inputs) if buffer in self._read_on_host],
            refusals=refusals,
            has_rest=self._region.rest is not None,
            runner=[routine.name for routine in runner_routines],
            objects=[llvm.compile_object(r.source, target.machine) for r in (*runner_routines, *routines.values())],
        )

    def _segments(self) -> list[Segment]:
        segments = []
        for allocated, indices, released in self._series:
            allocations = [self._allocation(buffer) for buffer in allocated]
            steps = [self._steps[index] for index in indices]
            kernels = [self._kernel(step) for step in steps if isinstance(step, KernelCall)]
            last = steps[-1] if steps else None
            evaluation = self._evaluation(last, self._attributes[indices[-1]]) if isinstance(last, NodeCall) else None
            delegation = self._delegation(last, indices[-1]) if isinstance(last, DelegateCall) else None
            segments += [Segment(allocations, kernels, evaluation, delegation, released)] * bool(steps or allocations)
        return segments

    def _evaluation(self, call: NodeCall, attributes: dict[str, Any]) -> Evaluation:
        slots = self._slots
        inputs = [None if buffer is None else slots[buffer] for buffer in call.inputs]
        captures, outputs = [slots[b] for b in call.captures], [slots[b] for b in call.outputs]
        promised = [self._allocation(buffer) for buffer in call.outputs if buffer.dtype != STRING]
        return Evaluation(call.node.op, call.node.label, call.provider, attributes, inputs, captures, outputs, promised)

    def _delegation(self, call: DelegateCall, index: int) -> Delegation:
        slots = self._slots
        return Delegation(
            provider=call.provider,
            kernel=call.kernel,
            labels=call.labels,
            attributes=self._attributes[index],
            inputs=[slots[buffer] for buffer in call.inputs],
            outputs=[slots[buffer] for buffer in call.outputs],
            dims=self._words(call.dims),
            multiply_adds=self._word(call.multiply_adds),
            read_again=[slots[b] for b in call.buffers() if self._last_delegated.get((call.provider, b), 0) > index],
            read_on_host=[slots[buffer] for buffer in call.outputs if buffer in self._read_on_host],
            promised=[self._allocation(buffer) for buffer in call.outputs],
        )

    def _allocation(self, buffer: Buffer) -> Allocation:
        return Allocation(self._slots[buffer], buffer.dtype.name, self._words(buffer.shape or ()))

    def _kernel(self, call: KernelCall) -> Kernel:
        arguments = []
        for argument in call.arguments:
            arguments += self._location(argument) if isinstance(argument, Buffer) else [self._word(argument)]
        failures = [
            Failure(label, [(dtype.name, self._words(shape)) for dtype, shape in operands], cause)
            for label, operands, cause in call.failures
        ]
        tasks, multiply_adds = self._word(call.tasks), self._word(call.multiply_adds)
        return Kernel(call.routine.name, tasks, arguments, call.labels, failures, multiply_adds, self._word(call.work))

    def _location(self, buffer: Buffer) -> list[Word]:
        if buffer in self._offsets:
            return [int(Header.ARENA), self._word(self._offsets[buffer])]
        if buffer in self._weight_numbers:
            return [Header.SIZE + self._slot_count + self._weight_numbers[buffer], self._word(0)]
        return [Header.SIZE + self._slots[buffer], self._word(0)]

    def _words(self, dims: Sequence[Dim]) -> list[Word]:
        return [self._word(dim) for dim in dims]

    def _word(self, dim: Dim) -> Word:
        first = Header.SIZE + self._slot_count + len(self._arrays)
        dim = simplify(dim)
        if isinstance(dim, Expr):
            return first + self._varying.setdefault(dim, len(self._varying))
        return first + len(self._varying) + self._fixed.setdefault(dim, len(self._fixed))
