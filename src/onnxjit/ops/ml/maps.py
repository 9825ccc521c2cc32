"""Converting between maps and tensors."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.operator import prepared, require


@prepared("ai.onnx.ml.ZipMap")
class ZipMap:
    def __init__(
        self, *, classlabels_int64s: list[int] | None = None, classlabels_strings: list[str] | None = None
    ) -> None:
        labels: Sequence[Any] = classlabels_strings or classlabels_int64s or []
        # onnxruntime's maps are ordered by key, and callers read `values()` in that order.
        self._columns = sorted(enumerate(labels), key=lambda column: column[1])
        self._row_shape = (len(labels),)

    def run(self, x: Array) -> list[dict[Any, float]]:
        if x.shape[1:] != self._row_shape:
            require(x.shape == self._row_shape, f"expected rows of {len(self._columns)} scores")
            x = x[None]
        # For a few classes, this takes two thirds of the time of `dict(zip(...))`.
        maps = []
        for row in x.tolist():
            scores = {}
            for column, label in self._columns:
                scores[label] = row[column]
            maps.append(scores)
        return maps


def _map_value_type(mapping: dict[Any, Any]) -> DType:
    """That which the model declares, or else that of the values. Python's floats are taken for float32."""
    if isinstance(mapping, dtypes.Map):
        return mapping.dtype
    require(isinstance(mapping, dict), "the input must be a map")
    example = next(iter(mapping.values()), 0.0)
    if isinstance(example, str):
        return dtypes.STRING
    if isinstance(example, np.generic):
        return example.dtype
    return dtypes.INT64 if all(isinstance(value, int) for value in (example, *mapping.values())) else dtypes.FLOAT32


@prepared("ai.onnx.ml.DictVectorizer")
class DictVectorizer:
    def __init__(
        self, *, int64_vocabulary: list[int] | None = None, string_vocabulary: list[str] | None = None
    ) -> None:
        self._vocabulary: Sequence[Any] = string_vocabulary or int64_vocabulary or []
        self._columns = {key: column for column, key in enumerate(self._vocabulary)}

    def run(self, mapping: dict[Any, Any]) -> Array:
        dtype, columns, width = _map_value_type(mapping), self._columns, len(self._vocabulary)
        absent = "" if dtype.hasobject else 0
        # Walk whichever is much shorter. A key that the vocabulary repeats has several columns.
        if 2 * len(mapping) < len(columns) == width:
            row = np.zeros(width, dtype) if absent == 0 else np.full(width, absent, dtype)
            for key, value in mapping.items():
                if key in columns:
                    row[columns[key]] = value
            return row[None]
        return np.fromiter(map(mapping.get, self._vocabulary, itertools.repeat(absent)), dtype, width)[None]


@prepared("ai.onnx.ml.CastMap")
class CastMap:
    def __init__(self, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> None:
        results: dict[str, DType] = {"TO_FLOAT": dtypes.FLOAT32, "TO_INT64": dtypes.INT64, "TO_STRING": dtypes.STRING}
        require(cast_to in results, f"there is no cast_to {cast_to!r}")
        require(map_form in ("DENSE", "SPARSE"), f"there is no map_form {map_form!r}")
        require(map_form == "DENSE" or max_map > 0, "max_map must be positive")
        self._dtype, self._gives_text = results[cast_to], cast_to == "TO_STRING"
        self._width = max_map if map_form == "SPARSE" else None

    def run(self, mapping: dict[int, Any]) -> Array:
        dtype = _map_value_type(mapping)
        if self._gives_text and dtype != dtypes.STRING:
            mapping = {key: f"{value:f}" for key, value in mapping.items()}
        if self._width is None:
            return np.array([*map(mapping.__getitem__, sorted(mapping))], self._dtype)[None]
        require(min(mapping, default=0) >= 0, "no key may be negative")
        row = np.full(self._width, "0.f", self._dtype) if self._gives_text else np.zeros(self._width, self._dtype)
        for key, value in mapping.items():
            if key < self._width:
                row[key] = value
        return row[None]
