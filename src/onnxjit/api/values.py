"""`OrtValue`: a tensor in the host's or a device's memory, or a sequence, map or absent optional."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from onnxjit import limits
from onnxjit.api.misuse import Misuse
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.providers import registry
from onnxjit.providers.interface import Device, DeviceArray, Unusable, failures_of

if TYPE_CHECKING:
    from onnxjit.api.memory import OrtDevice, OrtMemoryInfo
    from onnxjit.api.sparse import SparseTensor

_DLPACK_CPU = (1, 0)
_DLPACK_CUDA = 2


class Sparse:
    """The base of `SparseTensor`, so that one can be told without importing it."""

    def dense(self) -> Array:
        raise NotImplementedError


class OrtValue:
    """On the host it shares its memory with the array that it is made from, and with the array that `numpy` gives."""

    def __init__(self, contents: Any, data_type: str | None = None) -> None:
        """`contents` are as `run` returns them. `data_type` is needed for anything but a tensor."""
        if isinstance(contents, OrtValue):  # onnxruntime wraps its extension's values so
            contents, data_type = contents.contents, contents._data_type
        self.contents: Any = contents
        self._data_type: str | None = data_type

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str | OrtDevice = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        device = find_device(device_type, device_id)
        if not isinstance(numpy_obj, np.ndarray):
            raise TypeError(f"an OrtValue is made from a NumPy array, not from {type(numpy_obj).__name__}")
        return cls(moved(np.asarray(numpy_obj, _element_dtype(numpy_obj.dtype), order="C"), device))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """The same bits as another type of the same width, such as uint16 as bfloat16."""
        dtype = unpacked_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize or data.dtype.hasobject:
            raise Misuse(f"an array of {data.dtype} cannot be read as {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        """A tensor of zeros. `element_type` is a NumPy type or a code from `onnx.TensorProto`."""
        device = find_device(memory_info.device if memory_info else device_type, device_id)
        dtype = _element_dtype(element_type)
        _byte_count(dtype, shape)
        if device:
            with failures_of(device.kind):
                return cls(device.zeros(tuple(map(operator.index, shape)), _device_dtype(dtype)))
        return cls(np.full(shape, "", dtype) if dtype.hasobject else np.zeros(shape, dtype))

    ortvalue_from_shape_and_onnx_type = ortvalue_from_shape_and_type

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: SparseTensor) -> Self:
        return cls(sparse_tensor, sparse_tensor.data_type())

    @classmethod
    def from_dlpack(cls, data: Any, /, is_bool_tensor: bool = False) -> Self:
        """From an object with `__dlpack__`, or from the capsule that this method gives."""
        kind, index = data.__dlpack_device__() if hasattr(data, "__dlpack_device__") else _DLPACK_CPU
        if kind == _DLPACK_CUDA and (device := find_device("cuda", index)):
            return cls(device.from_dlpack(data))
        from onnxjit.api import dlpack

        try:
            array = dlpack.take(data)
        except (BufferError, RuntimeError, ValueError) as error:
            raise Misuse(f"cannot share {type(data).__name__} through DLPack: {error}") from error
        return cls.ortvalue_from_numpy(array.view(bool) if is_bool_tensor and array.dtype == np.uint8 else array)

    def tensor(self) -> Array | DeviceArray:
        if not self.is_tensor():
            raise Misuse(f"this OrtValue is {self._data_type}, and holds no tensor")
        return self.contents

    def on_host(self) -> Any:
        return moved(self.contents, None)

    def numpy(self) -> Array:
        return moved(self.tensor(), None)

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Copy in as many elements as this tensor has, of its own type."""
        target, source = self.tensor(), data.tensor() if isinstance(data, OrtValue) else np.asarray(data)
        if math.prod(source.shape) != math.prod(target.shape) or _element_dtype(source.dtype) != target.dtype:
            raise Misuse(f"cannot update {describe(target)} from {describe(source)}")
        fill(target, source if source.shape == target.shape else moved(source, None).reshape(target.shape))

    def shape(self) -> list[int]:
        return self.as_sparse_tensor().dense_shape() if self.is_sparse_tensor() else list(self.tensor().shape)

    def data_type(self) -> str:
        if self._data_type and not self.is_tensor():
            return self._data_type
        return f"tensor({dtypes.element(self.tensor().dtype).onnx_name})"

    def element_type(self) -> int:
        elements = self.as_sparse_tensor().values() if self.is_sparse_tensor() else self.tensor()
        return dtypes.element(elements.dtype).code

    def tensor_size_in_bytes(self) -> int:
        return _byte_count(self.tensor().dtype, self.shape())

    def data_ptr(self) -> int:
        tensor = self.tensor()
        return tensor.address() if isinstance(tensor, DeviceArray) else tensor.ctypes.data

    def device_name(self) -> str:
        return self.contents.device.kind if isinstance(self.contents, DeviceArray) else "cpu"

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self.contents, np.ndarray | DeviceArray)

    def is_tensor_sequence(self) -> bool:
        return self.has_value() and "seq(tensor" in self.data_type()

    def is_sparse_tensor(self) -> bool:
        return isinstance(self.contents, Sparse)

    def as_sparse_tensor(self) -> SparseTensor:
        if not self.is_sparse_tensor():
            raise Misuse(f"this OrtValue is {self.data_type()}, and holds no sparse tensor")
        return self.contents

    def _get_c_value(self) -> Self:
        return self

    _ortvalue = property(_get_c_value)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        from onnxjit.api import dlpack

        tensor = self._shareable()
        return dlpack.export(tensor, **options) if isinstance(tensor, np.ndarray) else tensor.__dlpack__(**options)

    to_dlpack = __dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._shareable().__dlpack_device__()

    def _shareable(self) -> Any:
        if not hasattr(self.tensor(), "__dlpack__"):
            raise Misuse(f"{self.device_name()} memory cannot be shared through DLPack")
        return self.contents


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    if len(src) != len(dst):
        raise Misuse(f"cannot copy {len(src)} tensors to {len(dst)}")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def at_address(address: int, element_type: Any, shape: Sequence[int], device: Device | None) -> OrtValue:
    """A tensor in memory that the caller owns, and must keep alive."""
    dtype = unpacked_dtype(element_type)
    size = _byte_count(dtype, shape)
    if size == 0:
        return OrtValue(np.empty(shape, dtype))
    if operator.index(address) <= 0:
        raise Misuse(f"{address} is not the address of a buffer")
    if device:
        return OrtValue(device.at_address(operator.index(address), tuple(map(operator.index, shape)), dtype))
    memory = (ctypes.c_char * size).from_address(operator.index(address))
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(shape))


