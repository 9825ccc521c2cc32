"""Rotary position embeddings, with their angles looked up in tables."""

from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.attention import rotate
from onnxjit.ops.common import float_dtype, require_rank, require_shape, with_size
from onnxjit.ops.layers import as_scalar, narrow, positions, reshape
from onnxjit.ops.microsoft.operands import as_int64, look_up


def look_up_angles(b: Builder, cos: Value, sin: Value, position_ids: Value) -> tuple[Value, Value]:
    """The cosines and sines at these positions."""
    require_rank("cos_cache", cos, 2)
    require_shape("sin_cache", sin, cos.shape)
    return look_up(b, cos, position_ids), look_up(b, sin, position_ids)


@composite("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    """A lone position is that of the first token. `scale` has no effect, as in onnxruntime."""
    float_dtype(x, cos, sin)
    require(x.rank in (3, 4), "the input must have rank 3 or 4")
    require_rank("cos_cache", cos, 2)
    if position_ids.rank < 2:
        length = x.shape[-2]
        start = as_scalar(b, as_int64(b, "position_ids", position_ids), "a start position")
        position_ids = reshape(b, b.Add(positions(b, length), start), [1, length])
    if rotary_embedding_dim:
        require(x.rank == 4 or num_heads > 0, "rotary_embedding_dim needs num_heads")
        half = rotary_embedding_dim // 2
        require(0 < 2 * half == rotary_embedding_dim, "rotary_embedding_dim must be positive and even")
        require(half <= cos.shape[1], "the caches must have an angle for each pair that is rotated")
        cos, sin = narrow(b, cos, 1, 0, half), narrow(b, sin, 1, 0, half)
    heads = x
    if x.rank == 3:
        size = x.shape[2] // num_heads if rotary_embedding_dim else 2 * cos.shape[1]
        require(size > 0 and x.shape[2] % size == 0, "the hidden size must be a multiple of the head size")
        heads = reshape(b, x, with_size(x.shape, 2, x.shape[2] // size, size))
    require_rank("position_ids", position_ids, 2)
    batch, length = position_ids.shape
    for_all_heads = reshape(b, position_ids, [batch, length, 1] if x.rank == 3 else [batch, 1, length])
    angles = look_up_angles(b, cos, sin, for_all_heads)
    return reshape(b, rotate(b, heads, *angles, interleaved=bool(interleaved)), x.shape)
