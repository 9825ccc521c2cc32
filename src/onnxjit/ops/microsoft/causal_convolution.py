"""Depthwise convolutions over time, which carry their last few samples from one run to the next."""

import numpy as np

from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import fix, product
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.common import float_dtype, require_choice, require_rank, require_shape
from onnxjit.ops.layers import narrow, positions, reshape, transpose, widen
from onnxjit.ops.microsoft.operands import add_all, as_int64, look_up
from onnxjit.ops.microsoft.ragged import capture


def _refuse_unless_default(**attributes: int) -> None:
    """onnxruntime has these only on CUDA."""
    for name, value in attributes.items():
        require(not value, f"{name} is not supported")


@composite("com.microsoft.CausalConvWithState")
def causal_conv_with_state(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
) -> tuple[Value, ...]:
    require(ndim == 1, f"ndim = {ndim} is not supported")
    _refuse_unless_default(
        input_channel_offset=input_channel_offset,
        input_channels=input_channels,
        state_channels_last=state_channels_last not in (-1, channels_last),
        state_length=state_length,
        state_update_capacity=state_update_capacity,
        state_window=state_window,
    )
    attributes = {"activation": activation, "dilation": dilation}
    if not channels_last:
        return tuple(b.emit("CausalConvWithState", [x, weights, bias, past], attributes, 2))
    require(x.rank >= 3, "the input must have at least three axes")
    channels = x.shape[2:]

    def to_first(y: Value) -> Value:
        require(y.rank == x.rank and y.shape[2:] == channels, "the past state must have the input's channels")
        return transpose(b, reshape(b, y, [*y.shape[:2], product(channels)]), [0, 2, 1])

    results = b.emit("CausalConvWithState", [to_first(x), weights, bias, past and to_first(past)], attributes, 2)
    return tuple(reshape(b, transpose(b, y, [0, 2, 1]), [y.shape[0], y.shape[2], *channels]) for y in results)


@composite("com.microsoft.VarlenCausalConvWithState")
def ragged_causal_conv_with_state(
    b: Builder,
    x: Value,
    weights: Value,
    cumulative_sequence_length: Value,
    bias: Value | None,
    past: Value,
    capture_count: Value | None = None,
    kernel_delta: Value | None = None,
    previous_mask: Value | None = None,
    *,
    activation: str = "none",
    delta_offset: int = 0,
    dilation: int = 1,
    group_size: int = 1,
    state_update_capacity: int = 0,
) -> tuple[Value, ...]:
    """For sequences that lie end to end, as [tokens, channels]."""
    dtype = float_dtype(x, weights, bias, past)
    _refuse_unless_default(kernel_delta=kernel_delta is not None, previous_mask=previous_mask is not None)
    require_choice("activation", activation, ("none", "silu", "swish"))
    require_rank("the input", x, 2)
    require_rank("the weights", weights, 3)
    require_rank("cumulative_sequence_length", cumulative_sequence_length, 1)
    (tokens, channels), taps, batch = x.shape, fix(weights.shape[2]), cumulative_sequence_length.size - 1
    require(
        dilation >= 1 and taps >= 1 and batch >= 1, "the dilation, the kernel's size and the batch must be positive"
    )
    history = (taps - 1) * dilation
    require_shape("the weights", weights, [channels, 1, taps])
    require_shape("the bias", bias, [channels])
    require_shape("initial_state", past, [batch, channels, history])
    bounds = as_int64(b, "cumulative_sequence_length", cumulative_sequence_length)
    starts = narrow(b, bounds, 0, 0, batch)
    # Looking the lengths up leaves them as they are, but refuses those that are out of range.
    stops = b.Add(starts, look_up(b, positions(b, tokens + 1), b.Sub(narrow(b, bounds, 0, 1, batch + 1), starts)))
    # Joining them flat keeps the channels innermost.
    flat = (reshape(b, y, [y.size]) for y in (transpose(b, past, [0, 2, 1]), x))
    samples = reshape(b, b.Concat(*flat, axis=0), [batch * history + tokens, channels])

    def sample(sequences: Value, places: Value) -> Value:
        """The places before a sequence's start are in its state."""
        offsets = b.Sub(places, b.Gather(starts, sequences))
        in_state = b.Add(b.Mul(b.Add(sequences, 1), b.dims(history)), offsets)
        return look_up(b, samples, b.Where(b.Less(offsets, 0), in_state, b.Add(places, b.dims(batch * history))))

    has_ended = b.LessOrEqual(stops, positions(b, tokens, 0, 2))
    owners = b.ReduceSum(b.cast(has_ended, stops.dtype), [1], keepdims=0)
    by_tap = transpose(b, reshape(b, widen(b, weights), [channels, taps]), [1, 0])
    products = [
        b.Mul(
            widen(b, sample(owners, b.Add(positions(b, tokens), tap * dilation - history))),
            b.Gather(by_tap, np.int64(tap)),
        )
        for tap in range(taps)
    ]
    y = add_all(b, *products, bias)
    latest = b.Add(reshape(b, stops, [batch, 1]), b.Sub(positions(b, history), history))
    present = transpose(b, sample(positions(b, batch, 0, 2), latest), [0, 2, 1])
    updates = b.Expand(b.constant(0, dtype), [batch, 0, channels])
    if capture_count or state_update_capacity:
        captured = capture(b, bounds, capture_count, state_update_capacity)
        updates = b.Where(captured.is_wanted, b.Gather(x, captured.tokens), 0)
    return b.cast(y if activation == "none" else b.Swish(y), dtype), present, updates
