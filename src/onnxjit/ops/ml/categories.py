"""Looking up categories. Numbers are looked up natively, and `passes/strings.py` turns most strings into numbers."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dtypes import INT64, STRING, Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import OPERATORS, operator, prepared, require
from onnxjit.ops.common import item

# Integer keys index a table directly if it is at most this long, or at least a quarter full.
_SHORT_TABLE = 4096


class Translation(NamedTuple):
    keys: Array
    values: Array  # as many, and then the default


def _translation(keys: Array, values: Array, default: Any) -> Translation:
    require(keys.size == values.size, f"there are {keys.size} keys for {values.size} values")
    return Translation(keys.ravel(), np.append(values, np.array(default, values.dtype)))


def _dict_keys(x: Array) -> list[Any]:
    """NaN equals nothing, so None stands for it."""
    elements = x.ravel().tolist()
    return [element if element == element else None for element in elements] if dtypes.is_float(x.dtype) else elements


class _Index:
    def __init__(self, keys: Array) -> None:
        self._dtype, self._positions = keys.dtype, dict(zip(_dict_keys(keys), itertools.count()))

    def find(self, x: Array) -> Array:
        """The last position of each element among the keys, or -1, as a vector."""
        if (self._dtype == STRING) != (x.dtype == STRING):
            raise ValueError(f"keys of {self._dtype} cannot match {x.dtype}")
        return np.fromiter(map(self._positions.get, _dict_keys(x), itertools.repeat(-1)), np.intp, x.size)


def _the_given(
    name: str, floats: list[float] | None, integers: list[int] | None, strings: list[str] | None, tensor: Array | None
) -> Array:
    """The one form in which a LabelEncoder's keys or values are given."""
    lists = ((floats, dtypes.FLOAT32), (integers, INT64), (strings, STRING))
    stated = [np.array(column, dtype) for column, dtype in lists if column]
    if tensor is not None:
        stated.append(tensor)
    require(len(stated) == 1, f"it needs exactly one of the {name}_* attributes")
    return stated[0]


