"""Attention for many rows, as matrix products.

It works on the transposes, with rows along the lanes. K and V are then left operands, which are read in place whatever
their strides, the scores of one product are already packed for the next, and the softmax runs down the lanes with no
horizontal step.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from onnxjit.codegen import maths
from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.vectors import F32, I32, I64, Vector, fma, join, transposed, where
from onnxjit.compiler.cpu.kernels.attention_task import (
    BLOCK_KEYS,
    MAX_TASK_PANELS,
    Matrix,
    Task,
    along_row,
    load_widened,
    softmax_shift,
)
from onnxjit.compiler.cpu.kernels.tiles import Tile, heights
from onnxjit.compiler.cpu.kernels.transposition import transpose_block
from onnxjit.compiler.loops.tensor import Tensor


class _Panel(NamedTuple):
    first_row: Vector
    rows: Vector
    queries: Pointer  # [depth, lanes]
    sums: Pointer  # [width, lanes]
    seen: Pointer  # the first key that any of its rows sees, and the one after the last


def attend(task: Task) -> None:
    k, job, lanes = task.k, task.job, task.tile.columns
    depth, width = k.argument(job.queries.shape[-1]), k.argument(job.values.shape[-1])
    memory = k.scratch(F32, MAX_TASK_PANELS * lanes * (job.queries.shape[-1] + job.values.shape[-1]))
    ranges, results = k.stack(I64, 2 * MAX_TASK_PANELS), k.scratch(F32, lanes * job.values.shape[-1])

    def panels() -> Iterator[_Panel]:
        for row in k.range(0, task.rows, lanes):
            queries = memory + row * (depth + width)
            rows = (task.rows - row).at_most(lanes)
            yield _Panel(row, rows, queries, queries + depth * lanes, ranges + row // lanes * 2)

    task.begin((task.rows + (lanes - 1)) // lanes * lanes)
    for panel in panels():
        offsets = task.query_offsets + panel.first_row
        k.call(_packing(task.tile), task.queries.start, offsets, task.queries.column_stride, depth, panel.queries)
        panel.seen[0], panel.seen[1] = task.keys_seen(panel.first_row, panel.rows)
        for column in k.range(width):
            panel.sums[column * lanes] = k.constant(0, F32, lanes)

    for start, stop in task.blocks():
        keys = _block_in_float32(task, job.keys, task.keys, start, stop)
        values = _block_in_float32(task, job.values, task.values, start, stop)
        for panel in panels():
            first, end = start.at_least(panel.seen[0]), stop.at_most(panel.seen[1])
            with k.when(first < end):
                scores, keep = k.scratch(F32, BLOCK_KEYS * lanes), k.stack(F32, lanes)
                multiply, count = _multiplying(task.tile), end - first
                left = keys.row(first - start), keys.row_stride, keys.column_stride
                k.call(multiply, *left, count, depth, panel.queries, scores, 0, keep)
                keep[0] = _weigh(task, panel.first_row, scores, first, count)
                left = values.row(first - start), values.column_stride, values.row_stride
                k.call(multiply, *left, width, count, scores, panel.sums, 1, keep)

    for panel in panels():
        k.call(transpose_block(k.target, F32), panel.sums, lanes, width, panel.rows, results, width)
        task.finish(panel.first_row, panel.rows, results)


def _block_in_float32(task: Task, tensor: Tensor, matrix: Matrix, start: Vector, stop: Vector) -> Matrix:
    """Narrow keys or values are widened once for all of the task's panels."""
    if tensor.dtype == F32:
        return matrix._replace(start=matrix.row(start))
    k, size = task.k, tensor.shape[-1]
    block = Matrix(k.scratch(F32, BLOCK_KEYS * size), 0, k.size(size), 1)
    for key in k.range(start, stop):
        for column, lanes in along_row(k, size):
            block.row(key - start)[column] = load_widened(tensor, matrix.row(key), column, lanes)
    return block


def _weigh(task: Task, row: Vector, scores: Pointer, first_key: Vector, keys: Vector) -> Vector:
    """Turn a panel's products into weights. Gives the factor by which its sums so far must be scaled."""
    k, job, lanes, term = task.k, task.job, task.tile.columns, task.job.scores.term

    def in_block(bounds: Pointer) -> Vector:
        return (bounds.load(row, lanes) - first_key).clamp(0, BLOCK_KEYS).to(I32)

    starts, stops = in_block(task.starts) if job.starts else None, in_block(task.stops) if job.stops else None
    rows = {task.head_axis: task.heads.load(row, lanes), task.query_axis: task.positions.load(row, lanes)}
    in_panel = task.place.at(rows).hoist(term)
    peak = k.variable(task.peaks.load(row, lanes))
    for key in k.range(keys):
        products = scores.load(key * lanes, lanes)
        score = in_panel.at({task.key_axis: first_key + key}).with_accumulator(products).value(term)
        if starts is not None:
            score = where(starts <= key.to(I32), score, -math.inf)
        if stops is not None:
            score = where(stops > key.to(I32), score, -math.inf)
        if score is not products:
            scores[key * lanes] = score.splat(lanes)
        peak.value = where(peak.value > score, peak.value, score)

    shift, total = softmax_shift(peak.value), k.variable(k.constant(0, F32, lanes))
    for key in k.range(keys):
        scores[key * lanes] = weight = maths.attention_weight(scores.load(key * lanes, lanes) - shift)
        total.value += weight
    keep = maths.attention_weight(task.peaks.load(row, lanes) - shift)
    task.peaks[row], task.totals[row] = peak.value, fma(task.totals.load(row, lanes), keep, total.value)
    return keep


@functools.cache
def _packing(tile: Tile) -> Routine:
    """Transpose the rows that begin at some offsets into the lanes of a panel."""
    f = Function("pack", tile.target)
    matrix, offsets, column_stride = f.pointer_parameter(F32), f.pointer_parameter(I64), f.parameter()
    depth, panel = f.parameter(), f.pointer_parameter(F32)
    for first in f.range(0, tile.columns, tile.lanes):
        starts = [matrix + offsets[first + lane] for lane in range(tile.lanes)]
        in_squares = where(column_stride == 1, depth - depth % tile.lanes, 0)
        for step in f.range(0, in_squares, tile.lanes):
            for offset, vector in enumerate(transposed([start.load(step, tile.lanes) for start in starts])):
                panel[(step + offset) * tile.columns + first] = vector
        for step in f.range(in_squares, depth):
            panel[step * tile.columns + first] = join([start[step * column_stride] for start in starts])
    return f.finish()


@functools.cache
def _multiplying(tile: Tile) -> Routine:
    """A strided matrix times one panel, into another. If it `accumulates`, what was there is scaled by `keep`."""
    f = Function("strided_tiles", tile.target)
    matrix, row_stride, column_stride = f.pointer_parameter(F32), f.parameter(), f.parameter()
    rows, depth = f.parameter(), f.parameter()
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
            starts = [matrix + (first + row) * row_stride for row in range(count)]
            for step, unroll in f.strips(0, depth, [2, 1] if count == tile.rows else [1]):
                for at in (step + offset for offset in range(unroll)):
                    tile.step(sums, [start + at * column_stride for start in starts], panel + at * tile.columns)
            # Adding what was there only now rounds it once a block, not once a key.
            with f.when(accumulates != 0):
                for total, row_start, column in cells:
                    total.value = fma(row_start.load(column, tile.lanes), keep.load(column, tile.lanes), total.value)
            for total, row_start, column in cells:
                row_start[column] = total.value
    return f.finish()
