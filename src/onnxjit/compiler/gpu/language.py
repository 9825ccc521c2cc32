"""The kernel language. Running Python code that uses `Value`s writes a kernel, one statement for each operation.

A loop over `GpuKernel.range` becomes a loop in the kernel, and a loop over `range` unrolls.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from onnxjit.compiler.gpu.dialects import DIALECTS, Binding
from onnxjit.graph.dims import Dim, simplify, structure
from onnxjit.graph.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, UINT64, DType
from onnxjit.providers.gpu.traits import Traits
from onnxjit.providers.interface import Buffer, Failure

Operand: TypeAlias = "Value | float"
_LEAST_NORMAL = 2.0**-126


class Unsupported(Exception):
    """The device cannot compute something, or not exactly enough. The message is why a node is declined."""


def _operator(symbol: str, result: DType | None = None) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        if self.dtype != FLOAT32 and not isinstance(other, Value) and _NEUTRAL.get(symbol) == other:
            return self
        if symbol == "%" and self.dtype == FLOAT32:
            return self.call("fmod", other if isinstance(other, Value) else self.like(other))
        if symbol in ("<<", ">>"):
            right = other.to(UINT32).text if isinstance(other, Value) else self.k.operand(other, UINT32)
        else:
            right = self.k.operand(other, self.dtype)
        return self.k.let(self.k.dialect.binary(symbol, self.text, right, self.dtype), result or self.dtype)

    return apply


_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1, "<<": 0, ">>": 0}


@dataclass(frozen=True, eq=False)
class Value:
    """A number in a register. Both operands of an operator have one type, but for shifts."""

    k: GpuKernel
    text: str
    dtype: DType

    __add__, __sub__, __mul__ = _operator("+"), _operator("-"), _operator("*")
    __truediv__ = _operator("/")
    __floordiv__, __mod__ = _operator("/"), _operator("%")  # these round towards zero, as machines do
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__ = _operator("<", BOOL), _operator("<=", BOOL)
    __gt__, __ge__ = _operator(">", BOOL), _operator(">=", BOOL)
    __eq__, __ne__ = _operator("==", BOOL), _operator("!=", BOOL)  # type: ignore[assignment]

    def __invert__(self) -> Value:
        return self.k.let(f"{'!' if self.dtype == BOOL else '~'}{self.text}", self.dtype)

    def __neg__(self) -> Value:
        return self.k.let(f"-{self.text}", FLOAT32) if self.dtype == FLOAT32 else self.like(0) - self

    def __abs__(self) -> Value:
        if self.dtype == FLOAT32:
            return (self.view(UINT32) & 0x7FFFFFFF).view(FLOAT32)
        return (self < 0).select(-self, self) if self.dtype.kind == "i" else self

    def like(self, number: float) -> Value:
        return self.k.constant(number, self.dtype)

    def to(self, dtype: DType) -> Value:
        """Integers wrap round. A float must be in range."""
        if (self.dtype, dtype) in ((UINT32, INT64), (INT32, UINT64)):
            # In one step, wgpu would extend it by the sign of the result's type.
            return self.to(UINT64 if dtype == INT64 else INT64).to(dtype)
        return self if dtype == self.dtype else self.k.let(self.k.dialect.convert(self.text, dtype), dtype)

    def view(self, dtype: DType) -> Value:
        return self.k.let(self.k.dialect.view(self.text, dtype), dtype)

    def select(self, chosen: Operand, other: Operand) -> Value:
        dtype = next(x.dtype for x in (chosen, other) if isinstance(x, Value))
        return self.k.let(self.k.dialect.select(self.text, *(self.k.operand(x, dtype) for x in (chosen, other))), dtype)

    def at_least(self, bound: Operand) -> Value:
        return (self < bound).select(bound, self)

    def at_most(self, bound: Operand) -> Value:
        return (self > bound).select(bound, self)

    def is_nan(self) -> Value:
        """By the bits, since a shader compiler may assume that `x != x` is false."""
        return (self.view(UINT32) & 0x7FFFFFFF) > 0x7F800000

    def call(self, function: str, *others: Value) -> Value:
        if function not in self.k.dialect.functions:
            raise Unsupported(f"this device has no accurate {function}")
        arguments = ", ".join(x.text for x in (self, *others))
        return self.k.let(f"{self.k.dialect.functions[function]}({arguments})", self.dtype)


@dataclass(frozen=True)
class Cells:
    """An array: of one thread, of a workgroup, or a buffer's words."""

    k: GpuKernel
    name: str
    dtype: DType

    def __getitem__(self, position: Value | int) -> Value:
        return self.k.let(f"{self.name}[{self._text(position)}]", self.dtype)

    def __setitem__(self, position: Value | int, value: Value) -> None:
        self.k.say(f"{self.name}[{self._text(position)}] = {value.text};")

    def _text(self, position: Value | int) -> str:
        return position.text if isinstance(position, Value) else str(position)


class Variable:
    def __init__(self, initial: Value) -> None:
        self._place = initial.k.let(initial.text, initial.dtype, is_mutable=True)

    @property
    def value(self) -> Value:
        return self._place.k.let(self._place.text, self._place.dtype)

    @value.setter
    def value(self, value: Value) -> None:
        value.k.say(f"{self._place.text} = {value.text};")


