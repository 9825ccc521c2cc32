"""Reading the elements that indices or conditions pick."""

import math

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import concrete, fix_structure
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import operator, require
from onnxjit.ops.common import as_value, axis_index, require_shape, widened, zero


def require_indices(indices: Value) -> None:
    require(indices.dtype in (dtypes.INT32, dtypes.INT64), "the indices must be int32 or int64")


def from_front(indices: Array, size: int) -> Array:
    """Indices into an axis, checked, with the negative ones counted from its front."""
    indices = indices.astype(np.int64, copy=False)
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise ValueError(f"the index {indices[outside][0]} is out of range for an axis of {size}")
    return np.where(indices < 0, indices + size, indices)


def tuple_offsets(indices: Array, shape: tuple[int, ...]) -> Array:
    """Where each tuple along the last axis of `indices` lies in a flattened tensor of this shape."""
    offsets = np.zeros(indices.shape[:-1], np.int64)
    for axis, size in enumerate(shape):
        offsets = offsets * size + from_front(indices[..., axis], size)
    return np.asarray(offsets)


def element_offsets(indices: Array, shape: tuple[int, ...], axis: int) -> Array:
    """The same for the elements' own coordinates, with the one on `axis` replaced by their values."""
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = from_front(indices, shape[axis])
    return np.asarray(sum(coordinate * math.prod(shape[i + 1 :]) for i, coordinate in enumerate(coordinates)))


def require_element_indices(x: Value, indices: Value, axis: int) -> None:
    require_indices(indices)
    require(indices.rank == x.rank, "the indices must have the rank of the data")
    others = set(range(x.rank)) - {axis_index(axis, x.rank)}
    require(all(indices.shape[i] <= x.shape[i] for i in others), "the indices exceed the data on another axis")


@operator("Gather", moves="first")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    result = _gather_type(as_value(x), as_value(indices), axis=axis)
    return x.take(from_front(indices.ravel(), x.shape[axis]), axis).reshape([*map(concrete, result.shape)])


@gather.infer
def _gather_type(x: Value, indices: Value, *, axis: int) -> TensorType:
    require_indices(indices)
    axis = axis_index(axis, x.rank)
    return TensorType(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements", moves="first")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    _gather_elements_type(as_value(x), as_value(indices), axis=axis)
    return x.ravel()[element_offsets(indices, x.shape, axis)]


@gather_elements.infer
def _gather_elements_type(x: Value, indices: Value, *, axis: int) -> TensorType:
    require_element_indices(x, indices, axis)
    return TensorType(x.dtype, indices.shape)


@operator("GatherND", moves="first")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    result = _gather_nd_type(as_value(x), as_value(indices), batch_dims=batch_dims)
    end = batch_dims + indices.shape[-1]
    batches, indexed = math.prod(x.shape[:batch_dims]), x.shape[batch_dims:end]
    offsets = tuple_offsets(indices, indexed).reshape(batches, math.prod(indices.shape[batch_dims:-1]))
    rows = x.reshape(batches, math.prod(indexed), *x.shape[end:])
    return rows[np.arange(batches)[:, None], offsets].reshape([*map(concrete, result.shape)])


@gather_nd.infer
def _gather_nd_type(x: Value, indices: Value, *, batch_dims: int) -> TensorType:
    require_indices(indices)
    require(0 <= batch_dims < min(x.rank, indices.rank), "batch_dims must be below the rank of both operands")
    require(indices.shape[:batch_dims] == x.shape[:batch_dims], "the batch axes of the indices differ from the data's")
    depth = fix_structure(indices.shape[-1])
    require(depth <= x.rank - batch_dims, f"an index of {depth} coordinates does not fit the data")
    return TensorType(x.dtype, (*indices.shape[:-1], *x.shape[batch_dims + depth :]))


@gather_nd.expand
def _repeat_whole(b: Builder, x: Value, indices: Value, *, batch_dims: int) -> Value | None:
    """An index without coordinates picks everything."""
    shape = _gather_nd_type(x, indices, batch_dims=batch_dims).shape
    if indices.shape[-1] != 0:
        return None
    return b.Expand(b.Unsqueeze(x, list(range(batch_dims, indices.rank - 1))), shape)


@operator("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    """As in onnxruntime, the condition is flattened, and what lies beyond the axis is unread."""
    require(as_value(condition).dtype == dtypes.BOOL, "the condition must be boolean")
    if axis is None:
        x, axis = np.ravel(x), 0
    size = x.shape[axis_index(axis, as_value(x).rank)]
    return x.take(np.flatnonzero(condition.ravel()[:size]), axis)


@operator("NonZero")
def non_zero(x: Array) -> Array:
    # ONNX gives a scalar no row of indices, and onnxruntime one.
    x = np.atleast_1d(widened(as_value(x).known()))
    return np.argwhere(x != zero(x.dtype)).T.astype(np.int64)


@operator("ReverseSequence", moves="first")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    _reverse_sequence_type(as_value(x), as_value(lengths), batch_axis=batch_axis, time_axis=time_axis)
    batches = x.swapaxes(0, batch_axis)
    steps, ends = np.arange(batches.shape[1]), lengths[:, None]
    require(np.all((lengths >= 0) & (lengths <= len(steps))), f"a length is outside 0 to {len(steps)}")
    sources = np.where(steps < ends, ends - 1 - steps, steps)
    return batches[np.arange(len(batches))[:, None], sources].swapaxes(0, batch_axis)


@reverse_sequence.infer
def _reverse_sequence_type(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> TensorType:
    require_indices(lengths)
    require(x.rank >= 2, "the input must have a batch axis and a time axis")
    require({batch_axis, time_axis} == {0, 1}, "batch_axis and time_axis must be 0 and 1, in either order")
    require_shape("the lengths", lengths, [x.shape[batch_axis]])
    return TensorType(x.dtype, x.shape)
