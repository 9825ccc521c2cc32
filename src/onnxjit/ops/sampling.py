"""Random operators.

They draw from one generator for the whole process, which `set_seed` restarts.
A node with a `seed` attribute draws from a stream of its own instead, which each session starts afresh.
A node draws only keys from those. Each element is then a function of a key and its position, which kernels compute.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Shape
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.graph.streams import Stream
from onnxjit.graph.threefry import threefry
from onnxjit.ops.common import item
from onnxjit.ops.layers import widen


@functools.cache
def _shared_generator() -> np.random.Generator:
    # Made on first use, since most models never need `numpy.random` imported.
    return np.random.default_rng()


def set_seed(seed: int) -> None:
    """Make the values of random operators repeatable from here on."""
    _shared_generator().bit_generator.state = np.random.default_rng(seed % 2**64).bit_generator.state


def _modern(seed: float) -> np.random.Generator:
    return np.random.default_rng(int(np.float64(seed).view(np.uint64)))


def _legacy(seed: float) -> np.random.RandomState:
    """It gives the masks of ONNX's own examples of Dropout."""
    return np.random.RandomState(int(seed) % 2**32)


def _generator(seed: Stream | float | None, start: Callable[[float], Any] = _modern) -> Any:
    if seed is None:
        return _shared_generator()
    return seed.generator(start) if isinstance(seed, Stream) else start(seed)


@operator(
    "onnxjit.RandomKeys",
    pure=False,
    rule=lambda **_: TensorType(dtypes.INT64, (2,)),
    reason="Python's generator draws the key of its random numbers",
)
def random_keys(*, seed: float | None = None) -> Array:
    keys: Array = _generator(seed).bit_generator.random_raw(2).view(np.int64)
    return keys


def _fractions_type(keys: Value, shape: Value, *, part: int, wide: int) -> TensorType:
    return TensorType(dtypes.FLOAT64 if wide else dtypes.FLOAT32, tuple(shape.ints()))


@operator("onnxjit.RandomFractions", rule=_fractions_type)
def random_fractions(keys: Array, shape: Array, *, part: int = 0, wide: int = 0) -> Array:
    """From 0 to under 1, by one of the keys."""
    counters = np.arange(math.prod(shape.tolist()), dtype=np.uint64)
    words = (*counters.view(np.uint32).reshape(-1, 2).T, *keys.view(np.uint32).reshape(2, 2, 1)[part])
    low, high = threefry(*words)
    if wide:
        return ((high.astype(np.uint64) << 32 | low) >> 11).reshape(shape) * 2.0**-53
    return (low >> 8).astype(np.float32).reshape(shape) * np.float32(2.0**-24)


def _fractions(b: Builder, shape: Shape, seed: float | None, dtype: DType, count: int = 1) -> list[Value]:
    require(all(size >= 0 for size in shape), "a size must not be negative")
    keys, wide = b.call("onnxjit.RandomKeys", seed=seed), int(dtype == dtypes.FLOAT64)
    return [b.call("onnxjit.RandomFractions", keys, shape, part=part, wide=wide) for part in range(count)]


def _float_type(code: int | None, like: Value | None = None) -> DType:
    dtype = like.dtype if like and code is None else dtypes.from_code(code or 0)
    require(dtypes.is_float(dtype), f"the result must hold floats, not {dtype}")
    return dtype


