"""Generated functions and their control flow.

A Python loop over `function.range(n)` runs its body once, to write a machine loop; a Python
loop over a plain `range` unrolls. IR is written as text, which is several times quicker than
building llvmlite's objects. Every function returns a status: 0, or what it failed with.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from blake3 import blake3

from onnxjit.codegen.memory import Pointer, Variable
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I32, I64, DType, Index, Vector, literal, type_name, where


@dataclass(frozen=True)
class Routine:
    """A finished function. Its name is a hash of its text, so equal routines compile once."""

    name: str
    source: str
    callees: tuple[Routine, ...]

    def with_callees(self) -> Iterator[Routine]:
        yield self
        for callee in self.callees:
            yield from callee.with_callees()


class Function:
    def __init__(self, kind: str, target: Target) -> None:
        self.kind, self.target = kind, target
        self._parameters: list[str] = []
        self._declarations: dict[str, None] = {}
        self._callees: dict[str, Routine] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def declare(self, line: str) -> None:
        self._declarations[line] = None

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        """Write straight-line code that runs first, so that its values can be used anywhere."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    def finish(self, *, optimise: bool = True) -> Routine:
        """Code that seldom runs is several times quicker to compile if it is not optimised."""
        body = "\n".join([*self._entry, *self._lines, "ret i32 0"])
        declarations = "\n".join(self._declarations)
        attributes = 'nounwind "no-builtins" "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        attributes += "" if optimise else " optnone noinline"
        definition = f"({', '.join(self._parameters)}) {attributes} align 64 {{\n{body}\n}}"
        name = f"{self.kind}_{blake3((declarations + definition).encode()).hexdigest(16)}"
        return Routine(name, f"{declarations}\ndefine i32 @{name}{definition}", tuple(self._callees.values()))

    # Values

    def _parameter(self, spelt_type: str) -> str:
        name = f"%p{len(self._parameters)}"
        self._parameters.append(f"{spelt_type} {name}")
        return name

    def parameter(self, dtype: DType = I64) -> Vector:
        return Vector(self, dtype, 1, self._parameter(type_name(dtype)))

    def pointer_parameter(self, dtype: DType, *, bounded: bool = True) -> Pointer:
        name = self._parameter("ptr")
        extent = (self.parameter(), self.parameter()) if bounded and self.target.checked else None
        return Pointer(self, dtype, name, extent)

    def constant(self, number: float, dtype: DType = I64, lanes: int = 1) -> Vector:
        return Vector(self, dtype, 1, literal(number, dtype)).splat(lanes)

    def constants(self, numbers: Sequence[float], dtype: DType) -> Vector:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        elements = ", ".join(f"{type_name(dtype)} {literal(number, dtype)}" for number in numbers)
        return Vector(self, dtype, len(numbers), f"<{elements}>")

    def index(self, value: Index) -> Vector:
        return value if isinstance(value, Vector) else self.constant(value)

    def allocate(self, spelt_type: str, count: int = 1) -> str:
        with self.at_entry():
            return self.assign(f"alloca {spelt_type}, i32 {count}")

    def variable(self, initial: Index) -> Variable:
        return Variable(self.index(initial))

    def stack(self, dtype: DType, count: int) -> Pointer:
        """A small array. Anything over a page belongs in a kernel's scratch memory."""
        return Pointer(self, dtype, self.allocate(type_name(dtype), max(count, 1))).limited(count)

    def zeros(self, size: int) -> str:
        self.declare(f"@zeros{size} = private constant [{size} x i8] zeroinitializer, align 64")
        return f"@zeros{size}"

    # Calls

    def external(self, name: str, operands: Sequence[Vector | Pointer], dtype: DType, lanes: int = 1) -> Vector:
        """Call an LLVM intrinsic or a C function."""
        result = type_name(dtype, lanes)
        self.declare(f"declare {result} @{name}({', '.join(operand.type for operand in operands)})")
        return Vector(self, dtype, lanes, self.assign(f"call {result} @{name}({', '.join(map(str, operands))})"))

    def procedure(self, name: str, *operands: Vector | Pointer) -> None:
        """The same, without a result."""
        self.declare(f"declare void @{name}({', '.join(operand.type for operand in operands)})")
        self.emit(f"call void @{name}({', '.join(map(str, operands))})")

    def pause(self) -> None:
        """For each turn of a loop that waits for another thread."""
        if self.target.has("sse2"):
            self.procedure("llvm.x86.sse2.pause")
        elif self.target.has("neon"):
            self.procedure("llvm.aarch64.isb", self.constant(15, I32))

    def call(self, routine: Routine, *arguments: Index | Pointer, may_fail: bool = False) -> None:
        """Call another generated function, and fail if it does. Unless it `may_fail`, only a bounds check can."""
        operands: list[Vector | Pointer] = []
        for argument in arguments:
            operands += (
                [argument, *(argument.extent or ())] if isinstance(argument, Pointer) else [self.index(argument)]
            )
        self._callees[routine.name] = routine
        status = self.external(routine.name, operands, I32)
        if may_fail or self.target.checked:
            self.fail_if(status != 0, status)

    def call_through(self, callee: Pointer, *operands: Vector | Pointer, result: DType = I32) -> Vector:
        instruction = f"call {type_name(result)} {callee.name}({', '.join(map(str, operands))})"
        return Vector(self, result, 1, self.assign(instruction))

    # Control flow

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def _continue_at(self, label: str) -> None:
        self.emit(f"br label %{label}\n{label}:")

    def range(self, first: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Vector]:
        start, stop = (0, first) if stop is None else (first, stop)
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and stop - start <= step:
            if start < stop:
                yield self.constant(start)
            return
        counter = self.variable(start)
        body, after = self._labels(2)
        self.emit(f"br {counter.value < stop}, label %{body}, label %{after}\n{body}:")
        yield counter.value
        counter.value += step
        self.emit(f"br {counter.value < stop}, label %{body}, label %{after}\n{after}:")

    def strips(self, start: Index, stop: Index, widths: Sequence[int]) -> Iterator[tuple[Vector, int]]:
        """Cover a range with one loop for each width, yielding positions and widths. The last must leave nothing."""
        for width in widths:
            end = stop if width == widths[-1] else start + (stop - start) // width * width
            for position in self.range(start, end, width):
                yield position, width
            start = end

    def covering(
        self, start: Index, stop: Index, widths: Sequence[int], whole: Index | None = None
    ) -> Iterator[tuple[Vector, int]]:
        """The same for work that may be repeated: only the widest that fits is used, and its last step overlaps.

        `whole` is the size of an axis that is cut at multiples of the widest. A step may then reach into another part.
        """
        size = self.index(stop - start if whole is None else whole)
        for wider, width in zip([None, *widths], widths, strict=False):
            end = self.index(stop) if width == widths[-1] else where(size >= width, self.index(stop), start)
            for position in self.range(start, end if wider is None else where(size < wider, end, start), width):
                yield position.at_most(stop - width) if width > 1 else position, width

    @contextlib.contextmanager
    def forever(self) -> Iterator[Callable[[Vector], None]]:
        """A loop, and a function that leaves it if a condition holds."""
        top, after = self._labels(2)

        def leave_if(condition: Vector) -> None:
            (stay,) = self._labels(1)
            self.emit(f"br {condition}, label %{after}, label %{stay}\n{stay}:")

        self._continue_at(top)
        yield leave_if
        self.emit(f"br label %{top}\n{after}:")

    @contextlib.contextmanager
    def when(self, condition: Vector, *, rarely: bool = False) -> Iterator[None]:
        taken, after = self._labels(2)
        weights = ', !prof !{!"branch_weights", i32 1, i32 1000}' if rarely else ""
        self.emit(f"br {condition}, label %{taken}, label %{after}{weights}\n{taken}:")
        yield
        self._continue_at(after)

    def leave(self, status: Index = 0) -> None:
        value = status.to(I32) if isinstance(status, Vector) else self.constant(status, I32)
        self.emit(f"ret {value}\n{self._labels(1)[0]}:")

    def fail_if(self, condition: Vector, status: Index) -> None:
        with self.when(condition.any(), rarely=True):
            self.leave(status)
