"""Finding where the best elements of each row are.

    deal the row out to about 2k groups, and note the best of each
    find a bound that k of those meet, so that at least k elements do, and seldom many more
    list the elements that meet it, and sort them

The best element has the least key.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I32, I64, Index, Vector, where
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.kernels.ranking import Entries, Entry, ascending, key_dtype
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob, starts
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.scalars import neutral
from onnxjit.compiler.loops.tensor import Tensor, index_of
from onnxjit.graph.dims import Dim, ceil_div, minimum
from onnxjit.providers.interface import Buffer

# In operations on one element: what each element that is chosen costs.
_CHOICE_WORK = 100
# The list has room for four times as many as are wanted, and this many more.
_SPARE_ROOM = 1024

_Keys = Callable[[Index, int], Vector]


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
        return replace(self, schedule=Schedule.in_pieces([*rows, 1], length + count * _CHOICE_WORK))

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        row, last, lanes = Evaluator(k).at(starts(ranges[:-1])), self.source.rank - 1, k.target.lanes
        length, count, dtype = self.source.shape[-1], self.positions.shape[-1], key_dtype(self.source.term.dtype)

        def keys_at(position: Index, width: int) -> Vector:
            keys = ascending(row.at({last: position}, width).value(self.source.term).splat(width))
            return ~keys if self.largest else keys

        groups, room = ceil_div(2 * count, lanes) * lanes, minimum(length, 4 * count + _SPARE_ROOM)
        listed, spare = (
            Entries(k.scratch(dtype, room + 2 * lanes), k.scratch(I64, room + 2 * lanes)) for _ in range(2)
        )
        wanted, bound = k.argument(count), k.variable(k.constant(neutral("min", dtype), dtype))
        with k.when(wanted > 0):
            with k.when(k.argument(groups) <= k.argument(length)):
                _note_bests(keys_at, k.argument(length), spare.keys, k.argument(groups))
                bound.value = _bound(spare.keys, k.argument(groups), wanted)

            size = k.variable(0)
            for first, width in k.strips(0, k.argument(length), [lanes, 1]):
                with k.when((keys_at(first, width) <= bound.value).any()):
                    with k.when(size.value > k.argument(room), rarely=True):
                        listed.sort(size.value, spare)
                        size.value, bound.value = wanted, listed.keys[wanted - 1]
                    size.value = _append(listed, size.value, keys_at(first, width), first, bound.value)
            listed.sort(size.value, spare)

            result = k.buffer(buffer_of(self.positions)) + row.at({last: 0}).value(index_of(self.positions))
            for slot in k.range(wanted):
                # There are too few only if another thread changes the input, and positions are read on trust.
                result[slot] = where(slot < size.value, listed.positions[slot], 0)


def _append(listed: Entries, size: Vector, keys: Vector, first: Vector, bound: Vector) -> Vector:
    """Writing every lane and counting only some has no branch to mispredict. Gives the new size."""
    for lane in range(keys.lanes):
        listed.put(size, Entry(keys[lane], first + lane))
        size += (keys[lane] <= bound).to(I64)
    return size


def _note_bests(keys_at: _Keys, length: Vector, bests: Pointer, groups: Vector) -> None:
    """The last few elements, which do not fill a vector, join no group."""
    f, lanes = bests.function, bests.function.target.lanes
    for group in f.range(0, groups, lanes):
        bests[group] = keys_at(group, lanes)
    slot = f.variable(0)
    for position in f.range(groups, length - (lanes - 1), lanes):
        bests[slot.value] = bests.load(slot.value, lanes).at_most(keys_at(position, lanes))
        slot.value = where(slot.value + lanes < groups, slot.value + lanes, 0)


def _bound(keys: Pointer, size: Vector, wanted: Vector) -> Vector:
    """By bisection, a key that the wanted number of these are at most, or a few more."""
    f, lanes = keys.function, keys.function.target.lanes
    least, greatest = f.variable(keys.load(0, lanes)), f.variable(keys.load(0, lanes))
    for first in f.range(lanes, size, lanes):
        part = keys.load(first, lanes)
        least.value, greatest.value = least.value.at_most(part), greatest.value.at_least(part)
    low, high = f.variable(least.value.reduced(Vector.at_most)), f.variable(greatest.value.reduced(Vector.at_least))
    with f.forever() as leave_if:
        leave_if(low.value >= high.value)
        middle = (low.value & high.value) + ((low.value ^ high.value) >> 1)
        counts = f.variable(f.constant(0, I32, lanes))
        for first in f.range(0, size, lanes):
            counts.value += (keys.load(first, lanes) <= middle).to(I32)
        count = counts.value.to(I64).reduced(Vector.__add__)
        high.update_if(count >= wanted, middle)
        low.update_if(count < wanted, middle + 1)
        leave_if((count >= wanted) & (count <= wanted + (wanted >> 3) + 1))
    return high.value
