"""Python's side of generated code: it starts a run, and does what the run asks for until that is done.

A workspace holds what one run in flight needs, and is reused by later runs, unless one ends in an exception.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit import limits
from onnxjit.codegen import OUT_OF_BOUNDS
from onnxjit.engine.evaluator import Evaluator, reason_for
from onnxjit.engine.frames import FrameHandle, Root, SiteHandle
from onnxjit.engine.heap import PINNED, Heap, Loan, copy_of, free_spares
from onnxjit.engine.offers import Offers
from onnxjit.engine.program import MAX_VARIANTS, Arguments, Program, Variant
from onnxjit.engine.store import NotCompiled
from onnxjit.errors import Error, Fail, NodeFailure
from onnxjit.graph import dtypes, ir
from onnxjit.graph.ir import Declared
from onnxjit.providers.registry import CPU
from onnxjit.runtime import layout
from onnxjit.runtime.layout import KEPT_BLOCK_BYTES, Descriptor, Run, Status
from onnxjit.runtime.memory import DATA_POINTER, WORDS, address_of
from onnxjit.runtime.plan import Call, Check, Detail, KernelLaunch, Plan, ProgramReference, Result, Type
from onnxjit.settings import Control, StepEvent

_MAX_RUNS_MISSED = 64
# Plain names, since these are on the path of every run.
_DONE, _DATA, _HAS_LARGE_ARENA = int(Status.DONE), int(Descriptor.DATA), int(Run.HAS_LARGE_ARENA)
_NEEDS_PYTHON, _FRAME, _RETURNED = int(Status.NEEDS_PYTHON), int(Run.FRAME), int(Run.RETURNED)
_NEXT_STEP, _SPARES, _BOARDS_USED = int(layout.Frame.NEXT_STEP), int(Run.SPARES), int(layout.Pool.BOARDS_USED)
_ndarray, _asarray, _STRING = np.ndarray, np.asarray, dtypes.STRING


class Workspace:
    is_cpu_only = True

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.heap = Heap()
        self._roots: dict[Program, Root] = {}
        self._root: Root | None = None
        self._frames: dict[int, FrameHandle] = {}
        # For the subgraphs that Python drives, which run while this workspace's run is in flight.
        self._inner: Workspace | None = None
        self._runs_missed = 0
        self._overlapping = 1  # how many runs at once the pool has been grown for
        # Whether it holds more plans than a program keeps, and so should make way for a new one.
        self.is_crowded = False
        # The positions of the outputs of the next run that may stay on a device.
        self.kept: Collection[int] = ()
        self._offers: Offers | None = None
        self._refused: object = None  # what `output_types` last failed for, so that it is not compiled again

    def run(self, program: Program, inputs: Sequence[Any], control: Control, offers: Offers | None = None) -> list[Any]:
        """Outputs that share no memory with anything, but for those that were written to the buffers on offer."""
        heap, root = self.heap, self.begin(program, inputs, offers)
        if control.terminate:
            raise terminated()
        if heap.spares:
            heap.offer_spares()
        heap.output_bytes = 0
        if offers is not None or control.observe:
            outputs = self._run_attended(root, control, offers)
        else:
            outputs = self._run_plainly(root, control)

        for descriptor in root.inputs:
            heap.objects[descriptor] = None
        if heap.run[_RETURNED]:
            heap.take_back()
        if heap.run[_SPARES]:
            free_spares(heap.run)
        if heap.run[_HAS_LARGE_ARENA]:
            heap.shrink_arenas()
        self._runs_missed = 0
        return outputs

    def _run_plainly(self, root: Root, control: Control) -> list[Any]:
        heap, entry = self.heap, root.entry
        assert entry is not None
        while (status := entry(heap.pointer)) != _DONE:
            if status == _NEEDS_PYTHON and self.is_cpu_only:
                frame = self._frames[heap.run[_FRAME]]
                evaluator = frame.variant.evaluators[frame.words[_NEXT_STEP] - 1]
                # A frame that was called may run many times, and its results go to its caller.
                if evaluator.ending and not frame.depth:
                    return self._end(frame, evaluator)
                if evaluator.is_simple and not frame.depth:
                    self._evaluate_once(frame, evaluator)
                else:
                    self._evaluate(frame, evaluator, control)
                if control.terminate:
                    raise terminated()
            else:
                self._serve(status, control)
        return self._outputs(root)

    def _run_attended(self, root: Root, control: Control, offers: Offers | None) -> list[Any]:
        if offers is not None:
            self._offers = offers
            offers.make(self.heap, root)
        assert root.entry is not None
        if control.observe:
            self._watch(root.entry, control)
        else:
            while (status := root.entry(self.heap.pointer)) != _DONE:
                self._serve(status, control)
        self._offers = None
        return self._outputs(root) if offers is None else offers.withdraw(self.heap, root.results.tolist())

    def latest_plans(self) -> Iterator[Plan]:
        """The plan that last accepted a call, and so on for the programs that it leads to."""
        sites = [self._root.site] if self._root else []
        while sites:
            site = sites.pop()
            if frame := site.latest:
                yield frame.variant.plan
                sites += (frame.sites[word] for word in sorted(frame.sites, reverse=True))

    def sits_idle(self) -> bool:
        """Note a run that did without this workspace, and say whether there have been many in a row."""
        self._runs_missed += 1
        return self._runs_missed > _MAX_RUNS_MISSED

    # Inputs and outputs

    def begin(self, program: Program, inputs: Sequence[Any], offers: Offers | None = None) -> Root:
        """Describe the inputs. The first time, this also finds a plan, which brings the entry point."""
        root = self._root
        if root is None or root.program is not program:
            root = self._switch_to(program, len(inputs))
        objects, types = self.heap.objects, root.types
        changed = enumerate(root.inputs) if offers is None else offers.changed_inputs(self.heap, root, inputs)
        root.mark = None
        for position, descriptor in changed:
            x = inputs[position]
            if type(x) is _ndarray and types[position] == (x.dtype, x.shape):
                objects[descriptor] = x = _asarray(x, None, "C")
                WORDS[(descriptor >> 3) + _DATA] = WORDS[(id(x) >> 3) + DATA_POINTER]
            else:
                self._put(descriptor, x)
                x = objects[descriptor]
                types[position] = (x.dtype, x.shape) if type(x) is _ndarray else None
        if root.entry is None:
            executable = self._link(root.site, program, address_of(root.arguments), root.inputs).executable
            root.entry, root.results = executable.entry, np.zeros(len(executable.plan.output_types), np.int64)
            self.heap.run[Run.POOL], self.heap.run[Run.RESULTS] = executable.pool.address, address_of(root.results)
            self._pool = executable.pool
        if self._pool.size < self._threads or self._pool.words[_BOARDS_USED] > self._overlapping:
            self._overlapping = self._pool.grow(self._threads)
        return root

    def _switch_to(self, program: Program, inputs: int) -> Root:
        if program not in self._roots:
            self._roots[program] = Root(self.heap, program, inputs)
        root, run = self._roots[program], self.heap.run
        run[Run.SITE], run[Run.ARGUMENTS] = root.site_address, address_of(root.arguments)
        run[Run.RESULTS] = address_of(root.results)
        self._root = root
        return root

    def _put(self, descriptor: int, value: Any) -> None:
        self.heap.put(descriptor, value)

    def _outputs(self, root: Root) -> list[Any]:
        return [*map(self.heap.take, root.results.tolist())]

    # What a run asks for

    def _watch(self, entry: Callable[[Any], int], control: Control) -> None:
        """Run, reporting each kernel. The little that generated code does between two counts towards the second."""
        assert control.observe is not None
        self.heap.run[Run.IS_WATCHED] = True
        start = time.perf_counter()
        while (status := entry(self.heap.pointer)) != Status.DONE:
            if status == Status.STEPPED:
                seconds, frame = time.perf_counter() - start, self._frames[self.heap.run[Run.FRAME]]
                kernel = frame.last_detail
                assert isinstance(kernel, KernelLaunch)
                multiply_adds = frame.words[kernel.multiply_adds]
                control.observe(StepEvent(kernel.name, CPU, kernel.labels, start, seconds, multiply_adds))
            self._serve(status, control)
            if status != Status.PAUSED:
                start = time.perf_counter()
        self.heap.run[Run.IS_WATCHED] = False

    def _serve(self, status: int, control: Control) -> None:
        heap = self.heap
        heap.take_back()
        if status == Status.NO_MEMORY:
            raise MemoryError(f"{heap.run[Run.WANTED_BYTES]:,} bytes cannot be allocated")
        if frame := self._frames.get(heap.run[Run.FRAME]):
            detail = frame.last_detail
            if status == Status.NEEDS_PYTHON:
                self._do(frame, detail, control)
            elif status == Status.MISSED:
                self._resolve(frame, detail)
            elif status == Status.FAILED:
                raise NodeFailure(self._explain(frame, detail))
        else:  # no frame is running, so it is the root's call that found no plan
            assert self._root is not None
            self._link(self._root.site, self._root.program, address_of(self._root.arguments), self._root.inputs)
        if control.terminate:
            raise terminated()

    def _resolve(self, frame: FrameHandle, call: Detail) -> None:
        """Give a call that found no plan one, and have it tried again."""
        assert isinstance(call, Call)
        if call.site not in frame.sites:
            words = frame.words[call.site : call.site + layout.Site.SIZE]
            frame.sites[call.site] = SiteHandle(words, frame.depth if call.is_tail else frame.depth + 1)
        program, other = self._callee(frame, call), call.other_branch
        companion = frame.variant.program(other) if other is not None and call.has_companion else None
        descriptors = frame.words[call.arguments.start : call.arguments.stop].tolist()
        self._link(frame.sites[call.site], program, frame.address + 8 * call.arguments.start, descriptors, companion)
        frame.repeat_last_step()

    def _callee(self, frame: FrameHandle, call: Call) -> Program:
        return frame.variant.program(call.program, is_rest=call.is_tail)

    def _link(
        self,
        site: SiteHandle,
        program: Program,
        address: int,
        descriptors: Sequence[int],
        companion: Program | None = None,
    ) -> Variant:
        variant = program.select(self._arguments(address, descriptors), companion)
        frame = FrameHandle(variant, self.heap, self._threads, site.depth)
        self._frames[frame.address] = frame
        site.add(frame)
        self.is_crowded |= len(site.frames) > MAX_VARIANTS
        return variant

    def _arguments(self, address: int, descriptors: Sequence[int]) -> Arguments:
        fixed_axes = [WORDS[(descriptor >> 3) + Descriptor.FIXED_AXES] for descriptor in descriptors]
        unrounded = [WORDS[(descriptor >> 3) + Descriptor.TYPE] > layout.UNROUNDED for descriptor in descriptors]
        return Arguments(address, [*map(self._example, descriptors)], fixed_axes, unrounded)

    def _example(self, descriptor: int) -> Any:
        return self.heap.view(descriptor)

    def _explain(self, frame: FrameHandle, detail: Detail) -> str:
        if isinstance(detail, Check):
            return ir.failure(
                detail.label, [self._example(frame.words[slot]) for slot in detail.operands], detail.cause
            )
        assert isinstance(detail, KernelLaunch)
        number = frame.words[layout.Frame.FAILURE]
        if number == OUT_OF_BOUNDS:
            raise SystemError(f"the kernel {detail.name} for {', '.join(detail.labels)} reached outside a buffer")
        label, operands, cause = detail.failures[number - 1]
        types = (f"{operand.dtype}[{','.join(map(str, frame.shape(operand)))}]" for operand in operands)
        return f"{label} cannot run on ({', '.join(types)}): {cause.format(frame.words[layout.Frame.CULPRIT])}"

    def _do(self, frame: FrameHandle, step: Detail, control: Control) -> None:
        self._evaluate(frame, frame.variant.evaluators[frame.last_step], control)

    def _evaluate(self, frame: FrameHandle, evaluator: Evaluator, control: Control) -> None:
        step, words = evaluator.step, frame.words
        if self.heap.run[_RETURNED]:
            self.heap.take_back()
        values = [self._value(words[slot]) for slot in step.inputs]
        if evaluator.subgraphs:
            self._drive(frame, evaluator, values, control)
        elif control.observe:
            evaluator.watch(values, control.observe)
        else:
            evaluator.run(values)
        for result, position in evaluator.results:
            value = values[position]
            if result.type:
                _check(frame, evaluator, position, value, result.type)
            if step.replaces:
                self.heap.release(words[result.slot])
            self._store(frame, result, value)

    def _evaluate_once(self, frame: FrameHandle, evaluator: Evaluator) -> None:
        """Do a simple step that a run comes to only once, so that its small results can keep their descriptors."""
        heap, words, values = self.heap, frame.words, []
        if heap.run[_RETURNED]:
            heap.take_back()
        for slot in evaluator.inputs:
            values.append(heap.share(words[slot]))
        evaluator.run(values)
        for result, position in evaluator.results:
            value, slot = values[position], result.slot
            if type(value) is _ndarray and value.nbytes <= KEPT_BLOCK_BYTES and value.dtype is not _STRING:
                loan = frame.loans.get(slot) or frame.loans.setdefault(slot, Loan(heap.new(PINNED)))
                heap.lend_again(loan, _asarray(value, None, "C"))
                words[slot] = loan.descriptor
            else:
                self._store(frame, result, value)

    def _end(self, frame: FrameHandle, evaluator: Evaluator) -> list[Any]:
        """Do the last step of a run. Its results need no descriptors, and its operands no copies."""
        heap, words, values = self.heap, frame.words, []
        for slot, is_output in evaluator.last_reads:
            values.append(heap.view(words[slot]) if is_output else heap.spend(words[slot]))
        evaluator.run(values)
        outputs = []
        for slot, position in evaluator.ending:
            if position is None:
                outputs.append(heap.take(words[slot]))
            else:
                outputs.append(values[position] if position in evaluator.fresh else copy_of(values[position]))
        heap.run[_FRAME] = 0
        return outputs

    def _drive(self, frame: FrameHandle, evaluator: Evaluator, values: list[Any], control: Control) -> None:
        """Run an operation that has subgraphs. They report their own steps, so their time is not its own."""
        bodies, operands, start = self._bodies(frame, evaluator, control), len(values), time.perf_counter()
        evaluator.run_with(values, bodies)
        if control.observe:
            seconds = time.perf_counter() - start - sum(body.seconds for body in bodies.values())
            (operation,) = evaluator.step.operations
            reason = reason_for(operation, values[:operands], values[operands:])
            control.observe(StepEvent("numpy", evaluator.step.provider, [operation.label], start, seconds, 0, reason))

    def _bodies(self, frame: FrameHandle, evaluator: Evaluator, control: Control) -> dict[str, _Body]:
        if self._inner is None or self._inner.is_crowded:
            self._inner = self._another()
        captured = [self._value(frame.words[slot]) for slot in evaluator.step.captures]
        return {
            name: _Body(self._inner, frame.variant.program(subgraph.program), captured, control, subgraph)
            for name, subgraph in evaluator.subgraphs.items()
        }

    def _another(self) -> Workspace:
        return type(self)(self._threads)

    def _value(self, descriptor: int) -> Any:
        if self._offers:
            self._offers.spare(descriptor)  # NumPy may keep a view of it
        return self.heap.share(descriptor)

    def _store(self, frame: FrameHandle, result: Result, value: Any) -> int:
        descriptor = frame.words[result.slot] = self.heap.new()
        self._put(descriptor, value)
        if result.address is not None:
            frame.words[result.address] = WORDS[(descriptor >> 3) + _DATA]
        return descriptor

    def output_types(self, program: Program, inputs: Sequence[Any]) -> list[Declared | None] | None:
        """What a program would give, as far as its first region tells. None if it cannot take these inputs."""
        kinds = program, *map(_deciding_shapes, inputs)
        if kinds == self._refused:
            return None
        try:
            root = self.begin(program, inputs)
            arguments = self._arguments(address_of(root.arguments), root.inputs)
            executable = program.select(arguments).executable
        except NotCompiled:
            raise  # it may well take them
        except Error:
            self._refused = kinds
            return None
        words = executable.binder(arguments.address)
        assert words is not None
        types = executable.plan.output_types
        return [Declared(dtypes.from_name(x.dtype), tuple(words[x.shape].tolist())) if x else None for x in types]


@dataclass
class _Body:
    """A subgraph as an evaluation sees it."""

    workspace: Workspace
    program: Program
    captured: list[Any]
    control: Control
    subgraph: ProgramReference
    offers: Offers | None = None
    seconds: float = 0  # that its runs have taken

    @property
    def declared_inputs(self) -> list[tuple[str, Declared]]:
        own = self.subgraph.declared_inputs[: len(self.subgraph.declared_inputs) - len(self.captured)]
        return [(name, _declared(dtype, shape)) for name, dtype, shape in own]

    @property
    def declared_outputs(self) -> list[Declared]:
        return [_declared(dtype, shape) for dtype, shape in self.subgraph.declared_outputs]

    def output_types(self, *inputs: Any) -> list[Declared | None]:
        types = self.workspace.output_types(self.program, [*inputs, *self.captured])
        return types or [None] * len(self.subgraph.declared_outputs)

    def offer(self, buffers: Mapping[int, Any]) -> None:
        self.offers = Offers(len(self.subgraph.declared_outputs), buffers)

    def __call__(self, *inputs: Any) -> list[Any]:
        start = time.perf_counter()
        outputs = self.workspace.run(self.program, [*inputs, *self.captured], self.control, self.offers)
        self.seconds += time.perf_counter() - start
        return outputs


def _declared(dtype: str | None, shape: Sequence[int | None] | None) -> Declared:
    return Declared(None if dtype is None else dtypes.from_name(dtype), None if shape is None else tuple(shape))


def _deciding_shapes(value: Any) -> object:
    """What specialisation may read of an input: its type, and its elements if they could be a shape or pads."""
    if not isinstance(value, _ndarray):
        return None
    may_be_read = value.dtype.kind in "iub" and value.size <= limits.MAX_SYMBOLIC_ELEMENTS
    return value.dtype, value.shape, value.tobytes() if may_be_read else None


def _check(frame: FrameHandle, evaluator: Evaluator, position: int, value: Any, planned: Type) -> None:
    """Kernels read a result on trust."""
    shape = frame.shape(planned)
    if type(value) is not _ndarray or value.shape != shape or value.dtype != dtypes.from_name(planned.dtype):
        label = evaluator.makers[position].label
        raise SystemError(f"{label} gave {ir.describe(value)} where {planned.dtype}{list(shape)} was planned")


def terminated() -> Fail:
    return Fail("the run was stopped because its terminate flag was set")
