"""Tree ensembles. Several trees are walked at once, without branches, so that their loads overlap.

Every test has one form, `inputs[feature] >= threshold`, which NaN fails. The inputs are the features
that the trees use, some of them negated. A leaf is a node that leads to itself, at a negative index.
"""

import functools
import operator
from dataclasses import dataclass

from onnxjit.codegen.vectors import I32, I64, Vector
from onnxjit.compiler.cpu.kernel import CpuKernel, vector_widths
from onnxjit.compiler.loops import scalars
from onnxjit.compiler.loops.jobs import Job, buffer_of
from onnxjit.compiler.loops.scalars import SCALARS
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim, ceil_div, maximum, minimum
from onnxjit.providers.interface import Buffer

TREES_AT_ONCE = 8
# A node, in 32-bit words: the next node if its test fails and if it holds, the input, and the threshold.
FEATURE, THRESHOLD = 2, 3
# A task's rows share each group of trees while it is in the cache.
_TASK_ROWS, _TASK_INPUTS = 128, 4096


@dataclass(eq=False)
class Forest(Job):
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

    def emit(self, k: CpuKernel) -> Dim:
        dtype, (row_count, targets) = self.rows.dtype, self.result.shape
        task_rows = minimum(maximum(_TASK_INPUTS // self.features.size, 8), _TASK_ROWS)
        task_rows = minimum(task_rows, maximum(row_count // 8, 4))
        first = k.task * k.argument(task_rows)
        count = (k.argument(row_count) - first).at_most(k.argument(task_rows))
        rows, (row_stride, feature_stride) = k.start_of(self.rows), k.strides_of(self.rows)
        features, signs, nodes, roots, leaf_values = map(k.start_of, self.inputs()[1:])
        inputs, input_count = k.scratch(dtype, task_rows * self.features.size), k.argument(self.features.size)
        result = k.start_of(self.result) + first * k.size(targets)
        combine, neutral = SCALARS[self.combine].code, scalars.neutral(self.combine, dtype)
        widths = vector_widths(targets, 4, 16) if targets != 2 else [2]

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
                for target, lanes in k.strips(0, k.size(targets), widths):
                    values = (leaf.load(target, lanes) for leaf in reached)
                    totals[target] = functools.reduce(combine, values, totals.load(target, lanes))
        return ceil_div(row_count, task_rows)
