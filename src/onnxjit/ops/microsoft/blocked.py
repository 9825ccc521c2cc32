"""Look-ups and products on tables that are quantised in blocks."""

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, ceil_div, fix
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.common import axis_index, common_dtype, float_dtype, require_shape, with_size
from onnxjit.ops.layers import narrow, reshape, widen
from onnxjit.ops.microsoft.nbits import check_bits, check_block_size
from onnxjit.ops.microsoft.operands import as_int64
from onnxjit.ops.quantisation import align_parameter

_FP4_MAGNITUDES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4_NEGATIVE = [1.0, 0.6961928, 0.52507305, 0.39491749, 0.28444138, 0.18477343, 0.091050036]
_NF4_POSITIVE = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0]
# What each 4-bit code stands for, by `quant_type`.
_BNB4_LEVELS = {
    0: np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]),
    1: np.concatenate([np.negative(_NF4_NEGATIVE), [0], _NF4_POSITIVE]),
}


def _unpack(b: Builder, packed: Value, bits: int, *, high_first: bool = False) -> Value:
    """Spread the last axis of a uint8 tensor to one field an element."""
    if bits == 8:
        return packed
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:: -1 if high_first else 1].copy()
    shifted = b.BitShift(reshape(b, packed, [*packed.shape, 1]), shifts, direction="RIGHT")
    return reshape(b, b.BitwiseAnd(shifted, (1 << bits) - 1), [*packed.shape[:-1], packed.shape[-1] * len(shifts)])


@composite("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    b: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Rows are unpacked after they are gathered, so the table stays packed. An index out of range gives zeros."""
    gather_axis, quantize_axis = axis_index(gather_axis, data.rank), axis_index(quantize_axis, data.rank)
    is_bytes, is_float = data.dtype == dtypes.UINT8, dtypes.is_float(data.dtype)
    common_dtype(data, zero_points)
    require(dtypes.element(data.dtype).bits <= 8, "the data must have elements of at most 8 bits")
    require(not (is_float and zero_points), "float data has no zero points")
    if is_bytes:
        check_bits(bits)
        is_by_rows = gather_axis == 0 < quantize_axis == data.rank - 1
        require(is_by_rows, "uint8 data must be gathered along its first axis and quantised along its last")
    field_bits = bits if is_bytes else 8
    length = data.shape[quantize_axis] * (8 // field_bits)
    if is_float and block_size == 0:
        block_size = max(fix(length), 1)
    else:
        check_block_size(block_size)
    blocks = ceil_div(length, block_size)
    scales_shape = with_size(data.shape, quantize_axis, blocks)
    if is_float and scales.rank == data.rank:
        scales = b.Expand(scales, scales_shape)
    require_shape("the scales", scales, scales_shape)
    require_shape(
        "the zero points", zero_points, with_size(data.shape, quantize_axis, ceil_div(blocks * field_bits, 8))
    )

    rows, is_inside = _normalised(b, as_int64(b, "indices", indices), data.shape[gather_axis])
    codes = _unpack(b, b.Gather(data, rows, axis=gather_axis), field_bits)

    def per_element(table: Value, table_bits: int) -> Value:
        if gather_axis == quantize_axis:
            return b.Gather(table, b.Div(rows, block_size), axis=gather_axis)
        axis = quantize_axis + (indices.rank - 1 if quantize_axis > gather_axis else 0)
        per_block = narrow(b, _unpack(b, b.Gather(table, rows, axis=gather_axis), table_bits), axis, 0, blocks)
        return align_parameter(b, per_block, codes.shape, axis, block_size)

    factors = widen(b, per_element(scales, 8))
    values = b.cast(codes, factors.dtype)
    if zero_points is not None:
        values = b.Sub(values, b.cast(per_element(zero_points, field_bits), factors.dtype))
    elif is_bytes:
        values = b.Sub(values, 1 << bits - 1)
    is_inside = reshape(b, is_inside, [*indices.shape, *[1] * (data.rank - 1 - gather_axis)])
    return b.cast(b.Where(is_inside, b.Mul(values, factors), 0), float_dtype(scales))


def _normalised(b: Builder, indices: Value, size: Dim) -> tuple[Value, Value]:
    """Indices counted from the front and made safe, and which of them were in range."""
    forward = b.Where(b.Less(indices, 0), b.Add(indices, b.dims(size)), indices)
    is_inside = b.And(b.GreaterOrEqual(forward, 0), b.Less(forward, b.dims(size)))
    return b.Where(is_inside, forward, 0), is_inside


@composite("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    b: Builder,
    x: Value,
    packed: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    check_block_size(block_size)
    require(quant_type in _BNB4_LEVELS, "quant_type must be 0 (FP4) or 1 (NF4)")
    require(K > 0 and N > 0, "K and N must be positive")
    count = N * K
    require(packed.dtype == dtypes.UINT8 and packed.size == ceil_div(count, 2), "B must hold N * K codes, two a byte")
    require(absmax.size == ceil_div(count, block_size), "absmax must have one element for each block")
    codes = narrow(b, _unpack(b, reshape(b, packed, [packed.size]), 4, high_first=True), 0, 0, count)
    factors = align_parameter(b, widen(b, reshape(b, absmax, [absmax.size])), codes.shape, 0, block_size)
    levels = b.Gather(b.constant(_BNB4_LEVELS[quant_type], factors.dtype), b.cast(codes, dtypes.INT32))
    weights = reshape(b, b.cast(b.Mul(levels, factors), float_dtype(x, absmax)), [N, K])
    return b.MatMul(x, b.Transpose(weights) if transB else weights)
