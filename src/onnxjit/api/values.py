"""`OrtValue`: a tensor, sequence, map or absent optional in host memory."""

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from onnxjit import limits
from onnxjit.api.misuse import Misuse
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType

_DLPACK_CPU = (1, 0)


class OrtValue:
    """It shares its memory with the array that it is made from, and with the array that `numpy` gives."""

    def __init__(self, contents: Any, data_type: str | None = None) -> None:
        """`contents` are as `run` returns them. `data_type` is needed for anything but a tensor."""
        self.contents = contents
        self._data_type = data_type

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        require_host(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise TypeError(f"an OrtValue is made from a NumPy array, not from {type(numpy_obj).__name__}")
        return cls(np.asarray(numpy_obj, _element_dtype(numpy_obj.dtype), order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """The same bits as another type of the same width, such as uint16 as bfloat16."""
        dtype = _unpacked_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize or data.dtype.hasobject:
            raise Misuse(f"an array of {data.dtype} cannot be read as {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """A tensor of zeros. `element_type` is a NumPy type or a code from `onnx.TensorProto`."""
        require_host(device_type)
        dtype = _element_dtype(element_type)
        _byte_count(dtype, shape)
        return cls(np.full(shape, "", dtype) if dtype.hasobject else np.zeros(shape, dtype))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """From an object with `__dlpack__`, or from the capsule that this method gives."""
        try:
            array = np.from_dlpack(data if hasattr(data, "__dlpack__") else _Capsule(data))
        except (BufferError, RuntimeError, ValueError) as error:
            raise Misuse(f"cannot share {type(data).__name__} through DLPack: {error}") from error
        return cls.ortvalue_from_numpy(array)

    def numpy(self) -> Array:
        if not isinstance(self.contents, np.ndarray):
            raise Misuse(f"this OrtValue is {self._data_type}, and holds no tensor")
        return self.contents

    def update_inplace(self, data: "Array | OrtValue") -> None:
        """Copy in as many elements as this tensor has, of its own type."""
        target, source = self.numpy(), np.asarray(data)
        if source.size != target.size or _element_dtype(source.dtype) != target.dtype:
            raise Misuse(f"cannot update {describe(target)} from {describe(source)}")
        fill(target, source.reshape(target.shape))

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if self._data_type and not self.is_tensor():
            return self._data_type
        return f"tensor({dtypes.element(self.numpy().dtype).onnx_name})"

    def element_type(self) -> int:
        return dtypes.element(self.numpy().dtype).code

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self.contents, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return self.has_value() and "seq(tensor" in self.data_type()

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


class _Capsule:
    """Lets NumPy take a bare DLPack capsule."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


def at_address(address: int, element_type: Any, shape: Sequence[int]) -> OrtValue:
    """A tensor in memory that the caller owns, and must keep alive."""
    dtype = _unpacked_dtype(element_type)
    size = _byte_count(dtype, shape)
    if size == 0:
        return OrtValue(np.empty(shape, dtype))
    if operator.index(address) <= 0:
        raise Misuse(f"{address} is not the address of a buffer")
    memory = (ctypes.c_char * size).from_address(operator.index(address))
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(shape))


def fill(target: Array, source: Array) -> None:
    if not target.flags.writeable:
        raise Misuse(f"cannot write to {describe(target)}: its memory is read-only")
    np.copyto(target, source)


def describe(array: Array) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def require_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise Misuse(f"values live in host memory, so the device must be 'cpu', not {device_type!r}")


def _element_dtype(element_type: Any) -> DType:
    try:
        if isinstance(element_type, int):
            return dtypes.from_code(element_type)
        dtype = np.dtype(element_type)
        return dtypes.STRING if dtype.kind in "UST" else dtypes.from_name(dtypes.element(dtype).numpy_name)
    except (TypeError, ValueError) as error:
        raise Misuse(f"{element_type!r} is not an ONNX element type") from error


def _unpacked_dtype(element_type: Any) -> DType:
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
