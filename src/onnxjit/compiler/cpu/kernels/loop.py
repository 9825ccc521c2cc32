"""The one kernel for elementwise work, copies, gathers and reductions, in any combination.

    for each position of the outer axes:      # shared among tasks
        work out the reductions
        for each position of the inner axes:  # those along which the reductions are broadcast
            run the stores

The lanes run along whichever axis is contiguous in memory: a reduced one and then the last inner
one, or else the last outer one, in which case every lane has reductions of its own.
"""

from dataclasses import dataclass

from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, Odometer, vector_widths
from onnxjit.compiler.loops import jobs, terms
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Reduce
from onnxjit.graph.dims import Dim, ceil_div, maximum, minimum, product

# In operations on one element: a few microseconds, against under one for handing a task to another core.
TASK_WORK = 100_000
# Tasks divide an axis at multiples of this, which every vector width divides.
_GRANULE = 64
_SHORT_ROW = 256


@dataclass(eq=False)
class Loop(jobs.Loop):
    def work(self) -> Dim:
        return sum(
            product([self.body.shape[axis] for axis in term.axes if axis >= 0]) * _cost_of_reduction(term)
            for term in self.body.term.find(Reduce)
        )

    def emit(self, k: CpuKernel) -> Dim:
        body, outer_count, lanes_are_outer = self._arranged()
        outer, inner = body.shape[:outer_count], body.shape[outer_count:]
        cost = terms.cost(body.term)
        reduced = sum(map(_cost_of_reduction, body.term.find(Reduce)))
        work = maximum(reduced + product(inner) * cost, 1)
        widest = k.target.lanes * (4 if cost < 12 or reduced_only(body) else 2)

        # A unit is a piece of the last outer axis, and a task is a series of units.
        granule = _GRANULE if lanes_are_outer else 1
        piece = maximum(TASK_WORK // work // granule, 1) * granule
        pieces = ceil_div(outer[-1], piece)
        units = product(outer[:-1]) * pieces
        per_task = maximum(TASK_WORK // maximum(minimum(outer[-1], piece) * work, 1), 1)

        first = k.task * k.argument(per_task)
        odometer = Odometer(k, [*map(k.argument, outer[:-1]), k.argument(pieces)], first)
        length, piece_length = k.argument(outer[-1]), k.argument(piece)
        everywhere = Evaluator(k).hoist(body.term)
        for _ in k.range(first, (first + k.argument(per_task)).at_most(k.argument(units))):
            *coordinates, piece_number = odometer.next()
            row = everywhere.at(dict(enumerate(coordinates))).hoist(body.term)
            start = piece_number * piece_length
            widths = vector_widths(outer[-1], k.target.lanes, widest) if lanes_are_outer else [1]
            for position, width in k.strips(start, (start + piece_length).at_most(length), widths):
                place = row.at({outer_count - 1: position}, width)
                self._inner_loops(place, body, outer_count, None if lanes_are_outer else widest)
        return ceil_div(units, per_task)

    def _inner_loops(self, place: Evaluator, body: Tensor, axis: int, widest: int | None) -> None:
        if axis == body.rank:
            place.run(body.term)
            return
        k = place.k
        place.hoist(body.term)
        extent = body.shape[axis]
        size = extent if isinstance(extent, int) and extent <= _GRANULE else k.argument(extent)
        widths = vector_widths(body.shape[axis], k.target.lanes, widest) if widest and axis == body.rank - 1 else [1]
        for position, width in k.strips(0, size, widths):
            self._inner_loops(place.at({axis: position}, width), body, axis + 1, widest)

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


def reduced_only(body: Tensor) -> bool:
    """Whether the reductions are most of the work, so that more lanes hide their latency at little cost in code."""
    return any(terms.cost(term) < 12 for term in body.term.find(Reduce))