def _rounded(b: Builder, x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else b.Cast(x, to=dtypes.element(dtype).code)


def _normal(b: Builder, shape: Shape, dtype: DType, mean: float, scale: float, seed: float | None) -> Value:
    """By the method of Box and Muller."""
    first, second = _fractions(b, shape, seed, dtype, 2)
    radius = b.Sqrt(b.Mul(b.Log(b.Sub(1, first)), -2))
    return _rounded(b, b.Add(b.Mul(b.Mul(radius, b.Cos(b.Mul(second, 2 * math.pi))), scale), mean), dtype)


def _uniform(b: Builder, shape: Shape, dtype: DType, low: float, high: float, seed: float | None) -> Value:
    (fractions,) = _fractions(b, shape, seed, dtype)
    values = b.Add(b.Mul(b.Sub(1, fractions), low), b.Mul(fractions, high))
    # Rounding can reach the upper end, which the range excludes.
    first, end = np.array(low, dtype), np.array(high, dtype)
    least, greatest = sorted([float(first), float(np.nextafter(end, first))])
    return _rounded(b, b.Min(b.Max(values, least), greatest), dtype)


@composite("RandomNormal", pure=False)
def random_normal(
    b: Builder, *, shape: list[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _normal(b, tuple(shape), _float_type(dtype), mean, scale, seed)


@composite("RandomNormalLike", pure=False)
def random_normal_like(
    b: Builder, x: Value, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _normal(b, x.shape, _float_type(dtype, x), mean, scale, seed)


@composite("RandomUniform", pure=False)
def random_uniform(
    b: Builder, *, shape: list[int], dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return _uniform(b, tuple(shape), _float_type(dtype), low, high, seed)


@composite("RandomUniformLike", pure=False)
def random_uniform_like(
    b: Builder, x: Value, *, dtype: int | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return _uniform(b, x.shape, _float_type(dtype, x), low, high, seed)


@composite("Bernoulli", pure=False)
def bernoulli(b: Builder, probabilities: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    (fractions,) = _fractions(b, probabilities.shape, seed, dtypes.FLOAT64)
    hits = b.Less(fractions, b.cast(probabilities, dtypes.FLOAT64))
    return b.cast(hits, probabilities.dtype if dtype is None else dtypes.from_code(dtype))


@composite("Multinomial", pure=False)
def multinomial(b: Builder, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    require(logits.rank == 2 and logits.shape[1] > 0, "the input must be [batch, classes], with some classes")
    require(sample_size >= 0, "sample_size must not be negative")
    result = dtypes.from_code(dtype)
    require(result in (dtypes.INT32, dtypes.INT64), f"the result must be int32 or int64, not {result}")
    (fractions,) = _fractions(b, (logits.shape[0], sample_size), seed, dtypes.FLOAT64)
    return b.cast(b.call("onnxjit.ChooseClasses", logits, fractions), result)


@operator("onnxjit.ChooseClasses", rule=lambda _, fractions: TensorType(dtypes.INT64, fractions.shape))
def choose_classes(logits: Array, fractions: Array) -> Array:
    """For each fraction, the class within which that much of its row's probability is reached."""
    wide = logits.astype(np.float64)
    cumulative = np.exp(wide - wide.max(1, keepdims=True)).cumsum(1)
    require(not np.isnan(cumulative).any(), "the greatest logit of each row must be finite")
    marks = fractions * cumulative[:, -1:]
    classes = [np.searchsorted(sums, row, "right") for sums, row in zip(cumulative, marks, strict=True)]
    return np.array(classes, np.int64).reshape(marks.shape)


@operator("Dropout", pure=False)
def dropout(
    x: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None = None,
    outputs: int = 1,
) -> tuple[Array, Array]:
    if training_mode is None or not item(training_mode, "training mode"):
        return x, np.ones(x.shape, bool)
    share = _share(ratio)
    if seed is None:
        kept = random_fractions(random_keys(), np.array(x.shape, np.int64)) >= share
    else:
        kept = _generator(seed, _legacy).random(x.shape) >= share
    return (x.astype(dtypes.widened(x.dtype)) * kept / (1 - share)).astype(x.dtype), kept


def _share(ratio: Array | None) -> float:
    share = 0.5 if ratio is None else float(item(ratio, "ratio"))
    require(0 <= share < 1, f"the ratio must be at least 0 and under 1, not {share}")
    return share


@dropout.infer
def _dropout_types(x: Value, *_: Value | None, seed: int | None, outputs: int) -> tuple[TensorType, TensorType]:
    return TensorType(x.dtype, x.shape), TensorType(dtypes.BOOL, x.shape)


@dropout.expand
def _dropout_in_a_known_mode(
    b: Builder,
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None,
    outputs: int,
) -> Value | tuple[Value, Value] | None:
    if training_mode is None or (
        training_mode.contents is not None and not item(training_mode.array(), "training mode")
    ):
        return x if outputs == 1 else (x, b.Expand(np.True_, x.shape))
    # A seed must give the masks of ONNX's own examples, which are NumPy's.
    if seed is not None or training_mode.contents is None or (ratio and ratio.contents is None):
        return None
    share = _share(None if ratio is None else ratio.array())
    kept = b.GreaterOrEqual(*_fractions(b, x.shape, None, dtypes.FLOAT32), share)
    wide = widen(b, x)
    return b.cast(b.Div(b.Mul(wide, b.cast(kept, wide.dtype)), 1 - share), x.dtype), kept
