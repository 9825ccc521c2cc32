"""Stored tensors as arrays. Sizes are checked against the data before anything is allocated."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from onnxjit import limits
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.operator import require
from onnxjit.model.official import SparseTensorProto, TensorProto
from onnxjit.model.protobuf import IN_MODEL_FILE, text
from onnxjit.model.source import Content, ModelSource

# Where the elements are when they are not raw bytes. Every other type has its bits in `int32_data`.
_TYPED_FIELDS: dict[str, tuple[str, DType]] = {
    "float32": ("float_data", dtypes.FLOAT32),
    "complex64": ("float_data", dtypes.FLOAT32),
    "float64": ("double_data", dtypes.FLOAT64),
    "complex128": ("double_data", dtypes.FLOAT64),
    "int64": ("int64_data", dtypes.INT64),
    "uint32": ("uint64_data", dtypes.UINT64),
    "uint64": ("uint64_data", dtypes.UINT64),
}


class TensorReader:
    """Raises `ValueError` for a tensor that makes no sense; the caller adds its name."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.external_files: dict[str, int] = {}  # the bytes that each needs, in the order of first use
        # Tied weights, and those in a function that is called many times, are read once.
        self._read_place = functools.cache(_read_place)

    def read(self, tensor: TensorProto | SparseTensorProto) -> Array:
        return self._sparse(tensor) if isinstance(tensor, SparseTensorProto) else self._dense(tensor)

    def _dense(self, tensor: TensorProto) -> Array:
        dtype = dtypes.from_code(tensor.data_type)
        shape = _checked_shape(tensor.dims, dtype)
        count = math.prod(shape)
        if dtype == dtypes.STRING:
            _require_size(len(tensor.string_data), count, "strings", dtype, shape)
            return np.array([text(string) for string in tensor.string_data], object).reshape(shape)
        size = dtypes.packed_bytes(dtype, shape)
        if place := self._place(tensor, size):
            content, offset, length = place
            _require_size(length, size, "bytes", dtype, shape)
            return self._read_place(content, offset, dtype, shape)
        if raw := tensor.raw_data:
            data = np.frombuffer(raw, np.uint8)
        else:
            data = _typed_bytes(tensor, dtype)
            if dtypes.element(dtype).bits == 6:  # in a typed field, these are not packed
                _require_size(data.size, count, "elements", dtype, shape)
                return (data & 0x3F).view(dtype).reshape(shape)
        _require_size(data.size, size, "bytes", dtype, shape)
        return _elements(data, dtype, count).reshape(shape)

    def _place(self, tensor: TensorProto, size: int) -> tuple[Content, int, int] | None:
        """The file, offset and length of data that is not in the message."""
        entries = {entry.key: text(entry.value) for entry in tensor.external_data}
        if tensor.data_location == TensorProto.EXTERNAL:
            require(location := entries.get("location", ""), "it is external, but has no location")
            content = self.source.external(location)
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
            self.external_files[location] = max(self.external_files.get(location, 0), offset + length)
        elif IN_MODEL_FILE in entries:
            content = self.source.main
            field, offset, length = map(int, entries[IN_MODEL_FILE].split())
            holds_floats = tensor.data_type in (TensorProto.FLOAT, TensorProto.COMPLEX64)
            require(holds_floats or field == TensorProto.RAW_DATA_FIELD_NUMBER, "its data is of another type")
        else:
            return None
        if not 0 <= offset <= offset + length <= content.size:
            raise ValueError(f"it lies at bytes {offset} to {offset + length}, but {content.name} has {content.size}")
        return content, offset, length

    def _sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices = self._dense(tensor.values), self._dense(tensor.indices)
        shape = _checked_shape(tensor.dims, values.dtype)
        require(indices.dtype.kind == "i", "its indices must be signed integers")
        fits = values.ndim == 1 and indices.shape in ((values.size,), (values.size, len(shape)))
        require(fits, f"it has values of shape {list(values.shape)} but indices of shape {list(indices.shape)}")
        extents = shape if indices.ndim == 2 else (math.prod(shape),)
        coordinates = indices.astype(np.int64).reshape(values.size, len(extents))
        require(((coordinates >= 0) & (coordinates < extents)).all(), "an index is out of range")
        dense = np.full(extents, "", object) if values.dtype == dtypes.STRING else np.zeros(extents, values.dtype)
        dense[tuple(coordinates.T)] = values
        return dense.reshape(shape)


def _read_place(content: Content, offset: int, dtype: DType, shape: tuple[int, ...]) -> Array:
    data = content.view(offset, dtypes.packed_bytes(dtype, shape))
    return _elements(data, dtype, math.prod(shape)).reshape(shape)


def _checked_shape(dims: Sequence[int], dtype: DType) -> tuple[int, ...]:
    shape = tuple(dims)
    if len(shape) > limits.MAX_RANK:
        raise ValueError(f"its rank of {len(shape)} is above the limit of {limits.MAX_RANK}")
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape {list(shape)} has a negative size")
    if math.prod(filter(None, shape)) * dtype.itemsize > limits.MAX_TENSOR_BYTES:
        raise ValueError(f"its shape {list(shape)} is above the limit of {limits.MAX_TENSOR_BYTES >> 30} GiB")
    return shape


def _require_size(found: int, needed: int, unit: str, dtype: DType, shape: Sequence[int]) -> None:
    if found != needed:
        raise ValueError(f"it holds {found} {unit}, but {dtype}{list(shape)} needs {needed}")


def _typed_bytes(tensor: TensorProto, dtype: DType) -> Array:
    """The contents of a typed field, laid out as raw data is."""
    field, listed = _TYPED_FIELDS.get(dtypes.element(dtype).numpy_name, ("int32_data", dtypes.INT32))
    numbers = np.array(getattr(tensor, field), listed)
    stored = listed.newbyteorder("<") if listed.kind == "f" else np.dtype(f"<u{dtype.itemsize}")
    return numbers.astype(stored, copy=False).view(np.uint8)


def _elements(data: Array, dtype: DType, count: int) -> Array:
    bits = dtypes.element(dtype).bits
    if bits < 8:
        return _unpack(data, bits, count).view(dtype)
    if dtype == dtypes.BOOL:
        return data != 0  # kernels rely on true being exactly 1
    return data.view(dtype) if np.little_endian else data.view(dtype).byteswap()


def _unpack(data: Array, bits: int, count: int) -> Array:
    """One byte for each element, from elements packed with the lowest bits first."""
    group_bits = math.lcm(bits, 8)
    if spare := -data.size % (group_bits // 8):
        data = np.pad(data, (0, spare))
    groups = data.reshape(-1, group_bits // 8)
    elements = np.empty((len(groups), group_bits // bits), np.uint8)
    for index, column in enumerate(elements.T):
        byte, shift = divmod(index * bits, 8)
        column[:] = groups[:, byte] >> shift
        if shift + bits > 8:
            column |= groups[:, byte + 1] << (8 - shift)
    elements &= (1 << bits) - 1
    return elements.ravel()[:count]
