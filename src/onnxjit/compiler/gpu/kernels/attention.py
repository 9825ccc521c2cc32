"""Attention, without ever storing the scores: softmax(f(Q K^T)) V for any elementwise f.

A workgroup takes 16 queries of one head through the keys, a block at a time. One tile gives the block's
scores, and another adds up the values, rescaled whenever a block raises a query's maximum.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxjit.compiler.gpu import maths
from onnxjit.compiler.gpu.evaluator import Evaluator
from onnxjit.compiler.gpu.kernels.tiles import MAX_PER_THREAD, SIDE, Factor, Tile, factor, per_thread
from onnxjit.compiler.gpu.language import Cells, GpuKernel, Value, Variable
from onnxjit.compiler.loops import jobs
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, ceil_div, product
from onnxjit.graph.dtypes import FLOAT32
from onnxjit.providers.gpu.traits import THREADS

_BLOCK_KEYS = MAX_PER_THREAD * SIDE
# Starting from a finite maximum spares a block that is wholly masked the subtraction of infinities.
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(eq=False)
class Attention(jobs.Attention):
    def emit(self, k: GpuKernel) -> Dim:
        *batch_shape, query_count, width = self.result.shape
        sums = Tile(k, FLOAT32, 1, per_thread(width))
        grid = [product(batch_shape), ceil_div(query_count, SIDE), ceil_div(width, sums.columns * SIDE)]
        batch, query_tile, width_tile = k.unravel(k.group, grid)
        head = _Head(self, sums, batch, query_tile * SIDE, width_tile * (sums.columns * SIDE))
        for first_key in k.range(0, head.key_count, _BLOCK_KEYS):
            head.attend(first_key)
        head.finish()
        return product(grid)


class _Head:
    def __init__(self, job: Attention, sums: Tile, batch: Value, first_query: Value, first_column: Value) -> None:
        k = self._k = sums.k
        self._job, self._sums, self._batch = job, sums, batch
        self._first_query, self._first_column = first_query, first_column
        self._down, self._across = job.scores.rank - 2, job.scores.rank - 1
        self.key_count = k.index(job.scores.shape[-1])
        # Each thread has its query's maximum, but only its own part of the total weight.
        self._maximum, self._total = Variable(k.opaque(_LOWEST)), Variable(k.constant(0, FLOAT32))
        self._weights: Cells = k.array(FLOAT32, SIDE * _BLOCK_KEYS, is_shared=True)
        self._parts: Cells = k.array(FLOAT32, THREADS, is_shared=True)

    def _inside(self, x: Tensor) -> Evaluator:
        return Evaluator(self._k, x.shape).along(range(self._down), self._batch)

    def _scores(self, first_key: Value) -> list[Value]:
        k, job, down, across = self._k, self._job, self._down, self._across
        tile = Tile(k, FLOAT32, 1, MAX_PER_THREAD)
        queries = factor(self._inside(job.queries), job.queries, [down], [across], self._first_query)
        keys = factor(self._inside(job.keys), job.keys, [down], [across], first_key)
        tile.accumulate(queries, keys, 0, k.size(job.queries.shape[-1]))
        query = (self._first_query + tile.row).at_most(k.index(job.scores.shape[-2] - 1))
        row, scores = self._inside(job.scores).at({down: query}), []
        for number, total in enumerate(tile.sums[0]):
            key = first_key + tile.column + number * SIDE
            place = row.at({across: key.at_most(self.key_count - 1)}).with_accumulator(total.value, job.scores.term)
            scores.append((key < self.key_count).select(place.value(job.scores.term), -math.inf))
        return scores

    def _over_row(self, part: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the parts of the threads that share a query."""
        k, start = self._k, self._sums.row * SIDE
        self._parts[k.thread] = part
        k.barrier()
        result = self._parts[start]
        for column in range(1, SIDE):
            result = combine(result, self._parts[start + column])
        return result

    def attend(self, first_key: Value) -> None:
        k, sums, values = self._k, self._sums, self._job.values
        scores, before = self._scores(first_key), self._maximum.value
        highest = before
        for score in scores:
            highest = highest.at_least(score)
        highest = self._maximum.value = self._over_row(highest, Value.at_least)
        rescale = maths.function("exp", before - highest)
        for total in (self._total, *sums.sums[0]):
            total.value = total.value * rescale
        for number, score in enumerate(scores):
            weight = maths.function("exp", score - highest)
            self._weights[sums.row * _BLOCK_KEYS + sums.column + number * SIDE] = weight
            self._total.value = self._total.value + weight
        k.barrier()
        sums.accumulate(
            Factor(lambda query: lambda key: self._weights[query * _BLOCK_KEYS + key - first_key], True),
            factor(self._inside(values), values, [self._across], [self._down], self._first_column),
            first_key,
            (first_key + _BLOCK_KEYS).at_most(self.key_count),
        )

    def finish(self) -> None:
        k, result = self._k, self._job.result
        total = self._over_row(self._total.value, Value.__add__)
        is_undefined = total.is_nan() | (total == 0)
        fill = k.constant(0, FLOAT32)
        if not self._job.zero_undefined_rows:
            fill = (self.key_count == 0).select(fill, math.nan)
        body = jobs.assignment(result, jobs.accumulator(result)).term
        for row, column_in_tile, weighted in self._sums.results():
            query, column = self._first_query + row, self._first_column + column_in_tile
            with k.when((query < k.size(result.shape[-2])) & (column < k.size(result.shape[-1]))):
                place = self._inside(result).at({self._down: query, self._across: column})
                place.with_accumulator(is_undefined.select(fill, weighted / total), body).run(body)