class GpuKernel:
    """A kernel being written. It reports failures in `status`, by their place in `failures`."""

    def __init__(self, traits: Traits, status: Buffer, failures: list[Failure]) -> None:
        self.traits, self.dialect = traits, DIALECTS[traits.dialect]
        self.thread, self.group = Value(self, "thread", INT32), Value(self, "group", INT32)
        self.parameters: list[Dim] = [0]  # the first is the number of workgroups
        self.bindings: dict[Buffer, Binding] = {}
        self._status, self._failures = status, failures
        self._parameter_numbers: dict[object, int] = {}
        self._lines: list[str] = []
        self._shared: list[str] = []
        self._names = (f"v{number}" for number in itertools.count())

    def source(self, groups: Dim) -> str:
        self.parameters[0] = groups
        # A grid of two dimensions may have a few workgroups to spare.
        body = "\n".join([f"if (group >= {self.dialect.parameter(0)}) {{ return; }}", *self._lines])
        return self.dialect.module(list(self.bindings.values()), len(self.parameters), self._shared, body)

    # Values

    def say(self, statement: str) -> None:
        self._lines.append(statement)

    def let(self, expression: str, dtype: DType, *, is_mutable: bool = False) -> Value:
        if dtype.itemsize == 8 and not self.traits.has_int64:
            raise Unsupported("this device has no 64-bit integers")
        name = next(self._names)
        self.say(self.dialect.declare(name, dtype, expression, is_mutable=is_mutable))
        return Value(self, name, dtype)

    def operand(self, operand: Operand, dtype: DType) -> str:
        if isinstance(operand, Value):
            assert operand.dtype == dtype, f"{operand.dtype} in place of {dtype}"
            return operand.text
        if dtype == FLOAT32 and operand and not _LEAST_NORMAL <= abs(operand) < 1e38:
            return self.opaque(operand).text  # WGSL has no literals for NaN and the infinities
        return self.dialect.literal(operand, dtype)

    def constant(self, number: float, dtype: DType) -> Value:
        return self.let(self.operand(number, dtype), dtype)

    def parameter(self, dim: Dim, key: object = None) -> Value:
        """The low 32 bits of a number that is no part of the source. Without a key, equal ones are shared."""
        number = self._parameter_numbers.setdefault((key, structure(dim)), len(self.parameters))
        if number == len(self.parameters):
            self.parameters.append(dim)
        return Value(self, self.dialect.parameter(number), INT32)

    def opaque(self, number: float) -> Value:
        """A float that the compiler cannot reason about."""
        return self.parameter(int(np.float32(number).view(np.int32))).to(UINT32).view(FLOAT32)

    def size(self, dim: Dim) -> Value | int:
        """The low 32 bits of a dim."""
        dim = simplify(dim)
        return (dim + (1 << 31)) % (1 << 32) - (1 << 31) if isinstance(dim, int) else self.parameter(dim)

    def index(self, dim: Dim) -> Value:
        size = self.size(dim)
        return size if isinstance(size, Value) else self.constant(size, INT32)

    def wide_index(self, dim: Dim) -> Value:
        return (self.index(dim // (1 << 32)).to(INT64) << 32) | self.index(dim).to(UINT32).to(INT64)

    def unravel(self, position: Value, shape: Sequence[Dim]) -> list[Value]:
        """The coordinates of a position that is within a C-ordered shape."""
        rest, coordinates = position.to(UINT32), []
        for dim in reversed(shape[1:]):
            size = self.index(dim).to(UINT32) if not isinstance(dim, int) else max(dim, 1)
            quotient = rest // size
            coordinates.append(rest - quotient * size)
            rest = quotient
        return [coordinate.to(INT32) for coordinate in [rest, *reversed(coordinates)][: len(shape)]]

    # Memory

    def array(self, dtype: DType, size: int, *, is_shared: bool = False) -> Cells:
        name = next(self._names)
        (self._shared if is_shared else self._lines).append(self.dialect.array(name, dtype, size, is_shared=is_shared))
        return Cells(self, name, dtype)

    def words(self, buffer: Buffer, *, is_written: bool = False) -> Cells:
        is_atomic = is_written and (buffer.dtype.itemsize < 4 or buffer is self._status)
        binding = self.bindings.setdefault(buffer, Binding(f"buffer{len(self.bindings)}", is_written, is_atomic))
        assert binding.is_written == is_written, "no kernel reads what it writes"
        return Cells(self, binding.name, UINT32)

    def fail_if(self, is_bad: Value, failure: Failure) -> None:
        """The kernel carries on. The status ends as the complement of the earliest failure's number."""
        if not any(failure is known for known in self._failures):
            self._failures.append(failure)
        number = next(number for number, known in enumerate(self._failures) if failure is known)
        with self.when(is_bad):
            code = self.parameter(~number, "failure").to(UINT32)
            self.say(f"atomicMax(&{self.words(self._status, is_written=True).name}[0], {code.text});")

    # Control

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        self.say(f"if ({condition.text}) {{")
        yield
        self.say("}")

    def range(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        name = next(self._names)
        first = self.dialect.declare(name, INT32, self.operand(start, INT32), is_mutable=True)
        self.say(f"for ({first} {name} < {self.operand(stop, INT32)}; {name} += {step}) {{")
        yield Value(self, name, INT32)
        self.say("}")

    def barrier(self) -> None:
        """Every thread of the workgroup must reach it."""
        self.say(self.dialect.barrier)
