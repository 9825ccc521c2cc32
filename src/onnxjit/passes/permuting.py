"""Running a node on operands whose Transposes were left out.

Throughout, axis `i` of what the node reads is axis `perm[i]` of what it is given instead.
"""

from collections.abc import Sequence

from onnxjit.graph.dims import Dim, concrete, same
from onnxjit.graph.ir import Node, Value
from onnxjit.ops.common import axis_index
from onnxjit.ops.reductions import reduced_axes
from onnxjit.ops.shapes import permutation
from onnxjit.passes.patterns import named_axes, with_rank
from onnxjit.passes.quantisers import Quantiser, has_matching_parameters, quantiser
from onnxjit.passes.rule import ELEMENTWISE, Rewriter

_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
_ALONG_ONE_AXIS = ("ArgMax", "ArgMin", "Softmax", "Concat")
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
PERMUTABLE = (*ELEMENTWISE, *_REDUCTIONS, *_ALONG_ONE_AXIS, *_QUANTISERS, "Slice", "Pad")


def perm_of(transpose: Node) -> list[int]:
    return permutation(transpose.output.rank, transpose.attributes["perm"])


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def keeps_order(shape: Sequence[Dim], perm: Sequence[int]) -> bool:
    """Whether transposing this shape moves only axes of size 1."""
    axes = [axis for axis in perm if not same(shape[axis], 1)]
    return axes == sorted(axes)


def is_free_to_transpose(value: Value, perm: Sequence[int]) -> bool:
    return value.is_constant or keeps_order(with_rank(value.shape, len(perm)), perm)


def transposed(b: Rewriter, value: Value, perm: Sequence[int]) -> Value:
    """`value`, at the rank of `perm`, transposed in the cheapest way."""
    shape = with_rank(value.shape, len(perm))
    if value.constant is not None:
        return b.constant(value.constant.reshape([*map(concrete, shape)]).transpose(perm))
    if keeps_order(shape, perm):
        return b.reshaped(value, [shape[axis] for axis in perm])
    return b.Transpose(b.reshaped(value, shape), perm=list(perm))


def is_permutable(node: Node) -> bool:
    return has_matching_parameters(node) if node.op in _QUANTISERS else node.op in PERMUTABLE


def data_operands(node: Node) -> list[Value]:
    """The operands whose axes are those of the result, as opposed to lists of axes, scales and the like."""
    return list(node.reads()) if node.op in ELEMENTWISE or node.op == "Concat" else [node.input(0)]


def permuted(b: Rewriter, node: Node, operands: Sequence[Value], perm: Sequence[int]) -> Value:
    """The node on other data operands, with its axes renumbered. `result_perm` transposes the result back."""
    x = operands[0]
    if node.op in _ALONG_ONE_AXIS:
        return b.like(node, *operands, axis=perm[axis_index(node.attributes["axis"], len(perm))])
    if node.op in _REDUCTIONS:
        return b.like(node, x, [perm[axis] for axis in _reduction_axes(node)], noop_with_empty_axes=1)
    if node.op in _QUANTISERS:
        return _permuted_quantiser(b, quantiser(node), perm).apply(b, x)
    if node.op in ("Slice", "Pad"):
        axes = [perm[axis] for axis in named_axes(node)]
        return b.like(node, x, node.input(1), node.optional(2), axes, *node.inputs[4:])
    return b.like(node, *operands)


def result_perm(node: Node, perm: Sequence[int]) -> list[int]:
    """`perm` without the axes that the node drops."""
    if node.output.rank == len(perm):
        return list(perm)
    dropped = _reduction_axes(node) if node.op in _REDUCTIONS else [axis_index(node.attributes["axis"], len(perm))]
    kept = [source for axis, source in enumerate(perm) if axis not in dropped]
    return [sorted(kept).index(source) for source in kept]


def _reduction_axes(node: Node) -> list[int]:
    return reduced_axes(node.input(0).rank, node.optional(1), node.attributes["noop_with_empty_axes"])


def _permuted_quantiser(b: Rewriter, old: Quantiser, perm: Sequence[int]) -> Quantiser:
    if old.axis is None:
        return old
    new = old._replace(axis=perm[old.axis])
    return new.with_parameters(lambda parameter: transposed(b, parameter, inverse(perm))) if old.block_size else new
