"""The fast Fourier transform, in Stockham's form, which needs no reordering. Each lane has a signal.

for each vector of signals:             # shared among tasks
    read them into scratch memory
    for each factor of the length: one pass of butterflies, into the other half of that memory
    write the bins that are wanted
"""

import cmath
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import DType, Operand, Vector, fma
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob, starts
from onnxjit.compiler.loops.jobs import buffer_of
from onnxjit.compiler.loops.tensor import Tensor, index_of
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import Buffer

# Even ones come last, which keeps the middle bin of a real signal exactly real.
_RADICES = 13, 11, 7, 5, 3, 4, 2
# In elements. Long signals share narrower vectors, so that they stay in the cache.
_MAX_SCRATCH = 1 << 18


def factors(length: int) -> list[int] | None:
    """None if the length has too large a prime factor."""
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


@dataclass(eq=False)
class Fourier(TiledJob):
    parts: tuple[Tensor, ...]  # real and imaginary, each [*outer, signals, length]
    roots: Tensor  # [length, 2], dense: the powers of exp(-2 pi i / length)
    result: Tensor  # [*outer, signals, bins, 2], contiguous along the signals
    radices: tuple[int, ...]

    def inputs(self) -> list[Tensor]:
        return [*self.parts, self.roots]

    def writes(self) -> list[Buffer]:
        return [buffer_of(self.result)]

    def work(self) -> Dim:
        return self.parts[0].size * sum(self.radices)

    def scheduled(self, target: Target, threads: Dim) -> Self:
        length = math.prod(self.radices)
        widths = [width for width in (target.lanes, 4) if 4 * length * width <= _MAX_SCRATCH]
        widths = sorted({*widths, 1}, reverse=True)
        schedule = Schedule.in_pieces(self.result.shape[:-2], length * sum(self.radices), widths[0], widths)
        return replace(self, schedule=schedule)

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        (*outer, piece), length, widths = ranges, math.prod(self.radices), self.schedule.widths
        axis, dtype = len(outer), self.result.dtype
        halves = [k.scratch(dtype, 2 * length * widths[0]) for _ in range(2)]
        for first, lanes in k.covering(piece.start, piece.stop, widths, k.argument(self.result.shape[axis])):
            (source, spare), signals = halves, Evaluator(k).at(starts(outer)).at({axis: first}, lanes)
            for position in k.range(length):
                place = signals.at({axis + 1: position})
                for number, part in enumerate(self.parts):
                    source[(position * 2 + number) * lanes] = place.value(part.term).splat(lanes)
            done = 1
            for radix in self.radices:
                butterflies = _butterflies(k.target, dtype, lanes, radix)
                k.call(butterflies, source, spare, k.start_of(self.roots), length // (done * radix), done)
                source, spare, done = spare, source, done * radix
            for position in k.range(k.size(self.result.shape[-2])):
                for number in range(2):
                    place = Evaluator(k).at({**starts(outer), axis: first, axis + 1: position, axis + 2: number})
                    value = source.load((position * 2 + number) * lanes, lanes)
                    k.buffer(buffer_of(self.result))[place.value(index_of(self.result))] = value


class _Complex(NamedTuple):
    real: Vector
    imaginary: Vector

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def times(self, cosine: Operand, sine: Operand) -> "_Complex":
        real, imaginary = self
        return _Complex(fma(real, cosine, -(imaginary * sine)), fma(real, sine, imaginary * cosine))

    def turned(self, steps: int, count: int) -> "_Complex":
        """Clockwise, by `steps / count` of a turn. Quarter turns are exact."""
        real, imaginary = self
        if 4 * steps % count:
            root = cmath.exp(-2j * math.pi * steps / count)
            return self.times(root.real, root.imag)
        for _ in range(4 * steps // count % 4):
            real, imaginary = imaginary, -real
        return _Complex(real, imaginary)


def _transformed(items: Sequence[_Complex]) -> list[_Complex]:
    count = len(items)
    if count == 4:
        even, odd = _transformed(items[::2]), _transformed(items[1::2])
        return [even[number % 2].plus(odd[number % 2].turned(number, 4)) for number in range(4)]
    return [
        functools.reduce(
            _Complex.plus, (item.turned(number * place % count, count) for place, item in enumerate(items))
        )
        for number in range(count)
    ]


@functools.cache
def _butterflies(target: Target, dtype: DType, lanes: int, radix: int) -> Routine:
    """Splits each of `done` interleaved signals into `radix` that are `left` long."""
    f = Function("butterflies", target)
    source, result, roots = (f.pointer_parameter(dtype) for _ in range(3))
    left, done = f.parameter(), f.parameter()
    for position in f.range(left):
        twiddles = [roots + position * done * (2 * number) for number in range(1, radix)]
        factors = [(twiddle[0].splat(lanes), twiddle[1].splat(lanes)) for twiddle in twiddles]
        for signal in f.range(done):
            cells = [source + ((position + left * number) * done + signal) * (2 * lanes) for number in range(radix)]
            first, *rest = _transformed([_Complex(cell.load(0, lanes), cell.load(lanes, lanes)) for cell in cells])
            values = [first, *(item.times(*factor) for item, factor in zip(rest, factors, strict=True))]
            for number, value in enumerate(values):
                cell = result + ((position * radix + number) * done + signal) * (2 * lanes)
                cell[0], cell[lanes] = value
    return f.finish()
