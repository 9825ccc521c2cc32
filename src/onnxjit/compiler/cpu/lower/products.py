"""Matrix products."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxjit.compiler.cpu.kernels.attention import Attention
from onnxjit.compiler.cpu.kernels.product import Product
from onnxjit.compiler.cpu.kernels.tiles import Tile, float_tile
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.attention import lower_spelt_out
from onnxjit.compiler.loops.jobs import accumulator, assignment
from onnxjit.compiler.loops.lower.elementwise import is_computable
from onnxjit.compiler.loops.lower.movement import padded
from onnxjit.compiler.loops.products import arranged, as_matrices, batch_shape, dot_products
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, ceil_div, product
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Node

# With no more columns than this, a panel would be mostly padding, and dot products are quicker.
FEW_COLUMNS = 2
# In columns this long the last step of a dot product costs nothing, so a few more of them beat a half-empty panel.
_LONG_COLUMN, _FEW_LONG_COLUMNS = 1024, 4
# Few layers are deeper than this, so few need a second tile routine. Products over pixels or samples are.
_MAX_PLAIN_DEPTH = 8192


def for_depth(tile: Tile, depth: Dim) -> Tile:
    return replace(tile, is_deep=True) if dtypes.is_float(tile.sums) and depth > _MAX_PLAIN_DEPTH else tile


def multiply(
    lowering: CpuLowering, tile: Tile, left: Tensor, right: Tensor | Array, batch_rank: int, order: Sequence[int]
) -> Tensor:
    """[*batch, *rows, *taps, run] in memory, times [*batch, taps, run, columns], as [*batch, *rows, columns].

    `order` lays out the result, with the columns innermost.
    """
    tile = for_depth(tile.for_weights(right.dtype), product(right.shape[batch_rank:-1]))
    return multiply_packed(lowering, tile, left, packed(lowering, tile, right, batch_rank), right.shape[-1], order)


def multiply_packed(
    lowering: CpuLowering, tile: Tile, left: Tensor, panels: Tensor, columns: Dim, order: Sequence[int]
) -> Tensor:
    sums = lowering.allocate_sums(tile.sums, [*left.shape[: len(order) - 1], columns], order)
    lowering.add(Product(assignment(sums, accumulator(sums)), left, panels, tile, labels=left.labels))
    return sums


def packed(lowering: CpuLowering, tile: Tile, right: Tensor | Array, batch_rank: int) -> Tensor:
    """[*batch, taps, run, columns] as [*batch, panels, a panel's elements], in memory."""
    if isinstance(right, np.ndarray):
        blocks = lowering.packed(right, tile.packing, lambda: tile.pack(right))
    else:
        blocks = _packed(lowering, tile, right)
    return lowering.stored(blocks.split([*blocks.shape[: batch_rank + 1], product(blocks.shape[batch_rank + 1 :])]))


def _packed(lowering: CpuLowering, tile: Tile, right: Tensor) -> Tensor:
    """What `Tile.pack` does, at run time."""
    *batch, taps, run, columns = right.shape
    groups, panels = ceil_div(run, tile.group), ceil_div(columns, tile.columns)
    missing = [(0, 0)] * (len(batch) + 1) + [(0, groups * tile.group - run), (0, panels * tile.columns - columns)]
    whole = padded(lowering, right.to(tile.right), missing, Tensor.filled(0, tile.right))
    blocks = whole.split([*batch, taps, groups, tile.group, panels, tile.columns])
    first = len(batch)
    return lowering.dense(blocks.transposed([*range(first), *(first + axis for axis in (3, 0, 1, 4, 2))]))


def tiled(lowering: CpuLowering, tile: Tile, x: Tensor, y: Tensor, right: Tensor | Array) -> Tensor:
    """x is in memory, and `right` holds the elements of y. Batch axes that y is broadcast along become rows."""
    last = x.rank - 1
    batch = [axis for axis in y.long_axes if axis < last - 1]
    order = [*batch, *(axis for axis in range(last) if axis not in batch), last]
    left = x.broadcast([*batch_shape(x, y), *x.shape[-2:]]).transposed(order)
    shape = [*(y.shape[axis] for axis in batch), 1, *y.shape[-2:]]
    right = arranged(lowering, right, shape)
    left = left.split([*left.shape[:-1], 1, left.shape[-1]])
    return multiply(
        lowering, tile, left, right, len(batch), [order.index(axis) for axis in range(x.rank)]
    ).untransposed(order)


def _suits_dot_products(lowering: CpuLowering, y: Tensor) -> bool:
    depth, columns = y.shape[-2:]
    is_long = isinstance(depth, int) and depth >= _LONG_COLUMN
    most = min(_FEW_LONG_COLUMNS, lowering.target.lanes // 2) if is_long else FEW_COLUMNS
    return isinstance(columns, int) and columns <= most


@lowers("MatMul", fusible=False)
def matmul(lowering: CpuLowering, node: Node) -> Tensor | None:
    x, y = lowering.read(node.input(0)), lowering.read(node.input(1))
    if not is_computable(x, y):
        return None
    x, y = as_matrices(x, y)
    if result := lower_spelt_out(lowering, node, Attention):
        return result
    if not dtypes.is_float(x.dtype) or _suits_dot_products(lowering, y):
        if (matrix := node.input(1).constant) is not None and matrix.ndim == 2:
            y = lowering.table(matrix.T.copy()).transposed([1, 0]).split(y.shape)  # or each run would transpose it
        result = dot_products(lowering, x, lowering.stored(y, y.rank - 2))
    else:
        known = lowering.constant(node.input(1))
        right = y if known is None else known
        result = tiled(
            lowering, float_tile(lowering.target, x.dtype, y.shape[-1]), lowering.stored(x, x.rank - 1), y, right
        )
    return result.split(node.output.shape)
