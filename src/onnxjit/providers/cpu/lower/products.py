"""Matrix products of floats and of 8-bit integers."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, ceil_div, fix, product
from onnxjit.graph.dtypes import INT8, INT16, INT32, UINT8, Array
from onnxjit.graph.ir import Node, Value
from onnxjit.providers.cpu import terms
from onnxjit.providers.cpu.jobs import assignment, given
from onnxjit.providers.cpu.kernels.product import Product
from onnxjit.providers.cpu.kernels.tiles import Tile, float_tile, integer_tile
from onnxjit.providers.cpu.lower.attention import attention, remember_factors
from onnxjit.providers.cpu.lower.elementwise import is_computable
from onnxjit.providers.cpu.lower.movement import padded, padded_copy
from onnxjit.providers.cpu.lower.reductions import reduced
from onnxjit.providers.cpu.lowering import Lowering, lowers
from onnxjit.providers.cpu.tensor import Tensor
from onnxjit.providers.cpu.terms import is_static

# With no more columns than this, a panel would be mostly padding, and dot products are quicker.
FEW_COLUMNS = 2


def multiply(
    lowering: Lowering, tile: Tile, left: Tensor, right: Tensor | Array, batch_rank: int, order: Sequence[int]
) -> Tensor:
    """[*batch, *rows, *taps, run] in memory, times [*batch, taps, run, columns], as [*batch, *rows, columns].

    `order` lays out the result, with the columns innermost.
    """
    packed = lowering.table(tile.pack(right)) if isinstance(right, np.ndarray) else _packed(lowering, tile, right)
    packed = packed.split([*packed.shape[: batch_rank + 1], product(packed.shape[batch_rank + 1 :])])
    return multiply_packed(lowering, tile, left, lowering.stored(packed), right.shape[-1], order)


def multiply_packed(
    lowering: Lowering, tile: Tile, left: Tensor, panels: Tensor, columns: Dim, order: Sequence[int]
) -> Tensor:
    sums = lowering.allocate_sums(tile.sums, [*left.shape[: len(order) - 1], columns], order)
    lowering.add(Product(assignment(sums, given(sums)), left, panels, panels.rank - 2, tile, labels=left.labels))
    return sums


def arranged(
    lowering: Lowering, weights: Tensor | Array, shape: Sequence[Dim], order: Sequence[int] | None = None
) -> Tensor | Array:
    """Reshape and then transpose, now if the weights are known and otherwise at run time."""
    if isinstance(weights, np.ndarray):
        return weights.reshape([*map(fix, shape)]).transpose(order or range(len(shape)))
    return lowering.reshaped(weights, shape).transposed(order or range(len(shape)))


def packed(lowering: Lowering, tile: Tile, right: Tensor | Array, batch_rank: int) -> Tensor:
    """[*batch, taps, run, columns] as [*batch, panels, a panel's elements], in memory."""
    blocks = lowering.table(tile.pack(right)) if isinstance(right, np.ndarray) else _packed(lowering, tile, right)
    return lowering.stored(blocks.split([*blocks.shape[: batch_rank + 1], product(blocks.shape[batch_rank + 1 :])]))


def _packed(lowering: Lowering, tile: Tile, right: Tensor) -> Tensor:
    """What `Tile.pack` does, at run time."""
    *batch, taps, run, columns = right.shape
    groups, panels = ceil_div(run, tile.group), ceil_div(columns, tile.columns)
    missing = [(0, 0)] * (len(batch) + 1) + [(0, groups * tile.group - run), (0, panels * tile.columns - columns)]
    whole = padded(lowering, right.to(tile.right), missing, Tensor.filled(0, tile.right))
    blocks = whole.split([*batch, taps, groups, tile.group, panels, tile.columns])
    first = len(batch)
    return lowering.dense(blocks.transposed([*range(first), *(first + axis for axis in (3, 0, 1, 4, 2))]))


def _as_matrices(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """With vectors made matrices, and one rank."""
    y = y.split([*y.shape, 1]) if y.rank == 1 else y
    rank = max(x.rank, y.rank)
    return x.split([*[1] * (rank - x.rank), *x.shape]), y.split([*[1] * (rank - y.rank), *y.shape])


def _batch_shape(x: Tensor, y: Tensor) -> list[Dim]:
    return [b if is_static(a, 1) else a for a, b in zip(x.shape[:-2], y.shape[:-2], strict=True)]


def _tiled(lowering: Lowering, tile: Tile, x: Tensor, y: Tensor, right: Tensor | Array) -> Tensor:
    """x is in memory, and `right` holds the elements of y. Batch axes that y is broadcast along become rows."""
    last = x.rank - 1
    batch = [axis for axis in y.long_axes if axis < last - 1]
    order = [*batch, *(axis for axis in range(last) if axis not in batch), last]
    left = x.broadcast([*_batch_shape(x, y), *x.shape[-2:]]).transposed(order)
    shape = [*(y.shape[axis] for axis in batch), 1, *y.shape[-2:]]
    right = arranged(lowering, right, shape)
    left = left.split([*left.shape[:-1], 1, left.shape[-1]])
    return multiply(
        lowering, tile, left, right, len(batch), [order.index(axis) for axis in range(x.rank)]
    ).untransposed(order)


def _dot_products(lowering: Lowering, x: Tensor, y: Tensor) -> Tensor:
    shape = [*_batch_shape(x, y), *x.shape[-2:], y.shape[-1]]
    left = lowering.broadcast(x.split([*x.shape, 1]), shape)
    right = lowering.broadcast(y.split([*y.shape[:-2], 1, *y.shape[-2:]]), shape)
    sums = reduced(lowering, left * right, "add", [len(shape) - 2])
    return lowering.stored(sums.split([*shape[:-2], shape[-1]]))


@lowers("MatMul", fusible=False)
def matmul(lowering: Lowering, node: Node) -> Tensor | None:
    x, y = lowering.read(node.input(0)), lowering.read(node.input(1))
    if not is_computable(x, y):
        return None
    x, y = _as_matrices(x.widened(), y.widened())
    if result := attention(lowering, node, y):
        return result.rounded_to(node.output.dtype)
    if not dtypes.is_float(x.dtype) or (isinstance(y.shape[-1], int) and y.shape[-1] <= FEW_COLUMNS):
        result = _dot_products(lowering, x, lowering.stored(y, y.rank - 2))
    else:
        known = lowering.constant(node.input(1))
        right = y if known is None else known
        result = _tiled(lowering, float_tile(lowering.target, x.dtype), lowering.stored(x, x.rank - 1), y, right)
        remember_factors(result, x, y)
    return result.rounded_to(node.output.dtype).split(node.output.shape)


class IntegerOperands:
    """Shifts two operands into the types that a tile multiplies, and corrects its sums for that.

    With `a = x - p` and `b = w - q` as what is multiplied, and `zx` and `zw` as what is left of the zero points:
    `sum((a - zx) * (b - zw)) = sum(a * b) - zx * sum(b - zw) - zw * sum(a)`.
    """

    def __init__(self, lowering: Lowering, x: Tensor, x_zero: Tensor, w_dtype: dtypes.DType) -> None:
        self.lowering, self.tile = lowering, integer_tile(lowering.target)
        self.w_shift = 128 if w_dtype == UINT8 else 0
        x_zero = x_zero.to(INT32)
        if self.tile.left == INT16:
            self.x = x.to(INT16) - x_zero.to(INT16).broadcast(x.shape)
            self.x_zero = Tensor.filled(0, INT32)
        else:
            shift = 0 if x.dtype == self.tile.left else 128 if x.dtype == UINT8 else -128
            self.x = x.to(self.tile.left).apply("xor", 128) if shift else x
            self.x_zero = x_zero - shift

    def right(self, w: Tensor, known: Array | None) -> Tensor | Array:
        if known is not None:
            return (known.astype(INT16) - self.w_shift).astype(INT8)
        return w.to(INT8).apply("xor", 128) if self.w_shift else w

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
        has_w_zero = w_zero.term is not terms.constant(self.w_shift, w_zero.term.dtype)
        w_zero = spread(w_zero.to(INT32) - self.w_shift, sums.shape)
        if has_w_zero:
            sums -= w_zero * spread(row_sums(), sums.shape)
        if self.x_zero.term is not terms.constant(0, INT32):
            centred = spread(column_sums(), sums.shape)
            if has_w_zero:
                centred -= w_zero * sums.size_like(depth).to(INT32)
            sums -= spread(self.x_zero, sums.shape) * centred
        return sums


def zero_point(lowering: Lowering, value: Value | None, like: Tensor) -> Tensor:
    """One that is the same throughout becomes a scalar."""
    if value is None:
        return Tensor.filled(0, like.dtype)
    known = lowering.constant(value)
    if known is not None and known.size and (known == known.flat[0]).all():
        return lowering.table(np.array(known.flat[0]))
    zero = lowering.read(value)
    return zero if zero.long_axes else zero.split([])


def depth_sums(lowering: Lowering, operand: Tensor | Array, axes: Sequence[int]) -> Tensor:
    if isinstance(operand, np.ndarray):
        return lowering.table(operand.sum(tuple(axes), INT32, keepdims=True))
    return lowering.stored(reduced(lowering, operand.to(INT32), "add", axes))


@lowers("MatMulInteger", fusible=False)
def matmul_integer(lowering: Lowering, node: Node) -> Tensor:
    x, y = _as_matrices(lowering.read(node.input(0)), lowering.read(node.input(1)))
    x_zero, y_zero = zero_point(lowering, node.optional(2), x), zero_point(lowering, node.optional(3), y)
    if x_zero.rank == 1:
        x_zero = x_zero.split([*x_zero.shape, 1])
    operands, last = IntegerOperands(lowering, x, x_zero, y.dtype), x.rank - 1
    right = arranged(lowering, operands.right(y, lowering.constant(node.input(1))), y.shape)
    left = with_slack(lowering, operands.x, operands.tile)
    sums = _tiled(lowering, operands.tile, left, y, right)
    sums = operands.corrected(
        sums,
        y_zero,
        lambda: depth_sums(lowering, left, [last]),
        lambda: depth_sums(lowering, right, [last - 1]),
        x.shape[-1],
    )
    return sums.split(node.output.shape)


def with_slack(lowering: Lowering, x: Tensor, tile: Tile) -> Tensor:
    """In memory, with room for the last group of the last row."""
    run = x.shape[-1]
    if isinstance(run, int) and run % tile.group == 0:
        return lowering.stored(x, x.rank - 1)
    return padded_copy(lowering, x, [(0, 0)] * x.rank, x, x.order(x.rank - 1), slack=tile.group)
