"""A one-hot matrix times a table is a look-up."""

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dims import same
from onnxjit.graph.ir import Node, Value
from onnxjit.passes.patterns import before_expand, is_all, with_constant
from onnxjit.passes.rule import Rewriter, producer, rule


@rule("MatMul")
def look_up_one_hot_product(b: Rewriter, node: Node) -> Value | None:
    """An index outside the table gives zeros. The table must be finite, since 0 * inf is NaN."""
    table = node.input(1).constant
    if table is None or table.ndim != 2:
        return None
    indices = _one_hot_indices(node.input(0), len(table))
    if indices is None or not np.isfinite(table).all():
        return None
    indices = b.reshaped(indices, indices.shape[:-1])
    is_inside = b.And(b.GreaterOrEqual(indices, 0), b.Less(indices, len(table)))
    zero_row = np.zeros((1, table.shape[1]), table.dtype)
    rows = b.Gather(np.concatenate([table, zero_row]), b.Where(is_inside, indices, len(table)))
    return b.expanded(rows, node.output.shape)


def _one_hot_indices(one_hot: Value, depth: int) -> Value | None:
    """Integers, with a last axis of size 1, that `one_hot` compares with each of 0 to `depth` - 1."""
    equal = producer(_indicated(one_hot), "Equal")
    match = equal and with_constant(equal)
    if not equal or not match or equal.output.rank != one_hot.rank:
        return None
    indices, classes = before_expand(match[0]), match[1]
    is_range = classes.shape[-1:] == (depth,) and np.array_equal(classes.ravel(), np.arange(depth))
    is_column = indices.rank > 0 and same(indices.shape[-1], 1)
    return indices if is_range and is_column and indices.dtype in (dtypes.INT32, dtypes.INT64) else None


def _indicated(value: Value) -> Value | None:
    """The condition under which `value` is 1, if it is 0 elsewhere."""
    while cast := producer(value, "Cast"):
        if dtypes.is_float(value.dtype) and value.dtype.itemsize == 1:
            return None  # not every 8-bit float has a zero
        value = cast.input(0)
    where = producer(value, "Where")
    if where and is_all(where.input(1), 1) and is_all(where.input(2), 0):
        return where.input(0)
    return value
