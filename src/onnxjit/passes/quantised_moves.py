"""Moving elements while they are still integers, so that a dequantise ends up next to the product that reads it."""

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dims import product, same
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Node, Value
from onnxjit.ops.common import axis_index, axis_indices
from onnxjit.ops.shapes import permutation
from onnxjit.passes.quantisers import Quantiser, dequantiser_of, has_matching_parameters, quantiser
from onnxjit.passes.rule import Rewriter, rule

# Between these, no 16-bit integer times the scale overflows or loses precision in float32.
_ORDINARY_SCALES = 1e-30, 1e30


@rule("QuantizeLinear")
def cancel_requantisation(b: Rewriter, node: Node) -> Value | None:
    """Quantising what was just dequantised with the same parameters gives the same integers."""
    first = dequantiser_of(node.input(0))
    if first is None or first.data.dtype != node.output.dtype or not _is_lossless(first):
        return None
    if node.attributes["precision"] not in (0, dtypes.element(dtypes.FLOAT32).code) or not has_matching_parameters(
        node
    ):
        return None
    second = quantiser(node)
    if (first.axis, first.block_size, first.scale.dtype) != (second.axis, second.block_size, second.scale.dtype):
        return None
    ours, theirs = _parameters(first), _parameters(second)
    return first.data if ours and theirs and all(map(np.array_equal, ours, theirs)) else None


def _parameters(source: Quantiser) -> tuple[Array, Array] | None:
    if not all(value.is_constant for value in (source.scale, source.zero_point) if value):
        return None
    scales = source.scale.known().ravel()
    return scales, source.zero_point.known().astype(np.int64).ravel() if source.zero_point else np.zeros(scales.size)


def _is_lossless(source: Quantiser) -> bool:
    """Whether dequantising keeps the integers apart, and in order."""
    scales, (least, greatest) = source.scale.constant, _ORDINARY_SCALES
    if scales is None or not scales.dtype == source.node.output.dtype == dtypes.FLOAT32:
        return False
    is_narrow = dtypes.is_integer(source.data.dtype) and source.data.dtype.itemsize <= 2
    return is_narrow and bool(((least < scales) & (scales < greatest)).all())


@rule("MaxPool")
def pool_integers(b: Rewriter, node: Node) -> Value | None:
    source = dequantiser_of(node.input(0))
    if source is None or len(node.outputs) > 1 or source.data.dtype not in (dtypes.INT8, dtypes.UINT8):
        return None
    if source.block_size or source.axis not in (None, 0, 1) or not _is_lossless(source):
        return None
    # A window that holds only padding has a different maximum in each type.
    kernel, pads, dilations = (node.attributes[name] or [] for name in ("kernel_shape", "pads", "dilations"))
    if max(dilations, default=1) > 1 or any(pad >= size for pad, size in zip(pads, 2 * list(kernel), strict=False)):
        return None
    return source.apply(b, b.like(node, source.data))


@rule("Transpose")
def transpose_integers(b: Rewriter, node: Node) -> Value | None:
    source = dequantiser_of(node.input(0))
    if source is None:
        return None
    if source.block_size:
        source = source.with_parameters(lambda parameter: b.like(node, parameter))
    if source.axis is not None:
        source = source._replace(axis=permutation(node.output.rank, node.attributes["perm"]).index(source.axis))
    return source.apply(b, b.like(node, source.data))


@rule("Reshape")
def reshape_integers(b: Rewriter, node: Node) -> Value | None:
    source = dequantiser_of(node.input(0))
    if source is None or source.block_size:
        return None
    old, new = source.data.shape, node.output.shape
    if source.axis is not None:
        length, outer = old[source.axis], product(old[: source.axis])
        axes = [axis for axis, dim in enumerate(new) if same(dim, length) and same(product(new[:axis]), outer)]
        if not axes:
            return None
        source = source._replace(axis=axes[0])
    return source.apply(b, b.reshaped(source.data, new))


@rule("Slice")
def slice_integers(b: Rewriter, node: Node) -> Value | None:
    source = dequantiser_of(node.input(0))
    if source is None or source.block_size or source.axis in _sliced_axes(node):
        return None
    return source.apply(b, b.like(node, source.data, *node.inputs[1:]))


def _sliced_axes(node: Node) -> list[int]:
    axes = node.optional(3)
    return axis_indices(axes.ints(), node.output.rank) if axes else list(range(len(node.input(1).ints())))


@rule("Gather")
def gather_integers(b: Rewriter, node: Node) -> Value | None:
    """An embedding table stays quantised, and only the rows that are looked up are dequantised."""
    source, indices = dequantiser_of(node.input(0)), node.input(1)
    if source is None:
        return None
    axis = axis_index(node.attributes["axis"], source.data.rank)
    if source.axis == axis:
        source = _as_blocks_across(b, source)
        if source is None:
            return None
    if source.block_size:
        source = source.with_parameters(lambda parameter: b.like(node, parameter, indices))
    if source.axis is not None and source.axis > axis:
        source = source._replace(axis=source.axis + indices.rank - 1)
    return source.apply(b, b.like(node, source.data, indices))


def _as_blocks_across(b: Rewriter, source: Quantiser) -> Quantiser | None:
    """A matrix with a scale for each row is one whose rows are single blocks; likewise for columns."""
    if source.block_size or source.axis is None or source.data.rank != 2:
        return None
    across = 1 - source.axis
    length = source.data.shape[across]
    if not isinstance(length, int) or length == 0:
        return None
    shape = [1 if axis == across else dim for axis, dim in enumerate(source.data.shape)]
    return source._replace(axis=across, block_size=length).with_parameters(lambda value: b.reshaped(value, shape))
