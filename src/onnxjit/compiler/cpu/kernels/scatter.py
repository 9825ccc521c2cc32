"""Updating a tensor in place. Updates that could meet at one element are applied by one task, in order."""

from dataclasses import dataclass

from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.vectors import Vector
from onnxjit.compiler.cpu import conversions
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, Odometer, vector_widths
from onnxjit.compiler.cpu.kernels.lines import Lines, along_lines
from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.jobs import Job, buffer_of
from onnxjit.compiler.loops.scalars import SCALARS
from onnxjit.compiler.loops.tensor import Tensor, index_of
from onnxjit.compiler.loops.terms import Group, is_static
from onnxjit.graph.dims import Dim, product
from onnxjit.providers.interface import Buffer


@dataclass(eq=False)
class Scatter(Job):
    """Each update goes to its element of `targets`, moved on by its element of `shifts`."""

    targets: Tensor  # memory that earlier jobs have filled
    shifts: Tensor  # checked, so that they stay inside it
    updates: Tensor
    ordered: range  # the axes along which two updates may have one target
    combine: str | None  # None replaces

    def inputs(self) -> list[Tensor]:
        return [self.targets, self.shifts, self.updates]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.targets)]

    def emit(self, k: CpuKernel) -> Dim:
        joint = self.updates.with_term(Group((index_of(self.targets), self.shifts.term, self.updates.term)))
        joint, first = along_lines(joint, range(self.ordered.start), self.ordered, range(self.ordered.stop, joint.rank))
        (origin, shift, update), last = joint.term.operands, joint.rank - 1
        assert isinstance(origin, terms.Index)
        ordered, width = joint.shape[first:last], joint.shape[last]
        is_contiguous = last not in shift.axes and is_static(origin.strides[last], 1)
        widths = vector_widths(width, k.target.lanes, 4 * k.target.lanes) if is_contiguous else [1]

        result, count = k.buffer(buffer_of(self.targets)), product(ordered)
        lines = Lines(k, joint.shape[:first], width, count * terms.cost(joint.term))
        for coordinates, start, stop in lines.of_task():
            odometer = Odometer(k, [*map(k.argument, ordered)], 0)
            for _ in k.range(k.argument(count)):
                row = Evaluator(k).at(coordinates | dict(enumerate(odometer.next(), first))).hoist(joint.term)
                for column, lanes in k.strips(start, stop, widths):
                    head = row.at({last: column})
                    target = result + (head.value(origin) + head.value(shift))
                    self._update(target, row.at({last: column}, lanes).value(update).splat(lanes))
        return lines.tasks

    def _update(self, target: Pointer, update: Vector) -> None:
        if self.combine is not None:
            combine = SCALARS[self.combine].code
            update = combine(target.load(0, update.lanes), update)
        narrow = conversions.NARROW.get(self.targets.dtype.name)
        target[0] = narrow(update) if narrow else update
