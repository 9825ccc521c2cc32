"""Binary search without branches. Every search takes as many steps, so the processor overlaps neighbouring ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import where
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import Buffer

_WORK_OF_A_SEARCH = 200


@dataclass(eq=False)
class Search(TiledJob):
    source: Tensor  # all three are dense
    keys: Tensor
    positions: Tensor

    def inputs(self) -> list[Tensor]:
        return [self.source, self.keys]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.positions)]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        return replace(self, schedule=Schedule.in_pieces([self.source.size], _WORK_OF_A_SEARCH))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        source, keys, positions = map(k.start_of, (self.source, self.keys, self.positions))
        count, (piece,) = k.argument(self.keys.size), ranges
        for element in k.range(piece.start, piece.stop):
            sought, first, length = source[element], k.variable(0), k.variable(count)
            with k.forever() as leave_if:
                leave_if(length.value <= 1)
                middle = first.value + (length.value >> 1)
                first.update_if(keys[middle] <= sought, middle)
                length.value -= length.value >> 1
            position = where(keys[first.value] == sought, first.value, count)
            if self.source.dtype.kind == "f":
                position = where(sought.is_nan() & keys[count - 1].is_nan(), count - 1, position)
            positions[element] = position
