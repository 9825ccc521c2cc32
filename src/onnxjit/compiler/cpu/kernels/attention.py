"""Attention, without ever storing the scores: softmax(f(Q K^T)) V for any elementwise f.

It works on the transposes, with queries along the lanes. K and V are then left operands, which
are read in place whatever their strides, the scores of one product are already packed for the
next, and the softmax runs down the lanes with no horizontal step. Keys come in blocks, and the
sums so far are rescaled whenever a block raises a query's maximum.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from onnxjit.codegen import maths
from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.vectors import F32, I64, Index, Vector, fma, join, transposed, where
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, dot, vector_widths
from onnxjit.compiler.cpu.kernels.tiles import Tile, float_tile, heights
from onnxjit.compiler.cpu.kernels.transposition import transpose_block
from onnxjit.compiler.loops import jobs
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Accumulator, is_static
from onnxjit.graph.dims import Dim, ceil_div, maximum, minimum, product, provably_at_most

# A block of K and one of V stay in the second-level cache while a task's panels of queries go by.
_BLOCK_KEYS = 96
_MAX_TASK_PANELS = 8
_FEW_QUERIES = 3


@dataclass(eq=False)
class Attention(jobs.Attention):
    def _suits_dot_products(self) -> bool:
        return all(
            isinstance(x.shape[-1], int) and x.shape[-1] % 8 == 0 and x.view and is_static(x.view.strides[-1], 1)
            for x in (self.queries, self.keys, self.values)
        )

    def emit(self, k: CpuKernel) -> Dim:
        tile = float_tile(k.target, F32)
        *batch_shape, query_count, _ = self.scores.shape
        panels = ceil_div(query_count, tile.columns)
        # Few heads are cut finer, so that every thread has work.
        task_panels = maximum(minimum(panels * product(batch_shape) // 16, _MAX_TASK_PANELS), 1)
        blocks = ceil_div(panels, task_panels)
        *batch, block = k.unravel(k.task, [*map(k.count, batch_shape), k.argument(blocks)])
        first_query = block * k.argument(task_panels * tile.columns)
        end_query = (first_query + k.argument(task_panels * tile.columns)).at_most(k.argument(query_count))
        head = _Head(self, k, tile, batch)
        if self._suits_dot_products() and not provably_at_most(_FEW_QUERIES + 1, query_count):
            with k.when(k.argument(query_count) <= _FEW_QUERIES):
                for query in k.range(first_query, end_query):
                    head.attend_alone(query)
                k.leave()
        head.attend(first_query, end_query)
        return product(batch_shape) * blocks


class _Matrix(NamedTuple):
    start: Pointer
    row_stride: Index
    column_stride: Index

    def from_row(self, row: Index) -> "_Matrix":
        return self._replace(start=self.start + row * self.row_stride)

    def transposed(self) -> "_Matrix":
        return _Matrix(self.start, self.column_stride, self.row_stride)


class _Panel(NamedTuple):
    """What is kept for one panel of queries. Each row has a lane for each query."""

    queries: Pointer  # depth rows
    sums: Pointer  # width rows
    peak: Pointer  # one row: the highest score so far
    total: Pointer  # one row: the sum of the weights so far


class _Head:
    def __init__(self, job: Attention, k: CpuKernel, tile: Tile, batch: list[Vector]) -> None:
        def matrix(tensor: Tensor) -> _Matrix:
            *outer, row_stride, column_stride = k.strides_of(tensor)
            return _Matrix(k.start_of(tensor) + dot(batch, outer), row_stride, column_stride)

        self.job, self.k, self.tile, self.lanes = job, k, tile, tile.columns
        self.queries, self.keys, self.values, self.result = map(matrix, (job.queries, job.keys, job.values, job.result))
        self.depth, self.width = k.argument(job.queries.shape[-1]), k.argument(job.values.shape[-1])
        self.key_count = k.argument(job.scores.shape[-1])
        self.query_axis, self.key_axis = len(batch), len(batch) + 1
        self.place = Evaluator(k).at(dict(enumerate(batch))).hoist(job.scores.term)
        self.panels = k.scratch(F32, _MAX_TASK_PANELS * self.lanes * (job.queries.shape[-1] + job.values.shape[-1] + 2))
        self.scores = k.scratch(F32, _BLOCK_KEYS * self.lanes)

    def attend(self, first: Vector, end: Vector) -> None:
        k = self.k

        def panels() -> Iterator[tuple[_Panel, Vector, Vector]]:
            for query in k.range(first, end, self.lanes):
                queries = self.panels + (query - first) * (self.depth + self.width + 2)
                sums = queries + self.depth * self.lanes
                peak = sums + self.width * self.lanes
                yield _Panel(queries, sums, peak, peak + self.lanes), query, (end - query).at_most(self.lanes)

        for panel, query, count in panels():
            k.call(_packing(self.tile), *self.queries.from_row(query), count, self.depth, panel.queries)
            panel.peak[0], panel.total[0] = self._all(-math.inf), self._all(0)
            for row in k.range(self.width):
                panel.sums[row * self.lanes] = self._all(0)
        for key in k.range(0, self.key_count, _BLOCK_KEYS):
            for panel, query, count in panels():
                self._add_block(panel, query, count, key, (self.key_count - key).at_most(_BLOCK_KEYS))
        for panel, query, count in panels():
            result, total = self.result.from_row(query), panel.total.load(0, self.lanes)
            for row in k.range(self.width):
                panel.sums[row * self.lanes] = self._normalised(panel.sums.load(row * self.lanes, self.lanes), total)
            k.call(
                transpose_block(k.target, F32),
                panel.sums,
                self.lanes,
                self.width,
                count,
                result.start,
                result.row_stride,
            )

    def attend_alone(self, query: Vector) -> None:
        """One query would leave a panel's lanes empty, so here they run along the depth, the keys and the width."""
        k, job, lanes, term = self.k, self.job, self.tile.lanes, self.job.scores.term
        scores, row = k.scratch(F32, job.scores.shape[-1] + lanes), self.queries.from_row(query).start
        (depth_lanes,), (width_lanes,) = (vector_widths(x.shape[-1], 8, 4 * lanes) for x in (job.keys, job.values))
        in_row = self.place.at({self.query_axis: query}).hoist(term)
        peak = k.variable(k.constant(-math.inf, F32))
        for key in k.range(self.key_count):
            products = k.variable(k.constant(0, F32, depth_lanes))
            for step in k.range(0, self.depth, depth_lanes):
                other = self.keys.from_row(key).start.load(step, depth_lanes)
                products.value = fma(row.load(step, depth_lanes), other, products.value)
            scores[key] = score = (
                in_row.at({self.key_axis: key}).with_accumulator(products.value.reduced(Vector.__add__)).value(term)
            )
            peak.value = where(peak.value > score, peak.value, score)
        scores[self.key_count] = k.constant(-math.inf, F32, lanes)
        total = k.variable(k.constant(0, F32, lanes))
        for key in k.range(0, self.key_count, lanes):
            scores[key] = weights = maths.attention_weight(scores.load(key, lanes) - peak.value)
            total.value += weights
        for column in k.range(0, self.width, width_lanes):
            weighted = k.variable(k.constant(0, F32, width_lanes))
            for key in k.range(self.key_count):
                weighted.value = fma(
                    self.values.from_row(key).start.load(column, width_lanes), scores[key], weighted.value
                )
            result = self._normalised(weighted.value, total.value.reduced(Vector.__add__))
            self.result.from_row(query).start[column] = result

    def _all(self, number: float) -> Vector:
        return self.k.constant(number, F32, self.lanes)

    def _add_block(self, panel: _Panel, query: Vector, queries: Vector, first_key: Vector, keys: Vector) -> None:
        k, lanes, scores, term = self.k, self.lanes, self.scores, self.job.scores.term
        multiply, keep = _multiplying(self.tile), k.stack(F32, lanes)
        k.call(multiply, *self.keys.from_row(first_key), keys, self.depth, panel.queries, scores, 0, keep)

        # Lanes past the last query repeat it.
        numbers = k.constants(range(lanes), I64).at_most(queries - 1) + query
        in_panel = self.place.at({self.query_axis: numbers}).hoist(term)
        peak = k.variable(panel.peak.load(0, lanes))
        for key in k.range(keys):
            score = (
                in_panel.at({self.key_axis: first_key + key})
                .with_accumulator(scores.load(key * lanes, lanes))
                .value(term)
            )
            if not isinstance(term, Accumulator):
                scores[key * lanes] = score.splat(lanes)
            peak.value = where(peak.value > score, peak.value, score)

        # While every score is minus infinity, every weight is zero. A NaN among them reaches the total.
        shift = where(peak.value == -math.inf, 0.0, peak.value)
        keep[0] = maths.attention_weight(panel.peak.load(0, lanes) - shift)
        total = k.variable(self._all(0))
        for key in k.range(keys):
            scores[key * lanes] = weight = maths.attention_weight(scores.load(key * lanes, lanes) - shift)
            total.value += weight
        panel.peak[0], panel.total[0] = peak.value, fma(panel.total.load(0, lanes), keep.load(0, lanes), total.value)
        k.call(multiply, *self.values.from_row(first_key).transposed(), self.width, keys, scores, panel.sums, 1, keep)

    def _normalised(self, sums: Vector, total: Vector) -> Vector:
        # With no keys at all, the product is an empty sum.
        is_zero = ~(total > 0.0) if self.job.zero_undefined_rows else self.key_count == 0
        return where(is_zero, 0.0, sums * (1.0 / total))


