"""GroupQueryAttention: the attention of decoders, with its cache of keys and values.

Where each sequence stands is data, so it becomes ranges of keys, and never a branch or a shape.
One specialisation thus serves a prompt and every token after it.
"""

import functools
from typing import NamedTuple

import numpy as np

from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.attention import merge_heads, rotate
from onnxjit.ops.attention_cache import UPDATE_CACHE
from onnxjit.ops.attention_primitive import attend, attend_in_steps, in_range
from onnxjit.ops.common import float_dtype, require_rank, require_shape, single
from onnxjit.ops.layers import along, narrow, positions, reshape, transpose
from onnxjit.ops.microsoft.operands import as_int64, look_up, split
from onnxjit.ops.microsoft.rotary import look_up_angles
from onnxjit.ops.normalisation import rms_norm


class _Span(NamedTuple):
    """The positions of each sequence's first new token and of its last real one, as int64 [batch, 1, 1, 1]."""

    first: Value
    last: Value


def _span(b: Builder, seqlens_k: Value, counts: Value | None, batch: Dim, new: Dim, total: Dim) -> _Span:
    require(seqlens_k.size == batch, "seqlens_k must have one element for each batch entry")
    # Looking the positions up leaves them as they are, but refuses those outside the cache.
    last = look_up(b, positions(b, total), along(b, seqlens_k, 0, 4))
    require_shape("query_seqlens", counts, [batch])
    count = along(b, look_up(b, positions(b, new + 1), counts), 0, 4) if counts else b.dims(new)
    # A right-padded prompt has fewer real tokens than rows, and starts at 0.
    return _Span(b.Max(b.Sub(b.Add(last, 1), count), 0), last)


def _given_places(b: Builder, position_ids: Value, length: Dim, total: Dim) -> Value:
    """A first prompt counts on from the first position given, and ignores the others."""
    require_rank("position_ids", position_ids, 2)
    position_ids = narrow(b, as_int64(b, "position_ids", position_ids), 1, 0, length)
    counted = b.Add(b.Slice(position_ids, [0, 0], [1, 1]), positions(b, length))
    return b.Where(b.Equal(b.dims(total), b.dims(length)), counted, position_ids)


def _heads(
    b: Builder, query: Value, key: Value | None, value: Value | None, heads: int, kv_heads: int
) -> tuple[Value, Value, Value]:
    """The query, key and value as [batch, length, heads, size]."""
    require(heads > 0 and kv_heads > 0 and heads % kv_heads == 0, "num_heads must be a multiple of kv_num_heads")
    require((key is None) == (value is None), "the key and the value must be given together")
    require_rank("the query", query, 3)
    batch, length, width = query.shape
    count = heads if key else heads + 2 * kv_heads
    require(width % count == 0, f"the query does not divide into {count} heads")
    size = width // count
    query = reshape(b, query, [batch, length, count, size])
    if key is None or value is None:
        query, key, value = split(b, query, 2, [heads, kv_heads, kv_heads])
        return query, key, value
    require_rank("the key", key, 3)
    # A layer that shares another's cache has no keys of its own.
    length = 0 if key.shape[1] == 0 else length
    for x in (key, value):
        require_shape("the key and the value", x, [batch, length, kv_heads * size])
    return query, reshape(b, key, [batch, length, kv_heads, size]), reshape(b, value, [batch, length, kv_heads, size])


def _present(b: Builder, past: Value | None, new: Value, first: Value, total: Dim) -> Value:
    """The past up to `first`, and then the new rows."""
    batch, heads, length, size = new.shape
    if past is None:
        require(length != 0, "without new keys there must be a past")
        past = narrow(b, new, 2, 0, 0)
    require_rank("past_key and past_value", past, 4)
    require_shape("past_key and past_value", past, [batch, heads, past.shape[2], size])
    # A cache either grows to `total` with each step or is a buffer that holds it, so this guard stays true.
    capacity = total if total > past.shape[2] else past.shape[2]
    if length == 0:
        return b.Pad(past, [0, capacity - past.shape[2]], None, [2])
    return b.call(UPDATE_CACHE, past, new, first, b.dims(capacity), clears=1)


@composite("com.microsoft.GroupQueryAttention")
def group_query_attention(
    b: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = -1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Value, ...]:
    require(k_quant_type == v_quant_type == "NONE", "a quantised cache is not supported")
    require(not sliding_window_cache, "sliding_window_cache is not supported")
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    require(causal or local_window_size <= 0, "a local window must be causal")
    require(qk_output in (0, 1, 2), "qk_output must be 0, 1 or 2")
    dtype = float_dtype(query, key, value, past_key, past_value, attention_bias)
    q, k, v = _heads(b, query, key, value, num_heads, kv_num_heads)
    batch, length = q.shape[:2]
    total = single(total_sequence_length, "the total sequence length")
    require(total >= length, "total_sequence_length must count the new tokens too")
    span = _span(b, seqlens_k, query_seqlens, batch, length, total)
    places = b.Add(span.first, positions(b, length, 0, 2))

    if q_norm_weight is not None:
        q = b.cast(rms_norm(b, q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon).y, dtype)
    if k_norm_weight is not None:
        k = b.cast(rms_norm(b, k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon).y, dtype)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        rotary_places = _given_places(b, position_ids, length, total) if position_ids else places
        for_all_heads = reshape(b, rotary_places, [rotary_places.shape[0], length, 1])
        angles = look_up_angles(b, cos_cache, sin_cache, for_all_heads)
        q = rotate(b, q, *angles, interleaved=bool(rotary_interleaved))
        k = rotate(b, k, *angles, interleaved=bool(rotary_interleaved)) if k.shape[1] else k
    q, k, v = (transpose(b, x, (0, 2, 1, 3)) for x in (q, k, v))
    presents = _present(b, past_key, k, span.first, total), _present(b, past_value, v, span.first, total)
    keys, values = (narrow(b, present, 2, 0, total) for present in presents)

    # Rows of padding see what the last real token sees, so that no row is left without a key.
    stops = b.Add(b.Min(places, span.last) if causal else span.last, 1)
    starts = b.Sub(stops, local_window_size) if local_window_size > 0 else None
    require_shape("head_sink", head_sink, [num_heads])
    sinks = b.constant(np.zeros(num_heads, np.float32)) if head_sink is None and smooth_softmax == 1 else head_sink
    masks = []
    if attention_bias is not None:
        require_rank("attention_bias", attention_bias, 4)
        masks.append(narrow(b, attention_bias, 3, 0, total))
    restrictions = starts, stops, sinks, *masks
    if not qk_output:
        y = attend(b, q, keys, values, *restrictions, scale=scale or None, softcap=softcap)
        return merge_heads(b, b.cast(y, dtype)), *presents
    attended = attend_in_steps(b, q, keys, values, *restrictions, scale=scale or None, softcap=softcap)
    scores = attended.probabilities
    if qk_output == 1:
        scores = b.Where(functools.reduce(b.And, in_range(b, total, starts, stops)), attended.masked, 0)
    return merge_heads(b, b.cast(attended.y, dtype)), *presents, b.cast(scores, dtype)
