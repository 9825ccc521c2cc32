"""Products of dequantised operands, computed on the integers."""

import numpy as np

from onnxjit import limits
from onnxjit.graph import dtypes, precision
from onnxjit.graph.builder import evaluate
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Node, Value
from onnxjit.graph.operator import OPERATORS
from onnxjit.passes.patterns import is_all, safely
from onnxjit.passes.quantisers import Quantiser, dequantiser_of
from onnxjit.passes.rule import ELEMENTWISE, Rewriter, rule

_BYTES = (dtypes.INT8, dtypes.UINT8)
# How many products of differences between two bytes always fit an int32.
_MAX_EXACT_DEPTH = (2**31 - 1) // 255**2
_MIN_BLOCK_SIZE = 16  # of MatMulNBits


@rule("MatMul")
def multiply_integers(b: Rewriter, node: Node) -> Value | None:
    if node.input(1).rank != 2:
        return None
    return _integer_product(b, node, "MatMulInteger", channel_axis=1, trailing_axes=0)


@rule("Conv")
def convolve_integers(b: Rewriter, node: Node) -> Value | None:
    return _integer_product(b, node, "ConvInteger", channel_axis=0, trailing_axes=node.output.rank - 2)


def _integer_product(b: Rewriter, node: Node, op: str, channel_axis: int, trailing_axes: int) -> Value | None:
    """`channel_axis` is that of the weights; `trailing_axes` follow the channels in the result."""
    x, w = dequantiser_of(node.input(0)), dequantiser_of(node.input(1))
    if x is None or w is None or not _suit_integer_kernel(x, w, channel_axis):
        return None
    wide = dtypes.widened(node.output.dtype)
    along_channels = (-1, *[1] * trailing_axes)
    weight_scale = w.scale.known().astype(wide).reshape(() if w.axis is None else along_channels)
    known_scale = x.scale.known().astype(wide) if x.scale.is_constant else np.ones((), wide)
    if safely(np.multiply, known_scale, weight_scale) is None:
        return None
    sums = b.call(op, x.data, w.data, _zero_point(b, x), _zero_point(b, w), **node.attributes)
    scale = b.Mul(b.cast(b.reshaped(x.scale, ()), wide), weight_scale)
    result = b.Mul(b.cast(sums, wide), scale)
    if bias := node.optional(2):
        result = b.Add(result, b.cast(b.reshaped(bias, (bias.size, *along_channels[1:])), wide))
    return b.cast(result, node.output.dtype)


def _zero_point(b: Rewriter, source: Quantiser) -> Value | None:
    """Left out if it is zero, which spares the kernel a correction."""
    if source.zero_point is None or is_all(source.zero_point, 0):
        return None
    return b.reshaped(source.zero_point, ()) if source.axis is None else source.zero_point


def _suit_integer_kernel(x: Quantiser, w: Quantiser, channel_axis: int) -> bool:
    if x.data.dtype not in _BYTES or w.data.dtype not in _BYTES or x.axis is not None:
        return False
    if not w.is_constant or w.block_size or w.axis not in (None, channel_axis):
        return False
    weights = w.data.known()
    return 0 < weights.size <= _MAX_EXACT_DEPTH * weights.shape[channel_axis]


@rule("MatMul")
def multiply_by_packed_weights(b: Rewriter, node: Node) -> Value | None:
    """Weights that are quantised in blocks along K go to MatMulNBits, and so stay packed."""
    w = dequantiser_of(node.input(1))
    if w is None or not _suits_packing(w):
        return None
    bits = dtypes.element(w.data.dtype).bits
    depth, columns = w.data.known().shape
    blocks = len(w.scale.known())
    codes = _packed(w.data.known(), bits, blocks * w.block_size).reshape(columns, blocks, -1)
    zero_points = w.zero_point.known() if w.zero_point else np.zeros((blocks, columns), w.data.dtype)
    # Signed codes are stored with an offset of half their range, which is also the default zero point.
    is_default = dtypes.integer_range(w.data.dtype)[0] < 0 and not zero_points.astype(np.int8).any()
    operands = codes, w.scale.known().T.copy(), None if is_default else _packed(zero_points, bits, blocks)
    layout = {"K": depth, "N": columns, "bits": bits, "block_size": w.block_size}
    return b.call("com.microsoft.MatMulNBits", node.input(0), *operands, accuracy_level=0, **layout)


def _suits_packing(w: Quantiser) -> bool:
    if not w.is_constant or w.data.rank != 2 or w.axis != 0 or w.data.known().size == 0:
        return False
    is_narrow = dtypes.is_integer(w.data.dtype) and dtypes.element(w.data.dtype).bits <= 8
    is_power_of_two = w.block_size >= _MIN_BLOCK_SIZE and w.block_size.bit_count() == 1
    is_padded_little = w.block_size <= max(2 * len(w.data.known()), 256)
    has_plain_scales = w.scale.dtype == w.node.output.dtype and w.scale.dtype in (dtypes.FLOAT32, dtypes.FLOAT16)
    return is_narrow and is_power_of_two and is_padded_little and has_plain_scales


def _packed(codes: Array, bits: int, length: int) -> Array:
    """Each column as a row of at least `length` unsigned fields, low bits first."""
    per_byte = 8 // bits
    offset = -dtypes.integer_range(codes.dtype)[0]
    fields = np.zeros((codes.shape[1], length + -length % per_byte), np.uint8)
    fields[:, : len(codes)] = codes.T.astype(np.int16) + offset
    return np.bitwise_or.reduce([fields[:, index::per_byte] << index * bits for index in range(per_byte)])


@rule(*ELEMENTWISE, "MatMul", "Conv", "ConvTranspose", "Concat", "LSTM", "GRU", "RNN")
def fold_small_dequantised_operand(b: Rewriter, node: Node) -> tuple[Value, ...] | None:
    """Biases, and whatever else the rules above left, are dequantised once. Large weights stay small."""
    operands = [_dequantised(b, value) for value in node.inputs]
    if operands == node.inputs:
        return None
    return tuple(b.emit(node.op, operands, node.attributes, len(node.outputs)))


def _dequantised(b: Rewriter, value: Value | None) -> Value | None:
    source = dequantiser_of(value)
    if source is None or not source.is_constant or source.data.known().size > limits.MAX_FOLDED_BYTES:
        return value
    if precision.is_narrow(source.node.output.dtype):
        return value  # a constant would be rounded
    arrays = [operand and operand.contents for operand in source.node.inputs]
    return b.constant(evaluate(OPERATORS[source.node.op], arrays, source.node.attributes, 1)[0])
