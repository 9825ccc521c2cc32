"""Attention, without ever storing the scores.

    for each head of keys, each stretch of its rows, and each split of its keys:  # shared among tasks
        for each block of the keys that these rows see:
            for each panel of rows, or each few rows:
                work out the scores, and rescale the sums so far if a row's peak has risen
                add the weighted values

A head that has only one panel of rows would be one task, so its keys are split. The split depends on the ranges alone,
and a second kernel merges the parts in order, so the results do not depend on the number of threads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen import maths
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F32, fma
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.kernels import attention_panels, attention_rows
from onnxjit.compiler.cpu.kernels.attention_task import (
    MAX_SPLITS,
    MAX_TASK_PANELS,
    MIN_SPLIT_KEYS,
    Matrix,
    Task,
    along_row,
    gives_zeros,
    softmax_shift,
    write_row,
)
from onnxjit.compiler.cpu.kernels.tiles import float_tile
from onnxjit.compiler.cpu.lowering import CpuLowering
from onnxjit.compiler.cpu.schedule import TASKS_PER_THREAD, Range, Schedule, TiledJob
from onnxjit.compiler.loops import attention_job
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.lowering import Lowering
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import is_static
from onnxjit.graph.dims import Dim, ceil_div, is_at_most, maximum, minimum, product, provably_at_most
from onnxjit.providers.interface import Buffer


@dataclass(eq=False)
class Attention(attention_job.Attention, TiledJob):
    # [*batch, splits, rows, width + 2], written in place of the result if there are several splits.
    # A row's sums are followed by its peak and its total weight.
    parts: Tensor | None = None
    reads_int8 = True

    def add_to(self, lowering: Lowering) -> None:
        """One plan serves a prompt and the tokens after it, so whether the keys are split is arithmetic on sizes."""
        assert isinstance(lowering, CpuLowering)
        keys, width, panel_rows = *self.values.shape[-2:], lowering.target.tile_columns
        is_one_panel = is_at_most(self.rows, panel_rows)
        splits = maximum(minimum(ceil_div(keys, MIN_SPLIT_KEYS), MAX_SPLITS) * is_one_panel, 1)
        if not is_static(splits, 1):
            self.parts = lowering.allocate(F32, [*self.batch_shape, splits, minimum(self.rows, panel_rows), width + 2])
        super().add_to(lowering)
        if self.parts:
            lowering.add(Merge(self.parts, self.result, self.zero_rows))

    def writes(self) -> list[Buffer]:
        return [buffer_of(x) for x in (self.result, self.parts) if x]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        panel_rows, splits = target.tile_columns, self.parts.shape[-3] if self.parts else 1
        # Few heads are cut finer, so that every thread has work. Causal tasks differ in length, so each needs more.
        all_panels = ceil_div(self.rows, panel_rows) * product(self.batch_shape)
        panels = maximum(minimum(all_panels // (2 * TASKS_PER_THREAD * threads), MAX_TASK_PANELS), 1)
        return replace(self, schedule=Schedule((*self.batch_shape, self.rows, splits), (panels * panel_rows, 1)))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        tile, (*batch, rows, split) = float_tile(k.target, F32), ranges
        task = Task(self, k, tile, [along.start for along in batch], rows.start, k.index(rows.size))
        if self.parts:
            task.take_split(split.start, self.parts)

        few_rows = attention_rows.most_rows(self, tile)
        if provably_at_most(self.rows, few_rows):
            attention_rows.attend(task)
        elif provably_at_most(few_rows, 0) or provably_at_most(few_rows + 1, self.rows):
            attention_panels.attend(task)
        else:
            has_few_rows = k.argument(self.rows) <= k.argument(few_rows)
            with k.when(has_few_rows):
                attention_rows.attend(task)
            with k.when(~has_few_rows):
                attention_panels.attend(task)


@dataclass(eq=False)
class Merge(TiledJob):
    """Adds up the parts of an attention whose keys were split. It has no tasks when they were not."""

    parts: Tensor
    result: Tensor
    zero_rows: attention_job.ZeroRows

    def inputs(self) -> list[Tensor]:
        return [self.parts]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.result)]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        *batch_shape, splits, _, _ = self.parts.shape
        return replace(self, schedule=Schedule((*batch_shape, minimum(splits - 1, 1))))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        splits, (group, queries, width) = self.parts.shape[-3], self.result.shape[-3:]
        batch = [along.start for along in ranges[:-1]]
        parts, result = Matrix.of(k, self.parts, batch), Matrix.of(k, self.result, batch)
        count, sums, weights = k.argument(splits), k.scratch(F32, width), k.stack(F32, MAX_SPLITS)
        peak_column, total_column = k.size(width), k.size(width + 1)
        for row in k.range(k.argument(group * queries)):
            peak, total = k.variable(k.constant(-math.inf, F32)), k.variable(k.constant(0, F32))
            for split in k.range(count):
                peak.value = peak.value.at_least(parts.row(row, split)[peak_column])
            for split in k.range(count):
                part = parts.row(row, split)
                weights[split] = weight = maths.attention_weight(part[peak_column] - softmax_shift(peak.value))
                total.value = fma(part[total_column], weight, total.value)
            for column, lanes in along_row(k, width):
                weighted = k.variable(k.constant(0, F32, lanes))
                for split in k.range(count):
                    weighted.value = fma(parts.row(row, split).load(column, lanes), weights[split], weighted.value)
                sums[column] = weighted.value
            target = result.row(row // k.size(group), row % k.size(group))
            write_row(k, target, sums, width, total.value, gives_zeros(self.zero_rows, total.value))
