"""Updating a tensor in place. Updates that could meet at one element are applied by one task, in order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import Vector
from onnxjit.compiler.cpu import conversions
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, Odometer, vector_widths
from onnxjit.compiler.cpu.kernels.lines import GRANULE, along_lines, neighbours
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob, starts
from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.scalars import SCALARS
from onnxjit.compiler.loops.tensor import Tensor, index_of
from onnxjit.compiler.loops.terms import Group, is_static
from onnxjit.graph.dims import Dim, product
from onnxjit.providers.interface import Buffer


@dataclass(eq=False)
class Scatter(TiledJob):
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

    def scheduled(self, target: Target, threads: Dim) -> Self:
        (updates, targets, shifts), ordered = along_lines([self.updates, self.targets, self.shifts], self.ordered)
        last, width = updates.rank - 1, updates.shape[-1]
        is_contiguous = last not in shifts.term.axes and is_static(index_of(targets).strides[last], 1)
        widths = vector_widths(width, target.lanes, 4 * target.lanes) if is_contiguous else [1]
        work = product(updates.shape[ordered.start : last]) * terms.cost(Group((shifts.term, updates.term)))
        schedule = Schedule.in_pieces([*updates.shape[: ordered.start], width], work, GRANULE, widths)
        return replace(self, targets=targets, shifts=shifts, updates=updates, ordered=ordered, schedule=schedule)

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        origin, shift, update = index_of(self.targets), self.shifts.term, self.updates.term
        first, last = self.ordered.start, self.ordered.stop
        ordered, (start, lines) = self.updates.shape[first:last], neighbours(self.schedule, ranges[-1])
        odometer = Odometer(k, [*map(k.argument, ordered)], 0)
        for _ in k.range(k.argument(product(ordered))):
            coordinates = starts(ranges[:-1]) | dict(enumerate(odometer.next(), first))
            row = Evaluator(k).at(coordinates).hoist(shift).hoist(update)
            for column, lanes in k.strips(start, start + lines, self.schedule.widths):
                head = row.at({last: column})
                target = k.buffer(buffer_of(self.targets)) + (head.value(origin) + head.value(shift))
                self._update(target, row.at({last: column}, lanes).value(update).splat(lanes))

    def _update(self, target: Pointer, update: Vector) -> None:
        if self.combine is not None:
            combine = SCALARS[self.combine].code
            update = combine(target.load(0, update.lanes), update)
        narrow = conversions.NARROW.get(self.targets.dtype.name)
        target[0] = narrow(update) if narrow else update
