"""A generated function that the step runner can call, and the loop forms that kernels share."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence

from onnxjit.codegen.function import Function
from onnxjit.codegen.memory import Pointer
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import I32, I64, U8, U16, DType, Index, Vector, where
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Term, register_dtype
from onnxjit.graph.dims import Dim, round_up, simplify
from onnxjit.providers.interface import Buffer, Failure
from onnxjit.runtime.layout import ALIGNMENT, Frame


class CpuKernel(Function):
    """Sizes and buffers are fetched from the frame, so a kernel's text does not say which layer it serves."""

    def __init__(self, kind: str, target: Target, threads: Dim) -> None:
        super().__init__(kind, target)
        self.threads = threads  # for a job that writes its own task loop
        self._frame = self.pointer_parameter(I64, bounded=False)
        self._words = self.pointer_parameter(I32, bounded=False)
        self.task = self.parameter()
        self._scratch = self.pointer_parameter(U8, bounded=False)
        self.arguments: list[Dim | Buffer] = []
        self.failures: list[Failure] = []
        self.scratch_bytes: Dim = ALIGNMENT  # the first word is for `unless_repeated`
        self.invariants: dict[Term, Vector] = {}  # worked out before a task's first tile
        self.kept_bodies: dict[Term, Pointer] = {}  # for some reductions, where to store what they combine
        self.upcoming: list[Pointer] = []  # the rows that are written after those, and are fetched meanwhile
        self._word_count = 0
        self._sizes: dict[Hashable, Vector] = {}
        self._buffers: dict[Buffer, Pointer] = {}

    def _next_word(self) -> Vector:
        self._word_count += 1
        return self._words[self._word_count - 1]

    def argument(self, dim: Dim, key: Hashable = None) -> Vector:
        """A number that is passed at run time even if it is fixed, so that more layers share the kernel."""
        dim = simplify(dim)
        key = (key or object()) if isinstance(dim, int) else dim
        if key not in self._sizes:
            self.arguments.append(dim)
            with self.at_entry():
                self._sizes[key] = self._frame[self._next_word()]
        return self._sizes[key]

    def thread_count(self) -> Vector:
        return self._frame[Frame.THREADS]

    def size(self, dim: Dim) -> Index:
        """A number that is compiled in if it is fixed."""
        dim = simplify(dim)
        return dim if isinstance(dim, int) else self.argument(dim)

    def count(self, dim: Dim, key: Hashable = None) -> Index:
        """An argument, unless it is 0 or 1, which change the code that is needed."""
        return dim if isinstance(dim, int) and dim in (0, 1) else self.argument(dim, key)

    def buffer(self, buffer: Buffer) -> Pointer:
        if buffer not in self._buffers:
            self.arguments.append(buffer)
            with self.at_entry():
                start = self._frame.pointer(self._next_word(), U8) + self._frame[self._next_word()]
                pointer = start.view(_element_type(buffer))
                self._buffers[buffer] = pointer.limited(self.argument(buffer.size)) if self.target.checked else pointer
        return self._buffers[buffer]

    def keep_in_scratch(self, buffer: Buffer, first: Vector, count: Dim) -> None:
        """From here on the buffer is only these elements of it, which belong to this thread."""
        self._buffers[buffer] = self.scratch(_element_type(buffer), count) + -first

    def start_of(self, tensor: Tensor) -> Pointer:
        """The first element of a tensor that lies in memory."""
        assert tensor.view is not None
        return self.buffer(tensor.view.buffer) + self.count(tensor.view.offset)

    def strides_of(self, tensor: Tensor) -> list[Index]:
        assert tensor.view is not None
        return [self.count(stride) for stride in tensor.view.strides]

    def scratch(self, dtype: DType, count: Dim) -> Pointer:
        """Memory that belongs to this thread for the length of a task."""
        with self.at_entry():
            pointer = (self._scratch + self.count(self.scratch_bytes)).view(dtype)
            pointer = pointer.limited(self.argument(count)) if self.target.checked else pointer
        self.scratch_bytes += round_up(count * dtype.itemsize, ALIGNMENT)
        return pointer

    @contextlib.contextmanager
    def unless_repeated(self, key: Vector) -> Iterator[None]:
        """Code that fills scratch memory. It is skipped if this thread's previous task had the same key."""
        previous = self._scratch.view(I64)
        with self.when(previous[0] != key):
            previous[0] = key
            yield

    def require(self, failure: Failure, is_bad: Vector, culprit: Vector | None = None) -> None:
        self.failures.append(failure)
        with self.when(is_bad.any(), rarely=True):
            if culprit is not None:
                self._frame[Frame.CULPRIT] = where(is_bad, culprit, -(2**63)).reduced(Vector.at_least)
            self.leave(len(self.failures))

    def unravel(self, flat: Index, sizes: Sequence[Index]) -> list[Vector]:
        """The coordinates of a position in a nest of these sizes."""
        rest, coordinates = self.index(flat), []
        for size in reversed(sizes[1:]):
            quotient = rest // size
            coordinates.append(rest - quotient * size)
            rest = quotient
        return [rest, *reversed(coordinates)][: len(sizes)]


def _element_type(buffer: Buffer) -> DType:
    """Narrow floats are loaded as their bits."""
    in_register = register_dtype(buffer.dtype)
    return U16 if buffer.dtype.itemsize == 2 < in_register.itemsize else in_register


class Odometer:
    """Steps through a nest of loops from any position, dividing only once."""

    def __init__(self, k: CpuKernel, sizes: Sequence[Index], first: Index) -> None:
        self._sizes = sizes
        self._digits = [k.variable(coordinate) for coordinate in k.unravel(first, sizes)]

    def next(self) -> list[Vector]:
        coordinates = [digit.value for digit in self._digits]
        carry: Index = 1
        for axis in reversed(range(len(coordinates))):
            advanced = coordinates[axis] + carry
            if axis:
                wraps = advanced == self._sizes[axis]
                advanced, carry = where(wraps, 0, advanced), wraps.to(I64)
            self._digits[axis].value = advanced
        return coordinates


def dot(coordinates: Sequence[Index], strides: Sequence[Index]) -> Index:
    total: Index = 0
    for coordinate, stride in zip(coordinates, strides, strict=False):
        if not (isinstance(stride, int) and stride == 0):
            total = total + coordinate * stride
    return total


def vector_widths(size: Dim, lanes: int, widest: int) -> tuple[int, ...]:
    """The widths that cover an axis. Vectors wider than a register give the processor independent work."""
    if not isinstance(size, int):
        return lanes, 1
    dividing = min(size & -size, widest) if size else 1
    if dividing >= lanes or (dividing >= 4 and size < 8 * lanes):
        return (dividing,)
    return (lanes, 1) if size > lanes else (1,)


def covering_widths(size: Dim, lanes: int, granule: int = 1) -> tuple[int, ...]:
    """For `Function.covering`, over an axis that is cut at multiples of `granule`, a power of two."""
    if not isinstance(size, int):
        return lanes, 1
    widest, dividing = min(1 << max(size, 1).bit_length() - 1, lanes), math.gcd(size, granule)
    return (dividing,) if dividing >= widest else (widest,) if size <= granule else (widest, dividing)


def overlapping_widths(size: Dim, lanes: int, widest: int) -> tuple[int, ...]:
    """For `Function.covering` with a `whole`, where a fixed size needs just one width."""
    widths = vector_widths(size, lanes, widest)
    if not isinstance(size, int) or size < 4 or widths[0] >= lanes:
        return widths[:1] if isinstance(size, int) else widths
    return (min(1 << size.bit_length() - 1, lanes),)
