"""Listing the distinct elements of a vector as they first appear, with a hash table that is at most half full."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I64, U64, Vector
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.kernels.ranking import ascending, key_dtype
from onnxjit.compiler.cpu.schedule import Range, TiledJob
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import Buffer

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


@dataclass(eq=False)
class Unique(TiledJob):
    source: Tensor
    # The rest are in memory, and all but the count are as long as the source.
    firsts: Tensor
    count: Tensor
    inverse: Tensor
    occurrences: Tensor

    def inputs(self) -> list[Tensor]:
        return [self.source]

    def writes(self) -> list[Buffer]:
        return [*map(buffer_of, (self.firsts, self.count, self.inverse, self.occurrences))]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        return self

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        firsts, inverse, occurrences = map(k.start_of, (self.firsts, self.inverse, self.occurrences))
        size, lanes = self.source.size, k.target.lanes
        # A slot holds the number of a distinct element, or -1.
        table, keys = k.scratch(I64, 4 * size + lanes), k.scratch(key_dtype(self.source.term.dtype), size)
        bits = k.variable(1)
        with k.forever() as leave_if:
            leave_if(k.constant(1) << bits.value >= k.argument(2 * size))
            bits.value += 1
        slots = k.constant(1) << bits.value
        for first in k.range(0, slots, lanes):
            table[first] = k.constant(-1, I64, lanes)

        count = k.variable(0)
        for position in k.range(k.argument(size)):
            key = ascending(Evaluator(k).at({0: position}).value(self.source.term))
            # With the table's address mixed in, no one input collides in every process.
            slot = k.variable((_mixed(key.to(I64) + table.address()) >> (64 - bits.value).to(U64)).to(I64))
            with k.forever() as leave_if:
                with k.when(table[slot.value] < 0):
                    table[slot.value], keys[count.value] = count.value, key
                    firsts[count.value], occurrences[count.value] = position, 0
                    count.value += 1
                leave_if(keys[table[slot.value]] == key)
                slot.value = (slot.value + 1) & (slots - 1)
            inverse[position] = number = table[slot.value]
            occurrences[number] += 1
        k.start_of(self.count)[0] = count.value


def _mixed(x: Vector) -> Vector:
    spread = x.to(U64) * _GOLDEN_RATIO
    return (spread ^ (spread >> 32)) * _GOLDEN_RATIO
