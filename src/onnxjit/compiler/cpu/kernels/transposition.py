"""A loop that reads along one axis and writes along another.

Gathering each vector lane by lane would touch a cache line an element. Instead a block is worked out
along the axis that is read, and then turned over in registers.
"""

import functools
from dataclasses import dataclass

from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import BOOL, DType, transposed
from onnxjit.compiler.cpu.evaluator import Evaluator
from onnxjit.compiler.cpu.kernel import Kernel, vector_widths
from onnxjit.compiler.cpu.kernels.loop import Loop
from onnxjit.compiler.loops.jobs import Job
from onnxjit.compiler.loops.tensor import Tensor, typical
from onnxjit.compiler.loops.terms import is_static
from onnxjit.graph.dims import Dim, ceil_div, product
from onnxjit.providers.interface import Buffer

_SQUARE = 8
_BLOCK_WRITTEN, _BLOCK_READ = 32, 256
# Anything smaller stays in the first-level cache, where the order of access matters little.
_MIN_ELEMENTS = 4096


@dataclass(eq=False)
class Transposition(Job):
    body: Tensor  # one store, over [*outer, the axis that is written along, the axis that is read along]

    def inputs(self) -> list[Tensor]:
        return [self.body]

    def writes(self) -> list[Buffer]:
        return [self.body.term.args[0].data]

    def emit(self, k: Kernel) -> Dim:
        (store,), (*outer, written, read) = self.body.term.args, self.body.shape
        blocks = [*outer, ceil_div(read, _BLOCK_READ), ceil_div(written, _BLOCK_WRITTEN)]
        *coordinates, read_block, written_block = k.unravel(k.task, [*map(k.count, blocks)])
        top, left = written_block * _BLOCK_WRITTEN, read_block * _BLOCK_READ
        rows, columns = (
            (k.argument(written) - top).at_most(_BLOCK_WRITTEN),
            (k.argument(read) - left).at_most(_BLOCK_READ),
        )
        destination, axis = k.buffer(store.data), len(outer)
        stride = _BLOCK_READ + _SQUARE  # keeps a square's rows out of one cache set
        block = k.scratch(destination.dtype, _BLOCK_WRITTEN * stride)

        place = Evaluator(k).at(dict(enumerate(coordinates))).hoist(store)
        for row in k.range(rows):
            in_row = place.at({axis: top + row}).hoist(store)
            for column, lanes in k.strips(0, columns, vector_widths(read, k.target.lanes, 2 * k.target.lanes)):
                block[row * stride + column] = in_row.at({axis + 1: left + column}, lanes).storable(store).splat(lanes)
        corner = destination + place.at({axis: top, axis + 1: left}).value(store.args[1])
        result_stride = k.argument(store.args[1].data.strides[-1])
        k.call(turning(k.target, block.dtype), block, stride, rows, columns, corner, result_stride)
        return product(blocks)


def as_transposition(loop: Loop) -> Transposition | None:
    body, written = loop.body, loop.vector_axis()
    if written is None or len(body.term.args) > 1 or body.term.find("reduce") or body.term.args[0].dtype == BOOL:
        return None
    strides = [load.args[0].data.by_axis() for load in body.term.find("load")]
    full = [own for own in strides if written in own and len(own) > 1]
    read = next((axis for own in full for axis, stride in own.items() if is_static(stride, 1)), written)
    if any(is_static(own[written], 1) for own in full) or read == written or typical(body.size) < _MIN_ELEMENTS:
        return None
    body, _ = body.coalesced(*([axis] for axis in body.long_axes if axis not in (written, read)), [written], [read])
    if min(map(typical, body.shape[-2:])) < _SQUARE:
        return None
    return Transposition(body, labels=loop.labels)


@functools.cache
def turning(target: Target, dtype: DType) -> Routine:
    """Transposes [rows, columns], both of whose copies are contiguous along their last axis."""
    f = Function("turn", target)
    source, source_stride, rows, columns = f.pointer_parameter(dtype), f.parameter(), f.parameter(), f.parameter()
    result, result_stride = f.pointer_parameter(dtype), f.parameter()
    for column, width in f.strips(0, columns, [_SQUARE, 1]):
        for row, height in f.strips(0, rows, [_SQUARE, 1]):
            start, end = source + (row * source_stride + column), result + (column * result_stride + row)
            if width == height:
                vectors = transposed([start.load(source_stride * offset, width) for offset in range(height)])
            else:
                vectors = [(start + offset).strided(source_stride, height) for offset in range(width)]
            for offset, vector in enumerate(vectors):
                end[result_stride * offset] = vector
    return f.finish()
