"""Preparing numeric features, which lie along the last axis."""

import math
from collections.abc import Sequence

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import product
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require


def _per_feature(values: Sequence[float], x: Value, name: str) -> Array:
    """One value for all features, or one for each."""
    if len(values) == 1:
        return np.array(values[0], x.dtype)
    require(x.rank > 0 and x.shape[-1] == len(values), f"the {len(values)} {name} do not match the features")
    return np.array(values, x.dtype)


def _as_floats(b: Builder, x: Value) -> Value:
    return x if x.dtype == dtypes.FLOAT64 else b.cast(x, dtypes.FLOAT32)


@composite("ai.onnx.ml.Scaler")
def scaler(b: Builder, x: Value, *, offset: list[float] | None = None, scale: list[float] | None = None) -> Value:
    x = _as_floats(b, x)
    centred = b.Sub(x, _per_feature(offset or [0], x, "offsets"))
    return b.cast(b.Mul(centred, _per_feature(scale or [1], x, "scales")), dtypes.FLOAT32)


@composite("ai.onnx.ml.Normalizer")
def normalizer(b: Builder, x: Value, *, norm: str = "MAX") -> Value:
    require(norm in ("MAX", "L1", "L2"), f"there is no norm {norm!r}")
    x = _as_floats(b, x)
    if norm == "MAX":
        divisor = b.ReduceMax(x, [-1])
    elif norm == "L1":
        divisor = b.ReduceSum(b.Abs(x), [-1])
    else:
        divisor = b.Sqrt(b.ReduceSum(b.Mul(x, x), [-1]))
    return b.cast(b.Div(x, b.Where(b.Equal(divisor, 0), 1, divisor)), dtypes.FLOAT32)


@composite("ai.onnx.ml.Binarizer")
def binarizer(b: Builder, x: Value, *, threshold: float = 0.0) -> Value:
    comparable = x if dtypes.is_float(x.dtype) else b.cast(x, dtypes.FLOAT64)
    return b.cast(b.Greater(comparable, threshold), x.dtype)


@composite("ai.onnx.ml.Imputer")
def imputer(
    b: Builder,
    x: Value,
    *,
    imputed_value_floats: list[float] | None = None,
    imputed_value_int64s: list[int] | None = None,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    is_float = dtypes.is_float(x.dtype)
    imputed = imputed_value_floats if is_float else imputed_value_int64s
    replaced = replaced_value_float if is_float else replaced_value_int64
    if not imputed:
        raise ValueError(f"it has no imputed values for {x.dtype} input")
    is_missing = b.IsNaN(x) if math.isnan(replaced) else b.Equal(x, replaced)
    return b.Where(is_missing, _per_feature(imputed, x, "imputed values"), x)


@composite("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(b: Builder, x: Value, indices: Value) -> Value:
    require(x.rank > 0, "the input must not be a scalar")
    rows = b.Unsqueeze(x, [0]) if x.rank == 1 else x
    return b.Gather(rows, b.Reshape(indices, [indices.size], allowzero=1), axis=-1)


@composite("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(b: Builder, *inputs: Value, inputdimensions: list[int] | None = None) -> Value:
    """Each input is cut, or padded with zeros, to its stated width."""
    require(not inputdimensions or len(inputdimensions) == len(inputs), "it needs one dimension for each input")
    parts = []
    for index, x in enumerate(inputs):
        rows, width = (x.shape[0], product(x.shape[1:])) if x.rank > 1 else (1, x.size)
        part = b.Reshape(b.cast(x, dtypes.FLOAT32), [rows, width], allowzero=1)
        parts.append(b.Pad(part, [0, 0, 0, inputdimensions[index] - width]) if inputdimensions else part)
    return b.Concat(*parts, axis=1)
