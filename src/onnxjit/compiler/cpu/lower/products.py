"""Matrix products."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxjit.codegen.memory import MAX_SHUFFLED_STRIDE
from onnxjit.codegen.targets import Target
from onnxjit.compiler.cpu.kernels.attention import Attention
from onnxjit.compiler.cpu.kernels.deep_product import DeepProduct
from onnxjit.compiler.cpu.kernels.product import Product
from onnxjit.compiler.cpu.kernels.tiles import MAX_PLAIN_DEPTH, Tile, float_tile
from onnxjit.compiler.cpu.kernels.unpacked_product import UnpackedProduct
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.attention import lower_spelt_out
from onnxjit.compiler.loops.heuristics import CHEAP
from onnxjit.compiler.loops.jobs import accumulator, assignment
from onnxjit.compiler.loops.lower.elementwise import is_computable
from onnxjit.compiler.loops.lower.movement import padded
from onnxjit.compiler.loops.products import arranged, as_matrices, batch_shape, dot_products, dot_terms
from onnxjit.compiler.loops.tensor import Tensor, reads_sums
from onnxjit.compiler.loops.terms import Check, Load, Reduce, is_static
from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, ceil_div, product
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Node

# With no more columns than this, a panel would be mostly padding, and dot products are quicker at any depth.
FEW_COLUMNS = 2
# In steps of a dot product: adding up its lanes at the end.
_LANE_SUM_COST = 8


def max_uncut_depth(target: Target) -> int:
    """Beyond this, a panel and the next crowd the second-level cache."""
    return 6 * target.l2_bytes // 1024


def for_depth(tile: Tile, depth: Dim) -> Tile:
    return replace(tile, is_deep=True) if dtypes.is_float(tile.sums) and depth > MAX_PLAIN_DEPTH else tile


def multiply(
    lowering: CpuLowering, tile: Tile, left: Tensor, right: Tensor | Array, batch_rank: int, order: Sequence[int]
) -> Tensor:
    """[*batch, *rows, *taps, run] in memory, times [*batch, taps, run, columns], as [*batch, *rows, columns].

    `order` lays out the result, with the columns innermost.
    """
    *_, taps, run, columns = right.shape
    is_deep_run = isinstance(run, int) and run > max_uncut_depth(tile.target) and is_static(taps, 1)
    is_chunked = is_deep_run and dtypes.is_float(tile.sums) and not tile.shift
    tile = tile.for_weights(right.dtype)
    tile, kind = (tile, DeepProduct) if is_chunked else (for_depth(tile, taps * run), Product)
    return multiply_packed(lowering, tile, left, packed(lowering, tile, right, batch_rank), columns, order, kind)


def multiply_packed(
    lowering: CpuLowering,
    tile: Tile,
    left: Tensor,
    panels: Tensor,
    columns: Dim,
    order: Sequence[int],
    kind: type[Product] = Product,
) -> Tensor:
    lowering.expect(tile.routine())
    sums = lowering.allocate_sums(tile.sums, [*left.shape[: len(order) - 1], columns], order)
    lowering.add(kind(assignment(sums, accumulator(sums)), left, panels, tile, labels=left.labels))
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


def suits_dot_products(target: Target, depth: Dim, columns: Dim) -> bool:
    """Each step of a dot product loads two vectors, and a narrow tile takes a little over half as long for each K."""
    if not isinstance(columns, int):
        return False
    is_quicker = isinstance(depth, int) and columns * (depth // target.lanes + _LANE_SUM_COST) < 0.6 * depth
    return columns <= FEW_COLUMNS or is_quicker


def _is_nearly_elementwise(depth: Dim, columns: Dim) -> bool:
    """As an outer product is, or a transform of points. A loop then puts the lanes along whichever axis is long."""
    is_tiny = all(isinstance(size, int) and size <= MAX_SHUFFLED_STRIDE for size in (depth, columns))
    return is_tiny or is_static(depth, 1)


def is_cheap_along(x: Tensor, axis: int) -> bool:
    """Whether a kernel that copies x anyway can work it out as it goes, in vectors along this axis."""
    if terms.cost(x.term) > CHEAP or any(isinstance(term, (Reduce, Check)) for term in x.term.walk()):
        return False
    loads = [load for load in x.term.find(Load) if load.axes]
    is_contiguous = len(loads) == 1 and terms.is_plain_load(loads[0]) and is_static(loads[0].index.strides[axis], 1)
    return is_contiguous and (x.view is not None or not reads_sums(x))


def unpacked(lowering: CpuLowering, x: Tensor, y: Tensor) -> Tensor:
    """For a y that is not known, of the same rank as x."""
    shape, last = [*batch_shape(x, y), x.shape[-2], y.shape[-1]], x.rank - 1
    x = lowering.stored(x)
    if not is_cheap_along(y, last):
        y = lowering.stored(y, last - 1 if y.order()[-1] == last - 1 else last)
    if min(y.long_axes, default=last) >= last - 1 and (rows := x.reshaped([product(x.shape[:-1]), x.shape[-1]])):
        x, y = rows, y.split(y.shape[-2:])
    batch = batch_shape(x, y)
    x, y = x.broadcast([*batch, *x.shape[-2:]]), y.broadcast([*batch, *y.shape[-2:]])
    sums = lowering.allocate_sums(x.dtype, [*batch, x.shape[-2], y.shape[-1]])
    dots = None if is_cheap_along(y, y.rank - 1) or y.rank - 1 not in y.long_axes else dot_terms(lowering, x, y)
    lowering.add(UnpackedProduct(assignment(sums, accumulator(sums)), x, y, dots, labels=x.labels | y.labels))
    return sums.split(shape)


@lowers("MatMul", fusible=False)
def matmul(lowering: CpuLowering, node: Node) -> Tensor | None:
    x, y = lowering.read(node.input(0)), lowering.read(node.input(1))
    if not is_computable(x, y):
        return None
    x, y = as_matrices(x, y)
    if result := lower_spelt_out(lowering, node, Attention):
        return result
    if dtypes.is_float(x.dtype) and _is_nearly_elementwise(*y.shape[-2:]):
        result = dot_products(lowering, x, y)
    elif not dtypes.is_float(x.dtype) or suits_dot_products(lowering.target, *y.shape[-2:]):
        if (matrix := node.input(1).constant) is not None and matrix.ndim == 2:
            y = lowering.table(matrix.T.copy()).transposed([1, 0]).split(y.shape)  # or each run would transpose it
        result = dot_products(lowering, x, lowering.stored(y, y.rank - 2))
    elif (known := lowering.constant(node.input(1))) is None:
        result = unpacked(lowering, x, y)
    else:
        tile = float_tile(lowering.target, x.dtype, y.shape[-1])
        result = tiled(lowering, tile, lowering.stored(x, x.rank - 1), y, known)
    return result.split(node.output.shape)
