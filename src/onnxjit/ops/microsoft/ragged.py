"""Picking the first tokens of sequences that lie end to end. Speculative decoding replays those that it accepts."""

from typing import NamedTuple

from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import require
from onnxjit.ops.common import require_shape
from onnxjit.ops.layers import along, narrow, positions, reshape
from onnxjit.ops.microsoft.operands import as_int64


class Captured(NamedTuple):
    tokens: Value  # [batch, capacity]: their positions, and 0 where there is none
    is_wanted: Value  # [batch, capacity, 1]


def capture(b: Builder, bounds: Value, counts: Value | None, capacity: int) -> Captured:
    """`bounds` are where each sequence starts, and then where the last one stops."""
    if counts is None:
        raise ValueError("state_update_capacity needs capture_count")
    require(capacity > 0, "capture_count needs a positive state_update_capacity")
    batch = bounds.size - 1
    require_shape("capture_count", counts, [batch])
    starts, stops = (along(b, narrow(b, bounds, 0, first, first + batch), 0, 2) for first in (0, 1))
    tokens = b.Add(starts, positions(b, capacity))
    is_wanted = b.Less(tokens, b.Min(stops, b.Add(starts, along(b, as_int64(b, "capture_count", counts), 0, 2))))
    return Captured(b.Where(is_wanted, tokens, 0), reshape(b, is_wanted, [batch, capacity, 1]))