def _matrix_parameter(f: Function) -> _Matrix:
    return _Matrix(f.pointer_parameter(F32), f.parameter(), f.parameter())


@functools.cache
def _packing(tile: Tile) -> Routine:
    """Turn some rows of a matrix into the lanes of a panel."""
    f = Function("pack", tile.target)
    matrix, rows, depth, panel = _matrix_parameter(f), f.parameter(), f.parameter(), f.pointer_parameter(F32)
    for first in f.range(0, tile.columns, tile.lanes):
        starts = [matrix.from_row((first + lane).at_most(rows - 1)).start for lane in range(tile.lanes)]
        in_squares = where(f.index(matrix.column_stride) == 1, depth - depth % tile.lanes, 0)
        for step in f.range(0, in_squares, tile.lanes):
            for offset, vector in enumerate(transposed([start.load(step, tile.lanes) for start in starts])):
                panel[(step + offset) * tile.columns + first] = vector
        for step in f.range(in_squares, depth):
            panel[step * tile.columns + first] = join([start[step * matrix.column_stride] for start in starts])
    return f.finish()


@functools.cache
def _multiplying(tile: Tile) -> Routine:
    """A strided matrix times one panel, into another. If it `accumulates`, what was there is scaled by `keep`."""
    f = Function("strided_tiles", tile.target)
    matrix, rows, depth = _matrix_parameter(f), f.parameter(), f.parameter()
    panel, result, accumulates = f.pointer_parameter(F32), f.pointer_parameter(F32), f.parameter()
    keep = f.pointer_parameter(F32)
    done = f.variable(0)
    with f.forever() as leave_if:
        first = done.value
        left = rows - first
        leave_if(left <= 0)
        # The last two strips are evened out, since a very low one waits on its own sums.
        height = where((left > tile.rows) & (left < 2 * tile.rows), (left + 1) >> 1, left.at_most(tile.rows))
        done.value += height
        for count in heights(f, height, tile.rows):
            sums = tile.zeros(f, count)
            cells = [
                (total, result + (first + row) * tile.columns, vector * tile.lanes)
                for row, totals in enumerate(sums)
                for vector, total in enumerate(totals)
            ]
            starts = [matrix.from_row(first + row).start for row in range(count)]
            for step, unroll in f.strips(0, depth, [2, 1] if count == tile.rows else [1]):
                for at in (step + offset for offset in range(unroll)):
                    tile.step(sums, [start + at * matrix.column_stride for start in starts], panel + at * tile.columns)
            # Adding what was there only now rounds it once a block, not once a key.
            with f.when(accumulates != 0):
                for total, row_start, column in cells:
                    total.value = fma(row_start.load(column, tile.lanes), keep.load(column, tile.lanes), total.value)
            for total, row_start, column in cells:
                row_start[column] = total.value
    return f.finish()
