"""Finding where the best elements of each row are, with a heap of the best so far.

Elements are compared by integer keys that grow with their merit, so NaN and the direction need no
cases. The heap's root is the worst that it holds, and whole vectors that do not beat it are skipped.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I32, I64, DType, Index, Vector, where
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob, starts
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor, index_of
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import Buffer

# In operations on one element: what a place in the heap costs over the length of a row.
_HEAP_WORK = 500


class _Entry(NamedTuple):
    key: Vector
    position: Vector

    def is_worse_than(self, other: "_Entry") -> Vector:
        """Of equal elements, the earlier is the better."""
        return (self.key < other.key) | ((self.key == other.key) & (self.position > other.position))


class _Heap(NamedTuple):
    keys: Pointer
    positions: Pointer

    def get(self, slot: Index) -> _Entry:
        return _Entry(self.keys[slot], self.positions[slot])

    def put(self, slot: Index, entry: _Entry) -> None:
        self.keys[slot], self.positions[slot] = entry

    def sink(self, entry: _Entry, slot: Index, size: Vector) -> None:
        """Replace what is in a slot, keeping the heap's order below it."""
        f = self.keys.function
        f.call(_sinking(f.target, self.keys.dtype), *self, *entry, slot, size)


@dataclass(eq=False)
class TopK(TiledJob):
    source: Tensor  # [*rows, length]
    positions: Tensor  # [*rows, count], dense; the best first
    largest: bool

    def inputs(self) -> list[Tensor]:
        return [self.source]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.positions)]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        (*rows, length), count = self.source.shape, self.positions.shape[-1]
        return replace(self, schedule=Schedule.in_pieces([*rows, 1], length + count * _HEAP_WORK))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        keys = k.scratch(I64 if self.source.term.dtype.itemsize == 8 else I32, self.positions.shape[-1])
        row, size = Evaluator(k).at(starts(ranges[:-1])), k.argument(self.positions.shape[-1])
        with k.when(size > 0):
            # The heap is built in the result, and sorted there.
            start = row.at({self.source.rank - 1: 0}).value(index_of(self.positions))
            heap = _Heap(keys, k.buffer(buffer_of(self.positions)) + start)
            self._select(row, heap, size, k.argument(self.source.shape[-1]))
            _sort(k, heap, size)

    def _select(self, row: Evaluator, heap: _Heap, size: Vector, length: Vector) -> None:
        k = row.k

        def keys_at(position: Vector, lanes: int = 1) -> Vector:
            keys = _ascending(row.at({self.source.rank - 1: position}, lanes).value(self.source.term), heap.keys.dtype)
            return keys if self.largest else ~keys

        for done in k.range(size):
            slot = size - 1 - done
            heap.sink(_Entry(keys_at(slot), slot), slot, size)
        for first, lanes in k.strips(size, length, [2 * k.target.lanes, 1]):
            with k.when((keys_at(first, lanes) > heap.keys[0]).any(), rarely=True):
                for position in k.range(first, first + lanes):
                    key = keys_at(position)
                    with k.when(key > heap.keys[0]):
                        heap.sink(_Entry(key, position), 0, size)


def _sort(f: Function, heap: _Heap, size: Vector) -> None:
    for done in f.range(1, size):
        end = size - done
        displaced = heap.get(end)
        heap.put(end, heap.get(0))
        heap.sink(displaced, 0, end)


def _ascending(x: Vector, dtype: DType) -> Vector:
    """Signed integers in the order of these numbers. NaN is the greatest, and the two zeros are equal."""
    greatest = (1 << 8 * dtype.itemsize - 1) - 1
    if x.dtype.kind == "f":
        magnitude = x.view(dtype) & greatest
        return where(x.is_nan(), greatest, where(x < 0.0, -magnitude, magnitude))
    return x.to(dtype) ^ ~greatest if x.dtype.kind == "u" else x.to(dtype)


@functools.cache
def _sinking(target: Target, dtype: DType) -> Routine:
    f = Function("sink", target)
    heap = _Heap(f.pointer_parameter(dtype), f.pointer_parameter(I64))
    entry, hole, size = _Entry(f.parameter(dtype), f.parameter()), f.variable(f.parameter()), f.parameter()
    with f.forever() as leave_if:
        left = hole.value * 2 + 1
        leave_if(left >= size)
        right = (left + 1).at_most(size - 1)
        slot = left + heap.get(right).is_worse_than(heap.get(left)).to(I64)
        child = heap.get(slot)
        leave_if(entry.is_worse_than(child))
        heap.put(hole.value, child)
        hole.value = slot
    heap.put(hole.value, entry)
    return f.finish()
