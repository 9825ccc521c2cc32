"""Attention with user-defined modifiers, and linear attention."""

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, concrete
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import Subgraph, operator, require
from onnxjit.ops.attention_primitive import attend, score_shape
from onnxjit.ops.common import Tensor, float_dtype, require_choice, require_rank, require_shape, widened


@operator("ai.onnx.preview.FlexAttention")
def flex_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Array:
    dtype = float_dtype(q, k, v)
    score_shape(q, k, v)
    precision = dtypes.from_code(softmax_precision) if softmax_precision else dtypes.widened(dtype)
    k, v = (widened(x).repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = widened(q) @ k.swapaxes(2, 3) * (max(q.shape[3], 1) ** -0.5 if scale is None else scale)
    scores = _modified(score_mod, scores, precision)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True, initial=-np.inf))
    return (_modified(prob_mod, weights / weights.sum(axis=3, keepdims=True), precision) @ v).astype(dtype)


def _modified(modifier: Subgraph | None, x: Array, precision: DType) -> Array:
    if modifier is None:
        return x
    results = modifier(x.astype(precision))
    require(len(results) == 1, "a modifier must have one output")
    require_shape("a modifier's output", results[0], x.shape)
    return widened(results[0])


@flex_attention.expand
def _unmodified_attention(
    b: Builder, q: Value, k: Value, v: Value, *, scale: float | None, softmax_precision: int | None, **_: None
) -> Value:
    """Nodes with subgraphs are always evaluated, so there is no modifier here."""
    precision = dtypes.from_code(softmax_precision) if softmax_precision else None
    return b.cast(attend(b, q, k, v, scale=scale, softmax_dtype=precision), float_dtype(q, k, v))


@operator("LinearAttention")
def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    outputs: int = 2,
) -> tuple[Array, ...]:
    heads = {"kv_num_heads": kv_num_heads, "q_num_heads": q_num_heads, "v_num_heads": v_num_heads}
    y_type, state_type, _ = _linear_attention_types(q, k, v, past, decay, beta, update_rule=update_rule, **heads)
    batch, state_heads, key_size, value_size = shape = tuple(map(concrete, state_type.shape))
    length = q.shape[1]

    def by_state(x: Array, count: int, size: int) -> Array:
        """As [batch, time, state head, vector, element], repeating heads that several states share."""
        x = widened(x).reshape(batch, length, count, size).repeat(max(state_heads // count, 1), axis=2)
        return x.reshape(batch, length, state_heads, x.shape[2] // state_heads, size)

    queries, keys = by_state(q, q_num_heads, key_size), by_state(k, kv_num_heads, key_size)
    values = by_state(v, state_heads, value_size)
    gates = None if decay is None else np.exp(by_state(decay, state_heads, decay.shape[2] // state_heads))
    rates = None if beta is None else by_state(beta, beta.shape[2], 1)
    state = np.zeros(shape, keys.dtype) if past is None else past.astype(keys.dtype)
    y = np.empty((*queries.shape[:4], value_size), keys.dtype)
    history = np.empty((batch, length if outputs > 2 else 0, *shape[1:]), state_type.dtype)
    for time in range(length):
        key, update = keys[:, time], values[:, time]
        if gates is not None:
            state *= gates[:, time].swapaxes(2, 3)
        if rates is not None:
            update = rates[:, time] * (update - key @ state)
        state += key.swapaxes(2, 3) * update
        y[:, time] = queries[:, time] @ state
        if outputs > 2:
            history[:, time] = state
    y = (y * (scale or key_size**-0.5)).reshape([concrete(size) for size in y_type.shape])
    return y.astype(q.dtype), state.astype(state_type.dtype), history


@linear_attention.infer
def _linear_attention_types(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    update_rule: str,
    v_num_heads: int,
    **_: object,
) -> tuple[TensorType, TensorType, TensorType]:
    dtype = float_dtype(q, k, v, decay, beta)
    require_choice("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    require((decay is not None) == ("gated" in update_rule), "decay goes with the gated rules, and only with them")
    require((beta is not None) == ("delta" in update_rule), "beta goes with the delta rules, and only with them")
    heads = v_num_heads or kv_num_heads
    require(min(q_num_heads, kv_num_heads, heads) >= 1, "the numbers of heads must be positive")
    require(q_num_heads % kv_num_heads == heads % kv_num_heads == 0, "kv_num_heads must divide the other head counts")
    require(not v_num_heads or q_num_heads == kv_num_heads, "v_num_heads needs as many query heads as key heads")
    require_rank("the query", q, 3)
    require_rank("the value", v, 3)
    batch, length = q.shape[:2]
    key_size, value_size = q.shape[2] // q_num_heads, v.shape[2] // heads
    require(key_size > 0 and value_size > 0, "a head must not be empty")

    def require_width(name: str, x: Tensor | None, *widths: Dim) -> None:
        if x is not None:
            require_rank(name, x, 3)
            require_shape(name, x, (batch, length, x.shape[2] if x.shape[2] in widths else widths[0]))

    require_width("the query", q, q_num_heads * key_size)
    require_width("the key", k, kv_num_heads * key_size)
    require_width("the value", v, heads * value_size)
    require_width("decay", decay, heads, heads * key_size)
    require_width("beta", beta, heads, 1)
    state = TensorType(dtype if past is None else float_dtype(past), (batch, heads, key_size, value_size))
    require_shape("the past state", past, state.shape)
    y = TensorType(dtype, (batch, length, max(q_num_heads, heads) * value_size))
    return y, state, TensorType(state.dtype, (batch, length, *state.shape[1:]))
