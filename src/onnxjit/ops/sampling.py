"""Random operators.

They draw from one generator for the whole process, which `set_seed` restarts.
A node with a `seed` attribute draws from a stream of its own instead, which each session starts afresh.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import fix
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import operator, require
from onnxjit.graph.streams import Stream
from onnxjit.ops.common import item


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


def _floats(result: TensorType) -> TensorType:
    require(dtypes.is_float(result.dtype), f"the result must hold floats, not {result.dtype}")
    return result


def _stated_type(*, shape: list[int], dtype: int, **_: Any) -> TensorType:
    return _floats(TensorType(dtypes.from_code(dtype), tuple(shape)))


def _type_like(x: Array | Value, *, dtype: int | None, **_: Any) -> TensorType:
    return TensorType(x.dtype if dtype is None else dtypes.from_code(dtype), x.shape)


def _float_type_like(x: Array | Value, *, dtype: int | None, **_: Any) -> TensorType:
    return _floats(_type_like(x, dtype=dtype))


def _normal(result: TensorType, mean: float, scale: float, seed: float | None) -> Array:
    values = _generator(seed).standard_normal(tuple(map(fix, result.shape)), dtypes.widened(result.dtype))
    return np.asarray(values * scale + mean, result.dtype)


def _uniform(result: TensorType, low: float, high: float, seed: float | None) -> Array:
    fractions = _generator(seed).random(tuple(map(fix, result.shape)))
    values = np.asarray(low + fractions * (high - low)).astype(result.dtype)
    # Rounding can reach the upper end, which the range excludes.
    first, end = np.array(low, result.dtype), np.array(high, result.dtype)
    return np.where(values == end, np.nextafter(end, first), values)


@operator("RandomNormal", pure=False, rule=_stated_type)
def random_normal(
    *, shape: list[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Array:
    return _normal(_stated_type(shape=shape, dtype=dtype), mean, scale, seed)


@operator("RandomNormalLike", pure=False, rule=_float_type_like)
def random_normal_like(
    x: Array, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Array:
    return _normal(_float_type_like(x, dtype=dtype), mean, scale, seed)


@operator("RandomUniform", pure=False, rule=_stated_type)
def random_uniform(
    *, shape: list[int], dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Array:
    return _uniform(_stated_type(shape=shape, dtype=dtype), low, high, seed)


@operator("RandomUniformLike", pure=False, rule=_float_type_like)
def random_uniform_like(
    x: Array, *, dtype: int | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Array:
    return _uniform(_float_type_like(x, dtype=dtype), low, high, seed)


@operator("Bernoulli", pure=False, rule=_type_like)
def bernoulli(probabilities: Array, *, dtype: int | None = None, seed: float | None = None) -> Array:
    hits = _generator(seed).random(probabilities.shape) < probabilities.astype(np.float64)
    return hits.astype(_type_like(probabilities, dtype=dtype).dtype)


def _multinomial_type(logits: Array | Value, *, dtype: int, sample_size: int, **_: Any) -> TensorType:
    require(len(logits.shape) == 2 and logits.shape[1] > 0, "the input must be [batch, classes], with some classes")
    require(sample_size >= 0, "sample_size must not be negative")
    result = dtypes.from_code(dtype)
    require(result in (dtypes.INT32, dtypes.INT64), f"the result must be int32 or int64, not {result}")
    return TensorType(result, (logits.shape[0], sample_size))


@operator("Multinomial", pure=False, rule=_multinomial_type)
def multinomial(logits: Array, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Array:
    result = _multinomial_type(logits, dtype=dtype, sample_size=sample_size)
    wide = logits.astype(np.float64)
    cumulative = np.exp(wide - wide.max(1, keepdims=True)).cumsum(1)
    require(not np.isnan(cumulative).any(), "the greatest logit of each row must be finite")
    draws = _generator(seed).random((len(logits), sample_size)) * cumulative[:, -1:]
    classes = [np.searchsorted(sums, row, "right") for sums, row in zip(cumulative, draws, strict=True)]
    return np.array(classes, result.dtype).reshape(draws.shape)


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
    share = 0.5 if ratio is None else float(item(ratio, "ratio"))
    require(0 <= share < 1, f"the ratio must be at least 0 and under 1, not {share}")
    kept = _generator(seed, _legacy).random(x.shape) >= share
    return (x.astype(dtypes.widened(x.dtype)) * kept / (1 - share)).astype(x.dtype), kept


@dropout.infer
def _dropout_types(x: Value, *_: Value | None, seed: int | None, outputs: int) -> tuple[TensorType, TensorType]:
    return TensorType(x.dtype, x.shape), TensorType(dtypes.BOOL, x.shape)


@dropout.expand
def _dropout_outside_training(
    b: Builder,
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None,
    outputs: int,
) -> Value | tuple[Value, Value] | None:
    if training_mode is not None and (training_mode.contents is None or item(training_mode.array(), "training mode")):
        return None
    return x if outputs == 1 else (x, b.Expand(np.True_, x.shape))
