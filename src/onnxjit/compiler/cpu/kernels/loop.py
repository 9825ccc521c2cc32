"""The one kernel for elementwise work, copies, gathers and reductions, in any combination.

    for each position of the outer axes:      # shared among tasks
        work out the reductions
        for each position of the inner axes:  # those along which the reductions are broadcast
            run the stores

The lanes run along whichever axis is contiguous in memory: a reduced one and then the last inner
one, or else the last outer one, in which case every lane has reductions of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import Index
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, vector_widths
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob, starts
from onnxjit.compiler.loops import jobs, terms
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Reduce
from onnxjit.graph.dims import Dim, product

# Tasks divide an axis at multiples of this, which every vector width divides.
_GRANULE = 64
_SHORT_ROW = 256


@dataclass(eq=False)
class Loop(jobs.Loop, TiledJob):
    # For each inner axis, its size if that is small enough to be compiled in.
    short_sizes: tuple[int | None, ...] = field(default=(), kw_only=True)
    is_generic = True

    def work(self) -> Dim:
        return sum(
            product([self.body.shape[axis] for axis in term.axes if axis >= 0]) * _cost_of_reduction(term)
            for term in self.body.term.find(Reduce)
        )

    def scheduled(self, target: Target, threads: Dim) -> Self:
        body, outer_count, lanes_are_outer = self._arranged()
        outer, inner = body.shape[:outer_count], body.shape[outer_count:]
        cost = terms.cost(body.term)
        work = sum(map(_cost_of_reduction, body.term.find(Reduce))) + product(inner) * cost
        axis = outer_count - 1 - body.rank if lanes_are_outer else -1
        widest = target.lanes * (4 if cost < 12 or _mostly_reduces(body) else 2)
        widths = vector_widths(body.shape[axis], target.lanes, widest)
        schedule = Schedule.in_pieces(outer, work, _GRANULE if lanes_are_outer else 1, widths, axis)
        short_sizes = tuple(size if isinstance(size, int) and size <= _GRANULE else None for size in inner)
        return replace(self, body=body, short_sizes=short_sizes, schedule=schedule)

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        body, (*outer, piece) = self.body, ranges
        inner = zip(self.short_sizes, body.shape[len(ranges) :], strict=True)
        spans: list[tuple[Index, Index]] = [(piece.start, piece.stop)]
        spans += [(0, k.argument(size) if short is None else short) for short, size in inner]

        def loop(place: Evaluator, axis: int) -> None:
            if axis == body.rank:
                place.run(body.term)
                return
            place.hoist(body.term)
            widths = self.schedule.widths if axis == body.rank + self.schedule.vector_axis else [1]
            for position, width in k.strips(*spans[axis - len(outer)], widths):
                loop(place.at({axis: position}, width), axis + 1)

        loop(Evaluator(k).at(starts(outer)), len(outer))

    def _arranged(self) -> tuple[Tensor, int, bool]:
        """The body with its axes in loop order, how many are outer, and whether the last of those has the lanes."""
        body, order = self.body, self.written_order()
        reductions = body.term.find(Reduce)
        if not reductions:
            body, (count,) = body.coalesced(order)
            # A short last axis is an inner loop, which spares each row the stepping of all the outer ones.
            is_short = count > 1 and isinstance(body.shape[-1], int) and body.shape[-1] <= _SHORT_ROW
            return body, count - is_short, not is_short
        outer = [axis for axis in order if any(axis in reduction.axes for reduction in reductions)]
        inner = [axis for axis in order if axis not in outer]
        contiguous = jobs.contiguous_axis(reductions[-1])
        if contiguous in outer:
            outer = [*(axis for axis in outer if axis != contiguous), contiguous]
        body, (count, _) = body.coalesced(outer, inner)
        return body, count, contiguous in outer


def _cost_of_reduction(reduction: Reduce) -> Dim:
    return product(reduction.extents) * terms.cost(reduction)


def _mostly_reduces(body: Tensor) -> bool:
    """Whether the reductions are most of the work, so that more lanes hide their latency at little cost in code."""
    return any(terms.cost(term) < 12 for term in body.term.find(Reduce))
