"""Attention, without ever storing the scores: softmax(f(Q K^T)) V for any elementwise f.

A workgroup takes 16 rows of one head of keys through the keys that they see, a block at a time. One tile gives the
block's scores, and another adds up the values, rescaled whenever a block raises a row's maximum.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxjit.compiler.gpu import maths
from onnxjit.compiler.gpu.evaluator import Evaluator
from onnxjit.compiler.gpu.kernels.tiles import MAX_PER_THREAD, SIDE, Factor, Tile, factor, per_thread
from onnxjit.compiler.gpu.language import Cells, GpuKernel, Value, Variable
from onnxjit.compiler.loops import attention_job, jobs
from onnxjit.compiler.loops.attention_job import ZeroRows
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, ceil_div, product
from onnxjit.graph.dtypes import FLOAT32, INT32
from onnxjit.providers.gpu.traits import THREADS

_BLOCK_KEYS = MAX_PER_THREAD * SIDE
# Starting from a finite maximum spares a block that is wholly masked the subtraction of infinities.
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(eq=False)
class Attention(attention_job.Attention):
    def emit(self, k: GpuKernel) -> Dim:
        width = self.result.shape[-1]
        sums = Tile(k, FLOAT32, 1, per_thread(width))
        grid = [product(self.batch_shape), ceil_div(self.rows, SIDE), ceil_div(width, sums.columns * SIDE)]
        batch, row_tile, width_tile = k.unravel(k.group, grid)
        head = _Head(self, sums, batch, row_tile * SIDE, width_tile * (sums.columns * SIDE))
        start, stop = head.keys_seen()
        for first_key in k.range(start, stop, _BLOCK_KEYS):
            head.attend(first_key, stop)
        head.finish()
        return product(grid)


class _Head:
    def __init__(self, job: Attention, sums: Tile, batch: Value, first_row: Value, first_column: Value) -> None:
        k = self._k = sums.k
        self._job, self._sums, self._batch = job, sums, batch
        self._first_row, self._first_column = first_row, first_column
        self._down, self._across = job.scores.rank - 2, job.scores.rank - 1
        self._row_axes = [self._down, self._down - 1]
        self._key_count = k.index(job.scores.shape[-1])
        self._start, self._stop = self._range_of(sums.row)
        # Each thread has its row's maximum, but only its own part of the total weight.
        self._maximum, self._total = Variable(k.opaque(_LOWEST)), Variable(k.constant(0, FLOAT32))
        if job.sinks:
            sink = self._in_row(job.sinks, sums.row).value(job.sinks.term)
            self._maximum.value = sink.at_least(_LOWEST)
            self._total.value = (sums.column == 0).select(maths.function("exp", sink - self._maximum.value), 0)
        self._weights: Cells = k.array(FLOAT32, SIDE * _BLOCK_KEYS, is_shared=True)
        self._parts: Cells = k.array(FLOAT32, THREADS, is_shared=True)

    def _inside(self, x: Tensor) -> Evaluator:
        return Evaluator(self._k, x.shape).along(range(self._down - 1), self._batch)

    def _in_row(self, x: Tensor, row: Value) -> Evaluator:
        """At one of the tile's rows. Those past the last repeat it."""
        k, job = self._k, self._job
        number = (self._first_row + row).at_most(k.index(job.rows - 1))
        position, head = k.unravel(number, [job.scores.shape[-2], job.group])
        return self._inside(x).at({self._down: position, self._down - 1: head})

    def _range_of(self, row: Value) -> tuple[Value, Value]:
        def bound(x: Tensor) -> Value:
            return self._in_row(x, row).value(x.to(INT32).term)

        starts, stops = self._job.starts, self._job.stops
        return bound(starts) if starts else self._k.constant(0, INT32), bound(stops) if stops else self._key_count

    def keys_seen(self) -> tuple[Value, Value]:
        """From the first key that any of the tile's rows sees, to the one after the last."""
        k = self._k
        if not (self._job.starts or self._job.stops):
            return self._start, self._stop
        # Every thread works this out for itself, since a loop with barriers needs bounds that are plainly uniform.
        first, last = Variable(self._key_count), Variable(k.constant(0, INT32))
        for row in k.range(0, SIDE):
            start, stop = self._range_of(row)
            first.value, last.value = first.value.at_most(start), last.value.at_least(stop)
        return first.value, last.value

    def _scores(self, first_key: Value) -> list[Value]:
        k, job, across = self._k, self._job, self._across
        tile = Tile(k, FLOAT32, 1, MAX_PER_THREAD)
        queries = factor(self._inside(job.queries), job.queries, self._row_axes, [across], self._first_row)
        keys = factor(self._inside(job.keys), job.keys.widened(), [self._down], [across], first_key)
        tile.accumulate(queries, keys, 0, k.size(job.queries.shape[-1]))
        row, scores = self._in_row(job.scores, tile.row), []
        for number, total in enumerate(tile.sums[0]):
            key = first_key + tile.column + number * SIDE
            place = row.at({across: key.at_most(self._key_count - 1)}).with_accumulator(total.value, job.scores.term)
            scores.append(((key >= self._start) & (key < self._stop)).select(place.value(job.scores.term), -math.inf))
        return scores

    def _over_row(self, part: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the parts of the threads that share a row."""
        k, start = self._k, self._sums.row * SIDE
        self._parts[k.thread] = part
        k.barrier()
        result = self._parts[start]
        for column in range(1, SIDE):
            result = combine(result, self._parts[start + column])
        return result

    def attend(self, first_key: Value, stop: Value) -> None:
        k, sums, values = self._k, self._sums, self._job.values.widened()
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
            Factor(lambda row: lambda key: self._weights[row * _BLOCK_KEYS + key - first_key], True),
            factor(self._inside(values), values, [self._across], [self._down], self._first_column),
            first_key,
            (first_key + _BLOCK_KEYS).at_most(stop),
        )

    def finish(self) -> None:
        k, job, result = self._k, self._job, self._job.result
        total = self._over_row(self._total.value, Value.__add__)
        is_undefined, is_zero = total.is_nan() | (total == 0), self._key_count == 0
        if job.zero_rows is not ZeroRows.NONE:
            is_zero |= is_undefined if job.zero_rows is ZeroRows.UNDEFINED else ~total.is_nan()
        fill = is_zero.select(k.constant(0, FLOAT32), math.nan)
        body = jobs.assignment(result, jobs.accumulator(result)).term
        for row, column_in_tile, weighted in self._sums.results():
            column = self._first_column + column_in_tile
            with k.when((self._first_row + row < k.size(job.rows)) & (column < k.size(result.shape[-1]))):
                place = self._in_row(result, row).at({self._across: column})
                place.with_accumulator(is_undefined.select(fill, weighted / total), body).run(body)
