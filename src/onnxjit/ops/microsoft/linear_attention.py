"""Layers that carry a state of fixed size from token to token, and the gates that go with them."""

import itertools
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, fix, maximum, product
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.attention_variants import linear_attention
from onnxjit.ops.common import float_dtype, require_choice, require_rank, require_shape
from onnxjit.ops.layers import as_scalar, positions, reshape, transpose, widen
from onnxjit.ops.microsoft.operands import as_int64, split, takes_attributes_of
from onnxjit.ops.microsoft.ragged import Captured, capture
from onnxjit.ops.normalisation import rms_norm

BAD_OFFSETS = "cu_seqlens must rise from 0 to the number of tokens"


@composite("com.microsoft.LinearAttention")
def contrib_linear_attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Value, ...]:
    """Here `kv_num_heads` counts the values. The keys' heads follow from their width, and may be fewer."""
    require(not state_window, "state_window is not supported")
    require_rank("the query", q, 3)
    require_rank("the key", k, 3)
    require(0 < q_num_heads <= q.shape[2] and kv_num_heads > 0, "a head must not be empty")
    key_size = q.shape[2] // q_num_heads
    key_heads = fix(k.shape[2] // key_size)
    require(key_heads > 0 and kv_num_heads % key_heads == 0, "the keys' heads must divide kv_num_heads")
    if q_num_heads == key_heads:
        heads = {"q_num_heads": key_heads, "kv_num_heads": key_heads, "v_num_heads": kv_num_heads}
    else:
        heads = {"q_num_heads": max(q_num_heads, kv_num_heads), "kv_num_heads": kv_num_heads}
        q, k = _repeated(b, q, q_num_heads, heads["q_num_heads"]), _repeated(b, k, key_heads, kv_num_heads)
    # As in onnxruntime, a gate that the rule has no use for is ignored.
    gates = decay if "gated" in update_rule else None, beta if "delta" in update_rule else None
    return tuple(
        b.emit("LinearAttention", [q, k, v, past, *gates], heads | {"scale": scale, "update_rule": update_rule}, 2)
    )


def _repeated(b: Builder, x: Value, heads: int, wanted: int) -> Value:
    if heads == wanted:
        return x
    require(wanted % heads == 0 and x.shape[2] % heads == 0, "the numbers of heads must divide one another")
    batch, length, size = *x.shape[:2], x.shape[2] // heads
    copies = b.Expand(reshape(b, x, [batch, length, heads, 1, size]), [1, 1, 1, wanted // heads, 1])
    return reshape(b, copies, [batch, length, wanted * size])


@operator("onnxjit.RaggedLinearAttention")
@takes_attributes_of(linear_attention)
def ragged_linear_attention(
    q: Array,
    k: Array,
    v: Array,
    past: Array,
    decay: Array | None,
    beta: Array | None,
    offsets: Array,
    **attributes: Any,
) -> tuple[Array, Array]:
    """LinearAttention for sequences that lie end to end, in a batch of one. Each has its own state."""
    require(offsets[0] == 0 and offsets[-1] == q.shape[1] and (np.diff(offsets) >= 0).all(), BAD_OFFSETS)
    results, states = [], []
    for state, (start, stop) in zip(past, itertools.pairwise(offsets), strict=True):
        own = [None if x is None else x[:, start:stop] for x in (q, k, v, decay, beta)]
        y, state, *_ = linear_attention(*own[:3], state[None], *own[3:], **attributes)
        results.append(y)
        states.append(state)
    return np.concatenate(results, axis=1), np.concatenate(states)


@ragged_linear_attention.infer
def _ragged_types(
    q: Value, k: Value, v: Value, past: Value, decay: Value | None, beta: Value | None, _: Value, **attributes: Any
) -> tuple[TensorType, TensorType]:
    assert linear_attention.rule is not None
    y, state, *_others = linear_attention.rule(q, k, v, None, decay, beta, **attributes)
    return y, TensorType(state.dtype, past.shape)


def _unpacked(b: Builder, packed: Value, state: Value | None) -> list[Value]:
    """Queries, keys and values from one tensor, with the sizes of heads that the state has."""
    if state is None:
        raise ValueError("packed queries, keys and values need initial_state")
    require(packed.rank in (2, 3), "packed queries, keys and values must have rank 2 or 3")
    (*tokens, width), (_, heads, value_size, key_size) = packed.shape, state.shape
    key_width = (width - heads * value_size) // 2
    fits = key_size > 0 and key_width > 0 and (width - heads * value_size) % (2 * key_size) == 0
    require(fits, "the packed queries, keys and values do not fit initial_state")
    q, k, v = split(b, packed, -1, [key_width, key_width, heads * value_size])
    key_shape = [*tokens, key_width // key_size, key_size]
    return [reshape(b, q, key_shape), reshape(b, k, key_shape), reshape(b, v, [*tokens, heads, value_size])]


def _unit_length(b: Builder, x: Value, epsilon: float) -> Value:
    return b.Mul(x, b.Reciprocal(b.Sqrt(b.Add(b.ReduceSum(b.Mul(x, x), [-1]), epsilon))))


def _log_decay(b: Builder, raw: Value, a_log: Value | None, dt_bias: Value | None, lower_bound: float | None) -> Value:
    """`raw` is [..., heads, 1 or the keys' size]. Without a lower bound, the activation is a softplus."""
    if a_log is None or dt_bias is None:
        raise ValueError("gate_activation needs a_log and dt_bias")
    heads, width = raw.shape[-2:]
    require_shape("a_log", a_log, [heads])
    require(dt_bias.size in (heads, heads * width), "dt_bias must have an element for each head, or for each decay")
    rate = reshape(b, b.Exp(widen(b, a_log)), [heads, 1])
    shifted = b.Add(raw, reshape(b, widen(b, dt_bias), [heads, dt_bias.size // heads]))
    if lower_bound is None:
        return b.Mul(b.Softplus(shifted), b.Neg(rate))
    return b.Mul(b.Sigmoid(b.Mul(shifted, rate)), lower_bound)


def _sequences(tokens: list[Dim], offsets: Value | None, state: Value | None) -> Dim:
    """How many there are."""
    if offsets is not None:
        require(len(tokens) == 1, "cu_seqlens needs the tokens along one axis")
        require(offsets.rank == 1 and offsets.size >= 2, "cu_seqlens must be a vector of at least two elements")
        return offsets.size - 1
    if len(tokens) == 2:
        return tokens[0]
    if state is None:
        raise ValueError("with the tokens along one axis, it needs cu_seqlens or initial_state")
    require(state.shape[0] > 0 and tokens[0] % state.shape[0] == 0, "the batch must divide the number of tokens")
    return state.shape[0]


def _transitions(b: Builder, captured: Captured, past: Value, by_token: list[Any]) -> Value:
    """What replays the captured tokens on a state: all their decays, then their keys, and then their updates."""
    k, v, decay, beta = (x and b.Gather(x, captured.tokens) for x in by_token)
    (batch, capacity, key_heads, key_size), heads = k.shape, v.shape[2]

    def flat(x: Value) -> Value:
        return reshape(b, x, [batch, capacity, product(x.shape[2:])])

    gates = b.Exp(decay) if decay else b.Expand(b.constant(1, k.dtype), [batch, capacity, heads, 1])
    updates = v
    if beta is not None:
        # What a state recalls for a token is its answer to that token's decayed key, after the token before.
        keys = _repeated(b, flat(k), fix(key_heads), fix(heads))
        queries = flat(b.Mul(reshape(b, keys, [batch, capacity, heads, key_size]), gates))
        earlier = [x and b.Pad(flat(x), [1, -1], None, [1]) for x in (keys, v, decay, beta)]
        attributes = {"q_num_heads": fix(heads), "kv_num_heads": fix(heads), "scale": 1.0}
        rule = "gated_delta" if decay else "delta"
        recalled = b.LinearAttention(queries, *earlier[:2], past, *earlier[2:], update_rule=rule, **attributes)
        updates = b.Mul(b.Sub(v, reshape(b, recalled, v.shape)), reshape(b, beta, [*beta.shape, 1]))
    parts = [b.Where(captured.is_wanted, flat(x), 0) for x in (gates, k, updates)]
    return b.Concat(*(reshape(b, x, [batch, capacity * x.shape[2]]) for x in parts), axis=1)


@composite("com.microsoft.GatedDeltaNet")
def gated_delta_net(
    b: Builder,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    cu_seqlens: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    state: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    capture_count: Value | None = None,
    state_update_active: Value | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Value, Value, Value]:
    """LinearAttention with an axis for the heads, its gates' activations built in, and the state transposed."""
    dtype = float_dtype(q, k, v)
    require_choice("gate_activation", gate_activation, ("none", "softplus", "qwen", "sigmoid", "kda"))
    require_choice("beta_activation", beta_activation, ("none", "sigmoid"))
    require((k is None) == (v is None), "the key and the value must be given together")
    if state is not None:
        require_rank("initial_state", state, 4)
    if k is None or v is None:
        q, k, v = _unpacked(b, q, state)
    require(q.rank in (3, 4) and v.rank == q.rank, "the query and the value must both have rank 3 or 4")
    (*tokens, key_heads, key_size), (heads, value_size) = q.shape, v.shape[-2:]
    require_shape("the key", k, q.shape)
    require_shape("the value", v, [*tokens, heads, value_size])
    require(heads > 0, "the value must have a head")
    batch = _sequences(tokens, cu_seqlens, state)
    require_shape("initial_state", state, [batch, heads, value_size, key_size])
    require_shape("beta", beta, [*tokens, heads])

    is_bounded = gate_activation in ("sigmoid", "kda")
    q, k, v = widen(b, q), widen(b, k), widen(b, v)
    if qk_l2_norm:
        q, k = (_unit_length(b, x, 1e-6 if is_bounded else 1e-12) for x in (q, k))
    if decay is not None:
        require_shape("decay", decay, [*tokens, heads, key_size][: max(decay.rank, q.rank - 1)])
        decay = reshape(b, widen(b, decay), [*tokens, heads, key_size if decay.rank == q.rank else 1])
        if gate_activation != "none":
            decay = _log_decay(b, decay, a_log, dt_bias, gate_lower_bound if is_bounded else None)
    if beta is not None:
        beta = b.Sigmoid(widen(b, beta)) if beta_activation == "sigmoid" else widen(b, beta)

    rows = [1, *tokens] if cu_seqlens else tokens if len(tokens) == 2 else [batch, tokens[0] // maximum(batch, 1)]
    flat = [x and reshape(b, x, [*rows, product(x.shape[len(tokens) :])]) for x in (q, k, v, decay, beta)]
    if state is None:
        past = b.Expand(b.constant(0, q.dtype), [batch, heads, key_size, value_size])
    else:
        past = transpose(b, b.cast(state, q.dtype), [0, 1, 3, 2])
    bounds = cu_seqlens and as_int64(b, "cu_seqlens", cu_seqlens)
    updates = b.Expand(b.constant(0, dtypes.FLOAT32), [batch, 0])
    if capture_count or state_update_capacity:
        bounds_or_even = bounds or b.Mul(positions(b, batch + 1), b.dims(rows[1]))
        captured = capture(b, bounds_or_even, capture_count, state_update_capacity)
        if state_update_active is not None:
            is_active = b.cast(as_scalar(b, state_update_active, "state_update_active"), dtypes.BOOL)
            captured = captured._replace(is_wanted=b.And(captured.is_wanted, is_active))
        by_token = [x and reshape(b, x, [product(tokens), *x.shape[len(tokens) :]]) for x in (k, v, decay, beta)]
        updates = _transitions(b, captured, past, by_token)
    attributes = {"q_num_heads": fix(key_heads), "kv_num_heads": fix(key_heads), "v_num_heads": fix(heads)}
    y, present = b.emit(
        ragged_linear_attention.name if cu_seqlens else "LinearAttention",
        [*flat[:3], past, *flat[3:], bounds],
        attributes | {"scale": scale, "update_rule": update_rule},
        2,
    )
    return reshape(b, b.cast(y, dtype), v.shape), transpose(b, present, [0, 1, 3, 2]), updates


@composite("com.microsoft.LinearAttentionGate")
def linear_attention_gate(
    b: Builder, raw_decay: Value, dt_bias: Value, decay_scale: Value, raw_beta: Value | None = None
) -> tuple[Value, ...]:
    dtype = float_dtype(raw_decay, raw_beta)
    require(raw_decay.rank >= 1, "the decay must have an axis for the heads")
    require_shape("dt_bias", dt_bias, raw_decay.shape[-1:])
    require_shape("decay_scale", decay_scale, raw_decay.shape[-1:])
    require_shape("b", raw_beta, raw_decay.shape)
    decay = b.cast(b.Mul(b.Softplus(b.Add(widen(b, raw_decay), dt_bias)), decay_scale), dtype)
    return (decay, b.Sigmoid(raw_beta)) if raw_beta else (decay,)


@composite("com.microsoft.GatedRMSNorm")
def gated_rms_norm(
    b: Builder, x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    dtype = float_dtype(x, scale, gate)
    require_choice("activation", activation, ("silu", "swish", "sigmoid"))
    require_rank("the scale", scale, 1)
    require_shape("the gate", gate, x.shape)
    require(x.rank >= 1 and scale.size > 0 and x.shape[-1] % scale.size == 0, "the scale must divide the last axis")
    groups = [*x.shape[:-1], x.shape[-1] // scale.size, scale.size]
    gate = reshape(b, widen(b, gate), groups)
    factor = b.Sigmoid(gate) if activation == "sigmoid" else b.Swish(gate)
    return reshape(b, b.cast(b.Mul(rms_norm(b, reshape(b, x, groups), scale, epsilon).y, factor), dtype), x.shape)


@composite("com.microsoft.GatedAdd")
def gated_add(b: Builder, x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    float_dtype(x, y, gate, gate_weight)
    require(x.rank >= 1, "X must have an axis")
    require_shape("Y", y, x.shape)
    if gate_weight is not None:
        gate = b.Sigmoid(b.MatMul(gate, gate_weight))
    require_shape("the gate", gate, [*x.shape[:-1], 1])
    return b.Add(x, b.Mul(y, gate))
