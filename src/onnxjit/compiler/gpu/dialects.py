"""How WGSL and CUDA C spell the kernel language. Expressions and statements are plain text here."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from onnxjit.graph.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, UINT64, DType
from onnxjit.providers.gpu.traits import THREADS


class Binding(NamedTuple):
    """A buffer, which kernels see as 32-bit words."""

    name: str
    is_written: bool
    is_atomic: bool  # whether threads share its words


class Dialect(ABC):
    types: ClassVar[Mapping[DType, str]]
    suffixes: ClassVar[Mapping[DType, str]]  # of literals
    # The float32 functions that are accurate and defined for all operands. `maths` makes up for some others.
    functions: ClassVar[Mapping[str, str]]
    barrier: ClassVar[str]

    def literal(self, number: float, dtype: DType) -> str:
        if dtype == BOOL:
            return "true" if number else "false"
        if dtype.kind == "i" and number == -(1 << 8 * dtype.itemsize - 1):
            return f"({self.literal(number + 1, dtype)} - {self.literal(1, dtype)})"  # its magnitude has no literal
        text = f"{float(number) if dtype == FLOAT32 else int(number)!r}{self.suffixes[dtype]}"
        return f"({text})" if text.startswith("-") else text

    def binary(self, symbol: str, left: str, right: str, dtype: DType) -> str:
        """Integers wrap round."""
        return f"{left} {symbol} {right}"

    @abstractmethod
    def declare(self, name: str, dtype: DType, initial: str, *, is_mutable: bool) -> str: ...

    @abstractmethod
    def array(self, name: str, dtype: DType, size: int, *, is_shared: bool) -> str: ...

    @abstractmethod
    def convert(self, operand: str, dtype: DType) -> str: ...

    @abstractmethod
    def view(self, operand: str, dtype: DType) -> str:
        """A float32 as uint32, or the reverse."""

    @abstractmethod
    def select(self, condition: str, chosen: str, other: str) -> str: ...

    @abstractmethod
    def parameter(self, number: int) -> str: ...

    @abstractmethod
    def store_narrow(self, buffer: str, position: str, bits: str, size: int) -> str:
        """Write an element of one or two bytes, while other threads may be writing its neighbours."""

    @abstractmethod
    def module(self, bindings: Sequence[Binding], parameters: int, shared: Sequence[str], body: str) -> str:
        """The whole source. The body can use `thread` and `group`, which count from zero."""


class Wgsl(Dialect):
    types: ClassVar = {BOOL: "bool", FLOAT32: "f32", INT32: "i32", UINT32: "u32", INT64: "i64", UINT64: "u64"}
    suffixes: ClassVar = {FLOAT32: "f", INT32: "i", UINT32: "u", INT64: "li", UINT64: "lu"}
    functions: ClassVar = {"floor": "floor", "ceil": "ceil", "round": "round", "root": "sqrt"}
    barrier = "workgroupBarrier();"

    def declare(self, name: str, dtype: DType, initial: str, *, is_mutable: bool) -> str:
        return f"{'var' if is_mutable else 'let'} {name}: {self.types[dtype]} = {initial};"

    def array(self, name: str, dtype: DType, size: int, *, is_shared: bool) -> str:
        return f"var{'<workgroup>' if is_shared else ''} {name}: array<{self.types[dtype]}, {size}>;"

    def convert(self, operand: str, dtype: DType) -> str:
        return f"{self.types[dtype]}({operand})"

    def view(self, operand: str, dtype: DType) -> str:
        return f"bitcast<{self.types[dtype]}>({operand})"

    def select(self, condition: str, chosen: str, other: str) -> str:
        return f"select({other}, {chosen}, {condition})"

    def parameter(self, number: int) -> str:
        return f"parameters[{number // 4}].{'xyzw'[number % 4]}"

    def store_narrow(self, buffer: str, position: str, bits: str, size: int) -> str:
        word, shift = f"&{buffer}[{position} / {4 // size}u]", f"({position} % {4 // size}u * {8 * size}u)"
        return f"atomicAnd({word}, ~({(1 << 8 * size) - 1}u << {shift})); atomicOr({word}, {bits} << {shift});"

    def module(self, bindings: Sequence[Binding], parameters: int, shared: Sequence[str], body: str) -> str:
        lines = [f"@group(0) @binding(0) var<uniform> parameters: array<vec4<i32>, {-(-parameters // 4)}>;"]
        for number, (name, is_written, is_atomic) in enumerate(bindings, 1):
            access, word = "read_write" if is_written else "read", "atomic<u32>" if is_atomic else "u32"
            lines.append(f"@group(0) @binding({number}) var<storage, {access}> {name}: array<{word}>;")
        lines += [
            *shared,
            f"@compute @workgroup_size({THREADS})",
            "fn run(@builtin(local_invocation_index) within: u32, @builtin(workgroup_id) place: vec3<u32>,",
            "       @builtin(num_workgroups) grid: vec3<u32>) {",
            "let thread = i32(within);",
            "let group = i32(place.y * grid.x + place.x);",
        ]
        return "\n".join([*lines, body, "}\n"])


_C_LIBRARY = "floor ceil exp expm1 log log1p pow erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh fmod"


class CudaC(Dialect):
    types: ClassVar = {
        BOOL: "bool",
        FLOAT32: "float",
        INT32: "int",
        UINT32: "unsigned",
        INT64: "long long",
        UINT64: "unsigned long long",
    }
    suffixes: ClassVar = {FLOAT32: "f", INT32: "", UINT32: "u", INT64: "ll", UINT64: "ull"}
    functions: ClassVar = {name: f"{name}f" for name in _C_LIBRARY.split()} | {"round": "rintf", "root": "sqrtf"}
    barrier = "__syncthreads();"

    def binary(self, symbol: str, left: str, right: str, dtype: DType) -> str:
        if dtype.kind == "i" and symbol in ("+", "-", "*", "<<"):  # signed overflow is undefined in C
            return f"({self.types[dtype]})((unsigned {self.types[dtype]}){left} {symbol} {right})"
        return super().binary(symbol, left, right, dtype)

    def declare(self, name: str, dtype: DType, initial: str, *, is_mutable: bool) -> str:
        return f"{'' if is_mutable else 'const '}{self.types[dtype]} {name} = {initial};"

    def array(self, name: str, dtype: DType, size: int, *, is_shared: bool) -> str:
        return f"{'__shared__ ' if is_shared else ''}{self.types[dtype]} {name}[{size}];"

    def convert(self, operand: str, dtype: DType) -> str:
        return f"({self.types[dtype]}){operand}"

    def view(self, operand: str, dtype: DType) -> str:
        return f"{'__uint_as_float' if dtype == FLOAT32 else '__float_as_uint'}({operand})"

    def select(self, condition: str, chosen: str, other: str) -> str:
        return f"{condition} ? {chosen} : {other}"

    def parameter(self, number: int) -> str:
        return f"parameters[{number}]"

    def store_narrow(self, buffer: str, position: str, bits: str, size: int) -> str:
        return f"((unsigned {'char' if size == 1 else 'short'}*){buffer})[{position}] = {bits};"

    def module(self, bindings: Sequence[Binding], parameters: int, shared: Sequence[str], body: str) -> str:
        pointers = [f"{'' if b.is_written else 'const '}unsigned* __restrict__ {b.name}" for b in bindings]
        arguments = ", ".join(["const int* __restrict__ parameters", *pointers])
        head = f'extern "C" __global__ void __launch_bounds__({THREADS}) run({arguments}) {{'
        return "\n".join([head, *shared, "const int thread = threadIdx.x, group = blockIdx.x;", body, "}\n"])


DIALECTS = {"wgsl": Wgsl(), "cuda": CudaC()}
