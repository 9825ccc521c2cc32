"""Lowering for a GPU: the shared lowerings, and everything that is a product."""

from collections.abc import Callable, Sequence

import numpy as np

import onnxjit.compiler.loops.lower  # noqa: F401 (registers the lowerings)
from onnxjit.compiler.gpu.kernels.attention import Attention
from onnxjit.compiler.gpu.kernels.loop import Loop
from onnxjit.compiler.gpu.kernels.product import BlasProduct, Product
from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.attention import lower_primitive, lower_spelt_out
from onnxjit.compiler.loops.heuristics import CHEAP_OPERAND, size_hint
from onnxjit.compiler.loops.jobs import accumulator, assignment
from onnxjit.compiler.loops.lower.elementwise import is_computable
from onnxjit.compiler.loops.lower.movement import lazily_padded
from onnxjit.compiler.loops.lower.reductions import reduced, window_padding, windows
from onnxjit.compiler.loops.lowering import SHARED, Lowering, Table
from onnxjit.compiler.loops.products import (
    arranged,
    as_image,
    as_matrices,
    batch_shape,
    by_phases,
    weights_of,
    with_bias,
)
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Load, Reduce, Term, is_static
from onnxjit.graph.dims import product
from onnxjit.graph.dtypes import INT32, Array
from onnxjit.graph.ir import Graph, Node
from onnxjit.ops.attention_primitive import ATTEND
from onnxjit.ops.convolution import conv_window
from onnxjit.ops.window import Window
from onnxjit.providers.gpu.traits import Traits
from onnxjit.providers.interface import Buffer

_TABLE: Table["GpuLowering"] = Table(SHARED)
lowers = _TABLE.lowers

# With no more columns than this, a tile would be mostly padding.
_FEW_COLUMNS = 4
# In multiply-adds. Below this, a fused epilogue is taken to be worth more than the library's better tiles.
_LARGE_PRODUCT = 1 << 27


class GpuLowering(Lowering):
    rules, loop = _TABLE.rules, Loop

    def __init__(self, graph: Graph, inputs: Sequence[Buffer], traits: Traits, allows: Callable[[str], bool]) -> None:
        super().__init__(graph, inputs, allows)
        self.traits = traits

    def is_too_large(self, term: Term) -> bool:
        # A node may have three such operands, and its kernel also binds a result and the status.
        buffers = {load.buffer for load in term.find(Load)}
        return super().is_too_large(term) or len(buffers) > (self.traits.max_buffers - 2) // 3

    def factor(self, x: Tensor) -> Tensor:
        """An operand that is cheap to read many times."""
        is_weights = all(load.buffer.contents is not None for load in x.term.find(Load))
        is_cheap = is_weights and terms.cost(x.term) <= CHEAP_OPERAND and not x.term.find(Reduce)
        return x if is_cheap or terms.is_plain_load(x.term) else self.stored(x)


def contract(lowering: GpuLowering, left: Tensor, right: Tensor, batch_rank: int, order: Sequence[int]) -> Tensor:
    """[*batch, *rows, *depth] times [*batch, *depth, columns], as [*batch, *rows, columns] laid out in `order`."""
    last, columns = len(order) - 1, right.shape[-1]
    shape = [*left.shape[:last], columns]
    rows, depth = product(shape[batch_rank:last]), product(left.shape[last:])
    if is_static(rows, 1) or (isinstance(columns, int) and columns <= _FEW_COLUMNS):
        return lowering.dense(_dot_products(lowering, left, right, batch_rank, last), order)
    sums, labels = lowering.allocate_sums(left.dtype, shape, order), left.labels | right.labels
    if lowering.traits.has_blas and size_hint(sums.size * depth) >= _LARGE_PRODUCT:
        batches = product(shape[:batch_rank])
        x, y = left.reshaped([batches, rows, depth]), right.reshaped([batches, depth, columns])
        result = sums.reshaped([batches, rows, columns])
        if x and y and result and (job := BlasProduct(x, y, result, labels=labels)).is_possible():
            lowering.add(job)
            return sums
    lowering.add(Product(assignment(sums, accumulator(sums)), left, right, batch_rank, labels=labels))
    return sums


def _dot_products(lowering: GpuLowering, left: Tensor, right: Tensor, batch_rank: int, last: int) -> Tensor:
    shape = [*left.shape, right.shape[-1]]
    spread = right.split([*right.shape[:batch_rank], *[1] * (last - batch_rank), *right.shape[batch_rank:]])
    products = left.split([*left.shape, 1]).broadcast(shape) * spread.broadcast(shape)
    return reduced(lowering, products, "add", range(last, left.rank)).split([*shape[:last], shape[-1]])


