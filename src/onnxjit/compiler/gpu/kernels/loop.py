"""The one kernel for elementwise work, copies, gathers and reductions, in any combination.

A team of threads takes each position of the axes that the reductions depend on. It works the reductions
out together, and then shares out the stores along the other axes. Without reductions, a team is one thread.
"""

from dataclasses import dataclass

from onnxjit.compiler.gpu.evaluator import Evaluator
from onnxjit.compiler.gpu.language import GpuKernel
from onnxjit.compiler.loops import jobs
from onnxjit.compiler.loops.heuristics import size_hint
from onnxjit.compiler.loops.terms import Reduce
from onnxjit.graph.dims import Dim, ceil_div, product
from onnxjit.providers.gpu.traits import THREADS

# About how many threads keep a GPU busy.
_MANY_THREADS = 16_384
# A thread takes at least this many elements of a row, to make up for the barriers.
_LEAST_SHARE = 8


@dataclass(eq=False)
class Loop(jobs.Loop):
    def emit(self, k: GpuKernel) -> Dim:
        outer, inner = self._axes()
        team = self._team(outer, inner)
        body, (count, _) = self.body.coalesced(outer, inner)
        rows, columns = product(body.shape[:count]), product(body.shape[count:])

        row, row_count = k.group * (THREADS // team) + k.thread // team, k.parameter(rows, "rows")
        # Threads that are past the end repeat the last row, since they must reach the barriers.
        place = Evaluator(k, body.shape, team).along(range(count), row.at_most(row_count - 1)).hoist(body.term)
        with k.when(row < row_count):
            for column in k.range(k.thread % team, k.size(columns), team) if inner or team > 1 else [k.index(0)]:
                place.along(range(count, body.rank), column).run(body.term)
        return ceil_div(rows, THREADS // team)

    def _axes(self) -> tuple[list[int], list[int]]:
        order, reductions = self.written_order(), self.body.term.find(Reduce)
        outer = [axis for axis in order if not reductions or any(axis in r.axes for r in reductions)]
        return outer, [axis for axis in order if axis not in outer]

    def _team(self, outer: list[int], inner: list[int]) -> int:
        reductions = self.body.term.find(Reduce)
        if not reductions:
            return 1
        rows, columns = (size_hint(product(self.body.shape[axis] for axis in axes)) for axes in (outer, inner))
        longest = max(columns, *(size_hint(product(reduction.extents)) for reduction in reductions))
        wanted = longest // _LEAST_SHARE
        # Where neighbouring rows lie side by side, single threads read them best, if there are enough of those.
        if jobs.contiguous_axis(reductions[-1]) in outer:
            wanted = min(wanted, _MANY_THREADS // max(rows, 1))
        return min(1 << max(wanted.bit_length() - 1, 0), THREADS)
