"""Rotary embeddings whose angles come from three positions: in time, height and width."""

import numpy as np

from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.attention import rotate
from onnxjit.ops.common import float_dtype, require_choice, require_rank, require_shape, with_size
from onnxjit.ops.layers import narrow, reshape
from onnxjit.ops.microsoft.operands import look_up, split


def _streams(sections: list[int], *, is_interleaved: bool) -> np.ndarray:
    """Which of the three positions each angle follows."""
    if not is_interleaved:
        return np.repeat(np.arange(3), sections)
    turn, stream = np.divmod(np.arange(sum(sections)), 3)
    return np.where(turn < np.take(sections, stream), stream, 0)


@composite("com.microsoft.MRotaryEmbedding")
def multimodal_rotary_embedding(
    b: Builder,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: list[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    float_dtype(x, cos, sin)
    require(x.rank in (3, 4), "the input must have rank 3 or 4")
    require_choice("mrope_layout", mrope_layout, (0, 1))
    require_rank("cos_cache", cos, 2)
    require_shape("sin_cache", sin, cos.shape)
    batch, length, half = x.shape[0], x.shape[-2], sum(mrope_section)
    require_shape("position_ids", position_ids, [3, batch, length])
    require(len(mrope_section) == 3 and min(mrope_section) >= 0, "mrope_section must be three sizes")
    require(0 < half <= cos.shape[1], "the caches must have an angle for each pair that is rotated")
    heads = x
    if x.rank == 3:
        require(num_heads > 0 or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
        size = x.shape[2] // num_heads if num_heads > 0 else 2 * cos.shape[1]
        require(size > 0 and x.shape[2] % size == 0, "the hidden size must be a multiple of the head size")
        heads = reshape(b, x, with_size(x.shape, 2, x.shape[2] // size, size))
    require(
        2 * half == (rotary_embedding_dim or heads.shape[3]), "mrope_section must add up to half of what is rotated"
    )

    streams = _streams(mrope_section, is_interleaved=bool(mrope_layout))
    shape = [batch, length, 1] if x.rank == 3 else [batch, 1, length]
    places = [reshape(b, ids, shape) for ids in split(b, position_ids, 0, [1, 1, 1])]

    def angles(table: Value) -> Value:
        time, height, width = (look_up(b, narrow(b, table, 1, 0, half), ids) for ids in places)
        chosen = b.Where(streams == 0, time, b.Where(streams == 1, height, width))
        return chosen if scale == 1 else b.Mul(chosen, scale)

    return reshape(b, rotate(b, heads, angles(cos), angles(sin), interleaved=bool(interleaved)), x.shape)
