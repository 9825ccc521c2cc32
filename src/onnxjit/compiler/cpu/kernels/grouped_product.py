"""Products in which data picks a matrix for each row, as in a mixture of experts.

    sort the rows by their groups                            # one task
    for each group in use, and each block of its columns:    # one tile
        multiply that group's rows by the block, as any product does

The weights of a group that no row picks are never read, and the others are read once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I64, Index, Vector
from onnxjit.compiler.cpu.kernel import CpuKernel, covering_widths
from onnxjit.compiler.cpu.kernels.product import Product
from onnxjit.compiler.cpu.schedule import Range, Schedule
from onnxjit.compiler.loops.jobs import Job, buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, ceil_div, maximum
from onnxjit.providers.interface import Buffer

SPAN_SIZE = 3  # a group, where its rows begin among the sorted ones, and how many they are


@dataclass(eq=False)
class SortByGroup(Job):
    """A counting sort. All tensors are dense int64."""

    choices: Tensor  # each row's group, already checked
    groups: Dim
    rows: Tensor  # their numbers, sorted
    spans: Tensor  # [the most groups that can be in use, SPAN_SIZE]. Those left over have no rows.

    def inputs(self) -> list[Tensor]:
        return [self.choices]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.rows), buffer_of(self.spans)]

    def emit(self, k: CpuKernel) -> Dim:
        choices, rows, spans = map(k.start_of, (self.choices, self.rows, self.spans))
        groups, row_count, cursors = k.argument(self.groups), k.argument(self.rows.size), k.scratch(I64, self.groups)
        for group in k.range(groups):
            cursors[group] = 0
        for row in k.range(row_count):
            cursors[choices[row]] += 1

        placed, filled = k.variable(0), k.variable(0)
        for group in k.range(groups):
            count, cursors[group] = cursors[group], placed.value
            with k.when(count > 0):
                span = spans + filled.value
                span[0], span[1], span[2] = group, placed.value, count
                placed.value += count
                filled.value += SPAN_SIZE
        for position in k.range(filled.value, k.argument(self.spans.size)):
            spans[position] = 0

        for row in k.range(row_count):
            group = choices[row]
            rows[cursors[group]] = row
            cursors[group] += 1
        return 1


@dataclass(eq=False)
class GroupedProduct(Product):
    """The groups are the batch of `right`. The body and `left` gain that axis when the job is scheduled."""

    rows: Tensor
    spans: Tensor

    def inputs(self) -> list[Tensor]:
        return [*super().inputs(), self.rows, self.spans]

    def multiply_adds(self) -> Dim:
        return self.rows.size * self.body.shape[-1] * self.micro_kernel.depth_of(self.left.shape[-1])

    def scheduled(self, target: Target, threads: Dim) -> Self:
        micro, spans, columns = self.micro_kernel, self.spans.shape[0], self.body.shape[-1]
        body, left = (x.split([1, *x.shape]) for x in (self.body, self.left))
        job = replace(self, body=body, left=left)
        # Groups share the threads, as they do the rows.
        rows, threads = (ceil_div(total, maximum(spans, 1)) for total in (self.rows.size, threads))
        block = job._block_panels(target, rows, maximum(threads, 1)) * micro.columns
        widths = covering_widths(columns, micro.lanes, micro.widest)
        return replace(job, schedule=Schedule((spans, columns), (block,), widths=widths))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        spans, columns = ranges
        span = k.start_of(self.spans) + spans.start * SPAN_SIZE
        with k.when(span[2] > 0):
            self.multiply(k, {0: span[0]}, columns, Range(span[1], span[2]), span[2])

    def _row_walker(self, k: CpuKernel, sizes: Sequence[Index], first: Vector) -> Callable[[], list[Vector]]:
        place = k.variable(first)

        def next_row() -> list[Vector]:
            row = k.start_of(self.rows)[place.value]
            place.value += 1
            return k.unravel(row, sizes)

        return next_row
