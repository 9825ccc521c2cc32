"""Exact matrix products and convolutions of 8-bit integers."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxjit.compiler.cpu.kernels.integer_tiles import integer_tile
from onnxjit.compiler.cpu.kernels.tiles import Tile
from onnxjit.compiler.cpu.lower.convolution import convolve, convolved, patches_of
from onnxjit.compiler.cpu.lower.products import FEW_COLUMNS, tiled
from onnxjit.compiler.cpu.lower.winograd import by_exact_winograd
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.lower.movement import padded_copy
from onnxjit.compiler.loops.lower.reductions import reduced
from onnxjit.compiler.loops.products import arranged, as_image, as_matrices, channels_last, dot_products
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Constant
from onnxjit.graph.dims import Dim, product, provably_at_most
from onnxjit.graph.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, Array
from onnxjit.graph.ir import Node, Value
from onnxjit.ops.convolution import conv_window
from onnxjit.ops.window import Window


class IntegerOperands:
    """Shifts two operands into the types that a tile multiplies, and corrects its sums for that.

    With `a = x - p` and `b = w - q` as what is multiplied, and `zx` and `zw` as what is left of the zero points:
    `sum((a - zx) * (b - zw)) = sum(a * b) - zx * sum(b - zw) - zw * sum(a)`.
    """

    def __init__(
        self, lowering: CpuLowering, x: Tensor, x_zero: Tensor, weights: Value, depth_last: Sequence[int]
    ) -> None:
        """`depth_last` orders the weights' axes as [columns, *depth]."""
        w, known = lowering.read(weights), lowering.constant(weights)
        self.lowering, self.w_shift = lowering, 128 if w.dtype == UINT8 else 0
        self.w: Tensor | Array = w.to(INT8).apply("xor", 128) if self.w_shift else w
        by_column = None
        if known is not None:
            self.w = (known ^ np.uint8(self.w_shift)).view(INT8) if self.w_shift else known
            by_column = self.w.transpose(depth_last)
            by_column = by_column.reshape(len(by_column), by_column[:1].size)
        self.tile = integer_tile(lowering.target, by_column)
        x_zero = x_zero.to(INT32)
        if self.tile.left == INT16:
            self.x = x.to(INT16) - x_zero.to(INT16).broadcast(x.shape)
            self.x_zero = Tensor.filled(0, INT32)
        else:
            shift = 0 if x.dtype == self.tile.left else 128 if x.dtype == UINT8 else -128
            self.x = x.to(self.tile.left).apply("xor", 128) if shift else x
            self.x_zero = x_zero - shift

    def corrected(
        self,
        sums: Tensor,
        w_zero: Tensor,
        row_sums: Callable[[], Tensor],
        column_sums: Callable[[], Tensor],
        depth: Dim,
    ) -> Tensor:
        """The functions give the sums of `a` and of `b` over the depth, broadcastable against `sums`."""
        spread = self.lowering.broadcast
        has_w_zero = w_zero.term is not Constant(self.w_shift, w_zero.term.dtype)
        w_zero = spread(w_zero.to(INT32) - self.w_shift, sums.shape)
        if has_w_zero:
            sums -= w_zero * spread(row_sums(), sums.shape)
        if self.x_zero.term is not Constant(0, INT32):
            centred = spread(column_sums(), sums.shape)
            if has_w_zero:
                centred -= w_zero * sums.size_like(depth).to(INT32)
            sums -= spread(self.x_zero, sums.shape) * centred
        return sums


def zero_point(lowering: CpuLowering, value: Value | None, like: Tensor) -> Tensor:
    """One that is the same throughout becomes a scalar."""
    if value is None:
        return Tensor.filled(0, like.dtype)
    known = lowering.constant(value)
    if known is not None and known.size and (known == known.flat[0]).all():
        return lowering.table(np.array(known.flat[0]))
    zero = lowering.read(value)
    return zero if zero.long_axes else zero.split([])


def depth_sums(lowering: CpuLowering, operand: Tensor | Array, axes: Sequence[int]) -> Tensor:
    if isinstance(operand, np.ndarray):
        return lowering.table(operand.sum(tuple(axes), INT32, keepdims=True))
    return lowering.stored(reduced(lowering, operand.to(INT32), "add", axes))


