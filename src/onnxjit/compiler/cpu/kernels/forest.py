"""Tree ensembles. Several trees are walked at once, without branches, so that their loads overlap.

Every test has one form, `inputs[feature] >= threshold`, which NaN fails. The inputs are the features
that the trees use, some of them negated. A leaf is a node that leads to itself, at a negative index.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F32, I32, I64, Vector
from onnxjit.compiler.cpu.kernel import CpuKernel, vector_widths
from onnxjit.compiler.cpu.schedule import TASKS_PER_THREAD, Range, Schedule, TiledJob
from onnxjit.compiler.loops import scalars
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.scalars import SCALARS
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, maximum, minimum
from onnxjit.providers.interface import Buffer

TREES_AT_ONCE = 8
# A node, in 32-bit words: the next node if its test fails and if it holds, the input, and the threshold.
FEATURE, THRESHOLD = 2, 3
# A task's rows share each group of trees while it is in the cache.
_TASK_ROWS = 128


@dataclass(eq=False)
class Forest(TiledJob):
    rows: Tensor  # [rows, features], in memory
    features: Tensor  # [inputs]: the feature that each is
    signs: Tensor  # [inputs]
    nodes: Tensor  # from the middle of a table of words, which links are relative to
    roots: Tensor
    leaf_values: Tensor  # [leaves, targets]; a leaf's input word holds 0, and its threshold word its number
    combine: str
    result: Tensor  # [rows, targets], dense

    def inputs(self) -> list[Tensor]:
        return [self.rows, self.features, self.signs, self.nodes, self.roots, self.leaf_values]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.result)]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        rows, targets = self.result.shape
        # The rows' inputs take half of the first-level cache.
        cached = minimum(maximum(target.l1_bytes // 2 // (F32.itemsize * self.features.size), 8), _TASK_ROWS)
        task_rows = minimum(cached, maximum(rows // (TASKS_PER_THREAD * threads), 4))
        widths = vector_widths(targets, 4, 16) if targets != 2 else (2,)
        return replace(self, schedule=Schedule((rows,), (task_rows,), widths=widths))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        dtype, targets, ((first, count),) = self.rows.dtype, self.result.shape[1], ranges
        rows, (row_stride, feature_stride) = k.start_of(self.rows), k.strides_of(self.rows)
        features, signs, nodes, roots, leaf_values = map(k.start_of, self.inputs()[1:])
        inputs, input_count = (
            k.scratch(dtype, self.schedule.tile[0] * self.features.size),
            k.argument(self.features.size),
        )
        result = k.start_of(self.result) + first * k.size(targets)
        combine, neutral = SCALARS[self.combine].code, scalars.neutral(self.combine, dtype)

        for row in k.range(count):
            for number in k.range(input_count):
                feature = rows[(first + row) * row_stride + features[number].to(I64) * feature_stride]
                inputs[row * input_count + number] = feature * signs[number]
            for target in k.range(k.size(targets)):
                result[row * k.size(targets) + target] = neutral

        def step(node: Vector, row: Vector) -> Vector:
            at = nodes + node
            holds = inputs[row * input_count + at[FEATURE].to(I64)] >= (at + THRESHOLD).view(dtype)[0]
            return at[holds.to(I64)].to(I64)

        for tree in k.range(0, k.argument(self.roots.size), TREES_AT_ONCE):
            for row in k.range(count):
                walkers = [k.variable(roots[tree + offset].to(I64)) for offset in range(TREES_AT_ONCE)]
                with k.forever() as leave_if:
                    for walker in walkers * 2:
                        walker.value = step(walker.value, row)
                    leave_if(functools.reduce(operator.and_, (walker.value for walker in walkers)) < 0)
                reached = [
                    leaf_values + nodes[walker.value + THRESHOLD].to(I32) * k.size(targets) for walker in walkers
                ]
                totals = result + row * k.size(targets)
                for target, lanes in k.strips(0, k.size(targets), self.schedule.widths):
                    values = (leaf.load(target, lanes) for leaf in reached)
                    totals[target] = functools.reduce(combine, values, totals.load(target, lanes))