def fill(target: Array | DeviceArray, source: Array | DeviceArray) -> None:
    if isinstance(target, DeviceArray):
        if not (isinstance(source, DeviceArray) and source.device is target.device):
            source = np.asarray(moved(source, None), target.dtype, order="C")
        with failures_of(target.device.kind):
            target.update(source)
    elif target.flags.writeable:
        np.copyto(target, moved(source, None))
    else:
        raise Misuse(f"cannot write to {describe(target)}: its memory is read-only")


def moved(contents: Any, device: Device | None) -> Any:
    """A tensor on this device, or on the host for None. Anything else stays as it is."""
    if isinstance(contents, DeviceArray) and contents.device is not device:
        with failures_of(contents.device.kind):
            contents = contents.numpy()
    if device and isinstance(contents, np.ndarray):
        _device_dtype(contents.dtype)
        with failures_of(device.kind):
            return device.upload(contents)
    return contents


def describe(array: Array | DeviceArray) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def find_device(device_type: str | OrtDevice, device_id: int = 0) -> Device | None:
    """None for the host."""
    if not isinstance(device_type, str):
        return find_device(device_type.name, device_type.device_id())
    kind = device_type.lower()
    try:
        return None if kind == "cpu" else registry.device("cuda" if kind == "gpu" else kind, device_id)
    except Unusable as error:
        raise Misuse(f"the device {device_type!r} cannot be used, though 'cpu' can: {error}") from error


def _device_dtype(dtype: DType) -> DType:
    if dtype.hasobject:
        raise Misuse("strings can only be held on the device 'cpu'")
    return dtype


def _element_dtype(element_type: Any) -> DType:
    try:
        if isinstance(element_type, int):
            return dtypes.from_code(element_type)
        dtype = np.dtype(element_type)
        return dtypes.STRING if dtype.kind in "UST" else dtypes.from_name(dtypes.element(dtype).numpy_name)
    except (TypeError, ValueError) as error:
        raise Misuse(f"{element_type!r} is not an ONNX element type") from error


def unpacked_dtype(element_type: Any) -> DType:
    """A type that raw memory can hold. onnxruntime packs those of under a byte, and we do not."""
    dtype = _element_dtype(element_type)
    if dtype.hasobject or dtypes.element(dtype).bits < 8:
        raise Misuse(f"raw memory cannot be read as {dtypes.element(dtype).onnx_name}; pass an array of that type")
    return dtype


def _byte_count(dtype: DType, shape: Sequence[int]) -> int:
    sizes = [operator.index(size) for size in shape]
    count = math.prod(sizes) * dtype.itemsize
    if min(sizes, default=0) < 0 or len(sizes) > limits.MAX_RANK or count > limits.MAX_TENSOR_BYTES:
        raise Misuse(f"a tensor cannot have the shape {sizes}")
    return count
