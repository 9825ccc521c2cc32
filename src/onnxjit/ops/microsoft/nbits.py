"""MatMulNBits: a product with weights of 2, 4 or 8 bits, quantised in blocks along K."""

from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import ceil_div
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import operator, require
from onnxjit.ops.common import Tensor, float_dtype, require_shape


def check_bits(bits: int) -> None:
    require(bits in (2, 4, 8), f"bits must be 2, 4 or 8, not {bits}")


def check_block_size(block_size: int) -> None:
    is_valid = block_size >= 16 and block_size.bit_count() == 1
    require(is_valid, f"block_size must be a power of two of at least 16, not {block_size}")


def unpack_weights(
    b: Array, scales: Array, zero_points: Array | None, *, K: int, N: int, bits: int, block_size: int
) -> tuple[Array, Array, Array]:
    """The codes, as uint8 [N, blocks, block_size], with their scales and zero points, each [N, blocks].

    The zero points are uint8 unless the model gives floats. Codes from position K on are padding of any value.
    """
    scales, zero_points = by_block(scales, zero_points, K=K, N=N, bits=bits, block_size=block_size)
    return unpack_fields(b.reshape(*scales.shape, block_size * bits // 8), bits), scales, zero_points


def by_block(
    scales: Array, zero_points: Array | None, *, K: int, N: int, bits: int, block_size: int
) -> tuple[Array, Array]:
    """The scales and zero points alone."""
    blocks = (K + block_size - 1) // block_size
    if zero_points is None:
        zero_points = np.full((N, blocks), 1 << bits - 1, np.uint8)
    elif zero_points.dtype == dtypes.UINT8:
        zero_points = unpack_fields(zero_points.reshape(N, -1), bits)[:, :blocks]
    return scales.reshape(N, blocks), zero_points.reshape(N, blocks)


def unpack_fields(packed: Array, bits: int) -> Array:
    """Spread the last axis to one field a byte, low bits first."""
    if 8 % bits:  # fields straddle bytes
        stream = np.unpackbits(packed, axis=-1, count=packed.shape[-1] * 8 // bits * bits, bitorder="little")
        return np.packbits(stream.reshape(*packed.shape[:-1], -1, bits), axis=-1, bitorder="little")[..., 0]
    # Each byte becomes a word, in which shifts move the fields apart. Storing every few bytes would be far slower.
    count = 8 // bits
    words = packed.astype(f"<u{count}", order="C")
    for step in range(count.bit_length() - 1):
        words |= words << ((8 - bits) << step)
    words &= int.from_bytes(bytes([(1 << bits) - 1] * count))
    return words.view(np.uint8)


@operator("com.microsoft.MatMulNBits", foldable=False)
def matmul_nbits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Array:
    layout = {"K": K, "N": N, "bits": bits, "block_size": block_size}
    _result_type(a, b, scales, zero_points, g_idx, bias, weight_prepacked=weight_prepacked, **layout)
    wide = dtypes.widened(a.dtype)
    if b.size == 0:
        result = np.zeros((*a.shape[:-1], N), wide)
    else:
        weights = _dequantise(*unpack_weights(b, scales.astype(wide), zero_points, **layout), g_idx)
        result = (a.astype(wide, copy=False).reshape(-1, K) @ weights[:, :K].T).reshape(*a.shape[:-1], N)
    if bias is not None:
        result += bias.astype(wide)
    return result.astype(a.dtype, copy=False)


def _dequantise(codes: Array, scales: Array, zero_points: Array, g_idx: Array | None) -> Array:
    rows, blocks, _ = codes.shape
    zero_points = zero_points.astype(scales.dtype)
    if g_idx is None:
        return ((codes - zero_points[..., None]) * scales[..., None]).reshape(rows, -1)
    require(((g_idx >= 0) & (g_idx < blocks)).all(), f"g_idx must lie in [0, {blocks})")
    return (codes.reshape(rows, -1)[:, : g_idx.size] - zero_points[:, g_idx]) * scales[:, g_idx]


@matmul_nbits.infer
def _result_type(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    bits: int,
    block_size: int,
    weight_prepacked: int,
    **_: Any,
) -> TensorType:
    check_bits(bits)
    check_block_size(block_size)
    require(not weight_prepacked, "weights that were prepacked for CUDA are not supported")
    require(K > 0 and N > 0, "K and N must be positive")
    float_dtype(a, scales, bias)
    require(a.shape and a.shape[-1] == K, f"the last axis of A must have K = {K} elements")
    require_shape("the bias", bias, [N])
    require(b.dtype == dtypes.UINT8, "B must be uint8")
    result = TensorType(a.dtype, (*a.shape[:-1], N))
    if b.size == 0:  # stands for a projection that is left out
        return result
    blocks = ceil_div(K, block_size)
    require_shape("B", b, [N, blocks, block_size * bits // 8])
    # Older models store scales and zero points flat.
    require(scales.shape in ((N, blocks), (N * blocks,)), f"the scales must have the shape [{N}, {blocks}]")
    if zero_points is not None:
        require(zero_points.dtype in (dtypes.UINT8, a.dtype), "the zero points must be uint8 or of the type of A")
        width = ceil_div(blocks * bits, 8) if zero_points.dtype == dtypes.UINT8 else blocks
        require(zero_points.shape in ((N, width), (N * width,)), f"the zero points must have the shape [{N}, {width}]")
    if g_idx is not None:
        fits = g_idx.dtype == dtypes.INT32 and g_idx.shape in ((K,), (blocks * block_size,))
        require(fits, f"g_idx must be int32[{K}]")
    return result


@matmul_nbits.expand
def _leave_only_the_product(b: Builder, *operands: Any, **attributes: Any) -> Value | None:
    """Kernels see neither a bias nor weights that are left out."""
    result = _result_type(*operands, **attributes)
    if len(operands) == 6:
        return b.Add(b.call(matmul_nbits.name, *operands[:5], **attributes), operands[5])
    if operands[1].size == 0:
        return b.Expand(b.constant(0, result.dtype), result.shape)
    return None