def _multiply(lowering: GpuLowering, x: Tensor, y: Tensor) -> Tensor:
    """Matrices of one rank. The batch axes that y is broadcast along become rows."""
    last = x.rank - 1
    batch = [axis for axis in y.long_axes if axis < last - 1]
    order = [*batch, *(axis for axis in range(last) if axis not in batch), last]
    left = x.broadcast([*batch_shape(x, y), *x.shape[-2:]]).transposed(order)
    right = y.transposed([*batch, last - 1, last])
    return contract(lowering, left, right, len(batch), [*map(order.index, range(x.rank))]).untransposed(order)


@lowers(ATTEND, fusible=False)
def attend(lowering: GpuLowering, node: Node) -> Tensor | None:
    return lower_primitive(lowering, node, Attention)


@lowers("MatMul", fusible=False)
def matmul(lowering: GpuLowering, node: Node) -> Tensor | None:
    x, y = (lowering.read(value) for value in node.reads())
    if not is_computable(x, y):
        return None
    if result := lower_spelt_out(lowering, node, Attention):
        return result.rounded_to(node.output.dtype)
    x, y = as_matrices(lowering.factor(x).widened(), lowering.factor(y).widened())
    return _multiply(lowering, x, y).rounded_to(node.output.dtype).split(node.output.shape)


def _convolve(lowering: GpuLowering, x: Tensor, weights: Tensor | Array, window: Window, groups: int) -> Tensor:
    """x must be cheap to read."""
    filters, channels, *kernel = weights.shape
    rank = x.rank
    x = lazily_padded(lowering, x, window_padding(x.shape[2:], window), Tensor.filled(0, x.dtype))
    spread = windows(x, window)
    spread = spread.split([x.shape[0], groups, channels, *spread.shape[2:]])
    patches = spread.transposed([1, 0, *range(3, spread.rank), 2])
    by_tap = arranged(lowering, weights, [groups, filters // groups, channels, *kernel], [0, *range(3, rank + 1), 2, 1])
    right = lowering.table(by_tap).widened() if isinstance(by_tap, np.ndarray) else by_tap
    return as_image(lowering, contract(lowering, patches, right, 1, [*range(1, rank), 0, rank]))


def _convolve_floats(lowering: GpuLowering, x: Tensor, weights: Tensor | Array, window: Window, groups: int) -> Tensor:
    weights = weights if isinstance(weights, np.ndarray) else lowering.factor(weights)
    return _convolve(lowering, lowering.factor(x).widened(), weights, window, groups)


@lowers("Conv", fusible=False)
def conv(lowering: GpuLowering, node: Node) -> Tensor:
    x, weights = lowering.read(node.input(0)), weights_of(lowering, node)
    window = conv_window(x.shape, weights.shape, **node.attributes)
    return with_bias(lowering, node, _convolve_floats(lowering, x, weights, window, node.attributes["group"]))


@lowers("ConvTranspose", fusible=False)
def conv_transpose(lowering: GpuLowering, node: Node) -> Tensor | None:
    return by_phases(lowering, node, _convolve_floats)


def _centred(lowering: GpuLowering, node: Node, position: int, trailing: int) -> Tensor:
    """An integer operand minus its zero point. A vector of those has this many axes after it."""
    x, value = lowering.stored(lowering.read(node.input(position))).to(INT32), node.optional(position + 2)
    if value is None:
        return x
    zero = lowering.factor(lowering.read(value)).to(INT32)
    if not zero.long_axes:
        zero = zero.split([])
    elif zero.rank == 1:
        zero = zero.split([*zero.shape, *[1] * min(trailing, x.rank - 1)])
    return x - zero.broadcast(x.shape)


@lowers("MatMulInteger", fusible=False)
def matmul_integer(lowering: GpuLowering, node: Node) -> Tensor:
    x, y = as_matrices(_centred(lowering, node, 0, 1), _centred(lowering, node, 1, 0))
    return _multiply(lowering, x, y).split(node.output.shape)


@lowers("ConvInteger", fusible=False)
def conv_integer(lowering: GpuLowering, node: Node) -> Tensor:
    x, weights = _centred(lowering, node, 0, 0), _centred(lowering, node, 1, node.output.rank - 1)
    window = conv_window(x.shape, weights.shape, **node.attributes)
    return _convolve(lowering, x, weights, window, node.attributes["group"])
