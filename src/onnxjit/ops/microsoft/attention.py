"""Attention with its input projection, its quantised form, and MultiHeadAttention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, concrete, fix_structure, same
from onnxjit.graph.dtypes import DType
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.attention import merge_heads, rotate, split_heads
from onnxjit.ops.attention_cache import UPDATE_CACHE
from onnxjit.ops.attention_primitive import attend, attend_in_steps, score_shape
from onnxjit.ops.common import float_dtype, require_rank, require_shape, single
from onnxjit.ops.layers import along, narrow, positions, reshape
from onnxjit.ops.microsoft.operands import add_all, as_int64, split, takes_attributes_of
from onnxjit.ops.microsoft.quantised import matmul_integer_to_float

_MASK_FILTER_VALUE = -10000.0
_ROTARY_BASE = 10000.0


def _visible_keys(b: Builder, mask: Value, batch: Dim, queries: Dim, keys: Dim) -> Value:
    """A padding mask of any kind as booleans that broadcast to [batch, heads, queries, keys]."""
    mask = as_int64(b, "the mask", mask)
    if mask.rank == 1:
        return _visible_span(b, mask, batch, keys)
    require(2 <= mask.rank <= 4, "the mask must have a rank from 1 to 4")
    if mask.rank == 4:  # made for the longest sequence
        require(mask.shape[2] >= keys and mask.shape[3] >= keys, "the mask is shorter than the keys")
        mask = narrow(b, narrow(b, mask, 2, keys - queries, keys), 3, 0, keys)
    else:
        mask = reshape(b, mask, [mask.shape[0], 1, mask.shape[1] if mask.rank == 3 else 1, mask.shape[-1]])
    return b.Greater(mask, 0)


def _visible_span(b: Builder, mask: Value, batch: Dim, keys: Dim) -> Value:
    """The mask begins with where each sequence ends. At twice the batch size, the rest is where each starts."""
    sizes = [size for size in (batch, 2 * batch, 3 * batch + 2) if concrete(size) == concrete(mask.size)]
    require(sizes and sizes[0] == mask.size, "a mask of rank 1 must have batch, 2 * batch or 3 * batch + 2 elements")
    is_visible = b.Less(positions(b, keys), along(b, narrow(b, mask, 0, 0, batch), 0, 4))
    if concrete(mask.size) == 2 * concrete(batch):
        starts = along(b, narrow(b, mask, 0, batch, 2 * batch), 0, 4)
        return b.And(is_visible, b.GreaterOrEqual(positions(b, keys), starts))
    return is_visible


def _causal_stops(b: Builder, queries: Dim, keys: Dim, past_length: Dim) -> Value:
    places = positions(b, queries, 0, 2)
    stops = b.Add(places, b.dims(past_length + 1))
    if same(past_length + queries, keys):
        return stops
    # As in onnxruntime, the last query sees every key even where new keys outnumber the queries.
    return b.Where(b.Equal(places, b.dims(queries - 1)), b.dims(keys), stops)


def _attend(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    *,
    past_length: Dim,
    unidirectional: int,
    mask_filter_value: float,
    scale: float,
    gives_scores: bool = False,
) -> tuple[Value, ...]:
    """The merged heads, and if they are wanted the scores before the softmax."""
    batch, _, queries, keys = score_shape(q, k, v)
    dtype = float_dtype(q, k, v, bias)
    masks = [] if bias is None else [bias]
    if mask is not None:
        # Padding is lowered and not removed, so a sequence that is all padding still gives numbers.
        lowered = b.constant(mask_filter_value, dtypes.widened(dtype))
        masks.append(b.Where(_visible_keys(b, mask, batch, queries, keys), 0, lowered))
    stops = _causal_stops(b, queries, keys, past_length) if unidirectional else None
    restrictions = None, stops, None, *masks
    if not gives_scores:
        return (merge_heads(b, b.cast(attend(b, q, k, v, *restrictions, scale=scale or None), dtype)),)
    attended = attend_in_steps(b, q, k, v, *restrictions, scale=scale or None)
    return merge_heads(b, b.cast(attended.y, dtype)), b.cast(attended.masked, dtype)


def _past_length(past: Value | None, used: Value | None) -> Dim:
    """How many tokens the past holds: all its rows, unless it is a buffer of which only some are used."""
    if past is None:
        return 0
    require_rank("a past key or value", past, 4)
    return past.shape[2] if used is None else single(used, "the past sequence length")


def _extend(b: Builder, past: Value | None, new: Value, used: Value | None) -> tuple[Value, Value]:
    """The rows to attend to, and the present, which keeps the size of a buffer."""
    if past is None:
        return new, new
    if used is None:
        rows = b.Concat(past, new, axis=2)
        return rows, rows
    start, capacity = _past_length(past, used), past.shape[2]
    end = start + new.shape[2]
    require(start >= 0 and end <= capacity, "the past buffer has no room for the new tokens")
    cache = b.call(UPDATE_CACHE, past, new, b.dims(start), b.dims(capacity))
    return narrow(b, cache, 2, 0, end), cache


def _standard_angles(b: Builder, start: Dim, length: Dim, width: int, dtype: DType) -> tuple[Value, Value]:
    """The cosines and sines of GPT-NeoX's rotary embedding."""
    frequencies = b.constant(_ROTARY_BASE ** -(np.arange(0, width, 2) / width), dtypes.widened(dtype))
    places = b.cast(b.Add(positions(b, length), b.dims(start)), frequencies.dtype)
    angles = b.Mul(along(b, places, 0, 2), frequencies)
    return b.Cos(angles), b.Sin(angles)


