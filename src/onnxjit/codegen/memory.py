"""Pointers and variables. In checked mode, a pointer knows its buffer and tests every access against it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from onnxjit.codegen import OUT_OF_BOUNDS
from onnxjit.codegen.vectors import BOOL, I64, U8, DType, Index, Operand, Vector, join, picked, type_name, where

if TYPE_CHECKING:
    from onnxjit.codegen.function import Function

CACHE_LINE = 64  # in bytes
_WIDEST_LOAD_BYTES = 512
# Up to this stride, elements are picked out of whole vectors.
MAX_SHUFFLED_STRIDE = 4


@dataclass(frozen=True, eq=False)
class Pointer:
    """Addresses elements, with no promise of alignment. `p[i]` is a scalar and `p.load(i, lanes)` a vector."""

    function: Function
    dtype: DType
    name: str
    extent: tuple[Vector, Vector] | None = None  # the addresses at which its buffer begins and ends

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = offset.to(I64) if isinstance(offset, Vector) else f"i64 {offset:d}"
        name = self.function.assign(f"getelementptr {type_name(self._stored)}, ptr {self.name}, {index}")
        return Pointer(self.function, self.dtype, name, self.extent)

    def _index(self, offset: Index) -> Vector:
        return offset.to(I64) if isinstance(offset, Vector) else self.function.constant(offset, I64)

    @property
    def _stored(self) -> DType:
        return U8 if self.dtype == BOOL else self.dtype

    def view(self, dtype: DType) -> Pointer:
        return replace(self, dtype=dtype)

    def chosen_if(self, condition: Vector, other: Pointer) -> Pointer:
        name = self.function.assign(f"select {condition}, {self}, {other}")
        if self.extent is None or other.extent is None:
            return Pointer(self.function, self.dtype, name)
        start, end = map(condition.select, self.extent, other.extent)
        return Pointer(self.function, self.dtype, name, (start, end))

    def address(self) -> Vector:
        return Vector(self.function, I64, 1, self.function.assign(f"ptrtoint ptr {self.name} to i64"))

    def limited(self, count: Index) -> Pointer:
        """The start of a buffer of `count` elements."""
        if not self.function.target.checked:
            return self
        if self.extent is not None:
            self._check(count, self._index(count) > 0)
        return replace(self, extent=(self.address(), (self + count).address()))

    def _check(self, count: Index, mask: Vector | None = None) -> None:
        if self.extent is not None:
            is_outside = (self.address() < self.extent[0]) | ((self + count).address() > self.extent[1])
            self.function.fail_if(is_outside if mask is None else is_outside & mask, OUT_OF_BOUNDS)

    def _checked_at(self, offsets: Vector, mask: Vector | None) -> Pointer:
        """Test all lanes at once, since a branch for each is slow to compile. Gives a pointer that tests nothing."""
        assert self.extent is not None
        starts = offsets.to(I64) * self.dtype.itemsize + self.address()
        is_outside = (starts < self.extent[0]) | (starts + self.dtype.itemsize > self.extent[1])
        self.function.fail_if(is_outside if mask is None else is_outside & mask, OUT_OF_BOUNDS)
        return replace(self, extent=None)

    def load(self, offset: Index = 0, lanes: int = 1, mask: Vector | None = None) -> Vector:
        """Lanes that `mask` turns off are not read, and give zero."""
        function, source, loaded = self.function, self + offset, type_name(self._stored, lanes)
        if mask is None or mask.lanes == 1:
            source._check(lanes, mask)
            name = source.name
            if mask is not None:
                name = function.assign(f"select {mask}, ptr {name}, ptr {function.zeros(_WIDEST_LOAD_BYTES)}")
            return Vector(function, self._stored, lanes, function.assign(f"load {loaded}, ptr {name}, align 1")).to(
                self.dtype
            )
        if self.extent is not None:
            source = source._checked_at(function.constants(range(lanes), I64), mask)
        if self.dtype.itemsize < 4:
            return join([source.load(lane, mask=mask[lane]) for lane in range(lanes)])
        zeros = function.constant(0, self.dtype, lanes)
        return function.external(f"llvm.masked.load.{zeros.suffix}.p0", [source, mask, zeros], self.dtype, lanes)

    def strided(self, stride: Index, lanes: int) -> Vector:
        if isinstance(stride, int) and stride == 1:
            return self.load(0, lanes)
        if isinstance(stride, int) and 1 < stride <= min(MAX_SHUFFLED_STRIDE, lanes):
            # The last vector is moved back, so that it ends at the last element.
            last, shift = (stride - 1) * lanes, stride - 1
            parts = [self.load(start, lanes) for start in [*range(0, last, lanes), last - shift]]
            return picked(parts, [at if at < last else at + shift for at in range(0, stride * lanes, stride)])
        source = self
        if self.extent is not None:
            source = self._checked_at(self.function.constants([0, lanes - 1], I64) * stride, None)
        return join([source.load(stride * lane) for lane in range(lanes)])

    def gather(self, offsets: Vector, mask: Vector | None = None) -> Vector:
        source, lanes = self if self.extent is None else self._checked_at(offsets, mask), range(offsets.lanes)
        return join([source.load(offsets[lane], mask=None if mask is None else mask[lane]) for lane in lanes])

    def store(self, offset: Index, value: Operand) -> None:
        if not isinstance(value, Vector):
            value = self.function.constant(value, self.dtype)
        assert value.dtype == self.dtype, f"cannot store {value.dtype} as {self.dtype}"
        destination = self + offset
        destination._check(value.lanes)
        self.function.emit(f"store {value.to(self._stored)}, ptr {destination.name}, align 1")

    __getitem__, __setitem__ = load, store

    def prefetch(self, offset: Index = 0, *, level: int = 2) -> None:
        """Ask for a cache line. This never faults, so it may point anywhere."""
        reading, data = "i32 0", "i32 1"
        self.function.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.function.emit(f"call void @llvm.prefetch.p0({self + offset}, {reading}, i32 {4 - level}, {data})")

    def pointer(self, offset: Index, dtype: DType) -> Pointer:
        """The pointer that is stored here."""
        return Pointer(self.function, dtype, self.function.assign(f"load ptr, {self + offset}"))

    def store_pointer(self, offset: Index, pointer: Pointer) -> None:
        self.function.emit(f"store {pointer}, {self + offset}")

    def _word(self, instruction: str) -> Vector:
        return Vector(self.function, I64, 1, self.function.assign(instruction))

    def atomic_load(self) -> Vector:
        return self._word(f"load atomic i64, {self} seq_cst, align 8")

    def atomic_store(self, value: Index) -> None:
        self.function.emit(f"store atomic {self._index(value)}, {self} release, align 8")

    def exchange(self, value: Index) -> Vector:
        return self._word(f"atomicrmw xchg {self}, {self._index(value)} seq_cst")

    def fetch_add(self, value: Index) -> Vector:
        return self._word(f"atomicrmw add {self}, {self._index(value)} seq_cst")

    def fetch_max(self, value: Index) -> Vector:
        return self._word(f"atomicrmw max {self}, {self._index(value)} seq_cst")

    def compare_and_swap(self, expected: Index, value: Index) -> Vector:
        """Whether the word was as expected, and so was replaced."""
        pair = self.function.assign(f"cmpxchg {self}, {self._index(expected)}, {self._index(value)} seq_cst seq_cst")
        return Vector(self.function, BOOL, 1, self.function.assign(f"extractvalue {{i64, i1}} {pair}, 1"))

    @property
    def type(self) -> str:
        return "ptr"

    def __str__(self) -> str:
        return f"ptr {self.name}"


class Variable:
    """A register that loops and branches may assign to."""

    def __init__(self, initial: Vector) -> None:
        self._like = initial
        self._slot = initial.function.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Vector:
        like = self._like
        return Vector(
            like.function, like.dtype, like.lanes, like.function.assign(f"load {like.type}, ptr {self._slot}")
        )

    @value.setter
    def value(self, value: Operand) -> None:
        _, value = self._like.unify(value)
        assert value.lanes == self._like.lanes
        value.function.emit(f"store {value}, ptr {self._slot}")

    def update_if(self, condition: Vector, value: Operand) -> None:
        self.value = where(condition, value, self.value)
