"""Looking up categories, and converting between maps and tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import operator, require
from onnxjit.ops.caching import cached_by_identity
from onnxjit.ops.common import item

Column = Sequence[Any] | Array


def _keys(values: Column) -> list[Any]:
    """The elements as dict keys. NaN equals nothing, so None stands for it."""
    elements = values.ravel().tolist() if isinstance(values, np.ndarray) else values
    return [element if element == element else None for element in elements]


@cached_by_identity
def _positions_of(categories: Column) -> dict[Any, int]:
    return {key: position for position, key in enumerate(_keys(categories))}


def _find(x: Array, categories: Column) -> Array:
    """The last position of each element among the categories, or -1."""
    positions = _positions_of(categories)
    return np.array([positions.get(key, -1) for key in _keys(x)], np.intp).reshape(x.shape)


@cached_by_identity
def _with_default(values: Column, default: Any, dtype: DType) -> Array:
    """The values, and at position -1 the default."""
    return np.append(np.array(values, dtype), np.array(default, dtype))


def _translate(x: Array, keys: Column, values: Column, default: Any, dtype: DType) -> Array:
    require(len(keys) == len(values), f"there are {len(keys)} keys for {len(values)} values")
    return _with_default(values, default, dtype)[_find(x, keys).ravel()].reshape(x.shape)


def _the_given(
    name: str, floats: list[float] | None, integers: list[int] | None, strings: list[str] | None, tensor: Array | None
) -> tuple[Column, DType]:
    """The one form in which a LabelEncoder's keys or values are given, and its element type."""
    lists = ((floats, dtypes.FLOAT32), (integers, dtypes.INT64), (strings, dtypes.STRING))
    given: list[tuple[Column, DType]] = [(column, dtype) for column, dtype in lists if column]
    if tensor is not None:
        given.append((tensor, tensor.dtype))
    require(len(given) == 1, f"it needs exactly one of the {name}_* attributes")
    return given[0]


@operator("ai.onnx.ml.LabelEncoder")
def label_encoder(
    x: Array,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: list[float] | None = None,
    keys_int64s: list[int] | None = None,
    keys_strings: list[str] | None = None,
    keys_tensor: Array | None = None,
    values_floats: list[float] | None = None,
    values_int64s: list[int] | None = None,
    values_strings: list[str] | None = None,
    values_tensor: Array | None = None,
) -> Array:
    keys, key_type = _the_given("keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values, dtype = _the_given("values", values_floats, values_int64s, values_strings, values_tensor)
    require((key_type == dtypes.STRING) == (x.dtype == dtypes.STRING), f"keys of {key_type} cannot match {x.dtype}")
    default: Any = default_tensor
    if default_tensor is None:
        default = {"float": default_float, "string": default_string}.get(dtypes.element(dtype).kind, default_int64)
    else:
        item(default_tensor, "default")
    return _translate(x, keys, values, default, dtype)


@label_encoder.infer
def _label_encoder_type(x: Value, **attributes: Any) -> TensorType:
    return TensorType(label_encoder(np.empty(0, x.dtype), **attributes).dtype, x.shape)


@operator("ai.onnx.ml.CategoryMapper")
def category_mapper(
    x: Array,
    *,
    cats_int64s: list[int] | None = None,
    cats_strings: list[str] | None = None,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    if x.dtype == dtypes.STRING:
        return _translate(x, cats_strings or (), cats_int64s or (), default_int64, dtypes.INT64)
    return _translate(x, cats_int64s or (), cats_strings or (), default_string, dtypes.STRING)


@operator("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    x: Array, *, cats_int64s: list[int] | None = None, cats_strings: list[str] | None = None, zeros: int = 1
) -> Array:
    is_text = x.dtype == dtypes.STRING
    categories = cats_strings if is_text else cats_int64s
    if not categories:
        raise ValueError(f"it has no categories for {x.dtype} input")
    positions = _find(x if is_text else x.astype(np.int64), categories)
    if not zeros and (positions < 0).any():
        raise ValueError(f"{x[positions < 0].tolist()[0]!r} is not one of the categories")
    return (positions[..., None] == np.arange(len(categories))).astype(np.float32)


@one_hot_encoder.expand
def _one_hot_numbers(
    b: Builder, x: Value, *, cats_int64s: list[int] | None, cats_strings: list[str] | None, zeros: int
) -> Value | None:
    if not zeros or not cats_int64s or len(set(cats_int64s)) < len(cats_int64s):
        return None
    matches = b.Equal(b.Unsqueeze(b.cast(x, dtypes.INT64), [-1]), np.array(cats_int64s, np.int64))
    return b.cast(matches, dtypes.FLOAT32)


@operator("ai.onnx.ml.ZipMap")
def zip_map(
    x: Array, *, classlabels_int64s: list[int] | None = None, classlabels_strings: list[str] | None = None
) -> list[dict[Any, float]]:
    labels: Column = classlabels_strings or classlabels_int64s or []
    require(x.ndim in (1, 2) and x.shape[-1] == len(labels), f"expected rows of {len(labels)} scores")
    # onnxruntime's maps are ordered by key, and callers read `values()` in that order.
    order = sorted(range(len(labels)), key=lambda index: labels[index])
    keys = [labels[index] for index in order]
    return [dict(zip(keys, row, strict=True)) for row in np.atleast_2d(x)[:, order].tolist()]


def _map_value_type(mapping: dict[Any, Any]) -> DType:
    """That which the model declares, or else that of the values. Python's floats are taken for float32."""
    require(isinstance(mapping, dict), "the input must be a map")
    if isinstance(mapping, dtypes.Map):
        return mapping.dtype
    example = next(iter(mapping.values()), 0.0)
    if isinstance(example, str):
        return dtypes.STRING
    if isinstance(example, np.generic):
        return example.dtype
    return dtypes.INT64 if all(isinstance(value, int) for value in (example, *mapping.values())) else dtypes.FLOAT32


@operator("ai.onnx.ml.DictVectorizer")
def dict_vectorizer(
    mapping: dict[Any, Any], *, int64_vocabulary: list[int] | None = None, string_vocabulary: list[str] | None = None
) -> Array:
    dtype = _map_value_type(mapping)
    absent = "" if dtype == dtypes.STRING else 0
    vocabulary: Column = string_vocabulary or int64_vocabulary or []
    return np.array([[mapping.get(key, absent) for key in vocabulary]], dtype)


@operator("ai.onnx.ml.CastMap")
def cast_map(mapping: dict[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Array:
    results: dict[str, DType] = {"TO_FLOAT": dtypes.FLOAT32, "TO_INT64": dtypes.INT64, "TO_STRING": dtypes.STRING}
    require(cast_to in results, f"there is no cast_to {cast_to!r}")
    require(map_form in ("DENSE", "SPARSE"), f"there is no map_form {map_form!r}")
    is_text = _map_value_type(mapping) == dtypes.STRING
    keys = sorted(mapping)
    values = [mapping[key] for key in keys]
    if cast_to == "TO_STRING" and not is_text:
        values = [f"{value:f}" for value in values]
    dense = np.array(values, results[cast_to])
    if map_form == "DENSE":
        return dense[None]
    require(max_map > 0 and min(keys, default=0) >= 0, "max_map must be positive, and no key negative")
    result = np.full((1, max_map), "0.f" if cast_to == "TO_STRING" else 0, dense.dtype)
    places = np.array(keys, np.int64)
    result[0, places[places < max_map]] = dense[places < max_map]
    return result
