"""Writing elements at the places that indices name."""

import math

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import fix_structure, maximum
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import (
    NUMBERS,
    as_value,
    axis_index,
    common_dtype,
    require_choice,
    require_kind,
    require_shape,
    with_size,
)
from onnxjit.ops.indexing import element_offsets, require_element_indices, require_indices, tuple_offsets
from onnxjit.ops.layers import positions

_COMBINATIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _scattered_type(x: Value, updates: Value, reduction: str) -> TensorType:
    require_choice("reduction", reduction, ("none", *_COMBINATIONS, "mean"))
    if reduction == "mean":
        require_kind(x.dtype, NUMBERS)
    return TensorType(common_dtype(x, updates), x.shape)


def _scattered(rows: Array, targets: Array, updates: Array, reduction: str) -> Array:
    """A copy of a matrix, with each update applied to its target row."""
    targets, updates = targets.ravel(), updates.reshape(targets.size, rows.shape[1])
    if reduction == "none":
        result = rows.copy()
        result[targets] = updates
        return result
    if reduction == "mean":
        return _averaged(rows, targets, updates)
    working = dtypes.widened(rows.dtype)
    result = rows.astype(working)
    _COMBINATIONS[reduction].at(result, targets, updates.astype(working, copy=False))
    return result.astype(rows.dtype, copy=False)


def _averaged(rows: Array, targets: Array, updates: Array) -> Array:
    touched, groups, counts = np.unique(targets, return_inverse=True, return_counts=True)
    terms = counts[:, None] + 1
    result = rows.copy()
    if dtypes.is_float(rows.dtype):
        # Scaling by a power of two is exact, and keeps a sum of finite terms finite.
        scale = 2.0 ** -np.ceil(np.log2(terms))
        totals = rows[touched].astype(np.float64) * scale
        np.add.at(totals, groups, updates.astype(np.float64) * scale[groups])
        result[touched] = totals / (terms * scale)
    else:
        totals = rows[touched].astype(object)  # Python's integers cannot overflow
        np.add.at(totals, groups, updates.astype(object))
        result[touched] = totals // terms.astype(object)
    return result


@operator("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    _scatter_nd_type(as_value(x), as_value(indices), as_value(updates), reduction=reduction)
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    rows = x.reshape(math.prod(indexed), math.prod(rest))
    return _scattered(rows, tuple_offsets(indices, indexed), updates, reduction).reshape(x.shape)


@scatter_nd.infer
def _scatter_nd_type(x: Value, indices: Value, updates: Value, *, reduction: str) -> TensorType:
    require_indices(indices)
    require(x.rank >= 1 and indices.rank >= 1, "the data and the indices cannot be scalars")
    depth = fix_structure(indices.shape[-1])
    require(depth <= x.rank, f"an index of {depth} coordinates does not fit the data")
    require_shape("the updates", updates, (*indices.shape[:-1], *x.shape[depth:]))
    return _scattered_type(x, updates, reduction)


@operator("ScatterElements")
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    _scatter_elements_type(as_value(x), as_value(indices), as_value(updates), axis=axis, reduction=reduction)
    return _scattered(x.reshape(x.size, 1), element_offsets(indices, x.shape, axis), updates, reduction).reshape(
        x.shape
    )


@scatter_elements.infer
def _scatter_elements_type(x: Value, indices: Value, updates: Value, *, axis: int, reduction: str) -> TensorType:
    require_element_indices(x, indices, axis)
    require_shape("the updates", updates, indices.shape)
    return _scattered_type(x, updates, reduction)


@composite("TensorScatter")
def tensor_scatter(
    b: Builder, cache: Value, update: Value, write_indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    require_choice("mode", mode, ("linear", "circular"))
    axis = axis_index(axis, cache.rank)
    require(axis != 0, "the axis cannot be the batch axis")
    require(update.rank == cache.rank, "the update must have the rank of the cache")
    batch, capacity, length = cache.shape[0], cache.shape[axis], update.shape[axis]
    require_shape("the update", update, with_size(cache.shape, axis, length))
    require(length <= capacity, "the update is longer than the cache")
    targets = positions(b, length, axis, cache.rank)
    if write_indices is not None:
        require_shape("the write indices", write_indices, [batch])
        targets = b.Add(targets, b.Reshape(write_indices, with_size([1] * cache.rank, 0, batch), allowzero=1))
    if mode == "circular":
        targets = b.Mod(targets, b.dims(maximum(capacity, 1)))
    return b.ScatterElements(cache, b.Expand(targets, update.shape), update, axis=axis)
