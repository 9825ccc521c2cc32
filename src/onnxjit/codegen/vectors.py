"""Values in registers. Arithmetic on them emits LLVM instructions, and scalars broadcast against vectors."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

if TYPE_CHECKING:
    from onnxjit.codegen.function import Function

DType: TypeAlias = np.dtype[Any]
Operand: TypeAlias = "Vector | int | float"
Index: TypeAlias = "Vector | int"

BOOL, F16, F32, F64 = np.dtype(bool), np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
I8, I16, I32, I64 = np.dtype(np.int8), np.dtype(np.int16), np.dtype(np.int32), np.dtype(np.int64)
U8, U16, U32, U64 = np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.uint32), np.dtype(np.uint64)


class _Int128:
    """What this module asks of a dtype, for one that NumPy lacks. It cannot be divided."""

    kind, itemsize = "i", 16


I128 = cast(DType, _Int128())

_FLOAT_TYPES = {2: "half", 4: "float", 8: "double"}
# By width in bits, the features that bring such registers, and their letter in inline assembly.
_REGISTER_KINDS = {128: {"sse2": "v", "neon": "w"}, 256: {"avx": "v"}, 512: {"avx512bw": "v"}}


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    element = (
        _FLOAT_TYPES[dtype.itemsize] if dtype.kind == "f" else f"i{1 if dtype.kind == 'b' else 8 * dtype.itemsize}"
    )
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", float(dtype.type(number))).hex().upper()
    if dtype.kind == "b":
        return "true" if number else "false"
    half = 1 << 8 * dtype.itemsize - 1
    return str((int(number) + half) % (2 * half) - half)


class Vector:
    """One lane makes a scalar."""

    __slots__ = ("dtype", "function", "lanes", "name")

    def __init__(self, function: Function, dtype: DType, lanes: int, name: str) -> None:
        self.function, self.dtype, self.lanes, self.name = function, dtype, lanes, name

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """This type as the name of an overloaded intrinsic spells it."""
        element = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else type_name(self.dtype)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth while the kernel is being written; use `when`")

    def _derived(self, instruction: str, dtype: DType | None = None, lanes: int | None = None) -> Vector:
        return Vector(self.function, dtype or self.dtype, lanes or self.lanes, self.function.assign(instruction))

    def unify(self, *others: Operand, lanes: int = 1) -> list[Vector]:
        """This and the others, all of this element type and one width."""
        lanes = max(lanes, self.lanes, *(other.lanes for other in others if isinstance(other, Vector)))
        unified = [self.splat(lanes)]
        for other in others:
            if isinstance(other, Vector):
                assert other.dtype == self.dtype, f"{other.dtype} does not match {self.dtype}"
                unified.append(other.splat(lanes))
            else:
                unified.append(self.function.constant(other, self.dtype, lanes))
        return unified

    def splat(self, lanes: int) -> Vector:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"{self.lanes} lanes do not broadcast to {lanes}"
        if not self.name.startswith("%"):
            return Vector(self.function, self.dtype, lanes, f"splat ({self})")
        whole = type_name(self.dtype, lanes)
        first = self.function.assign(f"insertelement {whole} poison, {self}, i32 0")
        return self._derived(
            f"shufflevector {whole} {first}, {whole} poison, <{lanes} x i32> zeroinitializer", lanes=lanes
        )

    def _binary(self, other: Operand, opcodes: str, *, swap: bool = False, dtype: DType | None = None) -> Vector:
        """`opcodes` gives the instruction for floats, signed and unsigned integers, in that order."""
        left, right = self.unify(other)[:: -1 if swap else 1]
        opcode = opcodes.split(",")["fiu".find(self.dtype.kind)]
        return left._derived(f"{opcode} {left}, {right.name}", dtype)

    def _is_neutral(self, other: Operand, neutral: int) -> bool:
        return isinstance(other, int) and other == neutral and self.dtype.kind in "iu"

    def __add__(self, other: Operand) -> Vector:
        return self if self._is_neutral(other, 0) else self._binary(other, "fadd,add,add")

    def __sub__(self, other: Operand) -> Vector:
        return self if self._is_neutral(other, 0) else self._binary(other, "fsub,sub,sub")

    def __rsub__(self, other: Operand) -> Vector:
        return self._binary(other, "fsub,sub,sub", swap=True)

    def __mul__(self, other: Operand) -> Vector:
        return self if self._is_neutral(other, 1) else self._binary(other, "fmul,mul,mul")

    def __truediv__(self, other: Operand) -> Vector:
        return self._binary(other, "fdiv,,")

    def __rtruediv__(self, other: Operand) -> Vector:
        return self._binary(other, "fdiv,,", swap=True)

    def __floordiv__(self, other: Operand) -> Vector:
        """Rounds towards zero, as machines do."""
        return self if self._is_neutral(other, 1) else self._binary(other, ",sdiv,udiv")

    def __rfloordiv__(self, other: Operand) -> Vector:
        return self._binary(other, ",sdiv,udiv", swap=True)

    def __mod__(self, other: Operand) -> Vector:
        """Takes the sign of the dividend, as machines do."""
        return self._binary(other, "frem,srem,urem")

    def __and__(self, other: Operand) -> Vector:
        return self._binary(other, ",and,and")

    def __or__(self, other: Operand) -> Vector:
        return self._binary(other, ",or,or")

    def __xor__(self, other: Operand) -> Vector:
        return self._binary(other, ",xor,xor")

    def __lshift__(self, other: Operand) -> Vector:
        return self._binary(other, ",shl,shl")

    def __rshift__(self, other: Operand) -> Vector:
        return self._binary(other, ",ashr,lshr")

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Vector:
        return self._derived(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Vector:
        return self ^ -1

    def __abs__(self) -> Vector:
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return where(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __lt__(self, other: Operand) -> Vector:
        return self._binary(other, "fcmp olt,icmp slt,icmp ult", dtype=BOOL)

    def __le__(self, other: Operand) -> Vector:
        return self._binary(other, "fcmp ole,icmp sle,icmp ule", dtype=BOOL)

    def __gt__(self, other: Operand) -> Vector:
        return self._binary(other, "fcmp ogt,icmp sgt,icmp ugt", dtype=BOOL)

    def __ge__(self, other: Operand) -> Vector:
        return self._binary(other, "fcmp oge,icmp sge,icmp uge", dtype=BOOL)

    def __eq__(self, other: Operand) -> Vector:  # type: ignore[override]
        return self._binary(other, "fcmp oeq,icmp eq,icmp eq", dtype=BOOL)

    def __ne__(self, other: Operand) -> Vector:  # type: ignore[override]
        return self._binary(other, "fcmp une,icmp ne,icmp ne", dtype=BOOL)

    def is_nan(self) -> Vector:
        return self._binary(self, "fcmp uno,,", dtype=BOOL)

    def select(self, chosen: Operand, other: Operand) -> Vector:
        if isinstance(chosen, Vector):
            chosen, other = chosen.unify(other, lanes=self.lanes)
        else:
            assert isinstance(other, Vector)
            other, chosen = other.unify(chosen, lanes=self.lanes)
        return chosen._derived(f"select {self}, {chosen}, {other}")

    def at_least(self, low: Operand) -> Vector:
        """A NaN in this value stays."""
        return where(self < low, low, self) if self.dtype.kind == "f" else self._extreme("max", low)

    def at_most(self, high: Operand) -> Vector:
        return where(self > high, high, self) if self.dtype.kind == "f" else self._extreme("min", high)

    def _extreme(self, kind: str, other: Operand) -> Vector:
        return self.intrinsic(("s" if self.dtype.kind == "i" else "u") + kind, other)

    def clamp(self, low: Operand, high: Operand) -> Vector:
        return self.at_least(low).at_most(high)

    def intrinsic(self, name: str, *others: Operand) -> Vector:
        """An overloaded LLVM intrinsic whose operands and result share one type."""
        operands = self.unify(*others)
        return self.function.external(f"llvm.{name}.{operands[0].suffix}", operands, self.dtype, operands[0].lanes)

    def to(self, dtype: DType) -> Vector:
        """Convert the value. A float that becomes an integer must fit it."""
        source = self.dtype
        if dtype == source:
            return self
        if dtype == BOOL:
            return self != 0
        widens = dtype.itemsize > source.itemsize or source == BOOL
        if source.kind == "f":
            opcode = {"f": "fpext" if widens else "fptrunc", "i": "fptosi", "u": "fptoui"}[dtype.kind]
        elif dtype.kind == "f":
            opcode = "sitofp" if source.kind == "i" else "uitofp"
        elif widens:
            opcode = "sext" if source.kind == "i" else "zext"
        elif dtype.itemsize == source.itemsize:
            return self.view(dtype)
        else:
            opcode = "trunc"
        return self._derived(f"{opcode} {self} to {type_name(dtype, self.lanes)}", dtype)

    def view(self, dtype: DType) -> Vector:
        """The same bits as another type, in however many lanes they fill."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        if type_name(dtype, lanes) == self.type:
            return Vector(self.function, dtype, lanes, self.name)
        return self._derived(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def __getitem__(self, lane: int) -> Vector:
        return self if self.lanes == 1 else self._derived(f"extractelement {self}, i32 {lane}", lanes=1)

    def shuffle(self, lanes: Sequence[int], other: Vector | None = None) -> Vector:
        """The chosen lanes of this vector followed by `other`."""
        if len(lanes) == 1 and other is None:
            return self[lanes[0]]
        choice = ", ".join(f"i32 {lane}" for lane in lanes)
        second = f"{self.type} poison" if other is None else other
        return self._derived(f"shufflevector {self}, {second}, <{len(lanes)} x i32> <{choice}>", lanes=len(lanes))

    def split(self, parts: int) -> list[Vector]:
        width = self.lanes // parts
        return [self] if parts == 1 else [self.shuffle(range(i, i + width)) for i in range(0, self.lanes, width)]

    def reduced(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """All lanes combined, by halves."""
        return self if self.lanes == 1 else combine(*self.split(2)).reduced(combine)

    def pinned(self) -> Vector:
        """The same value, which LLVM may not reassociate. It would turn a chain of sums into a tree, and spill it."""
        bits = 8 * self.dtype.itemsize * self.lanes
        kinds = (kind for feature, kind in _REGISTER_KINDS.get(bits, {}).items() if self.function.target.has(feature))
        if kind := next(kinds, None):
            return self._derived(f'call {self.type} asm sideeffect "", "={kind},0"({self})')
        return self

    def any(self) -> Vector:
        if self.lanes == 1:
            return self
        return self.function.external(f"llvm.vector.reduce.or.{self.suffix}", [self], BOOL)


where = Vector.select  # reads better when the condition is long


def fma(left: Vector, right: Operand, addend: Operand) -> Vector:
    """`left * right + addend`, rounded once where the processor can."""
    return left.intrinsic("fmuladd", right, addend) if left.dtype.kind == "f" else left * right + addend


def join(parts: Sequence[Vector]) -> Vector:
    """One vector from scalars, or from a power-of-two number of equal vectors."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if first.lanes > 1:
        half = len(parts) // 2
        return join(parts[:half]).shuffle(range(first.lanes * len(parts)), join(parts[half:]))
    whole = Vector(first.function, first.dtype, len(parts), "poison")
    for lane, part in enumerate(parts):
        whole = whole._derived(f"insertelement {whole}, {part}, i32 {lane}")
    return whole


def picked(parts: Sequence[Vector], lanes: Sequence[int]) -> Vector:
    """The chosen lanes of any number of equal vectors, one after another."""
    spare = (1 << (len(parts) - 1).bit_length()) - len(parts)
    return join([*parts, *[parts[-1]] * spare]).shuffle(lanes)


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """A square of vectors, by swapping the off-diagonal blocks of ever smaller squares."""
    rows, size = list(rows), len(rows)
    for step in (size >> shift for shift in range(1, size.bit_length())):
        for upper in (row for row in range(size) if not row & step):
            first, second = rows[upper], rows[upper + step]
            rows[upper] = first.shuffle([size + lane - step if lane & step else lane for lane in range(size)], second)
            rows[upper + step] = first.shuffle(
                [size + lane if lane & step else lane + step for lane in range(size)], second
            )
    return rows
