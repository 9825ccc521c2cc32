"""Attention in which each query sees a range of the keys. Every attention operator expands to this.

A causal mask, a window and the length of a sequence in a cache are all ranges, so kernels skip what they hide.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, concrete, fix_structure
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import operator, require
from onnxjit.ops.common import Tensor, float_dtype, require_broadcast, require_shape, widened
from onnxjit.ops.layers import along, positions, reshape
from onnxjit.ops.matmul import transpose_matrices

ATTEND = "onnxjit.Attend"


def score_shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[Dim, Dim, Dim, Dim]:
    """Checks operands of the form [batch, heads, length, size], and gives [batch, heads, queries, keys]."""
    require(len(q.shape) == len(k.shape) == len(v.shape) == 4, "the query, key and value must have rank 4")
    batch, heads, queries, size = q.shape
    _, kv_heads, keys, _ = k.shape
    require_shape("the key", k, (batch, kv_heads, keys, size))
    require_shape("the value", v, (batch, kv_heads, keys, v.shape[3]))
    require(kv_heads >= 1 and heads % kv_heads == 0, "the query's heads must be a multiple of the key's")
    return batch, heads, queries, keys


@operator(ATTEND)
def attention_in_ranges(
    q: Array,
    k: Array,
    v: Array,
    starts: Array | None = None,
    stops: Array | None = None,
    sinks: Array | None = None,
    *masks: Array,
    scale: float,
    softcap: float = 0.0,
    zero_masked_rows: int = 0,
) -> Array:
    """Operands are [batch, heads, length, size], and keys and values may have fewer heads. The result is widened.

    A query sees the keys from its start to before its stop, which broadcast to [batch, 1, queries, 1]. Keys and values
    before all of a batch entry's ranges, or after them, may hold anything. A sink is one more score for a head.

    Each mask broadcasts to [batch, heads, queries, keys]: a boolean one is true where a key is seen, and any other is
    added to the scores. A query that sees no key gives NaN. With `zero_masked_rows` it gives zeros, and a mask of
    minus infinity hides a key whatever its score.
    """
    dtype = _attended_type(q, k, v, starts, stops, sinks, *masks).dtype
    batch, heads, queries, _ = q.shape
    places = np.arange(k.shape[2])
    starts, stops = (
        np.broadcast_to(default if bound is None else bound, (batch, 1, queries, 1))
        for bound, default in ((starts, 0), (stops, len(places)))
    )
    is_started, is_not_stopped = places >= starts, places < stops
    is_seen, is_used = is_started & is_not_stopped, is_started.any(axis=2) & is_not_stopped.any(axis=2)
    v = np.where(np.expand_dims(is_used, -1), widened(v), 0)
    k, v = (x.astype(dtype).repeat(heads // x.shape[1], axis=1) for x in (k, v))

    scores = widened(q) @ k.swapaxes(2, 3) * scale
    if softcap > 0:
        scores = np.tanh(scores / softcap) * softcap
    for mask in masks:
        if mask.dtype == dtypes.BOOL:
            is_seen = is_seen & mask
        else:
            scores = scores + mask.astype(dtype)
            is_seen = is_seen & (mask.astype(dtype) != -np.inf) if zero_masked_rows else is_seen
    scores = np.where(is_seen, scores, -np.inf)

    sink = np.array(-np.inf, dtype) if sinks is None else sinks.astype(dtype).reshape(heads, 1, 1)
    peak = np.maximum(scores.max(axis=3, keepdims=True, initial=-np.inf), sink)
    shift = np.where(peak == -np.inf, 0, peak)
    weights = np.exp(scores - shift)
    total = weights.sum(axis=3, keepdims=True) + np.exp(sink - shift)
    y = weights / total @ v
    return np.where(total == 0, 0, y) if zero_masked_rows else y


@attention_in_ranges.infer
def _attended_type(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None = None,
    stops: Tensor | None = None,
    sinks: Tensor | None = None,
    *masks: Tensor,
    **_: object,
) -> TensorType:
    batch, heads, queries, _keys = shape = score_shape(q, k, v)
    float_dtype(v)
    for bound in (starts, stops):
        if bound is not None:
            require(bound.dtype == dtypes.INT64, "a range of keys must be int64")
            require_broadcast("a range of keys", bound.shape, (batch, 1, queries, 1))
    require_shape("the sinks", sinks, [heads])
    for mask in masks:
        require_broadcast("the mask", mask.shape, shape)
    return TensorType(dtypes.widened(float_dtype(q, k)), (batch, heads, queries, v.shape[3]))


class Attended(NamedTuple):
    """In the widened type. All but `y` are [batch, heads, queries, keys]; those not used are removed as dead code."""

    y: Value  # [batch, heads, queries, size]
    scaled: Value
    capped: Value
    masked: Value
    probabilities: Value


def attend(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    *restrictions: Value | None,
    scale: float | None = None,
    softmax_dtype: DType | None = None,
    **attributes: Any,
) -> Value:
    """The primitive, where everything is computed in float32. `restrictions` are its further operands."""
    if dtypes.FLOAT64 in (q.dtype, v.dtype, softmax_dtype or q.dtype):
        return attend_in_steps(b, q, k, v, *restrictions, scale=scale, softmax_dtype=softmax_dtype, **attributes).y
    return b.call(ATTEND, q, k, v, *restrictions, scale=_scale_or_default(q, scale), **attributes)


def _scale_or_default(q: Value, scale: float | None) -> float:
    return max(fix_structure(q.shape[-1]), 1) ** -0.5 if scale is None else scale


def in_range(b: Builder, keys: Dim, starts: Value | None, stops: Value | None) -> list[Value]:
    """Ranges of keys as boolean masks."""
    bounds = ((b.GreaterOrEqual, starts), (b.Less, stops))
    return [compare(positions(b, keys), bound) for compare, bound in bounds if bound is not None]


def attend_in_steps(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    starts: Value | None = None,
    stops: Value | None = None,
    sinks: Value | None = None,
    *masks: Any,
    scale: float | None = None,
    softcap: float = 0.0,
    zero_masked_rows: int = 0,
    softmax_dtype: DType | None = None,
) -> Attended:
    """The primitive as MatMul, Softmax and MatMul: for a node that gives its scores, and a provider that lacks it."""
    working = _attended_type(q, k, v, starts, stops, sinks, *masks).dtype
    shape, kv_heads = score_shape(q, k, v), k.shape[1]
    is_grouped = q.shape[1] != kv_heads

    def grouped(x: Value) -> Value:
        """With the heads as [key heads, group], so that keys and values broadcast over each group."""
        if not is_grouped or x.rank < 3:
            return x
        count = x.shape[-3]
        split = [1, 1] if concrete(count) == 1 else [kv_heads, count // kv_heads]
        return reshape(b, x, [*x.shape[:-3], *split, *x.shape[-2:]])

    ranges = in_range(b, shape[3], starts, stops)
    # Ranges that have a batch axis come from the lengths of sequences in a cache.
    if any(bound is not None and bound.rank == 4 for bound in (starts, stops)):
        v = _without_unused_rows(b, v, starts, stops)
    q, k, v = (grouped(b.cast(x, working)) for x in (q, k, v))
    scaled = b.Mul(b.MatMul(q, transpose_matrices(b, k)), _scale_or_default(q, scale))
    capped = b.Mul(b.Tanh(b.Div(scaled, softcap)), softcap) if softcap > 0 else scaled
    biases = [grouped(b.cast(mask, working)) for mask in masks if mask.dtype != dtypes.BOOL]
    filters = [grouped(mask) for mask in (*masks, *ranges) if mask.dtype == dtypes.BOOL]
    masked = functools.reduce(b.Add, biases, capped)
    if filters:
        masked = b.Where(functools.reduce(b.And, filters), masked, -np.inf)
    probabilities = b.cast(b.Softmax(b.cast(masked, dtypes.widened(softmax_dtype or working)), axis=-1), working)
    y = b.MatMul(probabilities, v)
    if sinks is not None:
        sink = grouped(along(b, b.cast(sinks, working), 1, 4))
        share = b.Sigmoid(b.Sub(b.ReduceLogSumExp(masked, [-1]), sink))
        y, probabilities = b.Mul(y, share), b.Mul(probabilities, share)
    if zero_masked_rows and (biases or filters):
        is_blind = _sees_nothing(b, biases, filters, working)
        y, probabilities = b.Where(is_blind, 0, y), b.Where(is_blind, 0, probabilities)
    stages = (reshape(b, stage, shape) for stage in (scaled, capped, masked, probabilities))
    return Attended(reshape(b, y, [*shape[:3], v.shape[-1]]), *stages)


def _without_unused_rows(b: Builder, v: Value, starts: Value | None, stops: Value | None) -> Value:
    """A weight of zero would not hide a NaN in the unused part of a sequence's cache."""
    places = positions(b, v.shape[2], 2, 4)
    if starts is not None:
        v = b.Where(b.Less(places, b.ReduceMin(starts, [-2])), 0, v)
    return v if stops is None else b.Where(b.Less(places, b.ReduceMax(stops, [-2])), v, 0)


def _sees_nothing(b: Builder, biases: list[Value], filters: list[Value], dtype: DType) -> Value:
    """Which queries have every key masked. Only the masks are read, so the scores need never be stored."""
    total = functools.reduce(b.Add, biases) if biases else b.constant(0, dtype)
    if filters:
        total = b.Where(functools.reduce(b.And, filters), total, -np.inf)
    return b.Equal(b.ReduceMax(total, [-1]) if total.rank else total, -np.inf)
