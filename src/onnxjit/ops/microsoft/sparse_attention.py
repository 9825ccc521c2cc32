"""SparseAttention: causal attention in which each head sees only some blocks of the keys."""

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.attention import merge_heads
from onnxjit.ops.attention_primitive import attend
from onnxjit.ops.common import float_dtype, require_rank, single
from onnxjit.ops.layers import positions, reshape, transpose
from onnxjit.ops.microsoft.caches import append
from onnxjit.ops.microsoft.group_query import grouped_heads, rotated, token_span
from onnxjit.ops.microsoft.operands import as_int64, look_up


def _seen_blocks(b: Builder, row_starts: Value, columns: Value, rows: Value) -> Value:
    """These rows of compressed sparse layouts, as booleans: [layouts, rows, blocks and one spare]."""
    (layouts, listed), blocks = columns.shape, row_starts.shape[1] - 1
    shape = [layouts, rows.size, blocks]
    start, stop = (reshape(b, b.Gather(row_starts, at, axis=1), [*shape[:2], 1]) for at in (rows, b.Add(rows, 1)))
    entries = b.Add(start, positions(b, blocks))
    is_listed = b.Less(entries, stop)
    # Looking an index up leaves it as it is, but refuses one that is out of range.
    entries = look_up(b, positions(b, listed), b.Where(is_listed, entries, 0))
    seen = reshape(b, b.GatherElements(columns, reshape(b, entries, [layouts, rows.size * blocks]), axis=1), shape)
    seen = b.Where(is_listed, look_up(b, positions(b, blocks), b.Where(is_listed, seen, 0)), b.dims(blocks))
    none = b.Expand(b.constant(False, dtypes.BOOL), [*shape[:2], blocks + 1])
    return b.ScatterElements(none, seen, b.Expand(b.constant(True, dtypes.BOOL), shape), axis=2)


@composite("com.microsoft.SparseAttention")
def sparse_attention(
    b: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value,
    past_value: Value,
    block_row_indices: Value,
    block_col_indices: Value,
    total_sequence_length: Value,
    key_total_sequence_lengths: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> tuple[Value, ...]:
    """Heads take the layouts in turn."""
    dtype = float_dtype(query, key, value, past_key, past_value)
    q, k, v = grouped_heads(b, query, key, value, num_heads, kv_num_heads)
    (batch, length), total = q.shape[:2], single(total_sequence_length, "the total sequence length")
    require_rank("block_row_indices", block_row_indices, 2)
    require_rank("block_col_indices", block_col_indices, 2)
    layouts, blocks = block_row_indices.shape[0], block_row_indices.shape[1] - 1
    require(layouts > 0 and block_col_indices.shape[0] == layouts, "the block indices must have a row for each layout")
    require(sparse_block_size > 0, "sparse_block_size must be positive")
    require(total >= length, "total_sequence_length must count the new tokens too")
    require(total <= blocks * sparse_block_size, "the layouts are shorter than total_sequence_length")

    last = b.Sub(as_int64(b, "key_total_sequence_lengths", key_total_sequence_lengths), 1)
    span = token_span(b, last, None, batch, length, total)
    places = b.Add(span.first, positions(b, length, 0, 2))
    if do_rotary:
        q, k = rotated(b, [q, k], cos_cache, sin_cache, places, rotary_interleaved)
    q, k, v = (transpose(b, x, (0, 2, 1, 3)) for x in (q, k, v))
    keys, values = append(b, past_key, k, span, total), append(b, past_value, v, span, total)

    places = b.Min(places, span.last)
    rows = reshape(b, b.Div(places, sparse_block_size), [batch * length])
    starts, columns = (as_int64(b, "the block indices", x) for x in (block_row_indices, block_col_indices))
    seen = b.Gather(_seen_blocks(b, starts, columns, rows), b.Mod(np.arange(num_heads), b.dims(layouts)))
    seen = transpose(b, reshape(b, seen, [num_heads, batch, length, blocks + 1]), (1, 0, 2, 3))
    mask = b.Gather(seen, b.Div(positions(b, total), sparse_block_size), axis=3)
    restrictions = None, b.Add(places, 1), None, mask
    y = attend(b, q, keys.rows, values.rows, *restrictions, scale=scale or None, zero_masked_rows=1)
    return merge_heads(b, b.cast(y, dtype)), keys.present, values.present
