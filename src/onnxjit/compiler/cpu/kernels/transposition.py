"""A loop that reads along one axis and writes along another.

Gathering each vector lane by lane would touch a cache line an element. Instead a block is worked out
along the axis that is read, unless it is in memory as it is, and then transposed in registers.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.memory import CACHE_LINE
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import BOOL, F32, DType, Index, transposed
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import CpuKernel, covering_widths
from onnxjit.compiler.cpu.kernels.loop import Loop
from onnxjit.compiler.cpu.schedule import Range, Schedule, TiledJob, starts
from onnxjit.compiler.loops.heuristics import size_hint
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Load, Reduce, Store, is_plain_load, is_static
from onnxjit.graph.dims import Dim
from onnxjit.providers.interface import Buffer

_LEAST_SIDE = 8
_BLOCK_WRITTEN = 64


def _block_read(target: Target) -> int:
    """A block of floats fills the first-level cache."""
    return target.l1_bytes // (_BLOCK_WRITTEN * F32.itemsize)


@dataclass(eq=False)
class Transposition(TiledJob):
    body: Tensor  # one store, over [*outer, the axis that is written along, the axis that is read along]
    is_generic = True

    def inputs(self) -> list[Tensor]:
        return [self.body]

    def writes(self) -> list[Buffer]:
        return [store.buffer for store in self.body.term.find(Store)]

    def scheduled(self, target: Target, threads: Dim) -> Self:
        *outer, written, read = self.body.shape
        widths = covering_widths(read, target.lanes, 2 * target.lanes)
        return replace(
            self, schedule=Schedule((*outer, read, written), (_block_read(target), _BLOCK_WRITTEN), widths=widths)
        )

    def tile(self, k: CpuKernel, ranges: Sequence[Range]) -> None:
        (store,), (*outer, (left, columns), (top, rows)) = self.body.term.find(Store), ranges
        destination, axis = k.buffer(store.buffer), len(outer)
        place = Evaluator(k).at(starts(outer)).hoist(store)
        corner, value = place.at({axis: top, axis + 1: left}), store.value
        stride: Index
        if is_plain_load(value) and value.buffer.dtype == store.buffer.dtype and is_static(value.index.strides[-1], 1):
            block, stride = k.buffer(value.buffer) + corner.value(value.index), k.argument(value.index.strides[-2])
        else:
            stride = _block_read(k.target) + CACHE_LINE // 4  # keeps a square's rows out of one cache set
            block = k.scratch(destination.dtype, _BLOCK_WRITTEN * stride)
            for row in k.range(rows):
                in_row = place.at({axis: top + row}).hoist(store)
                for column, lanes in k.covering(0, columns, self.schedule.widths):
                    values = in_row.at({axis + 1: left + column}, lanes).storable(store)
                    block[row * stride + column] = values.splat(lanes)
        result = destination + corner.value(store.index), k.argument(store.index.strides[-1])
        k.call(transpose_block(k.target, block.dtype), block, stride, rows, columns, *result)


def as_transposition(loop: Loop, target: Target) -> Transposition | None:
    body, written = loop.body, loop.vector_axis()
    if written is None or len(loop.stores) > 1 or body.term.find(Reduce) or loop.stores[0].dtype == BOOL:
        return None
    strides = [load.index.by_axis() for load in body.term.find(Load)]
    full = [own for own in strides if written in own and len(own) > 1]
    read = next((axis for own in full for axis, stride in own.items() if is_static(stride, 1)), written)
    # While the source and the result fit the first-level cache, the order of access matters little.
    is_small = size_hint(body.size) * 2 * F32.itemsize < target.l1_bytes
    if any(is_static(own[written], 1) for own in full) or read == written or is_small:
        return None
    body, _ = body.coalesced(*([axis] for axis in body.long_axes if axis not in (written, read)), [written], [read])
    if min(map(size_hint, body.shape[-2:])) < _LEAST_SIDE:
        return None
    return Transposition(body, labels=loop.labels)


@functools.cache
def transpose_block(target: Target, dtype: DType) -> Routine:
    """Transposes [rows, columns], both of whose copies are contiguous along their last axis."""
    f = Function("transpose", target)
    source, source_stride, rows, columns = f.pointer_parameter(dtype), f.parameter(), f.parameter(), f.parameter()
    result, result_stride = f.pointer_parameter(dtype), f.parameter()
    square = min(target.lanes, 4 * target.lanes // dtype.itemsize)
    for side in sorted({square, min(square, 4), 1}, reverse=True):
        # Squares of a whole cache line use it up at once, as a stride that is a power of two soon evicts it.
        line = max(side, CACHE_LINE // 4) if side == square else side
        with f.when((rows >= side) & (columns >= side)):
            for first in f.range(0, columns, line):
                for row, _ in f.covering(0, rows, [side]):
                    for position in f.range(first, (first + line).at_most(columns), side):
                        column = position.at_most(columns - side)
                        start, end = source + (row * source_stride + column), result + (column * result_stride + row)
                        vectors = transposed([start.load(source_stride * offset, side) for offset in range(side)])
                        for offset, vector in enumerate(vectors):
                            end[result_stride * offset] = vector
            f.leave()
    return f.finish()