@prepared("ai.onnx.ml.LabelEncoder")
class LabelEncoder:
    def __init__(
        self,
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
    ) -> None:
        keys = _the_given("keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
        values = _the_given("values", values_floats, values_int64s, values_strings, values_tensor)
        defaults = {"float": default_float, "string": default_string}
        default: Any = defaults.get(dtypes.element(values.dtype).kind, default_int64)
        if default_tensor is not None:
            default = item(default_tensor, "default")
        self.translation = _translation(keys, values, default)

    @functools.cached_property
    def _index(self) -> _Index:
        return _Index(self.translation.keys)

    def run(self, x: Array) -> Array:
        return self.translation.values[self._index.find(x)].reshape(x.shape)


@OPERATORS["ai.onnx.ml.LabelEncoder"].expand
def _encode_numbers(b: Builder, x: Value, **attributes: Any) -> Value | None:
    keys, values = LabelEncoder(**attributes).translation
    are_floats = all(dtype in (dtypes.FLOAT32, dtypes.FLOAT64) for dtype in (x.dtype, keys.dtype))
    are_integers = x.dtype.kind == keys.dtype.kind == "i"
    if values.dtype == STRING or not keys.size or not (are_floats or are_integers):
        return None
    # Sorted, with NaN at the end. Of equal keys, the last counts.
    dtype = np.result_type(x.dtype, keys.dtype) if are_floats else INT64
    keys, firsts = np.unique(keys[::-1].astype(dtype), return_index=True)
    x, values, default = b.cast(x, dtype), values[-2::-1][firsts], values[-1:]
    if are_integers and int(keys[-1]) - int(keys[0]) < max(_SHORT_TABLE, 4 * len(keys)):
        table = default.repeat(keys[-1] - keys[0] + 2)
        table[keys - keys[0]] = values
        is_inside = b.And(b.GreaterOrEqual(x, keys[0]), b.LessOrEqual(x, keys[-1]))
        return b.Gather(table, b.Where(is_inside, b.Sub(x, keys[0]), len(table) - 1))
    return b.Gather(np.append(values, default), b.call(search.name, x, keys))


@operator("onnxjit.Search")
def search(x: Array, keys: Array) -> Array:
    """The position of each element among some distinct, sorted keys, or their count. NaN matches a last key of NaN."""
    positions = np.searchsorted(keys, x).clip(max=len(keys) - 1)
    found = keys[positions]
    return np.where((found == x) | ((found != found) & (x != x)), positions, len(keys)).astype(np.int64)


@search.infer
def _search_type(x: Value, keys: Value) -> TensorType:
    require(x.dtype == keys.dtype and keys.rank == 1 and keys.size > 0, "it needs a vector of keys of the input's type")
    return TensorType(INT64, x.shape)


@prepared("ai.onnx.ml.CategoryMapper")
class CategoryMapper:
    def __init__(
        self,
        *,
        cats_int64s: list[int] | None = None,
        cats_strings: list[str] | None = None,
        default_int64: int = -1,
        default_string: str = "_Unused",
    ) -> None:
        integers, strings = np.array(cats_int64s or (), INT64), np.array(cats_strings or (), STRING)
        self.from_strings = _translation(strings, integers, default_int64)
        self._to_strings = _translation(integers, strings, default_string)
        self._strings, self._integers = _Index(strings), _Index(integers)

    def run(self, x: Array) -> Array:
        if x.dtype == STRING:
            return self.from_strings.values[self._strings.find(x)].reshape(x.shape)
        return self._to_strings.values[self._integers.find(x)].reshape(x.shape)


@prepared("ai.onnx.ml.OneHotEncoder")
class OneHotEncoder:
    def __init__(
        self, *, cats_int64s: list[int] | None = None, cats_strings: list[str] | None = None, zeros: int = 1
    ) -> None:
        self._allows_others = zeros
        # For strings and for numbers.
        self._columns = {
            dtype == STRING: (_Index(np.array(categories, dtype)), np.arange(len(categories)))
            for categories, dtype in ((cats_strings, STRING), (cats_int64s, INT64))
            if categories
        }

    def run(self, x: Array) -> Array:
        is_text = x.dtype == STRING
        require(is_text in self._columns, f"it has no categories for {x.dtype} input")
        index, columns = self._columns[is_text]
        with np.errstate(invalid="ignore"):
            positions = index.find(x if is_text else x.astype(np.int64)).reshape(x.shape)
        if not self._allows_others and (positions < 0).any():
            raise ValueError(f"{x[positions < 0].tolist()[0]!r} is not one of the categories")
        return (positions[..., None] == columns).astype(np.float32)


@OPERATORS["ai.onnx.ml.OneHotEncoder"].expand
def _one_hot_numbers(
    b: Builder, x: Value, *, cats_int64s: list[int] | None, cats_strings: list[str] | None, zeros: int
) -> Value:
    require(cats_int64s, f"it has no categories for {x.dtype} input")
    keys = np.array(cats_int64s, INT64)
    columns = np.arange(len(keys), dtype=np.int32)
    numbers = b.cast(x, INT64)
    if dtypes.is_float(x.dtype):  # a cast makes NaN 0, which may be a category
        numbers = b.Where(b.IsNaN(x), np.int64(np.iinfo(np.int64).min), numbers)
    positions = b.call("ai.onnx.ml.LabelEncoder", numbers, keys_tensor=keys, values_tensor=columns)
    if not zeros:
        positions = b.call(known_category.name, positions)
    return b.cast(b.Equal(b.Unsqueeze(positions, [-1]), columns), dtypes.FLOAT32)


UNKNOWN_CATEGORY = "an element is not one of the categories"


@operator("onnxjit.KnownCategory")
def known_category(positions: Array) -> Array:
    """The positions, of which none may be negative."""
    require((positions >= 0).all(), UNKNOWN_CATEGORY)
    return positions


@known_category.infer
def _known_category_type(positions: Value) -> TensorType:
    return TensorType(positions.dtype, positions.shape)
