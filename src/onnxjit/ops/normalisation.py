"""Normalisations, all spelt as reductions and elementwise operators.

Variances take two passes, since the mean of squares less the squared mean cancels when the mean is large.
Statistics are computed in at least float32, whatever `stash_type` asks for.
"""

from collections.abc import Sequence
from typing import NamedTuple

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.common import axis_index, float_dtype, require_broadcast, require_shape
from onnxjit.ops.layers import along, reshape, widen


class Normalised(NamedTuple):
    """All in the widened type. What the caller does not use is removed as dead code."""

    y: Value
    mean: Value | None
    inverse_deviation: Value


def _mean(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return b.ReduceMean(x, list(axes), noop_with_empty_axes=1)


def _moments(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the input less the mean, and the variance."""
    mean = _mean(b, x, axes)
    centred = b.Sub(x, mean)
    return mean, centred, _mean(b, b.Mul(centred, centred), axes)


def _inverse_root(b: Builder, variance: Value, epsilon: float) -> Value:
    return b.Reciprocal(b.Sqrt(b.Add(variance, epsilon)))


def _affine(b: Builder, x: Value, scale: Value | None, bias: Value | None) -> Value:
    for name, combine, parameter in (("the scale", b.Mul, scale), ("the bias", b.Add, bias)):
        if parameter is not None:
            float_dtype(parameter)
            require_broadcast(name, parameter.shape, x.shape)
            x = combine(x, b.cast(parameter, x.dtype))
    return x


def _trailing_axes(x: Value, axis: int) -> range:
    float_dtype(x)
    return range(axis_index(axis, x.rank), x.rank)


def layer_norm(
    b: Builder, x: Value, scale: Value | None, bias: Value | None, epsilon: float, axis: int = -1
) -> Normalised:
    """Zero mean and unit variance over the axes from `axis` on, then scaled and shifted."""
    mean, centred, variance = _moments(b, widen(b, x), _trailing_axes(x, axis))
    inverse = _inverse_root(b, variance, epsilon)
    return Normalised(_affine(b, b.Mul(centred, inverse), scale, bias), mean, inverse)


def rms_norm(b: Builder, x: Value, scale: Value | None, epsilon: float, axis: int = -1) -> Normalised:
    """A unit mean square over the axes from `axis` on, then scaled."""
    x = widen(b, x)
    inverse = _inverse_root(b, _mean(b, b.Mul(x, x), _trailing_axes(x, axis)), epsilon)
    return Normalised(_affine(b, b.Mul(x, inverse), scale, None), None, inverse)


def lp_norm(b: Builder, x: Value, axes: list[int], p: int) -> Value:
    require(p > 0, "p must be positive")
    if p == 1:
        return b.ReduceSum(b.Abs(x), axes, noop_with_empty_axes=1)
    if p == 2:
        return b.Sqrt(b.ReduceSum(b.Mul(x, x), axes, noop_with_empty_axes=1))
    return b.Pow(b.ReduceSum(b.Pow(b.Abs(x), p), axes, noop_with_empty_axes=1), 1 / p)


@composite("LayerNormalization")
def layer_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> tuple[Value, ...]:
    y, *statistics = layer_norm(b, x, scale, bias, epsilon, axis)
    stashed = [b.cast(value, dtypes.from_code(stash_type)) for value in statistics[: outputs - 1] if value]
    return b.cast(y, x.dtype), *stashed


@composite("RMSNormalization")
def rms_normalization(
    b: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return b.cast(rms_norm(b, x, scale, epsilon, axis).y, scale.dtype)


@composite("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    b: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, outputs: int = 1
) -> tuple[Value, ...]:
    y, _, inverse = rms_norm(b, x, scale, epsilon, axis)
    stashed = [b.cast(inverse, dtypes.from_code(stash_type))] if outputs > 1 else []
    return b.cast(y, scale.dtype), *stashed


def _per_channel(b: Builder, name: str, parameter: Value, x: Value) -> Value:
    require_shape(name, parameter, x.shape[1:2])
    return along(b, parameter, 1, x.rank)


@composite("InstanceNormalization")
def instance_normalization(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    require(x.rank >= 3, "the input must have batch, channel and spatial axes")
    scale, bias = _per_channel(b, "the scale", scale, x), _per_channel(b, "the bias", bias, x)
    return b.cast(layer_norm(b, x, scale, bias, epsilon, axis=2).y, x.dtype)


@composite("GroupNormalization")
def group_normalization(
    b: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    require(x.rank >= 2, "the input must have batch and channel axes")
    batch, channels, *sizes = x.shape
    require(num_groups >= 1 and channels % num_groups == 0, f"the channels do not divide into {num_groups} groups")

    def by_group(name: str, parameter: Value) -> Value:
        # Before opset 21 the parameters had one element for each group.
        require(parameter.size in (channels, num_groups), f"{name} must have one per channel")
        return reshape(b, parameter, [num_groups, parameter.size // num_groups] + [1] * len(sizes))

    groups = reshape(b, x, [batch, num_groups, channels // num_groups, *sizes])
    y = layer_norm(b, groups, by_group("the scale", scale), by_group("the bias", bias), epsilon, axis=2).y
    return reshape(b, b.cast(y, x.dtype), x.shape)


@composite("BatchNormalization")
def batch_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Value | tuple[Value, ...]:
    require(x.rank >= 1, "the input must have a batch axis")
    working = dtypes.widened(float_dtype(x))
    # Before opset 9, `spatial=0` gave the parameters the spatial axes as well.
    features = x.shape[1 : 1 + max(scale.rank, 1)] or (1,)

    def aligned(parameter: Value) -> Value:
        float_dtype(parameter)
        require_shape("each parameter", parameter, features)
        return reshape(b, b.cast(parameter, working), [*features] + [1] * (x.rank - 1 - len(features)))

    if not training_mode:
        factor = b.Div(aligned(scale), b.Sqrt(b.Add(aligned(variance), epsilon)))
        shift = b.Sub(aligned(bias), b.Mul(aligned(mean), factor))
        return b.cast(b.Add(b.Mul(widen(b, x), factor), shift), x.dtype)

    def running(old: Value, new: Value) -> Value:
        blend = b.Add(b.Mul(aligned(old), momentum), b.Mul(new, 1 - momentum))
        return b.cast(reshape(b, blend, features), old.dtype)

    batch_mean, centred, batch_variance = _moments(b, widen(b, x), [0, *range(1 + len(features), x.rank)])
    y = _affine(b, b.Mul(centred, _inverse_root(b, batch_variance, epsilon)), aligned(scale), aligned(bias))
    return b.cast(y, x.dtype), running(mean, batch_mean), running(variance, batch_variance)


@composite("MeanVarianceNormalization")
def mean_variance_normalization(
    b: Builder, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    dtype = float_dtype(x)
    # The default axes are an image's. As in onnxruntime, an input of lower rank uses those that it has.
    reduced = sorted({axis_index(axis, x.rank) for axis in axes if axis < x.rank})
    _, centred, variance = _moments(b, widen(b, x), reduced or range(x.rank))
    return b.cast(b.Div(centred, b.Add(b.Sqrt(variance), epsilon)), dtype)


@composite("LpNormalization")
def lp_normalization(b: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    dtype, axes = float_dtype(x), [axis_index(axis, x.rank)]
    x = widen(b, x)
    # Dividing by the largest magnitude first keeps the powers from overflowing or vanishing.
    largest = b.ReduceMax(b.Abs(x), axes)
    is_zero = b.Equal(largest, 0)
    scaled = b.Div(x, b.Where(b.Or(is_zero, b.IsInf(largest)), 1, largest))
    return b.cast(b.Div(scaled, b.Where(is_zero, 1, lp_norm(b, scaled, axes, p))), dtype)


@composite("LRN")
def lrn(b: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    dtype = float_dtype(x)
    require(x.rank >= 2, "the input must have batch and channel axes")
    require(size >= 1, "size must be at least 1")
    x = widen(b, x)
    # With the channels as a spatial axis, the mean over neighbouring channels is a pool.
    squares = reshape(b, b.Mul(x, x), [x.shape[0], 1, *x.shape[1:]])
    others = x.rank - 2
    pads = [(size - 1) // 2, *[0] * others, size // 2, *[0] * others]
    means = b.AveragePool(squares, kernel_shape=[size, *[1] * others], pads=pads, count_include_pad=1)
    return b.cast(b.Div(x, b.Pow(b.Add(b.Mul(reshape(b, means, x.shape), alpha), bias), beta)), dtype)
