"""From whatever callers feed to the values that the engine takes. The engine checks tensors' types and shapes."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy import ndarray

from onnxjit.api.misuse import Misuse
from onnxjit.api.values import OrtValue, Sparse
from onnxjit.errors import InvalidArgument
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.model.manifest import Manifest, Port
from onnxjit.providers.interface import DeviceArray

_NUMPY_NAMES = {element.onnx_name: element.numpy_name for element in dtypes.ELEMENTS}
_NO_OVERRIDES: Mapping[str, Any] = {}
_STRING = dtypes.STRING
_FEATURE_MAPS: dict[str, DType] = {
    "map(string,tensor(float))": dtypes.FLOAT32,
    "map(string,tensor(double))": dtypes.FLOAT64,
}
# Each tests the types of some objects.
_are_strings, _are_numbers = frozenset([str]).issuperset, frozenset([int, float]).issuperset


class FeedReader:
    def __init__(self, manifest: Manifest, *, takes_device_arrays: bool = False) -> None:
        self._takes_device_arrays = takes_device_arrays
        self.ports = {port.name: port for port in (*manifest.inputs, *manifest.overridable)}
        self._inputs = manifest.inputs
        self._overridable = manifest.overridable
        self._usual = [(port.name, _tensor_dtype(port)) for port in manifest.inputs]
        self._feature_types = {port.name: _FEATURE_MAPS.get(port.type) for port in manifest.inputs}

    def read(self, feed: Mapping[str, Any]) -> tuple[list[Any], Mapping[str, Any]]:
        """The inputs in the model's order, and the overridden initializers."""
        # The usual feed, an array of the right type for each input, is on the path of every run.
        inputs = []
        for name, dtype in self._usual:
            value = feed.get(name)
            if type(value) is not ndarray or value.dtype is not dtype:
                if type(value) is not dict:
                    return self._convert_all(feed)
                value = self._read_map(name, value)
            elif dtype is _STRING and not _are_strings(map(type, value.flat)):
                return self._convert_all(feed)
            inputs.append(value)
        if len(feed) != len(inputs):
            return self._convert_all(feed)
        return inputs, _NO_OVERRIDES

    def _read_map(self, name: str, mapping: dict[Any, Any]) -> Any:
        """The usual map, from strings to plain numbers, is only copied. Whatever reads it rounds its values."""
        dtype = self._feature_types.get(name)
        if dtype is None or not (_are_strings(map(type, mapping)) and _are_numbers(map(type, mapping.values()))):
            return _convert(self.ports[name], mapping)
        typed = dtypes.Map(mapping)
        typed.dtype = dtype
        return typed

    def missing(self, given: Mapping[str, Any]) -> list[str]:
        return [port.name for port in self._inputs if port.name not in given and not port.type.startswith("optional")]

    def _convert_all(self, feed: Mapping[str, Any]) -> tuple[list[Any], Mapping[str, Any]]:
        given = {name: value for name, value in feed.items() if value is not None}
        if missing := self.missing(given):
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(given)}).")
        if unknown := [name for name in given if name not in self.ports]:
            raise InvalidArgument(f"Invalid input name: {unknown[0]}. The model's inputs are {list(self.ports)}")
        inputs = [self._read(port, given.get(port.name)) for port in self._inputs]
        return inputs, {x.name: self._read(x, given[x.name]) for x in self._overridable if x.name in given}

    def _read(self, port: Port, value: Any) -> Any:
        contents = value.contents if isinstance(value, OrtValue) else value
        if not isinstance(contents, DeviceArray):
            return _convert(port, value)
        fits = contents.dtype.name == port.dtype and port.type.startswith("tensor") and port.shape != []
        return contents if fits and self._takes_device_arrays else _convert(port, contents.numpy())


def _tensor_dtype(port: Port) -> DType | None:
    return dtypes.from_name(port.dtype) if port.type.startswith("tensor") and port.dtype else None


def _convert(port: Port, value: Any) -> Any:
    try:
        return _as_type(port.type, value)
    except (TypeError, ValueError, OverflowError) as error:
        raise Misuse(f"the input {port.name!r} must be {port.type}: {error}") from error


def _as_type(onnx_type: str, value: Any) -> Any:
    if isinstance(value, OrtValue):
        value = value.on_host()
    kind, _, inner = onnx_type.removesuffix(")").partition("(")
    if kind == "sparse_tensor" and isinstance(value, Sparse):
        value = value.dense()
    if kind == "optional":
        return None if value is None else _as_type(inner, value)
    if kind == "seq":
        return [_as_type(inner, item) for item in _expect(value, list | tuple)]
    if kind == "map":
        return _as_map(inner, _expect(value, Mapping))
    return _as_tensor(inner, value)


def _expect(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"it cannot be made from {type(value).__name__}")
    return value


def _as_map(key_and_value_type: str, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Values become NumPy scalars, which keep the type that the model declares."""
    key_type, _, value_type = key_and_value_type.partition(",")
    are_ready = key_type == "string" and _are_strings(map(type, mapping))
    keys = mapping if are_ready else _as_tensor(key_type, list(mapping)).tolist()
    if not value_type.startswith("tensor"):
        return dict(zip(keys, (_as_type(value_type, value) for value in mapping.values()), strict=True))
    dtype = _element_dtype(value_type)
    values: Iterable[Any]
    if dtype is not _STRING and _are_numbers(map(type, mapping.values())):
        values = np.array(list(mapping.values()), dtype)
    else:
        values = (_as_type(value_type, _plain(value))[()] for value in mapping.values())
    typed = dtypes.Map(zip(keys, values, strict=False))
    typed.dtype = dtype
    return typed


@functools.cache
def _element_dtype(tensor_type: str) -> DType:
    dtype: DType = _as_type(tensor_type, []).dtype
    return dtype


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _as_tensor(element: str, value: Any) -> Array:
    """Python's own numbers and lists take the model's type. Anything with a type of its own must match it."""
    if value is None:
        raise TypeError("it cannot be made from None")
    dtype = dtypes.from_name(_NUMPY_NAMES[element]) if element in _NUMPY_NAMES else None
    array = np.asarray(value) if hasattr(value, "__array__") else np.array(value, dtype)
    if element == "string" and array.dtype.type is np.void and not array.dtype.names:
        array = array.view(f"S{array.itemsize}")
    if array.dtype.kind in "OUST" and element in ("string", ""):
        return as_strings(array)
    if dtype is not None and array.dtype is not dtype and array.dtype.name != dtype.name:
        raise TypeError(f"Unexpected input data type {array.dtype.name}")
    # This puts the bytes in the machine's order.
    return np.asarray(array, dtype)


def as_strings(array: Array) -> Array:
    """An array of objects that are all `str`."""
    items = array.ravel().tolist()
    return np.array(items if _are_strings(map(type, items)) else [*map(_text, items)], object).reshape(array.shape)


def _text(item: object) -> str:
    if isinstance(item, list | tuple | ndarray):
        raise ValueError("its rows differ in length")
    return item.decode() if isinstance(item, bytes) else str(item)
