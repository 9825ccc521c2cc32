"""ONNX's Attention and RotaryEmbedding."""

from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import MAX_SIZE, Dim, concrete
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.attention_primitive import attend, attend_in_steps, score_shape
from onnxjit.ops.common import float_dtype, require_broadcast, require_rank, require_shape
from onnxjit.ops.layers import along, narrow, positions, reshape, widen


def _unpack_heads(b: Builder, x: Value, heads: Dim | None) -> Value:
    require_rank("an input with packed heads", x, 3)
    if heads is None or heads < 1 or x.shape[2] % heads != 0:
        raise ValueError(f"a hidden size of {concrete(x.shape[2])} does not divide into {heads} heads")
    return reshape(b, x, [*x.shape[:2], heads, x.shape[2] // heads])


def split_heads(b: Builder, x: Value, heads: Dim | None) -> Value:
    """From [batch, length, heads * size] to [batch, heads, length, size]."""
    return b.Transpose(_unpack_heads(b, x, heads), perm=[0, 2, 1, 3])


def merge_heads(b: Builder, x: Value) -> Value:
    """From [batch, heads, length, size] to [batch, length, heads * size]."""
    batch, heads, length, size = x.shape
    return reshape(b, b.Transpose(x, perm=[0, 2, 1, 3]), [batch, length, heads * size])


def _key_ranges(
    b: Builder, queries: Dim, offset: Value, counts: Value | None, left: int, right: int
) -> tuple[Value | None, Value | None]:
    """Query `i` sees the keys from `offset + i - left` to `offset + i + right`, among its sequence's first `counts`.

    A negative bound leaves its side open, so `right=0` alone is the causal mask.
    """
    if left < 0 and right < 0:
        return None, counts
    places = b.Add(positions(b, queries, 0, 2), offset)
    starts = b.Sub(places, left) if left >= 0 else None
    if right < 0:
        return starts, counts
    stops = b.Add(places, min(right, MAX_SIZE) + 1)
    return starts, stops if counts is None else b.Min(stops, counts)


def _padded_mask(b: Builder, mask: Value, keys: Dim) -> Value:
    """A mask that is shorter than the keys hides the rest."""
    if mask.rank == 0 or (concrete(mask.shape[-1]) == concrete(keys) and mask.shape[-1] == keys):
        return mask
    require(mask.shape[-1] <= keys, "the mask is longer than the keys")
    if mask.dtype == dtypes.BOOL:
        return b.Pad(mask, [0, keys - mask.shape[-1]], None, [-1])
    mask = mask if dtypes.is_float(mask.dtype) else b.cast(mask, dtypes.FLOAT32)
    return b.Pad(mask, [0, keys - mask.shape[-1]], -np.inf, [-1])


@composite("Attention")
def attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    outputs: int = 1,
) -> tuple[Value, ...]:
    require(q.rank == k.rank == v.rank and q.rank in (3, 4), "the query, key and value must all have rank 3 or 4")
    require(min(left_window_size, right_window_size) >= -1, "a window's size must be -1 or more")
    require(0 <= qk_matmul_output_mode <= 3, "qk_matmul_output_mode must be from 0 to 3")
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    require(past_key is None or key_counts is None, "nonpad_kv_seqlen cannot be combined with a past")
    is_packed = q.rank == 3
    if is_packed:
        q, k, v = split_heads(b, q, q_num_heads), split_heads(b, k, kv_num_heads), split_heads(b, v, kv_num_heads)
    offset = b.dims(0)
    if past_key is not None:
        k, v = b.Concat(past_key, k, axis=2), b.Concat(past_value, v, axis=2)
        offset = b.dims(past_key.shape[2])
    batch, _, queries, keys = score_shape(q, k, v)
    masks = [] if mask is None else [_padded_mask(b, mask, keys)]
    counts = None
    if key_counts is not None:
        require_shape("nonpad_kv_seqlen", key_counts, [batch])
        counts = along(b, key_counts, 0, 4)
        offset = b.Sub(counts, b.dims(queries))
    starts, stops = _key_ranges(b, queries, offset, counts, left_window_size, 0 if is_causal else right_window_size)
    restrictions = starts, stops, None, *masks
    options: dict[str, Any] = {
        "scale": scale,
        "softcap": softcap,
        "softmax_dtype": dtypes.from_code(softmax_precision) if softmax_precision else None,
        # Under the causal mask alone, every query sees the first key.
        "zero_masked_rows": int(any(x is not None for x in (mask, counts, starts))),
    }
    scores = []
    if outputs < 4:
        y = attend(b, q, k, v, *restrictions, **options)
    else:
        y, *stages = attend_in_steps(b, q, k, v, *restrictions, **options)
        scores = [b.cast(stages[qk_matmul_output_mode], q.dtype)]
    y = b.cast(y, q.dtype)
    return merge_heads(b, y) if is_packed else y, k, v, *scores


def rotate(b: Builder, x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Value:
    """Rotates pairs along the last axis, one for each angle; the elements beyond them pass through.

    A pair is two neighbours if interleaved, and otherwise an element from each half.
    """
    dtype = float_dtype(x)
    *leading, size = x.shape
    require_shape("the sines", sin, cos.shape)
    require(cos.rank >= 1 and 2 * cos.shape[-1] <= size, "there are more angles than pairs to rotate")
    half = cos.shape[-1]
    require_broadcast("the angles", cos.shape, [*leading, half])
    axis, pair = (-1, [half, 2]) if interleaved else (-2, [2, half])
    angles = [*cos.shape[:-1], *([half, 1] if interleaved else [1, half])]
    working = dtypes.widened(dtype)
    cos, sin = (reshape(b, b.cast(table, working), angles) for table in (cos, sin))
    pairs = reshape(b, widen(b, narrow(b, x, -1, 0, 2 * half)), [*leading, *pair])
    # Reversing each pair is only a view, so the whole rotation is one elementwise loop.
    swapped = b.Slice(pairs, [1], [-3], [axis], [-1])
    signs = np.array([-1, 1] if interleaved else [[-1], [1]], working)
    rotated = b.Add(b.Mul(pairs, cos), b.Mul(swapped, b.Mul(sin, signs)))
    rotated = reshape(b, b.cast(rotated, dtype), [*leading, 2 * half])
    return rotated if 2 * half == size else b.Concat(rotated, narrow(b, x, -1, 2 * half, size), axis=-1)


@composite("RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    float_dtype(x, cos, sin)
    require(x.rank in (3, 4), "the input must have rank 3 or 4")
    heads = x if x.rank == 4 else _unpack_heads(b, x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]

    def per_token(table: Value) -> Value:
        table = table if position_ids is None else b.Gather(table, position_ids)
        require(table.rank == 3, "the caches must have rank 2 with positions of rank 2, or else rank 3")
        batch, length, half = table.shape
        require(2 * half == width, f"the caches must have one angle for each two of {concrete(width)} elements")
        return reshape(b, table, [batch, 1, length, half] if x.rank == 4 else [batch, length, 1, half])

    return reshape(b, rotate(b, heads, per_token(cos), per_token(sin), interleaved=bool(interleaved)), x.shape)