def _self_attention(
    b: Builder,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None = None,
    used: Value | None = None,
    *,
    outputs: int,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Value, ...]:
    require_rank("the input", projected, 3)
    width = projected.shape[2]
    sizes: Sequence[Dim] = qkv_hidden_sizes or [width // 3] * 3
    require(len(sizes) == 3 and sum(sizes) == width, "the weights must have the columns of a query, a key and a value")
    require(num_heads > 0 and all(size % num_heads == 0 for size in sizes), "num_heads must divide the hidden sizes")
    q, k, v = (split_heads(b, part, num_heads) for part in split(b, projected, 2, sizes))
    stacked = None
    if past is not None:
        require(past.rank == 5 and past.shape[0] == 2, "the past must be [2, batch, heads, length, size]")
        require(used or not past_present_share_buffer, "a shared buffer needs past_sequence_length")
        # Keys and values are extended together, as twice the batch, so that one buffer can be updated in place.
        stacked = reshape(b, past, [2 * past.shape[1], *past.shape[2:]])
    used = used if past_present_share_buffer else None
    past_length = _past_length(stacked, used)
    if do_rotary:
        angles = _standard_angles(
            b, past_length, q.shape[2], rotary_embedding_dim or fix_structure(q.shape[3]), q.dtype
        )
        q, k = rotate(b, q, *angles), rotate(b, k, *angles)
    presents = []
    if stacked is not None or outputs > 1:
        batch = q.shape[0]
        rows, present = _extend(b, stacked, b.Concat(k, v, axis=0), used)
        k, v = split(b, rows, 0, [batch, batch])
        presents.append(reshape(b, present, [2, batch, *present.shape[1:]]))
    options: dict[str, Any] = {"unidirectional": unidirectional, "mask_filter_value": mask_filter_value, "scale": scale}
    return *_attend(b, q, k, v, mask, bias, past_length=past_length, **options), *presents


@composite("com.microsoft.Attention")
@takes_attributes_of(_self_attention)
def attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    outputs: int = 1,
    **attributes: Any,
) -> tuple[Value, ...]:
    float_dtype(x, weights, bias)
    require_rank("the weights", weights, 2)
    require_shape("the bias", bias, weights.shape[1:])
    projected = add_all(b, b.MatMul(x, weights), bias)
    return _self_attention(
        b, projected, mask, past, attention_bias, past_sequence_length, outputs=outputs, **attributes
    )


