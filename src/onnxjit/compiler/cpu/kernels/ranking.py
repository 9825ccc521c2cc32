"""What the kernels that rank elements share: keys, a heap and a sort.

Elements are compared by integer keys that grow with them, so NaN and the direction need no cases.
"""

import functools
from typing import NamedTuple

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I32, I64, DType, Index, Vector, where

_DIGITS = 256
# Up to this many entries, comparing each with all is quicker than going through the digits.
_FEW = 128


def key_dtype(dtype: DType) -> DType:
    return I64 if dtype.itemsize == 8 else I32


def ascending(x: Vector) -> Vector:
    """Signed integers in the order of these numbers. NaN is the greatest, and the two zeros are equal."""
    dtype = key_dtype(x.dtype)
    greatest = (1 << 8 * dtype.itemsize - 1) - 1
    if x.dtype.kind == "f":
        magnitude = x.view(dtype) & greatest
        return where(x.is_nan(), greatest, where(x < 0.0, -magnitude, magnitude))
    return x.to(dtype) ^ ~greatest if x.dtype.kind == "u" else x.to(dtype)


class Entry(NamedTuple):
    key: Vector
    position: Vector

    def is_below(self, other: "Entry") -> Vector:
        """Of equal keys, the earlier ranks higher."""
        return (self.key < other.key) | ((self.key == other.key) & (self.position > other.position))


class Entries(NamedTuple):
    keys: Pointer
    positions: Pointer

    def get(self, slot: Index) -> Entry:
        return Entry(self.keys[slot], self.positions[slot])

    def put(self, slot: Index, entry: Entry) -> None:
        self.keys[slot], self.positions[slot] = entry

    def sink(self, entry: Entry, slot: Index, size: Vector) -> None:
        """In a heap whose root ranks lowest: replace what is in a slot, keeping the order below it."""
        f = self.keys.function
        f.call(_sinking(f.target, self.keys.dtype), *self, *entry, slot, size)

    def sort(self, size: Vector, spare: "Entries") -> None:
        """By rising key. Equal keys keep their order. There must be room for a vector of keys beyond the last."""
        f = self.keys.function
        f.call(_sorting(f.target, self.keys.dtype), *self, *spare, size)


def _parameters(f: Function, dtype: DType) -> Entries:
    return Entries(f.pointer_parameter(dtype), f.pointer_parameter(I64))


@functools.cache
def _sinking(target: Target, dtype: DType) -> Routine:
    f = Function("sink", target)
    heap = _parameters(f, dtype)
    entry, hole, size = Entry(f.parameter(dtype), f.parameter()), f.variable(f.parameter()), f.parameter()
    with f.forever() as leave_if:
        left = hole.value * 2 + 1
        leave_if(left >= size)
        right = (left + 1).at_most(size - 1)
        slot = left + heap.get(right).is_below(heap.get(left)).to(I64)
        child = heap.get(slot)
        leave_if(entry.is_below(child))
        heap.put(hole.value, child)
        hole.value = slot
    heap.put(hole.value, entry)
    return f.finish()


@functools.cache
def _sorting(target: Target, dtype: DType) -> Routine:
    """A radix sort of each key's distance from the least, two bytes a round, for as many as the greatest has."""
    f = Function("sort", target)
    entries, spare, size = _parameters(f, dtype), _parameters(f, dtype), f.parameter()
    with f.when(size <= _FEW):
        _sort_by_counting(entries, spare, size)
        f.leave()
    places, bits = f.stack(I64, _DIGITS), 8 * dtype.itemsize
    least, greatest = f.variable(f.constant((1 << bits - 1) - 1, dtype)), f.variable(f.constant(-1 << bits - 1, dtype))
    for slot in f.range(size):
        key = entries.keys[slot]
        least.value, greatest.value = least.value.at_most(key), greatest.value.at_least(key)

    def distribute(source: Entries, result: Entries, shift: Vector) -> None:
        def digit(key: Vector) -> Vector:
            return (((key - least.value) >> shift.to(dtype)) & _DIGITS - 1).to(I64)

        for first in f.range(0, _DIGITS, 8):
            places[first] = f.constant(0, I64, 8)
        for slot in f.range(size):
            places[digit(source.keys[slot])] += 1
        total = f.variable(0)
        for number in f.range(_DIGITS):
            places[number], total.value = total.value, total.value + places[number]
        for slot in f.range(size):
            entry = source.get(slot)
            number = digit(entry.key)
            place = places[number]
            result.put(place, entry)
            places[number] = place + 1

    for shift in f.range(0, bits, 16):
        with f.when((greatest.value - least.value) >> shift.to(dtype) != 0):
            distribute(entries, spare, shift)
            distribute(spare, entries, shift + 8)
    return f.finish()


def _sort_by_counting(entries: Entries, spare: Entries, size: Vector) -> None:
    f, dtype = size.function, entries.keys.dtype
    lanes = f.target.lanes
    entries.keys[size] = f.constant((1 << 8 * dtype.itemsize - 1) - 1, dtype, lanes)
    for slot in f.range(size):
        entry, ahead = entries.get(slot), f.variable(f.constant(0, I32, lanes))
        for first in f.range(0, size, lanes):
            keys, is_earlier = entries.keys.load(first, lanes), f.constants(range(lanes), I32) < (slot - first).to(I32)
            ahead.value += ((keys < entry.key) | ((keys == entry.key) & is_earlier)).to(I32)
        spare.put(ahead.value.reduced(Vector.__add__), entry)
    for slot in f.range(size):
        entries.put(slot, spare.get(slot))
