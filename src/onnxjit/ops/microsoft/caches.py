"""The caches of GroupQueryAttention: whole or only a window, and of floats or of integer codes."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, minimum
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import require
from onnxjit.ops.attention_cache import UPDATE_CACHE, rows_from
from onnxjit.ops.common import float_dtype, require_choice, require_rank, require_shape
from onnxjit.ops.layers import narrow, reshape, widen

_NIBBLE_ZERO = 8


class Span(NamedTuple):
    """The positions of each sequence's first new token and of its last real one, as int64 [batch, 1, 1, 1]."""

    first: Value
    last: Value


class Updated(NamedTuple):
    present: Value
    rows: Value  # to attend to
    origin: Value | None = None  # the position of the first of those, if it is not 0


def _check_past(past: Value, new: Value) -> None:
    require_rank("past_key and past_value", past, 4)
    require_shape("past_key and past_value", past, [*new.shape[:2], past.shape[2], new.shape[3]])
    require(past.dtype == new.dtype, f"past_key and past_value must be {new.dtype}")


def append(b: Builder, past: Value | None, new: Value, span: Span, total: Dim) -> Updated:
    """The past up to the span, and then the new rows."""
    if past is None:
        require(new.shape[2] != 0, "without new keys there must be a past")
        past = narrow(b, new, 2, 0, 0)
    _check_past(past, new)
    # A cache either grows to `total` with each step or is a buffer that holds it, so this guard stays true.
    capacity = total if total > past.shape[2] else past.shape[2]
    if new.shape[2] == 0:
        present = b.Pad(past, [0, capacity - past.shape[2]], None, [2])
    else:
        present = b.call(UPDATE_CACHE, past, new, span.first, b.dims(capacity), clears=1)
    return Updated(present, narrow(b, present, 2, 0, total))


def slide(b: Builder, past: Value | None, new: Value, span: Span, window: int, *, may_be_idle: bool) -> Updated:
    """A cache of the latest tokens. When it is full, all but a window of them leave at once."""
    if past is None or window <= 0:
        raise ValueError("sliding_window_cache needs a past and local_window_size")
    _check_past(past, new)
    capacity, length = past.shape[2], new.shape[2]
    require(capacity >= window, "the cache must have room for local_window_size tokens")
    require(length != 0, "sliding_window_cache needs new keys")

    def origin(tokens: Value) -> Value:
        """The position of the first row of a cache that has seen so many tokens."""
        stride = b.dims(capacity - window + 1)
        return b.Mul(b.Div(b.Max(b.Sub(tokens, window), 0), stride), stride)

    before, after = origin(span.first), origin(b.Add(span.last, 1))
    evicted = b.Sub(after, before)
    start = b.Sub(span.first, after)
    if length == 1 and not may_be_idle:
        present = b.call(UPDATE_CACHE, past, new, start, b.dims(capacity), evicted, clears=1)
        return Updated(present, present, after)
    # The first queries may need rows that the last ones evict, so they attend to a copy.
    rows = b.call(UPDATE_CACHE, past, new, b.Sub(span.first, before), b.dims(capacity + length), clears=1)
    start = b.Min(b.Max(start, 0), b.dims(capacity - 1))
    latest = rows_from(b, rows, b.Add(start, evicted), minimum(length, capacity))
    return Updated(b.call(UPDATE_CACHE, past, latest, start, b.dims(capacity), evicted, clears=1), rows, before)


@dataclass
class CacheFormat:
    """Attention reads the codes as they are. The keys' scales go on its queries, and the values' on its results."""

    b: Builder
    scales: Value | None = None  # [heads or 1, 1, size or 1]
    bits: int = 0

    @classmethod
    def of(
        cls, b: Builder, name: str, kind: str, bits: int, scales: Value | None, past: Value | None, new: Value
    ) -> Self:
        kind = kind.upper()
        require_choice(f"{name}_quant_type", kind, ("NONE", "PER_TENSOR", "PER_CHANNEL"))
        if kind == "NONE":
            return cls(b)
        if scales is None:
            raise ValueError(f"a quantised cache needs {name}_scale")
        require_choice("kv_cache_bit_width", bits, (4, 8))
        require(past is None or dtypes.is_integer(past.dtype), "a cache of 8-bit floats is not supported")
        float_dtype(scales)
        _, heads, _, size = new.shape
        require(bits == 8 or size % 2 == 0, "a cache of 4 bits needs heads of an even size")
        shape = [1, 1, 1] if kind == "PER_TENSOR" else [heads, 1, size]
        require(scales.size == shape[0] * shape[2], f"{name}_scale must have an element for each of its channels")
        return cls(b, reshape(b, b.cast(scales, dtypes.FLOAT32), shape), bits)

    def encode(self, new: Value) -> Value:
        b, scales = self.b, self.scales
        if scales is None:
            return new
        inverse, half = b.Where(b.Equal(scales, 0.0), 1.0, b.Reciprocal(scales)), 1 << self.bits - 1
        codes = b.Clip(b.Round(b.Mul(widen(b, new), inverse)), -half, half - 1)
        if self.bits == 8:
            return b.cast(codes, dtypes.INT8)
        low, high = (b.Add(b.Slice(codes, [first], [new.shape[3]], [3], [2]), _NIBBLE_ZERO) for first in (0, 1))
        return b.cast(b.Add(low, b.Mul(high, 16)), dtypes.UINT8)

    def codes(self, rows: Value) -> Value:
        """As floats."""
        b = self.b
        if self.scales is None:
            return rows
        if self.bits == 4:
            halves = b.BitwiseAnd(rows, 15), b.BitShift(rows, np.uint8(4), direction="RIGHT")
            rows = b.Concat(*(b.Sub(b.cast(half, dtypes.INT8), _NIBBLE_ZERO) for half in halves), axis=3)
        return b.cast(rows, dtypes.FLOAT32)

    def for_queries(self, q: Value) -> Value:
        q = self._scaled(q)
        return self._regrouped(q, [q.shape[3] // 2, 2]) if self.bits == 4 else q

    def for_results(self, y: Value) -> Value:
        return self._scaled(self._regrouped(y, [2, y.shape[3] // 2]) if self.bits == 4 else y)

    def _regrouped(self, x: Value, sizes: list[Dim]) -> Value:
        """Codes of 4 bits are unpacked with all the low halves first, which spares the cache a shuffle."""
        b = self.b
        return reshape(b, b.Transpose(reshape(b, x, [*x.shape[:3], *sizes]), perm=[0, 1, 2, 4, 3]), x.shape)

    def _scaled(self, x: Value) -> Value:
        """`x` is [batch, the queries' heads, length, size]."""
        b, scales = self.b, self.scales
        if scales is None:
            return x
        heads, _, size = scales.shape
        if heads != 1:
            copies = b.Expand(scales, [heads, x.shape[1] // heads, size])
            scales = reshape(b, copies, [x.shape[1], 1, size])
        return b.Mul(widen(b, x), scales)
