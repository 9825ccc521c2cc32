"""Writing new keys or values into a cache, which happens in place when the past and the present are one buffer."""

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, concrete
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import operator, require
from onnxjit.ops.common import as_value, require_broadcast, require_shape, single, with_size
from onnxjit.ops.layers import along, positions, reshape, transpose

UPDATE_CACHE = "onnxjit.UpdateCache"


@operator(UPDATE_CACHE)
def update_cache(
    past: Array, new: Array, starts: Array, capacity: Array, evicted: Array | None = None, *, clears: int = 0
) -> Array:
    """The past, [batch, heads, rows, size], lengthened with zeros to `capacity` rows and with the new rows written in.

    Each batch entry's go from its start, which is clamped to the cache, and those that do not fit are dropped.
    `clears` says that the rows after them are unused: a copy has zeros there, and an update in place leaves them.
    `evicted` counts the rows that leave the front, so that the ones before the start come from that much further on.
    It is clamped to what the cache has after the start.
    """
    operands = (as_value(x) for x in (past, new, starts, capacity, evicted) if x is not None)
    shape = _updated_type(*operands).shape
    result = np.zeros([*map(concrete, shape)], past.dtype)
    result[:, :, : past.shape[2]] = past
    rows = result.shape[2]
    for entry, start in enumerate(np.broadcast_to(starts, (len(past), 1, 1, 1)).clip(0, max(rows - 1, 0)).flat):
        if evicted is not None:
            shift = np.broadcast_to(evicted, (len(past), 1, 1, 1))[entry].clip(0, rows - start).item()
            result[entry, :, :start] = result[entry, :, shift : shift + start]
        if clears:
            result[entry, :, start:] = 0
        result[entry, :, start : start + new.shape[2]] = new[entry, :, : rows - start]
    return result


@update_cache.infer
def _updated_type(
    past: Value, new: Value, starts: Value, capacity: Value, evicted: Value | None = None, **_: object
) -> TensorType:
    require(past.rank == new.rank == 4, "a past key or value must have rank 4")
    require_shape("a past key or value", past, with_size(new.shape, 2, past.shape[2]))
    require(past.dtype == new.dtype, "the past and the new keys or values must have one element type")
    for counts in filter(None, (starts, evicted)):
        require(counts.dtype == dtypes.INT64, "counts of rows must be int64")
        require_broadcast("counts of rows", counts.shape, (past.shape[0], 1, 1, 1))
    rows = single(capacity, "the capacity")
    require(rows >= past.shape[2] and rows >= new.shape[2], "the cache has no room for the new tokens")
    return TensorType(past.dtype, with_size(past.shape, 2, rows))


def update_cache_in_steps(
    b: Builder, past: Value, new: Value, starts: Value, capacity: Value, evicted: Value | None = None, *, clears: int
) -> Value:
    """The same as one elementwise expression, for a provider that lacks the primitive."""
    batch, heads, length, size = new.shape
    rows = single(capacity, "the capacity")
    older = b.Pad(past, [0, rows - past.shape[2]], None, [2])
    starts = b.Min(b.Max(reshape(b, starts, [starts.size, 1]), 0), b.dims(rows - 1))
    offsets = b.Sub(positions(b, rows), starts)
    first_rows = b.Mul(along(b, positions(b, batch), 0, 2), b.dims(length))
    sources = b.Add(first_rows, b.Min(b.Max(offsets, 0), b.dims(length - 1)))
    tokens = reshape(b, transpose(b, new, (0, 2, 1, 3)), [batch * length, heads, size])
    newer = older if length == 0 else transpose(b, b.Gather(tokens, sources), (0, 2, 1, 3))
    offsets = reshape(b, offsets, [offsets.shape[0], 1, rows, 1])
    later = b.Where(b.Less(offsets, b.dims(length)), newer, 0 if clears else older)
    if evicted is not None:
        room = b.Sub(b.dims(rows), reshape(b, starts, [starts.size, 1, 1, 1]))
        older = rows_from(b, older, b.Min(b.Max(evicted, 0), room), rows)
    return b.Where(b.Less(offsets, 0), older, later)


def rows_from(b: Builder, cache: Value, first: Value, count: Dim) -> Value:
    """So many rows from each batch entry's `first`. The cache's last row stands in for any beyond it."""
    sources = b.Min(b.Add(first, positions(b, count, 2, 4)), b.dims(cache.shape[2] - 1))
    return b.GatherElements(cache, b.Expand(sources, with_size(cache.shape, 2, count)), axis=2)