@composite("com.microsoft.QAttention")
@takes_attributes_of(_self_attention)
def quantised_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    outputs: int = 1,
    **attributes: Any,
) -> tuple[Value, ...]:
    require_rank("the weights", weights, 2)
    projected = b.call(matmul_integer_to_float.name, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(b, projected, mask, past, outputs=outputs, **attributes)


def _unstack(b: Builder, packed: Value, count: int) -> list[Value]:
    """From [batch, length, heads, count, size] to that many of [batch, length, heads * size]."""
    require(
        packed.rank == 5 and packed.shape[3] == count, f"a packed input must be [batch, length, heads, {count}, size]"
    )
    batch, length, heads, _, size = packed.shape
    return [reshape(b, part, [batch, length, heads * size]) for part in split(b, packed, 3, [1] * count)]


def _biased_heads(b: Builder, operands: list[Value], bias: Value | None, heads: int) -> list[Value]:
    """Operands that come split into heads are from a cache, and have had their bias."""
    require(all(x.rank in (3, 4) for x in operands), "the query, key and value must have rank 3 or 4")
    if bias is not None:
        widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in operands]
        require_shape("the bias", bias, [sum(widths)])
        parts = zip(operands, split(b, bias, 0, widths), strict=True)
        operands = [b.Add(x, part) if x.rank == 3 else x for x, part in parts]
    return [split_heads(b, x, heads) if x.rank == 3 else x for x in operands]


@composite("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    b: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    outputs: int = 1,
) -> tuple[Value, ...]:
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    require(key or not value, "a value needs a key")
    if key is None:
        operands = _unstack(b, query, 3)
    elif value is None:
        operands = [query, *_unstack(b, key, 2)]
    else:
        operands = [query, key, value]
    q, k, v = _biased_heads(b, operands, bias, num_heads)
    past_length = _past_length(past_key, past_sequence_length)
    k, present_key = _extend(b, past_key, k, past_sequence_length)
    v, present_value = _extend(b, past_value, v, past_sequence_length)
    if cache_indirection is not None:
        k, v = (_follow_beams(b, rows, cache_indirection, past_length) for rows in (k, v))
    options: dict[str, Any] = {"unidirectional": unidirectional, "mask_filter_value": mask_filter_value, "scale": scale}
    y, *scores = _attend(b, q, k, v, mask, attention_bias, past_length=past_length, gives_scores=outputs > 3, **options)
    return y, present_key, present_value, *scores


@composite("com.microsoft.DecoderMaskedMultiHeadAttention")
def decoder_masked_multi_head_attention(
    b: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    beam_width: Value | None = None,
    cache_indirection: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    outputs: int = 1,
) -> tuple[Value, ...]:
    """MultiHeadAttention for one token. The shape of `cache_indirection` gives the number of beams."""
    require_rank("the query", query, 3)
    require(query.shape[1] == 1, "the query must be one token")
    if key is None and value is None:
        require(query.shape[2] % 3 == 0, "a packed query must have three equal parts")
        query, key, value = split(b, query, 2, [query.shape[2] // 3] * 3)
    is_shared = past_key is not None and past_present_share_buffer
    require(past_sequence_length or not is_shared, "a shared buffer needs past_sequence_length")
    pasts = past_key, past_value, past_sequence_length if is_shared else None, past_key and cache_indirection
    attributes = {"num_heads": num_heads, "mask_filter_value": mask_filter_value, "scale": scale}
    operands = query, key, value, bias, mask, attention_bias, *pasts
    return tuple(b.emit(multi_head_attention.name, operands, attributes, outputs))


def _follow_beams(b: Builder, rows: Value, sources: Value, past_length: Dim) -> Value:
    """Take each past row from the beam that wrote it, as [groups, beams, capacity] `sources` tells."""
    require_rank("cache_indirection", sources, 3)
    groups, beams, _ = sources.shape
    batch, heads, length, size = rows.shape
    require(groups * beams == batch, "cache_indirection must have one row for each batch entry")
    if beams == 1:
        return rows
    past = reshape(b, narrow(b, rows, 2, 0, past_length), [groups, beams, heads, past_length, size])
    sources = reshape(b, narrow(b, sources, 2, 0, past_length), [groups, beams, 1, past_length, 1])
    past = b.GatherElements(past, b.Expand(sources, past.shape), axis=1)
    return b.Concat(
        reshape(b, past, [batch, heads, past_length, size]), narrow(b, rows, 2, past_length, length), axis=2
    )
