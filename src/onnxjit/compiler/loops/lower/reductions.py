"""Reductions, and what is made of them: softmax, the positions of extremes, and the views that windows reduce."""

from collections.abc import Sequence
from dataclasses import replace

from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.heuristics import CHEAP_OPERAND, FEW_ROWS, LONG_REDUCTION, REDUCTION_CHUNK, size_hint
from onnxjit.compiler.loops.lower.elementwise import is_computable
from onnxjit.compiler.loops.lowering import Lowering, lowers
from onnxjit.compiler.loops.tensor import Tensor, reads_sums
from onnxjit.compiler.loops.terms import Index, Reduce
from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, maximum, product, provably_at_most
from onnxjit.graph.ir import Node
from onnxjit.ops.common import axis_index
from onnxjit.ops.reductions import reduced_axes
from onnxjit.ops.window import Window

_COMBINATIONS = {"ReduceSum": "add", "ReduceMean": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min"}


def reduced(lowering: Lowering, x: Tensor, combine: str, axes: Sequence[int]) -> Tensor:
    """Combine along some axes, which are kept with size 1."""
    x = lowering.without_reductions(x, lambda inner: not inner.axes.isdisjoint(axes))
    runs = x.runs(axis for axis in x.order() if axis in axes)
    if not any(runs):
        return x

    def bind(index: Index) -> Index:
        visible = tuple(0 if axis in axes else stride for axis, stride in enumerate(index.strides))
        # Those of a reduction further in are bound already, and do not depend on these axes.
        return Index(index.offset, visible, index.bound or tuple(index.strides[run[-1]] for run in runs))

    extents = tuple(product(x.shape[axis] for axis in run) for run in runs)
    term = Reduce(x.term.reindexed(bind), combine, extents)
    return replace(x, term=term, shape=tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def _operand(lowering: Lowering, node: Node, *, read_again: bool) -> Tensor:
    x = lowering.read(node.input(0))
    read_again = read_again or len(lowering.uses[node.input(0)]) > 1
    is_dear = read_again and terms.cost(x.term) > CHEAP_OPERAND
    if not x.term.find(Reduce) and (is_dear or (read_again and reads_sums(x))):
        return lowering.stored(x)
    return x


def _in_stages(lowering: Lowering, x: Tensor, combine: str, axes: Sequence[int]) -> Tensor:
    """A long reduction with few rows is a tree, whose first level threads can share. Its shape follows x's alone."""
    order = [axis for axis in x.order() if axis in x.long_axes]
    inner, runs = [axis for axis in order if axis in axes], x.runs(axis for axis in order if axis in axes)
    kept = [axis for axis in x.long_axes if axis not in axes]
    rows, length = product(x.shape[axis] for axis in kept), product(x.shape[axis] for axis in inner)
    may_be_long = not isinstance(length, int) or length >= 2 * REDUCTION_CHUNK
    if len(runs) == 1 and isinstance(rows, int) and rows < FEW_ROWS and may_be_long:
        totals = _in_chunks(lowering, x.merged([*([axis] for axis in kept), *runs]), combine)
        return totals.split([1 if axis in axes else size for axis, size in enumerate(x.shape)])

    fixed_rows = product(x.shape[axis] for axis in order[:-1] if axis in kept and isinstance(x.shape[axis], int))
    is_whole_or_across = not kept or order[-1] in kept
    if len(inner) > 1 and fixed_rows < FEW_ROWS and is_whole_or_across and size_hint(x.size) > LONG_REDUCTION:
        first = inner[-1:] if size_hint(x.shape[inner[-1]]) >= 32 else inner[1:]
        x = lowering.stored(reduced(lowering, x, combine, first))
    return reduced(lowering, x, combine, axes)


def _in_chunks(lowering: Lowering, x: Tensor, combine: str) -> Tensor:
    """Along the last axis: each whole chunk, and then their results and what is left over."""
    last, (*rows, length) = x.rank - 1, x.shape
    count = length // REDUCTION_CHUNK
    covered = count * REDUCTION_CHUNK
    chunks = x.narrowed(last, 0, covered).split([*rows, count, REDUCTION_CHUNK])
    partial = lowering.stored(reduced(lowering, chunks, combine, [last + 1])).split([*rows, count])
    rest = x.narrowed(last, covered, length - covered)
    return reduced(lowering, partial, combine, [last]).apply(combine, reduced(lowering, rest, combine, [last]))


@lowers(*_COMBINATIONS)
def reduce(lowering: Lowering, node: Node) -> Tensor | None:
    x = _operand(lowering, node, read_again=False)
    if not is_computable(x):
        return None
    axes = reduced_axes(x.rank, node.optional(1), node.attributes["noop_with_empty_axes"])
    result = _in_stages(lowering, x.widened(), _COMBINATIONS[node.op], axes)
    if node.op == "ReduceMean":
        result /= _count(result, maximum(product(x.shape[axis] for axis in axes), 1))
    return result.rounded_to(x.dtype).split(node.output.shape)


def _count(like: Tensor, count: Dim) -> Tensor:
    if isinstance(count, int):
        return Tensor.filled(count, like.dtype, like.shape)
    return like.size_like(count).to(like.dtype)


@lowers("Softmax")
def softmax(lowering: Lowering, node: Node) -> Tensor | None:
    x = _operand(lowering, node, read_again=True)
    if not is_computable(x):
        return None
    axes = [axis_index(node.attributes["axis"], x.rank)]
    # A NaN reaches the total anyway.
    greatest = reduced(lowering, x.widened(), "at_least", axes)
    weights = (x.widened() - greatest.broadcast(x.shape)).apply("softmax_exp")
    total = reduced(lowering, weights, "add", axes)
    return (weights * (Tensor.filled(1, total.dtype, total.shape) / total).broadcast(x.shape)).rounded_to(x.dtype)


@lowers("ArgMax", "ArgMin")
def position_of_extreme(lowering: Lowering, node: Node) -> Tensor | None:
    x = _operand(lowering, node, read_again=True)
    if not is_computable(x):
        return None
    x, axis = x.widened(), axis_index(node.attributes["axis"], x.rank)
    is_best = x.equals(reduced(lowering, x, node.op[3:].lower(), [axis]).broadcast(x.shape))
    if dtypes.is_float(x.dtype):
        is_best |= x.apply("is_nan", dtype=dtypes.BOOL)
    pick, never = ("max", -1) if node.attributes["select_last_index"] else ("min", 1 << 62)
    candidates = is_best.select(Tensor.counting(x.shape, axis), never)
    return reduced(lowering, candidates, pick, [axis]).split(node.output.shape)


def windows(x: Tensor, window: Window) -> Tensor:
    """A view of a padded [batch, channels, *space] tensor as [batch, channels, *output, *kernel]."""
    moves = [[(0, 1)], [(1, 1)]]
    for steps in (window.strides, window.dilations):
        moves += [[(axis, step)] for axis, step in enumerate(steps, 2)]
    return x.reindexed([*x.shape[:2], *window.output, *window.kernel], moves)


def window_padding(sizes: Sequence[Dim], window: Window) -> list[tuple[Dim, Dim]]:
    """What the windows reach beyond each axis of [batch, channels, *sizes]."""
    axes = zip(sizes, window.pads_begin, window.output, window.strides, window.extents, strict=True)
    reach = [(begin, (count - 1) * stride + extent - begin - size) for size, begin, count, stride, extent in axes]
    # The declared padding, where it is known to be enough, keeps the sizes simple.
    ends = [
        end if provably_at_most(needed, end) else maximum(needed, 0)
        for (_, needed), end in zip(reach, window.pads_end, strict=True)
    ]
    return [(0, 0), (0, 0), *zip(window.pads_begin, ends, strict=True)]
