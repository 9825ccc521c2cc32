"""From a region's steps to a plan.

A buffer that only kernels touch lies in the arena, or is a weight. Any other has a slot and a descriptor: the region's
inputs and outputs, and what Python, another provider or another program reads or writes.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from onnxjit.codegen.batch import Batch
from onnxjit.codegen.targets import Target
from onnxjit.compiler.plan import arena, pool, steps
from onnxjit.compiler.plan.binder import binder
from onnxjit.compiler.plan.control import CONTROL
from onnxjit.compiler.plan.delegation import Delegations
from onnxjit.compiler.plan.evaluations import PythonCall, gathered, module_of
from onnxjit.compiler.plan.frame import FrameLayout
from onnxjit.compiler.plan.steps import Transfer
from onnxjit.compiler.plan.writer import StepWriter
from onnxjit.graph import dtypes
from onnxjit.graph.dims import maximum, round_up, simplify
from onnxjit.graph.dtypes import STRING, Array
from onnxjit.graph.excerpts import Numbering
from onnxjit.graph.ir import Graph
from onnxjit.graph.specialise import Region
from onnxjit.providers.interface import Buffer, DelegateCall, KernelCall, Step
from onnxjit.runtime.layout import ALIGNMENT, UNROUNDED, Frame, Site
from onnxjit.runtime.plan import (
    Call,
    Destination,
    Download,
    Evaluation,
    KernelFailure,
    KernelLaunch,
    Operation,
    Plan,
    Result,
    Slot,
    Word,
)
from onnxjit.runtime.weights import Weights


class Planner:
    def __init__(
        self,
        region: Region,
        inputs: Sequence[Buffer],
        lowered: Sequence[Step],
        outputs: Sequence[Buffer],
        target: Target,
        weights: Weights,
    ) -> None:
        self._region, self._inputs, self._outputs, self._weights = region, inputs, outputs, weights
        calls = self._calls = gathered(lowered, inputs, outputs, CONTROL)
        # Bounds checks are for kernels.
        self.frame, self.writer = FrameLayout(len(inputs), weights), StepWriter(replace(target, checked=False))
        self._last_use: dict[Any, int] = {
            buffer: index for index, call in enumerate(calls) for buffer in call.buffers()
        }
        self._last_use |= dict.fromkeys(outputs, len(calls))
        self._index = 0  # of the call that is being planned
        self._destinations = _destinations(region, outputs)

        kernels = [call for call in calls if isinstance(call, KernelCall)]
        self._delegations = Delegations(calls, outputs if region.rest else ())
        self._read_by_kernels = {buffer for call in kernels for buffer in call.buffers()}

        described = {
            *inputs,
            *outputs,
            *(b for call in calls if not isinstance(call, KernelCall) for b in call.buffers()),
        }
        in_arena = [[b for b in call.buffers() if b not in described and not b.is_constant] for call in calls]
        self._offsets, arena_bytes = arena.place(in_arena, self._last_use)
        self.frame.assign(Frame.ARENA_BYTES, arena_bytes)
        scratch_bytes = [0, *(round_up(call.scratch_bytes, ALIGNMENT) for call in kernels)]
        self.frame.assign(Frame.SCRATCH_BYTES, functools.reduce(maximum, scratch_bytes))

        self._slots: dict[Buffer | None, Slot] = {buffer: Frame.SIZE + n for n, buffer in enumerate(inputs)}
        self._addresses: dict[Buffer, Word] = {}
        # The buffers whose slots hold a reference, which must be released or passed on.
        self._held: set[Buffer | None] = set(inputs)

    def plan(
        self,
        numbering: Callable[[], Numbering],
        refusals: list[tuple[str, str, str]],
        batch: Batch,
        *,
        has_devices: bool,
    ) -> Plan:
        """`numbering` is of the graph that the region was taken from. Only a plan that leads to others asks for it."""
        frame, writer, region = self.frame, self.writer, self._region
        read = {n: self._address(buffer) for n, buffer in enumerate(self._inputs) if buffer in self._read_by_kernels}
        if has_devices and read:
            writer.add(steps.python, detail=Download([(Frame.SIZE + n, address) for n, address in read.items()]))
        self._release(buffer for buffer in self._inputs if buffer not in self._last_use)
        for index, call in enumerate(self._calls):
            self._index = index
            self._add(call)
            self._release(buffer for buffer in call.buffers() if self._last_use[buffer] == self._index)
        self._index = len(self._calls)
        self._finish()

        output_types = [result and frame.type(*result) for result in region.output_types]
        unrounded = [buffer.stands_for is not None for buffer in self._inputs]
        bind = binder(writer.target, region, unrounded, frame.varying, read, frame.new)
        batch.start(bind)
        writer.need(bind)
        entry, worker = writer.need(steps.entry(writer.target)), writer.need(pool.worker(writer.target))
        return Plan(
            words=frame.words,
            weights=self._weights.locate(frame.weight_keys),
            addresses=[(word, key) for key, word in frame.addresses.items()],
            constants=frame.constants,
            steps=writer.steps,
            output_types=output_types,
            programs=[numbering().excerpt(program) for program in writer.programs],
            refusals=refusals,
            binder=bind.name,
            entry=entry,
            worker=worker,
            code=batch.objects(writer.routines.values()),
        )

    def _add(self, call: Step | PythonCall) -> None:
        if isinstance(call, KernelCall):
            self._launch(call)
        elif isinstance(call, DelegateCall):
            self.writer.add(steps.python, detail=self._delegations.step(self, call, self._index))
        elif isinstance(call, PythonCall):
            self.writer.add(steps.python, detail=self._evaluation(call))
        else:
            CONTROL[call.node.op](self, call)

    def _finish(self) -> None:
        results = self.hand_over(self._outputs)
        if self._region.rest is None:
            self.writer.add(steps.finish, results.start, len(results))
        else:
            rest, site = self.writer.program(self._region.rest), self.frame.area(Site.SIZE).start
            self.writer.add(steps.tail_call, site, results.start, detail=Call(rest, site, results, is_tail=True))

    # Slots

    def slot(self, buffer: Buffer | None) -> Slot:
        """None stands for a value that is absent. A buffer that nothing has written is empty, and is allocated now."""
        if buffer not in self._slots:
            if buffer is None or buffer.contents is not None:
                self._slots[buffer] = self.frame.constant(buffer.contents if buffer else None)
            else:
                self._allocate(buffer)
        return self._slots[buffer]

    @staticmethod
    def constant(contents: Array) -> Buffer:
        return Buffer(contents.dtype, contents.size, contents, contents.shape)

    def output_of(self, buffer: Buffer) -> int:
        """Which of the program's outputs a buffer is, or `Destination.NONE`."""
        return self._destinations.get(buffer, Destination.NONE)

    def receive(self, buffers: Sequence[Buffer]) -> range:
        """A row of new slots for the results of a step."""
        slots = self.frame.area(len(buffers))
        self.receive_in(slots, buffers)
        return slots

    def receive_in(self, slots: Sequence[Slot], buffers: Sequence[Buffer]) -> None:
        self._slots.update(zip(buffers, slots, strict=True))
        self._held.update(buffers)

    def hand_over(
        self, buffers: Sequence[Buffer | None], area: range | None = None, keeping: Collection[Buffer | None] = ()
    ) -> range:
        """Put references in a row of slots. A buffer that is not needed again gives up its own."""
        area = self.frame.area(len(buffers)) if area is None else area
        transfers = []
        for buffer, source, target in zip(buffers, [*map(self.slot, buffers)], area, strict=True):
            gives_up = buffer in self._held and buffer not in keeping and self._last_use[buffer] == self._index
            transfers.append((Transfer.MOVE if gives_up else Transfer.SHARE, source, target))
            if gives_up:
                self._held.remove(buffer)
        self.writer.transfer(transfers)
        return area

    def _release(self, buffers: Iterable[Buffer]) -> None:
        held = [buffer for buffer in dict.fromkeys(buffers) if buffer in self._held]
        self._held.difference_update(held)
        self.writer.release(self._slots[buffer] for buffer in held)

    def _address(self, buffer: Buffer) -> Word:
        if buffer not in self._addresses:
            self._addresses[buffer] = self.frame.new()
        return self._addresses[buffer]

    def _allocate(self, buffer: Buffer, donor: Slot = 0) -> None:
        assert buffer.shape is not None
        (slot,), number = self.receive([buffer]), self.frame.number
        fixed_axes = sum(1 << axis for axis, size in enumerate(buffer.shape) if isinstance(simplify(size), int))
        operands = steps.Allocate(
            slot=slot,
            address=self._address(buffer),
            element_type=_type_code(buffer),
            item_bytes=buffer.dtype.itemsize,
            fixed_axes=number(fixed_axes),
            byte_count=number(buffer.size * buffer.dtype.itemsize),
            output=self.output_of(buffer),
            donor=donor,
            rank=len(buffer.shape),
        )
        self.writer.add(steps.allocate, *operands, *map(number, buffer.shape))

    # Calls

    def _launch(self, call: KernelCall) -> None:
        new = [b for b in call.buffers() if b not in self._offsets and not b.is_constant and b not in self._slots]
        source, result = call.copies or call.overwrites or (None, None)
        may_donate = source in self._held and self._last_use[source] == self._index
        may_skip = may_donate and call.copies and new == [result]
        for buffer in new:
            self._allocate(buffer, self._slots[source] if may_donate and buffer is result else 0)
        if may_skip:
            self.writer.add(steps.skip_if_equal, *map(self._address, call.copies or ()))

        number, arguments = self.frame.number, []
        for argument in call.arguments:
            arguments += self._location(argument) if isinstance(argument, Buffer) else [number(argument)]
        failures = [
            KernelFailure(label, [self.frame.type(*operand) for operand in operands], cause)
            for label, operands, cause in call.failures
        ]
        kernel = KernelLaunch(self.writer.need(call.routine), call.labels, failures, number(call.multiply_adds))
        self.writer.add(pool.launch, number(call.tasks), number(call.work), *arguments, detail=kernel)
        if may_skip:
            # The skip lands here. A release that follows must be a step of its own, and run either way.
            self.writer.target_here()

    def _location(self, buffer: Buffer) -> list[Word]:
        """The words that hold an address, and an offset from it."""
        if buffer in self._offsets:
            return [Frame.ARENA, self.frame.number(self._offsets[buffer])]
        weight = buffer.key or buffer.contents
        if weight is not None and buffer not in self._addresses:
            self._addresses[buffer] = self.frame.address(weight)
        return [self._address(buffer), self.frame.number(0)]

    def results(self, buffers: Sequence[Buffer]) -> list[Result]:
        return [
            Result(
                slot,
                None if buffer.dtype == STRING else self.frame.type(buffer.dtype, buffer.shape or ()),
                self._address(buffer) if buffer in self._read_by_kernels else None,
            )
            for buffer, slot in zip(buffers, self.receive(buffers), strict=True)
        ]

    def _evaluation(self, step: PythonCall) -> Evaluation:
        values = [*step.inputs, *(buffer for call in step.calls for buffer in call.outputs)]
        positions = {buffer: position for position, buffer in enumerate(values)}
        last_readers = {buffer: call for call in step.calls for buffer in (*call.inputs, *call.outputs)}
        temporaries = set(values[len(step.inputs) :]).difference(step.outputs)
        operations = []
        for call in step.calls:
            node, touched = call.node, dict.fromkeys((*call.inputs, *call.outputs))
            attributes = {name: self._attribute(value) for name, value in node.attributes.items()}
            operands = [positions[buffer] for buffer in call.inputs]
            spent = [positions[buffer] for buffer in touched if buffer in temporaries and last_readers[buffer] is call]
            described = node.op, module_of(node.op), node.label, call.reason
            operations.append(Operation(*described, attributes, operands, len(call.outputs), spent))

        inputs, captures = [*map(self.slot, step.inputs)], [*map(self.slot, step.calls[0].captures)]
        results, produced_at = self.results(step.outputs), [positions[buffer] for buffer in step.outputs]
        return Evaluation(
            operations, step.calls[0].provider, inputs, captures, results, produced_at, ending=self._ending(step)
        )

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Graph):
            return self.writer.subgraph(self.writer.program(value))
        return self.frame.plain(value)

    def _ending(self, step: PythonCall) -> list[Slot] | None:
        """The outputs' slots, if Python can return them after this step, without going back to generated code."""
        is_last = step is self._calls[-1] and self._region.rest is None and not step.calls[0].node.subgraphs()
        are_distinct = len(set(self._outputs)) == len(self._outputs)
        are_written = all(buffer in self._slots for buffer in self._outputs)
        return [*map(self.slot, self._outputs)] if is_last and are_distinct and are_written else None


def _destinations(region: Region, outputs: Sequence[Buffer]) -> dict[Buffer, int]:
    """The position among the whole program's outputs of those of the region's that are there."""
    if region.rest is None:
        return {buffer: position for position, buffer in enumerate(outputs)}
    positions = {value: position for position, value in enumerate(region.rest.outputs)}
    pairs = zip(outputs, region.rest.inputs, strict=True)
    return {buffer: positions[value] for buffer, value in pairs if value in positions}


def _type_code(buffer: Buffer) -> int:
    if buffer.stands_for is None:
        return dtypes.element(buffer.dtype).code
    return dtypes.element(buffer.stands_for).code + UNROUNDED
