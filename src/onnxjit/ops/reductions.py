"""Reducing along axes, normalising along one, and running totals."""

import functools
import math
from collections.abc import Callable
from operator import add, mul
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, Shape, concrete, fix_structure, maximum, minimum, product, same
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import NeedsData, TensorType, Value
from onnxjit.graph.operator import Operator, composite, operator
from onnxjit.ops.common import (
    BOOLEANS,
    FLOATS,
    NUMBERS,
    Kinds,
    as_optional,
    as_value,
    axis_index,
    require_kind,
    single,
    vector,
    widened,
)

Axes = tuple[int, ...]


def reduced_axes(rank: int, axes: Value | None, noop_with_empty_axes: int = 0) -> list[int]:
    """The axes that a Reduce node runs over, in ascending order."""
    named = [] if axes is None else vector(axes, "the axes")
    if not named and not noop_with_empty_axes:
        return list(range(rank))
    # As in PyTorch and onnxruntime, the axis 0 or -1 of a scalar may be named.
    indices = {axis_index(axis, max(rank, 1)) for axis in named}
    return sorted(indices) if rank else []


def reduced_shape(shape: Shape, axes: list[int], keepdims: int) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes)


def _primitive(
    name: str,
    kinds: Kinds,
    combine_dims: Callable[[Dim, Dim], Dim] | None = None,
    *,
    on_integers: Callable[..., Value] | None = None,
) -> Callable[[Callable[[Array, Axes], Array]], Operator]:
    """Define a reduction by a NumPy function of an array, never of narrow floats, and the axes to remove.

    `combine_dims` reduces two dims. `on_integers` is an expansion that applies to integer operands alone.
    """

    def rule(x: Value, axes: Value | None = None, *, keepdims: int, noop_with_empty_axes: int) -> TensorType:
        require_kind(x.dtype, kinds)
        return TensorType(x.dtype, reduced_shape(x.shape, reduced_axes(x.rank, axes, noop_with_empty_axes), keepdims))

    def expansion(b: Builder, x: Value, axes: Value | None = None, **attributes: int) -> Value | None:
        shape = rule(x, axes, **attributes).shape
        reduced = reduced_axes(x.rank, axes, attributes["noop_with_empty_axes"])
        if all(same(x.shape[axis], 1) for axis in reduced):
            return b.Reshape(x, shape, allowzero=1)
        return on_integers(b, x, reduced, **attributes) if on_integers and dtypes.is_integer(x.dtype) else None

    def decorate(function: Callable[[Array, Axes], Array]) -> Operator:
        on_dims = functools.partial(_reduce_dims, combine_dims) if combine_dims else None

        @operator(name, rule=rule, expansion=expansion, dim_evaluation=on_dims)
        def reduce(x: Array, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
            result = rule(as_value(x), as_optional(axes), keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)
            reduced = function(widened(x), tuple(reduced_axes(x.ndim, as_optional(axes), noop_with_empty_axes)))
            return np.asarray(reduced).astype(x.dtype, copy=False).reshape([*map(concrete, result.shape)])

        return reduce

    return decorate


def _reduce_dims(
    combine: Callable[[Dim, Dim], Dim], x: Array, axes: Array | None = None, *, keepdims: int, noop_with_empty_axes: int
) -> Any:
    if x.size == 0:
        raise NeedsData  # what an empty reduction gives depends on the element type, which dims do not have
    fixed = None if axes is None else Value.of(np.array([fix_structure(axis) for axis in axes.flat], np.int64))
    reduced = tuple(reduced_axes(x.ndim, fixed, noop_with_empty_axes))
    # Stating an identity, even None, tells NumPy that the order does not matter, so it takes several axes.
    return np.frompyfunc(combine, 2, 1, identity=None).reduce(x, reduced, keepdims=bool(keepdims))


def _extremes(dtype: DType) -> tuple[float, float]:
    return (-math.inf, math.inf) if dtypes.is_float(dtype) else dtypes.integer_range(dtype)


def _accumulator(dtype: DType) -> DType:
    """NumPy adds one by one along an outer axis, which loses too much in float32."""
    if dtypes.is_float(dtype):
        return dtypes.FLOAT64
    return dtypes.UINT64 if dtype == dtypes.UINT64 else dtypes.INT64


@_primitive("ReduceSum", NUMBERS, add)
def reduce_sum(x: Array, axes: Axes) -> Array:
    return x.sum(axes, _accumulator(x.dtype))


@_primitive("ReduceProd", NUMBERS, mul)
def reduce_prod(x: Array, axes: Axes) -> Array:
    return x.prod(axes, x.dtype)


@_primitive("ReduceMax", NUMBERS + BOOLEANS, maximum)
def reduce_max(x: Array, axes: Axes) -> Array:
    return x.max(axes, initial=_extremes(x.dtype)[0])


@_primitive("ReduceMin", NUMBERS + BOOLEANS, minimum)
def reduce_min(x: Array, axes: Axes) -> Array:
    return x.min(axes, initial=_extremes(x.dtype)[1])


def _mean_of_integers(b: Builder, x: Value, axes: list[int], **attributes: int) -> Value:
    total = b.ReduceSum(b.cast(x, _accumulator(x.dtype)), axes, **attributes)
    count = maximum(product(x.shape[axis] for axis in axes), 1)
    return b.cast(b.Div(total, b.dims(count, total.dtype)), x.dtype)


@_primitive("ReduceMean", NUMBERS, on_integers=_mean_of_integers)
def reduce_mean(x: Array, axes: Axes) -> Array:
    total, count = x.sum(axes, _accumulator(x.dtype)), math.prod(x.shape[axis] for axis in axes)
    if dtypes.is_float(x.dtype):
        return total / max(count, 1)
    return np.sign(total) * (np.abs(total) // max(count, 1))


def _derived(name: str, *, needs_floats: bool = False) -> Callable[[Callable[..., Value]], Operator]:
    """Define a reduction by an expansion that is given the axes as a list, and the attributes to reduce with."""

    def decorate(expansion: Callable[..., Value]) -> Operator:
        @composite(name)
        def reduce(
            b: Builder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Value:
            require_kind(x.dtype, NUMBERS)
            working = dtypes.FLOAT64 if needs_floats and dtypes.is_integer(x.dtype) else dtypes.widened(x.dtype)
            reduced = reduced_axes(x.rank, axes, noop_with_empty_axes)
            result = expansion(b, b.cast(x, working), reduced, keepdims=keepdims, noop_with_empty_axes=1)
            return b.cast(result, x.dtype)

        return reduce

    return decorate


@_derived("ReduceL1")
def reduce_l1(b: Builder, x: Value, axes: list[int], **attributes: int) -> Value:
    return b.ReduceSum(b.Abs(x), axes, **attributes)


@_derived("ReduceSumSquare")
def reduce_sum_square(b: Builder, x: Value, axes: list[int], **attributes: int) -> Value:
    return b.ReduceSum(b.Mul(x, x), axes, **attributes)


@_derived("ReduceL2", needs_floats=True)
def reduce_l2(b: Builder, x: Value, axes: list[int], **attributes: int) -> Value:
    return b.Sqrt(b.ReduceSumSquare(x, axes, **attributes))


@_derived("ReduceLogSum", needs_floats=True)
def reduce_log_sum(b: Builder, x: Value, axes: list[int], **attributes: int) -> Value:
    return b.Log(b.ReduceSum(x, axes, **attributes))


@_derived("ReduceLogSumExp", needs_floats=True)
def reduce_log_sum_exp(b: Builder, x: Value, axes: list[int], **attributes: int) -> Value:
    peak = b.ReduceMax(x, axes, noop_with_empty_axes=1)
    shift = b.Where(b.IsInf(peak), 0, peak)  # subtracting an infinity from itself would give NaN
    shifted = b.ReduceLogSum(b.Exp(b.Sub(x, shift)), axes, **attributes)
    return b.Add(shifted, b.Reshape(shift, shifted.shape, allowzero=1))


def _along_axis_type(x: Value, *, axis: int) -> TensorType:
    require_kind(x.dtype, FLOATS)
    axis_index(axis, x.rank)
    return TensorType(x.dtype, x.shape)


@operator("Softmax", rule=_along_axis_type)
def softmax(x: Array, *, axis: int = -1) -> Array:
    _along_axis_type(as_value(x), axis=axis)
    wide = widened(x)
    weights = np.exp(wide - wide.max(axis, keepdims=True, initial=-np.inf))
    weights /= weights.sum(axis, np.float64, keepdims=True).astype(wide.dtype)
    return weights.astype(x.dtype, copy=False)


@composite("LogSoftmax")
def log_softmax(b: Builder, x: Value, *, axis: int = -1) -> Value:
    _along_axis_type(x, axis=axis)
    wide = b.cast(x, dtypes.widened(x.dtype))
    shifted = b.Sub(wide, b.ReduceMax(wide, [axis]))
    # The peak's own term, 1, stays out of the sum, where it would round away the terms that decide its result.
    is_peak = b.Equal(shifted, 0)
    lesser = b.ReduceSum(b.Where(is_peak, 0, b.Exp(shifted)), [axis])
    ties = b.Sub(b.ReduceSum(b.cast(is_peak, wide.dtype), [axis]), 1)
    return b.cast(b.Sub(shifted, b.Log1p(b.Add(lesser, ties))), x.dtype)


@operator("LogCumSumExp", rule=_along_axis_type)
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    _along_axis_type(as_value(x), axis=axis)
    return np.logaddexp.accumulate(x.astype(np.float64), axis).astype(x.dtype)


def _cumulative_type(x: Value, axis: Value, **_: int) -> TensorType:
    require_kind(x.dtype, NUMBERS)
    axis_index(single(axis, "the axis"), x.rank)
    return TensorType(x.dtype, x.shape)


def _define_cumulative(name: str, combine: np.ufunc) -> None:
    @operator(name, rule=_cumulative_type)
    def cumulative(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        _cumulative_type(as_value(x), as_value(axis))
        direction = -1 if reverse else 1
        terms = np.moveaxis(widened(x), axis.item(), 0)[::direction]
        if exclusive:
            terms = np.roll(terms, 1, axis=0)
            terms[:1] = combine.identity
        totals = combine.accumulate(terms, dtype=_accumulator(x.dtype) if combine is np.add else terms.dtype)
        return np.moveaxis(totals[::direction], 0, axis.item()).astype(x.dtype, copy=False)


_define_cumulative("CumSum", np.add)
_define_cumulative("CumProd", np.multiply)
