"""GroupQueryAttention: the attention of decoders, with its cache of keys and values.

Where each sequence stands is data, so it becomes ranges of keys, and never a branch or a shape.
One specialisation thus serves a prompt and every token after it.
"""

import functools
from collections.abc import Sequence

import numpy as np

from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.attention import merge_heads, rotate
from onnxjit.ops.attention_primitive import attend, attend_in_steps, in_range
from onnxjit.ops.common import float_dtype, require_rank, require_shape, single
from onnxjit.ops.layers import along, narrow, positions, reshape, transpose
from onnxjit.ops.microsoft.caches import CacheFormat, Span, Updated, append, slide
from onnxjit.ops.microsoft.operands import as_int64, look_up, split
from onnxjit.ops.microsoft.rotary import look_up_angles
from onnxjit.ops.normalisation import rms_norm


def token_span(b: Builder, seqlens_k: Value, counts: Value | None, batch: Dim, new: Dim, total: Dim) -> Span:
    require(seqlens_k.size == batch, "seqlens_k must have one element for each batch entry")
    # Looking the positions up leaves them as they are, but refuses those outside the cache.
    last = look_up(b, positions(b, total), along(b, seqlens_k, 0, 4))
    require_shape("query_seqlens", counts, [batch])
    count = along(b, look_up(b, positions(b, new + 1), counts), 0, 4) if counts else b.dims(new)
    # A right-padded prompt has fewer real tokens than rows, and starts at 0.
    return Span(b.Max(b.Sub(b.Add(last, 1), count), 0), last)


def _given_places(b: Builder, position_ids: Value, length: Dim, total: Dim) -> Value:
    """A first prompt counts on from the first position given, and ignores the others."""
    require_rank("position_ids", position_ids, 2)
    position_ids = narrow(b, as_int64(b, "position_ids", position_ids), 1, 0, length)
    counted = b.Add(b.Slice(position_ids, [0, 0], [1, 1]), positions(b, length))
    return b.Where(b.Equal(b.dims(total), b.dims(length)), counted, position_ids)


def grouped_heads(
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


def rotated(
    b: Builder, heads: Sequence[Value], cos: Value | None, sin: Value | None, places: Value, interleaved: int
) -> list[Value]:
    """Each of `heads` is [batch, length, heads, size], and `places` holds a position for each token."""
    if cos is None or sin is None:
        raise ValueError("do_rotary needs cos_cache and sin_cache")
    angles = look_up_angles(b, cos, sin, reshape(b, places, [places.shape[0], heads[0].shape[1], 1]))
    return [rotate(b, x, *angles, interleaved=bool(interleaved)) if x.shape[1] else x for x in heads]


def _columns_from(b: Builder, bias: Value, first: Value, count: Dim) -> Value:
    """So many columns from each batch entry's `first`. Those beyond the last are never seen."""
    shape = [first.shape[0], *bias.shape[1:]]
    columns = b.Min(b.Add(first, positions(b, count)), b.dims(shape[3] - 1))
    return b.GatherElements(b.Expand(bias, shape), b.Expand(columns, [*shape[:3], count]), axis=3)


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
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    require(causal or local_window_size <= 0, "a local window must be causal")
    require(qk_output in (0, 1, 2), "qk_output must be 0, 1 or 2")
    require(not (sliding_window_cache and qk_output), "qk_output does not go with sliding_window_cache")
    dtype = float_dtype(query, key, value, attention_bias)
    q, k, v = grouped_heads(b, query, key, value, num_heads, kv_num_heads)
    batch, length = q.shape[:2]
    total = single(total_sequence_length, "the total sequence length")
    require(sliding_window_cache or total >= length, "total_sequence_length must count the new tokens too")
    span = token_span(b, seqlens_k, query_seqlens, batch, length, total)
    places = b.Add(span.first, positions(b, length, 0, 2))

    if q_norm_weight is not None:
        q = b.cast(rms_norm(b, q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon).y, dtype)
    if k_norm_weight is not None:
        k = b.cast(rms_norm(b, k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon).y, dtype)
    if do_rotary:
        rotary_places = _given_places(b, position_ids, length, total) if position_ids else places
        q, k = rotated(b, [q, k], cos_cache, sin_cache, rotary_places, rotary_interleaved)
    q, k, v = (transpose(b, x, (0, 2, 1, 3)) for x in (q, k, v))
    key_format = CacheFormat.of(b, "k", k_quant_type, kv_cache_bit_width, k_scale, past_key, k)
    value_format = CacheFormat.of(b, "v", v_quant_type, kv_cache_bit_width, v_scale, past_value, v)

    def update(past: Value | None, new: Value) -> Updated:
        if sliding_window_cache:
            return slide(b, past, new, span, local_window_size, may_be_idle=query_seqlens is not None)
        return append(b, past, new, span, total)

    updates = update(past_key, key_format.encode(k)), update(past_value, value_format.encode(v))
    keys, values = key_format.codes(updates[0].rows), value_format.codes(updates[1].rows)
    presents, origin, key_count = [x.present for x in updates], updates[0].origin, keys.shape[2]

    # Rows of padding see what the last real token sees, so that no row is left without a key.
    stops = b.Add(b.Min(places, span.last) if causal else span.last, 1)
    stops = b.Sub(stops, origin) if origin else stops
    starts = b.Sub(stops, local_window_size) if local_window_size > 0 else None
    require_shape("head_sink", head_sink, [num_heads])
    sinks = b.constant(np.zeros(num_heads, np.float32)) if head_sink is None and smooth_softmax == 1 else head_sink
    masks = []
    if attention_bias is not None:
        require_rank("attention_bias", attention_bias, 4)
        bias = narrow(b, attention_bias, 3, 0, total)
        masks.append(_columns_from(b, bias, origin, key_count) if origin else bias)
    restrictions = starts, stops, sinks, *masks
    q = key_format.for_queries(q)
    if not qk_output:
        y = attend(b, q, keys, values, *restrictions, scale=scale or None, softcap=softcap)
        return merge_heads(b, b.cast(value_format.for_results(y), dtype)), *presents
    attended = attend_in_steps(b, q, keys, values, *restrictions, scale=scale or None, softcap=softcap)
    scores = attended.probabilities
    if qk_output == 1:
        scores = b.Where(functools.reduce(b.And, in_range(b, total, starts, stops)), attended.masked, 0)
    return merge_heads(b, b.cast(value_format.for_results(attended.y), dtype)), *presents, b.cast(scores, dtype)
