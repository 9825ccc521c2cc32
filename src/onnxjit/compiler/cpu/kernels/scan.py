"""Running sums and products. Each line is combined in order, and neighbouring lines share a vector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.targets import Target
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, vector_widths
from onnxjit.compiler.cpu.kernels.lines import GRANULE, along_lines, neighbours
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob, starts
from onnxjit.compiler.loops import scalars, terms
from onnxjit.compiler.loops.jobs import EpilogueJob
from onnxjit.compiler.loops.scalars import SCALARS
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Group
from onnxjit.graph.dims import Dim


@dataclass(eq=False)
class Scan(EpilogueJob, TiledJob):
    """The accumulator is the running total of `source`. Their axes are in the order of memory."""

    source: Tensor
    axis: int
    combine: str
    exclusive: bool
    reverse: bool

    def inputs(self) -> list[Tensor]:
        return [self.body, self.source]

    def vector_axis(self) -> int | None:
        return max(self.body.long_axes, default=None)

    def scheduled(self, target: Target, threads: Dim) -> Self:
        (body, source), (axis,) = along_lines([self.body, self.source], range(self.axis, self.axis + 1))
        *outer, length, width = body.shape
        work = length * terms.cost(Group((body.term, source.term)))
        widths = vector_widths(width, target.lanes, 4 * target.lanes)
        schedule = Schedule.in_pieces([*outer, width], work, GRANULE, widths)
        return replace(self, body=body, source=source, axis=axis, schedule=schedule)

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        body, source, axis, widths = self.body.term, self.source.term, self.axis, self.schedule.widths
        combine, neutral = SCALARS[self.combine].code, scalars.neutral(self.combine, source.dtype)
        (start, lines), steps = neighbours(self.schedule, ranges[-1]), k.argument(self.body.shape[axis])
        # A lone total ends up in a register.
        totals = k.stack(source.dtype, 1 if terms.is_static(self.body.shape[-1], 1) else GRANULE)
        for first in k.range(start, start + lines, GRANULE):
            count = lines if isinstance(lines, int) else (start + lines - first).at_most(GRANULE)
            for column, lanes in k.strips(0, count, widths):
                totals[column] = k.constant(neutral, source.dtype, lanes)
            for step in k.range(steps):
                row = Evaluator(k).at({**starts(ranges[:-1]), axis: steps - 1 - step if self.reverse else step})
                for column, lanes in k.strips(0, count, widths):
                    place, before = row.at({axis + 1: first + column}, lanes), totals.load(column, lanes)
                    totals[column] = after = combine(before, place.value(source))
                    place.with_accumulator(before if self.exclusive else after).run(body)
