"""Operators that rank elements. NaN counts as the greatest in TopK, and as the first choice in ArgMax and ArgMin."""

import math
from collections.abc import Callable

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import concrete
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import FLOATS, NUMBERS, as_value, axis_index, require_kind, single, widened, with_size
from onnxjit.ops.layers import positions
from onnxjit.ops.reductions import reduced_shape


def _position_type(x: Value, *, axis: int, keepdims: int, select_last_index: int) -> TensorType:
    require_kind(x.dtype, NUMBERS)
    # As in PyTorch and onnxruntime, the axis 0 or -1 of a scalar may be named.
    shape = x.shape or (1,)
    axis = axis_index(axis, len(shape))
    require(shape[axis] > 0, "the axis is empty")
    return TensorType(dtypes.INT64, reduced_shape(x.shape, [axis], keepdims))


def _position_in_scalar(b: Builder, x: Value, **attributes: int) -> Value | None:
    _position_type(x, **attributes)
    return None if x.rank else b.constant(0, dtypes.INT64)


def _define_position(name: str, find: Callable[..., Array]) -> None:
    @operator(name, rule=_position_type, expansion=_position_in_scalar)
    def position(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        _position_type(as_value(x), axis=axis, keepdims=keepdims, select_last_index=select_last_index)
        if x.ndim == 0:
            return np.zeros((), np.int64)
        found = find(widened(np.flip(x, axis) if select_last_index else x), axis, keepdims=bool(keepdims))
        return np.asarray(x.shape[axis] - 1 - found if select_last_index else found, np.int64)


_define_position("ArgMax", np.argmax)
_define_position("ArgMin", np.argmin)


@composite("Hardmax")
def hardmax(b: Builder, x: Value, *, axis: int = -1) -> Value:
    require_kind(x.dtype, FLOATS)
    axis = axis_index(axis, x.rank)
    if x.shape[axis] == 0:
        return x
    return b.cast(b.Equal(b.ArgMax(x, axis=axis), positions(b, x.shape[axis], axis, x.rank)), x.dtype)


@operator("TopK")
def top_k(x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:  # noqa: A002
    _top_k_types(as_value(x), as_value(k), axis=axis)
    if largest:
        # An ascending sort of the reversed axis, read backwards, puts the first of equal elements first.
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(widened(x), axis), axis, stable=True), axis)
    else:
        order = np.argsort(widened(x), axis, stable=True)
    chosen = order.take(np.arange(k.item()), axis).astype(np.int64, copy=False)
    return np.take_along_axis(x, chosen, axis), chosen


@top_k.infer
def _top_k_types(x: Value, k: Value, *, axis: int, **_: int) -> tuple[TensorType, TensorType]:
    require_kind(x.dtype, NUMBERS)
    axis, count = axis_index(axis, x.rank), single(k, "k")
    require(0 <= count <= x.shape[axis], f"cannot take {concrete(count)} of {concrete(x.shape[axis])} elements")
    shape = with_size(x.shape, axis, count)
    return TensorType(x.dtype, shape), TensorType(dtypes.INT64, shape)


@operator("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:  # noqa: A002
    rank = as_value(x).rank
    if axis is None:
        x, axis = x.ravel(), 0
        keys = widened(x)
    else:
        slices = np.moveaxis(widened(x), axis_index(axis, rank), 0)
        # NumPy compares slices of numbers only, so each element is first replaced by its rank.
        ranks = np.unique(slices, return_inverse=True)[1].reshape(len(slices), math.prod(slices.shape[1:]))
        keys = np.unique(ranks, axis=0, return_inverse=True)[1].ravel()
    _, firsts, inverse, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    if not sorted:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    return x.take(firsts, axis), *(part.astype(np.int64) for part in (firsts, inverse, counts))
