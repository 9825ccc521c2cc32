"""Attention for a few rows, as when decoding.

They would leave a panel's lanes empty, so here the lanes run along the depth, then the keys, and then the width.
The heads of one query go together, so that each key and value is loaded once for all of them.
"""

import math

from onnxjit.codegen import maths
from onnxjit.codegen.memory import CACHE_LINE, Pointer
from onnxjit.codegen.vectors import F32, Index, Vector, fma, where
from onnxjit.compiler.cpu.kernels.attention_task import BLOCK_KEYS, Matrix, Task, along_row, load_widened, softmax_shift
from onnxjit.compiler.cpu.kernels.tiles import Tile
from onnxjit.compiler.loops.attention_job import Attention
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import is_static
from onnxjit.graph.dims import Dim, fix, minimum

_MAX_QUERIES = 3
_MAX_HEADS_TOGETHER = 8
_MAX_VECTORS = 8  # of one key or value, in one pass of a loop
# In keys. Several heads do so much between two loads that the processor's own look-ahead falls short.
_PREFETCH_DISTANCE = 32


def most_rows(job: Attention, tile: Tile) -> Dim:
    """Up to how many rows this form is possible, and quicker than a panel."""
    is_possible = all(
        isinstance(x.shape[-1], int) and x.shape[-1] % 8 == 0 and x.view and is_static(x.view.strides[-1], 1)
        for x in (job.queries, job.keys, job.values)
    )
    return minimum(_MAX_QUERIES * job.group, tile.columns // 2) if is_possible else 0


def attend(task: Task) -> None:
    k, job, group = task.k, task.job, task.job.group
    heads = max(n for n in range(1, _MAX_HEADS_TOGETHER + 1) if group % n == 0) if isinstance(group, int) else 1
    width = fix(job.values.shape[-1])
    # Each head's scores are followed by room for one more vector.
    pitch = BLOCK_KEYS + task.tile.lanes
    scores, keep = k.scratch(F32, heads * pitch), k.stack(F32, heads)
    head_scores = [scores + head * pitch for head in range(heads)]
    sums = k.scratch(F32, most_rows(job, task.tile) * width)

    task.begin(task.rows)
    for row in k.range(task.rows):
        for column, lanes in along_row(k, width):
            sums[row * width + column] = k.constant(0, F32, lanes)
    for start, stop in task.blocks():
        for row in k.range(0, task.rows, heads):
            first, end = task.keys_seen(row, 1)
            first, end = first.at_least(start), end.at_most(stop)
            with k.when(first < end):
                _multiply_keys(task, row, head_scores, first, end - first)
                for head in k.range(heads):
                    keep[head] = _weigh(task, row + head, scores + head * pitch, first, end - first)
                _add_values(task, sums + row * width, head_scores, keep, first, end - first)
    task.finish(0, task.rows, sums)


def _load(tensor: Tensor, matrix: Matrix, key: Vector, column: Index, lanes: int, heads: int) -> Vector:
    if heads > 1:
        ahead = matrix.row(key + _PREFETCH_DISTANCE) + column
        for offset in range(0, lanes, CACHE_LINE // tensor.dtype.itemsize):
            ahead.prefetch(offset)
    return load_widened(tensor, matrix.row(key), column, lanes)


def _multiply_keys(task: Task, row: Vector, scores: list[Pointer], first_key: Vector, keys: Vector) -> None:
    """Keys are read strictly in order, which memory rewards, and two share the steps that add up their lanes."""
    k, depth = task.k, fix(task.job.keys.shape[-1])
    stretch = min(depth & -depth, _MAX_VECTORS * task.tile.lanes)
    lanes = min(stretch, task.tile.lanes)
    queries = [task.queries.start + task.query_offsets[row + head] for head in range(len(scores))]

    def products(key: Vector) -> list[Vector]:
        totals = [k.variable(k.constant(0, F32, lanes)) for _ in queries]
        for step in k.range(0, depth, stretch):
            parts = _load(task.job.keys, task.keys, first_key + key, step, stretch, len(queries))
            for number, part in enumerate(parts.split(stretch // lanes)):
                for query, total in zip(queries, totals, strict=True):
                    total.value = fma(query.load(step + number * lanes, lanes), part, total.value)
        return [total.value for total in totals]

    for key in k.range(0, keys, 2):
        # If the count is odd, the last key is taken twice.
        evens, odds = products(key), products((key + 1).at_most(keys - 1))
        for head_scores, even, odd in zip(scores, evens, odds, strict=True):
            head_scores[key] = _both_sums(even, odd)


def _both_sums(left: Vector, right: Vector) -> Vector:
    """The sums of the lanes of two vectors, as two lanes."""
    alternating = [lane + left.lanes * (lane % 2) for lane in range(left.lanes)]
    sums = left.shuffle(alternating, right) + left.shuffle([lane ^ 1 for lane in alternating], right)
    while sums.lanes > 2:
        low, high = sums.split(2)
        sums = low + high
    return sums


def _weigh(task: Task, row: Vector, scores: Pointer, first_key: Vector, keys: Vector) -> Vector:
    """Turn a row's products into weights. Gives the factor by which its sums so far must be scaled."""
    k, lanes, term = task.k, task.tile.lanes, task.job.scores.term
    in_row = task.place.at({task.head_axis: task.heads[row], task.query_axis: task.positions[row]}).hoist(term)
    for key, count in k.strips(0, keys, [lanes, 1]):
        place = in_row.at({task.key_axis: first_key + key}, count)
        scores[key] = place.with_accumulator(scores.load(key, count)).value(term).splat(count)
    scores[keys] = k.constant(-math.inf, F32, lanes)

    def higher(peak: Vector, score: Vector) -> Vector:
        return where(peak > score, peak, score)

    peaks, totals = k.variable(task.peaks[row].splat(lanes)), k.variable(k.constant(0, F32, lanes))
    for key in k.range(0, keys, lanes):
        peaks.value = higher(peaks.value, scores.load(key, lanes))
    peak = peaks.value.reduced(higher)
    shift = softmax_shift(peak)
    for key in k.range(0, keys, lanes):
        scores[key] = weights = maths.attention_weight(scores.load(key, lanes) - shift)
        totals.value += weights
    keep = maths.attention_weight(task.peaks[row] - shift)
    task.peaks[row], task.totals[row] = peak, fma(task.totals[row], keep, totals.value.reduced(Vector.__add__))
    return keep


def _add_values(
    task: Task, sums: Pointer, weights: list[Pointer], keep: Pointer, first_key: Vector, keys: Vector
) -> None:
    k, width = task.k, fix(task.job.values.shape[-1])
    # As many columns as the registers have room for, for every head.
    vectors = min(task.tile.rows * task.tile.vectors // len(weights), _MAX_VECTORS)
    lanes = min(task.tile.lanes << vectors.bit_length() - 1, width & -width)
    for column in k.range(0, width, lanes):
        totals = [k.variable(k.constant(0, F32, lanes)) for _ in weights]
        for key in k.range(keys):
            part = _load(task.job.values, task.values, first_key + key, column, lanes, len(weights))
            for total, head_weights in zip(totals, weights, strict=True):
                total.value = fma(part, head_weights[key], total.value)
        for head, total in enumerate(totals):
            cell = sums + (column + head * width)
            cell[0] = fma(cell.load(0, lanes), keep[head], total.value)
