"""The one kernel for elementwise work, copies, gathers and reductions, in any combination.

    for each position of the outer axes:      # shared among tasks
        work out the reductions
        for each position of the inner axes:  # those along which the reductions are broadcast
            run the stores

The lanes run along whichever axis is contiguous in memory: a reduced one and then the last inner
one, or else the last outer one, in which case every lane has reductions of its own.

A loop never reads what it writes, so an axis that vectors do not divide ends with one that overlaps its neighbour.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from onnxjit.codegen.memory import MAX_SHUFFLED_STRIDE
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import Index
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, overlapping_widths
from onnxjit.compiler.cpu.schedule import TASK_WORK, Range, Schedule, TiledJob, starts
from onnxjit.compiler.loops import jobs, terms
from onnxjit.compiler.loops.heuristics import CHEAP_OPERAND, size_hint
from onnxjit.compiler.loops.scalars import SCALARS
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Load, Reduce, Store, Term, is_static
from onnxjit.graph.dims import Dim, product, same_shape

# Tasks divide an axis at multiples of this, which every vector width divides.
_GRANULE = 64
_SHORT_ROW = 256
_CHEAP = 12  # in operations on each element
# An axis is worth the lanes from this length on, and a window only from the second.
_LONG_AXIS, _LONG_WINDOW = 8, 32


@dataclass(eq=False)
class Loop(jobs.Loop, TiledJob):
    # For each inner axis, its size if that is small enough to be compiled in.
    short_sizes: tuple[int | None, ...] = field(default=(), kw_only=True)
    # Whether the lanes run along the last axis but one, and the few positions of the last are stored together.
    interleaves: bool = field(default=False, kw_only=True)
    # A sum along the one inner axis, and its body as the stores see it. That is kept, not worked out again.
    kept: tuple[Reduce, Term] | None = field(default=None, kw_only=True)
    is_generic = True

    def work(self) -> Dim:
        return _work_of_reductions(self.body, range(self.body.rank))

    def scheduled(self, target: Target, threads: Dim) -> Self:
        body, outer_count, lanes_are_outer = self._arranged()
        outer, inner = body.shape[:outer_count], body.shape[outer_count:]
        cost = terms.cost(body.term)
        work = product(inner) * cost + _work_of_reductions(body, range(outer_count, body.rank))
        axis = outer_count - 1 - body.rank if lanes_are_outer else -1
        widest = target.lanes * (4 if cost < _CHEAP or _mostly_reduces(body) else 2)
        interleaves = lanes_are_outer and axis == -2 and _can_interleave(body)
        widths = overlapping_widths(body.shape[axis], target.lanes, target.lanes if interleaves else widest)
        if len(widths) > 1 and all(term.dtype.itemsize == 1 for term in body.term.walk() if _is_computed(term)):
            widths = 4 * target.lanes, *widths
        # A cheap loop waits for memory, so a part of the usual task still repays handing it over.
        sharers = threads if cost < _CHEAP and size_hint(product(outer) * work) > TASK_WORK // 2 else 1
        schedule = Schedule.in_pieces(outer, work, _GRANULE if lanes_are_outer else 1, widths, axis, sharers)
        kept = _worth_keeping(body) if len(inner) == 1 and not lanes_are_outer else None
        short_sizes = tuple(size if isinstance(size, int) and size <= _GRANULE else None for size in inner)
        return replace(self, body=body, short_sizes=short_sizes, interleaves=interleaves, kept=kept, schedule=schedule)

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        body, (*outer, piece) = self.body, ranges
        inner = zip(self.short_sizes, body.shape[len(ranges) :], strict=True)
        spans: list[tuple[Index, Index]] = [(piece.start, piece.stop)]
        spans += [(0, k.argument(size) if short is None else short) for short, size in inner]

        if self.kept:
            k.kept_bodies[self.kept[0]] = k.scratch(self.kept[0].dtype, body.shape[-1])

        def loop(place: Evaluator, axis: int) -> None:
            if axis == body.rank:
                place.run(body.term)
                return
            if self.kept and axis == body.rank - 1:
                k.upcoming = place.rows_written(body.term, axis)
            place.hoist(body.term)
            start, stop = spans[axis - len(outer)]
            if self.interleaves and axis == body.rank - 1:
                assert isinstance(stop, int)
                place.run_interleaved(body.term, axis, stop)
            elif axis == body.rank + self.schedule.vector_axis:
                size = stop if axis > len(outer) else k.argument(body.shape[axis])
                for position, width in k.covering(start, stop, self.schedule.widths, size):
                    inside = place.at({axis: position}, width)
                    if self.kept:
                        inside.known[self.kept[1]] = k.kept_bodies[self.kept[0]].load(position, width)
                    loop(inside, axis + 1)
            else:
                for position in k.range(start, stop):
                    loop(place.at({axis: position}), axis + 1)

        loop(Evaluator(k).at(starts(outer)), len(outer))

    def _arranged(self) -> tuple[Tensor, int, bool]:
        """The body with its axes in loop order, how many are outer, and whether the last of those has the lanes."""
        body, order = self.body, self.written_order()
        reductions = body.term.find(Reduce)
        if not reductions:
            body, (count,) = body.coalesced(order)
            is_short = _ends_in_short_row(body)
            return body, count - is_short, not is_short or _should_interleave(body)
        outer = [axis for axis in order if any(axis in reduction.axes for reduction in reductions)]
        inner = [axis for axis in order if axis not in outer]
        contiguous = _lane_axis(body, reductions[-1], outer)
        if contiguous in outer:
            outer = [*(axis for axis in outer if axis != contiguous), contiguous]
        if contiguous in outer and not inner:
            body, (count,) = body.coalesced(outer)
            # Longer reductions keep the lanes' axis outer, where tasks can divide it.
            is_short = _ends_in_short_row(body) and size_hint(product(reductions[-1].extents)) < _LONG_WINDOW
            return body, count - is_short, not is_short
        body, (count, _) = body.coalesced(outer, inner)
        return body, count, contiguous in outer


def _lane_axis(body: Tensor, reduction: Reduce, outer: Sequence[int]) -> int | None:
    """A short reduction leaves the lanes to an outer axis, the last written first, if that skips few elements."""
    extent, loads = reduction.extents[-1], reduction.find(Load)

    def is_close(load: Load, axis: int) -> bool:
        stride = load.index.strides[axis]
        return axis not in load.shift.axes and isinstance(stride, int) and 0 <= stride <= MAX_SHUFFLED_STRIDE

    if loads and isinstance(extent, int) and extent < _LONG_WINDOW:
        most = max(len(load.axes) for load in loads)
        for axis in reversed(outer):
            is_long = size_hint(body.shape[axis]) >= _LONG_AXIS
            if is_long and all(is_close(load, axis) for load in loads if len(load.axes) == most):
                return axis
    return jobs.contiguous_axis(reduction)


def _can_interleave(body: Tensor) -> bool:
    count = body.shape[-1]
    if not isinstance(count, int) or not 1 < count <= MAX_SHUFFLED_STRIDE:
        return False
    strides = (store.index.strides for store in body.term.find(Store))
    return all(is_static(outer, count) and is_static(inner, 1) for *_, outer, inner in strides)


def _should_interleave(body: Tensor) -> bool:
    """Four elements are a vector already, if they are read together too."""
    if not _can_interleave(body) or size_hint(body.shape[-2]) < _LONG_AXIS:
        return False
    is_read_together = any(is_static(load.index.strides[-1], 1) for load in body.term.find(Load))
    return not (is_static(body.shape[-1], 4) and is_read_together)


def _worth_keeping(body: Tensor) -> tuple[Reduce, Term] | None:
    axis, sums = body.rank - 1, {term.body: term for term in body.term.find(Reduce)}

    def bind(index: terms.Index) -> terms.Index:
        return terms.Index(index.offset, (*index.strides[:-1], 0), index.bound or index.strides[-1:])

    for term in body.term.find(terms.Apply):
        if axis in term.axes and SCALARS[term.function].cost > CHEAP_OPERAND:
            reduction = sums.get(term.reindexed(bind))
            # One that depends on no axis is worked out before any tile has memory for it.
            if reduction and reduction.axes and same_shape(reduction.extents, body.shape[-1:]):
                return reduction, term
    return None


def _is_computed(term: Term) -> bool:
    return isinstance(term, (Load, terms.Apply, terms.Convert))


def _work_of_reductions(body: Tensor, axes: range) -> Dim:
    """In the loops over these axes."""
    return sum(
        product([body.shape[axis] for axis in term.axes if axis in axes]) * product(term.extents) * terms.cost(term)
        for term in body.term.find(Reduce)
    )


def _ends_in_short_row(body: Tensor) -> bool:
    """A short last axis is an inner loop, which spares each row the stepping of all the outer ones."""
    return body.rank > 1 and isinstance(body.shape[-1], int) and body.shape[-1] <= _SHORT_ROW


def _mostly_reduces(body: Tensor) -> bool:
    """Whether the reductions are most of the work, so that more lanes hide their latency at little cost in code."""
    return any(terms.cost(term) < _CHEAP for term in body.term.find(Reduce))
