"""Running sums and products. Each line is combined in order, and neighbouring lines share a vector."""

from dataclasses import dataclass

from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, vector_widths
from onnxjit.compiler.cpu.kernels.lines import GRANULE, Lines, along_lines
from onnxjit.compiler.loops import scalars, terms
from onnxjit.compiler.loops.jobs import EpilogueJob
from onnxjit.compiler.loops.scalars import SCALARS
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Group
from onnxjit.graph.dims import Dim


@dataclass(eq=False)
class Scan(EpilogueJob):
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

    def emit(self, k: CpuKernel) -> Dim:
        joint = self.body.with_term(Group((self.body.term, self.source.term)))
        joint, axis = along_lines(joint, range(self.axis), [self.axis], range(self.axis + 1, joint.rank))
        (body, source), (*outer, length, width) = joint.term.operands, joint.shape
        combine, neutral = SCALARS[self.combine].code, scalars.neutral(self.combine, source.dtype)
        lines, steps = Lines(k, outer, width, length * terms.cost(joint.term)), k.argument(length)
        widths = vector_widths(width, k.target.lanes, 4 * k.target.lanes)
        # A lone total ends up in a register.
        totals = k.stack(source.dtype, 1 if terms.is_static(width, 1) else GRANULE)
        for coordinates, start, stop in lines.of_task():
            for first in k.range(start, stop, GRANULE):
                count = stop - start if isinstance(stop, int) else (stop - first).at_most(GRANULE)
                for column, lanes in k.strips(0, count, widths):
                    totals[column] = k.constant(neutral, source.dtype, lanes)
                for step in k.range(steps):
                    row = Evaluator(k).at({**coordinates, axis: steps - 1 - step if self.reverse else step})
                    for column, lanes in k.strips(0, count, widths):
                        place, before = row.at({axis + 1: first + column}, lanes), totals.load(column, lanes)
                        totals[column] = after = combine(before, place.value(source))
                        place.with_accumulator(before if self.exclusive else after).run(body)
        return lines.tasks
