"""Class probabilities from those of each pair of classes. `ops/ml/linear.py` has the method.

for each row:
    Q from the pairs' probabilities; p uniform
    until every element of Qp is near p'Qp:
        for each class: move its p so that its own element is, and scale p and Qp so that p sums to 1
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F64, Vector, where
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim
from onnxjit.ops.ml.linear import COUPLING_ROUNDS, COUPLING_TOLERANCE, LEAST_PROBABILITY
from onnxjit.providers.interface import Buffer

_WORK_OF_A_PAIR = 200


@dataclass(eq=False)
class Coupling(TiledJob):
    first_wins: Tensor  # [rows, pairs], dense
    result: Tensor  # [rows, classes], dense

    def inputs(self) -> list[Tensor]:
        return [self.first_wins]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.result)]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        rows, pairs = self.first_wins.shape
        return replace(self, schedule=Schedule.in_pieces([rows], pairs * _WORK_OF_A_PAIR))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        size, (rows,) = self.result.shape[1], ranges
        classes, pairs = k.argument(size), k.argument(self.first_wins.shape[1])
        quadratic, probabilities, slopes = k.scratch(F64, size * size), k.scratch(F64, size), k.scratch(F64, size)
        for row in k.range(rows.start, rows.stop):
            _fill_quadratic(k, quadratic, k.start_of(self.first_wins) + row * pairs, classes)
            _minimise(k, quadratic, probabilities, slopes, classes)
            for i in k.range(classes):
                k.start_of(self.result)[row * classes + i] = probabilities[i].to(self.result.dtype)


def _fill_quadratic(k: CpuKernel, quadratic: Pointer, first_wins: Pointer, classes: Vector) -> None:
    for i in k.range(classes):
        quadratic[i * classes + i] = 0.0
    pair = k.variable(0)
    for i in k.range(classes):
        for j in k.range(i + 1, classes):
            given = first_wins[pair.value]
            wins = where(given.is_nan(), given, given.clamp(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)).to(F64)
            loses = 1.0 - wins
            quadratic[i * classes + j] = quadratic[j * classes + i] = -wins * loses
            quadratic[i * classes + i] += loses * loses
            quadratic[j * classes + j] += wins * wins
            pair.value += 1


def _minimise(k: CpuKernel, quadratic: Pointer, probabilities: Pointer, slopes: Pointer, classes: Vector) -> None:
    def dot(left: Pointer, right: Pointer) -> Vector:
        total = k.variable(k.constant(0, F64))
        for j in k.range(classes):
            total.value += left[j] * right[j]
        return total.value

    for i in k.range(classes):
        probabilities[i] = 1.0 / classes.to(F64)
    for i in k.range(classes):
        slopes[i] = dot(quadratic + i * classes, probabilities)
    rounds = k.variable(0)
    with k.forever() as leave_if:
        level, has_converged = dot(slopes, probabilities), k.variable(classes > 0)
        for i in k.range(classes):
            has_converged.value &= abs(level - slopes[i]) < COUPLING_TOLERANCE / classes.to(F64)
        leave_if(has_converged.value | (rounds.value == COUPLING_ROUNDS))
        rounds.value += 1
        for i in k.range(classes):
            step = (dot(slopes, probabilities) - slopes[i]) / quadratic[i * classes + i]
            probabilities[i] += step
            scale = 1.0 / (step + 1.0)
            for j in k.range(classes):
                probabilities[j] *= scale
                slopes[j] = (slopes[j] + step * quadratic[i * classes + j]) * scale
