"""MurmurHash3 of keys that lie one after another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import U8, Vector, where
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import Dim
from onnxjit.graph.dtypes import UINT32
from onnxjit.ops.hashing import BLOCK_FACTORS, FINAL_MIXES, STATE_INCREMENT
from onnxjit.providers.interface import Buffer

_WORK_OF_A_KEY = 100


@dataclass(eq=False)
class Murmur(TiledJob):
    data: Tensor  # all are dense
    ends: Tensor | None  # of each key, in bytes; without them, each element is a key
    seed: int
    result: Tensor

    def inputs(self) -> list[Tensor]:
        return [self.data] if self.ends is None else [self.data, self.ends]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.result)]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        return replace(self, schedule=Schedule.in_pieces([self.result.size], _WORK_OF_A_KEY))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        data, width, (keys,) = k.start_of(self.data).view(U8), self.data.dtype.itemsize, ranges
        for key in k.range(keys.start, keys.stop):
            start, end = key * width, (key + 1) * width
            if self.ends is not None:
                ends, size = k.start_of(self.ends), k.argument(self.data.size)
                end = ends[key].clamp(0, size)
                start = where(key > 0, ends[(key - 1).at_least(0)], 0).clamp(0, end)
            k.start_of(self.result)[key] = _hash(k, data + start, end - start, self.seed).view(self.result.dtype)


def _hash(k: CpuKernel, key: Pointer, length: Vector, seed: int) -> Vector:
    state, tail = k.variable(k.constant(seed % (1 << 32), UINT32)), k.variable(k.constant(0, UINT32))
    for block in k.range(length >> 2):
        state.value = _rotated(state.value ^ _scrambled(key.view(UINT32)[block]), 13) * 5 + STATE_INCREMENT
    for byte in k.range(length & 3):
        tail.value = tail.value << 8 | key[length - 1 - byte].to(UINT32)
    mixed = state.value ^ _scrambled(tail.value) ^ length.to(UINT32)
    for shift, factor in FINAL_MIXES:
        mixed = (mixed ^ mixed >> shift) * factor
    return mixed


def _scrambled(block: Vector) -> Vector:
    return _rotated(block * BLOCK_FACTORS[0], 15) * BLOCK_FACTORS[1]


def _rotated(word: Vector, bits: int) -> Vector:
    return word << bits | word >> 32 - bits
