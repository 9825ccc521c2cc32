"""Listing where the true elements of a vector are.

    for each vector of elements that has a true one:
        for each lane: write its position after those found so far, and count it if it is true

Writing every lane and counting only some has no branch to mispredict.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I64
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import Buffer

_LANES = 8


@dataclass(eq=False)
class Find(TiledJob):
    mask: Tensor  # a vector of booleans
    positions: Tensor  # as long, in memory
    count: Tensor

    def inputs(self) -> list[Tensor]:
        return [self.mask]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.positions), buffer_of(self.count)]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        return replace(self, schedule=Schedule(widths=(_LANES, 1)))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        positions, found = k.start_of(self.positions), k.variable(0)
        everywhere = Evaluator(k).hoist(self.mask.term)
        for first, lanes in k.strips(0, k.argument(self.mask.shape[0]), self.schedule.widths):
            are_true = everywhere.at({0: first}, lanes).value(self.mask.term).splat(lanes)
            with k.when(are_true.any()):
                for lane in range(lanes):
                    positions[found.value] = first + lane
                    found.value += are_true[lane].to(I64)
        k.start_of(self.count)[0] = found.value