@lowers("MatMulInteger", fusible=False)
def matmul_integer(lowering: CpuLowering, node: Node) -> Tensor:
    x, y = as_matrices(lowering.read(node.input(0)), lowering.read(node.input(1)))
    x_zero, y_zero = zero_point(lowering, node.optional(2), x), zero_point(lowering, node.optional(3), y)
    if x_zero.rank == 1:
        x_zero = x_zero.split([*x_zero.shape, 1])
    if lowering.constant(node.input(1)) is None and _is_one_row_each(x, y):
        # One row does not repay packing.
        row, matrix = (
            z.to(INT32) - lowering.broadcast(zero.to(INT32), z.shape) for z, zero in ((x, x_zero), (y, y_zero))
        )
        return dot_products(lowering, lowering.stored(row), matrix).split(node.output.shape)
    operands, last = IntegerOperands(lowering, x, x_zero, node.input(1), range(node.input(1).rank)[::-1]), x.rank - 1
    right = arranged(lowering, operands.w, y.shape)
    left = with_slack(lowering, operands.x, operands.tile)
    sums = tiled(lowering, operands.tile, left, y, right)
    sums = operands.corrected(
        sums,
        y_zero,
        lambda: depth_sums(lowering, left, [last]),
        lambda: depth_sums(lowering, right, [last - 1]),
        x.shape[-1],
    )
    return sums.split(node.output.shape)


def _is_one_row_each(x: Tensor, y: Tensor) -> bool:
    """Whether each matrix of y meets only one row of x."""
    return x.rank - 2 not in x.long_axes and all(axis in y.long_axes for axis in x.long_axes if axis < x.rank - 2)


def with_slack(lowering: CpuLowering, x: Tensor, tile: Tile) -> Tensor:
    """In memory, with room for the last group of the last row."""
    run = x.shape[-1]
    if isinstance(run, int) and run % tile.group == 0:
        return lowering.stored(x, x.rank - 1)
    return padded_copy(lowering, x, [(0, 0)] * x.rank, x, x.order(x.rank - 1), slack=tile.group)


@lowers("ConvInteger", fusible=False)
def conv_integer(lowering: CpuLowering, node: Node) -> Tensor:
    x, w, groups = lowering.read(node.input(0)), lowering.read(node.input(1)), node.attributes["group"]
    window = conv_window(x.shape, w.shape, **node.attributes)
    x_zero, w_zero = zero_point(lowering, node.optional(2), x), zero_point(lowering, node.optional(3), w)
    filters = w.shape[0] // groups
    if isinstance(filters, int) and filters <= FEW_COLUMNS:
        return _by_channel(lowering, node, x, x_zero, w_zero, window)

    known = lowering.constant(node.input(1))
    if groups == 1 and known is not None and w_zero.number is not None:
        centred = lowering.stored(x, 1).to(INT16) - x_zero.to(INT16).broadcast(x.shape)
        if result := by_exact_winograd(lowering, centred, known.astype(INT16) - w_zero.number, window):
            return result

    operands = IntegerOperands(lowering, x, x_zero, node.input(1), channels_last(w.rank))
    tile, right = operands.tile, operands.w
    patches = patches_of(lowering, tile, operands.x, window, groups, operands.x_zero.to(tile.left))
    sums = convolved(lowering, tile, patches, right)
    by_filter = [groups, *[1] * (x.rank - 1), filters]

    def row_sums() -> Tensor:
        return depth_sums(lowering, patches, range(x.rank, patches.rank)).split([*sums.shape[:-1], 1])

    def column_sums() -> Tensor:
        return depth_sums(lowering, right, range(1, w.rank)).split(by_filter)

    w_zero = w_zero.split(by_filter) if w_zero.rank else w_zero
    return as_image(lowering, operands.corrected(sums, w_zero, row_sums, column_sums, product(w.shape[1:])))


def _by_channel(lowering: CpuLowering, node: Node, x: Tensor, x_zero: Tensor, w_zero: Tensor, window: Window) -> Tensor:
    """For groups with few filters. Floats multiply faster than int32, and hold short sums exactly."""
    w, known = lowering.read(node.input(1)), lowering.constant(node.input(1))
    dtype = FLOAT32 if provably_at_most(product(w.shape[1:]) * 255 * 255, 1 << 24) else INT32
    centred: Tensor | Array
    if known is not None and w_zero.number is not None:
        centred = known.astype(dtype) - w_zero.number
    else:
        by_filter = w_zero.to(dtype).split([*w_zero.shape, *[1] * (w.rank - 1)])
        centred = w.to(dtype) - lowering.broadcast(by_filter, w.shape)
    x = x.to(dtype) - x_zero.to(dtype).broadcast(x.shape)
    sums = convolve(lowering, x, centred, window, node.attributes["group"])
    return sums.apply("whole_to_int32", dtype=INT32) if dtype == FLOAT32 else sums
