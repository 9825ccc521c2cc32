"""Pooling over windows and over whole images."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, concrete
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import Tensor, float_dtype, require_shape, widened
from onnxjit.ops.convolution import transposed_window
from onnxjit.ops.layers import widen
from onnxjit.ops.matmul import numeric_dtype
from onnxjit.ops.normalisation import lp_norm
from onnxjit.ops.window import Window, slide


def pool_window(x_shape: Sequence[Dim], *, kernel_shape: list[int], **attributes: Any) -> Window:
    return slide(x_shape[2:], kernel_shape, is_pool=True, **attributes)


def _pooled_shape(x: Tensor, **attributes: Any) -> tuple[Dim, ...]:
    return (*x.shape[:2], *pool_window(x.shape, **attributes).output)


def _reduce(combine: np.ufunc, x: Array, window: Window, neutral: Any) -> Array:
    dtype = dtypes.FLOAT64 if combine is np.add else x.dtype  # a window may be as large as an image
    y = np.full((*x.shape[:2], *map(concrete, window.output)), neutral, dtype)
    for _, patch in window.gather(x, neutral):
        combine(y, patch, out=y)
    return y.astype(x.dtype, copy=False)


@operator("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: int = 0,
    strides: list[int] | None = None,
    outputs: int = 1,
) -> Array | tuple[Array, Array]:
    window = pool_window(
        x.shape,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    lowest = -np.inf if dtypes.is_float(numeric_dtype(x)) else dtypes.integer_range(x.dtype)[0]
    wide = widened(x)
    maxima = _reduce(np.maximum, wide, window, lowest)
    y = maxima.astype(x.dtype, copy=False)
    if outputs < 2:
        return y
    indices = np.full(y.shape, -1, np.int64)
    taps = zip(window.gather(wide, lowest), window.gather(_numbered(x.shape, storage_order), -1), strict=True)
    for (_, patch), (_, numbers) in taps:
        np.copyto(indices, numbers, where=(indices < 0) & ((patch == maxima) | np.isnan(patch)))
    return y, indices


def _numbered(shape: tuple[int, ...], storage_order: int) -> Array:
    """Each element's flat index. Column-major order applies to the spatial axes alone."""
    perm = [0, 1, *range(2, len(shape))[:: -1 if storage_order else 1]]
    return np.arange(math.prod(shape)).reshape([shape[axis] for axis in perm]).transpose(perm)


@max_pool.infer
def _max_pool_types(x: Value, **attributes: Any) -> tuple[TensorType, TensorType]:
    shape = _pooled_shape(x, **attributes)
    return TensorType(numeric_dtype(x), shape), TensorType(dtypes.INT64, shape)


@operator("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    dtype = float_dtype(x)
    window = pool_window(
        x.shape,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    sums = _reduce(np.add, widened(x), window, 0)
    counts = [_counted_taps(window, axis, size, count_include_pad) for axis, size in enumerate(x.shape[2:])]
    divisors = np.maximum(functools.reduce(np.multiply.outer, counts), 1)
    return (sums / divisors.astype(sums.dtype)).astype(dtype, copy=False)


def counted_range(window: Window, axis: int, size: Dim, count_include_pad: int) -> tuple[Dim, Dim]:
    """From where to where, in the input's coordinates, a tap counts towards an average's divisor.

    The specification leaves open whether a tap counts as padding if `ceil_mode` lets it overhang the pads.
    PyTorch and onnxruntime say no, and exported models rely on that. ONNX's reference says yes, and is
    followed for dilated windows, which PyTorch does not have and ONNX's own tests cover.
    """
    if not count_include_pad:
        return 0, size
    overhang = window.extents[axis] if max(window.dilations) > 1 else 0
    return -window.pads_begin[axis], size + window.pads_end[axis] + overhang


def _counted_taps(window: Window, axis: int, size: int, count_include_pad: int) -> Array:
    """How many taps count at each output position."""
    low, high = map(concrete, counted_range(window, axis, size, count_include_pad))
    starts = np.arange(concrete(window.output[axis])) * window.strides[axis] - concrete(window.pads_begin[axis])
    touched = starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]
    return ((touched >= low) & (touched < high)).sum(axis=1)


@operator("LpPool")
def lp_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    p: int = 2,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    dtype = float_dtype(x)
    require(p > 0, "p must be positive")
    window = pool_window(
        x.shape,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    return (_reduce(np.add, np.abs(widened(x)) ** p, window, 0) ** (1 / p)).astype(dtype, copy=False)


@average_pool.infer
@lp_pool.infer
def _float_pool_type(x: Value, *, p: int = 1, **attributes: Any) -> TensorType:
    require(p > 0, "p must be positive")
    return TensorType(float_dtype(x), _pooled_shape(x, **attributes))


def _spatial_axes(x: Value) -> list[int]:
    require(x.rank >= 2, "the input must have batch and channel axes")
    return list(range(2, x.rank))


@composite("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value) -> Value:
    return b.cast(b.ReduceMean(widen(b, x), _spatial_axes(x), noop_with_empty_axes=1), float_dtype(x))


@composite("GlobalMaxPool")
def global_max_pool(b: Builder, x: Value) -> Value:
    return b.ReduceMax(x, _spatial_axes(x), noop_with_empty_axes=1)


@composite("GlobalLpPool")
def global_lp_pool(b: Builder, x: Value, *, p: int = 2) -> Value:
    return b.cast(lp_norm(b, widen(b, x), _spatial_axes(x), p), float_dtype(x))


@operator("MaxUnpool")
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    stated = None if output_shape is None else Value.of(output_shape)
    dtype, shape = _max_unpool_type(x, indices, stated, kernel_shape=kernel_shape, pads=pads, strides=strides)
    y = np.zeros([concrete(size) for size in shape], dtype)
    require(np.all((indices >= 0) & (indices < y.size)), f"an index is outside [0, {y.size})")
    y.put(indices, x)
    return y


@max_unpool.infer
def _max_unpool_type(
    x: Tensor, indices: Tensor, output_shape: Value | None = None, *, kernel_shape: list[int], **attributes: Any
) -> TensorType:
    require(indices.dtype == dtypes.INT64, "the indices must be int64")
    require_shape("the indices", indices, x.shape)
    require(len(x.shape) == len(kernel_shape) + 2, "kernel_shape must have a size for each spatial axis")
    window = transposed_window(x.shape, (x.shape[1], 1, *kernel_shape), **attributes)
    require_shape("output_shape", output_shape, [len(x.shape)])
    shape = (*x.shape[:2], *window.output) if output_shape is None else tuple(output_shape.ints())
    return TensorType(float_dtype(x), shape)
