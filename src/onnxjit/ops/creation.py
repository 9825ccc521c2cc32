"""Tensors made from sizes and positions."""

import math
from typing import NamedTuple

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder, holds_dims
from onnxjit.graph.dims import Dim, ceil_div, concrete, maximum
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import NeedsData, TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import NUMBERS, as_value, axis_index, common_dtype, require_kind, single, zero
from onnxjit.ops.layers import as_scalar, positions

# Every whole number up to this is exact in float32.
_EXACT_IN_FLOAT32 = 1 << 24


@composite("ConstantOfShape")
def constant_of_shape(b: Builder, shape: Value, *, value: Array | None = None) -> Value:
    fill = zero(dtypes.FLOAT32) if value is None else value
    require(fill.size == 1, "the value must have one element")
    return b.Expand(fill.reshape(()), shape)


class Progression(NamedTuple):
    """The numbers `start + i * step` for `i < size`: dims in an integer Range, and otherwise plain floats."""

    start: "Dim | float"
    step: "Dim | float"
    size: Dim


def progression(start: Value, limit: Value, delta: Value) -> Progression:
    """What a Range node counts through."""
    operands = start, limit, delta
    require_kind(common_dtype(*operands), NUMBERS)
    require(all(operand.size == 1 for operand in operands), "start, limit and delta must be scalars")
    if dtypes.is_float(start.dtype):
        origin, bound, increment = (float(operand.array().item()) for operand in operands)
        require(increment != 0, "delta cannot be 0")
        count = (bound - origin) / increment
        require(math.isfinite(count), "the range is not finite")
        return Progression(origin, increment, max(math.ceil(count), 0))
    first, last, step = (operand.ints()[0] for operand in operands)
    require(step != 0, "delta cannot be 0")
    size = ceil_div(last - first, step) if step > 0 else ceil_div(first - last, -step)
    return Progression(first, step, maximum(size, 0))


@operator("Range")
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    size = progression(as_value(start), as_value(limit), as_value(delta)).size
    working = _range_dtype(start.dtype, stash_type)
    counted = np.arange(concrete(size)).astype(working)
    return (start.astype(working).reshape(()) + counted * delta.astype(working).reshape(())).astype(start.dtype)


@range_.infer
def _range_type(start: Value, limit: Value, delta: Value, *, stash_type: int) -> TensorType:
    return TensorType(start.dtype, (progression(start, limit, delta).size,))


@range_.expand
def _range_in_another_type(b: Builder, *operands: Value, stash_type: int) -> Value | None:
    dtype = common_dtype(*operands)
    working = _range_dtype(dtype, stash_type)
    if working != dtype:
        return b.cast(b.Range(*(b.cast(operand, working) for operand in operands)), dtype)
    if dtypes.is_float(dtype) and any(operand.contents is None for operand in operands):
        # Exporters count up to a size that they cast to float. Counting in integers keeps that size symbolic.
        return b.cast(b.Range(*(b.dims(_whole_number(operand)) for operand in operands)), dtype)
    return None


def _range_dtype(dtype: DType, stash_type: int) -> DType:
    if dtypes.widened(dtype) == dtype:
        return dtype
    stash = dtypes.from_code(stash_type)
    require(stash in (dtypes.FLOAT32, dtypes.FLOAT64), "stash_type must be float or double")
    return stash


def _whole_number(operand: Value) -> Dim:
    """The integer that a float scalar is known to hold exactly."""
    require(operand.size == 1, "start, limit and delta must be scalars")
    source = operand.producer
    if source and source.op == "Cast" and holds_dims(source.input(0).dtype):
        number = source.input(0).ints()[0]
    elif float(operand.array().item()).is_integer():
        number = int(operand.array().item())
    else:
        raise NeedsData
    if not -_EXACT_IN_FLOAT32 // 2 <= number <= _EXACT_IN_FLOAT32 // 2:  # so that differences are exact too
        raise NeedsData
    return number


def _diagonals(b: Builder, rows: Dim, columns: Dim) -> Value:
    """For each element of a matrix, how far it lies above the main diagonal."""
    return b.Sub(positions(b, columns), positions(b, rows, axis=0, rank=2))


@composite("EyeLike")
def eye_like(b: Builder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require(x.rank == 2, "the input must be a matrix")
    return b.cast(b.Equal(_diagonals(b, *x.shape), k), x.dtype if dtype is None else dtypes.from_code(dtype))


@composite("Trilu")
def trilu(b: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    require(x.rank >= 2, "the input must have rank 2 or more")
    edge = b.dims(0) if k is None else as_scalar(b, k, "k")
    is_kept = b.call("GreaterOrEqual" if upper else "LessOrEqual", _diagonals(b, *x.shape[-2:]), edge)
    return b.Where(is_kept, x, zero(x.dtype))


@composite("OneHot")
def one_hot(b: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    require_kind(indices.dtype, NUMBERS)
    require(values.shape == (2,), "the values must be a pair: off, then on")
    axis = axis_index(axis, indices.rank + 1)
    classes = single(b.cast(depth, dtypes.INT64), "the depth")
    require(classes > 0, "the depth must be positive")
    chosen = b.Unsqueeze(b.cast(indices, dtypes.INT64), [axis])
    if dtypes.element(indices.dtype).kind != "uint":
        chosen = b.Where(b.Less(chosen, 0), b.Add(chosen, b.dims(classes)), chosen)
    is_hot = b.Equal(chosen, positions(b, classes, axis, chosen.rank))
    return b.Where(is_hot, b.Gather(values, b.dims(1)), b.Gather(values, b.dims(0)))
