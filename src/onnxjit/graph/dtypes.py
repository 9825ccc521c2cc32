"""Element types. They are NumPy dtypes; `ml_dtypes` is slow to import, so it is loaded on first need."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]
Kind: TypeAlias = Literal["float", "int", "uint", "bool", "complex", "string"]


class Map(dict[Any, Any]):
    """A map that knows the element type of its values, even when it has none. They may be Python's numbers."""

    dtype: DType


class Element(NamedTuple):
    code: int  # in TensorProto.DataType
    onnx_name: str
    numpy_name: str
    kind: Kind
    bits: int  # in a file; in memory, every element takes at least a byte


ELEMENTS = (
    Element(1, "float", "float32", "float", 32),
    Element(2, "uint8", "uint8", "uint", 8),
    Element(3, "int8", "int8", "int", 8),
    Element(4, "uint16", "uint16", "uint", 16),
    Element(5, "int16", "int16", "int", 16),
    Element(6, "int32", "int32", "int", 32),
    Element(7, "int64", "int64", "int", 64),
    Element(8, "string", "object", "string", 64),
    Element(9, "bool", "bool", "bool", 8),
    Element(10, "float16", "float16", "float", 16),
    Element(11, "double", "float64", "float", 64),
    Element(12, "uint32", "uint32", "uint", 32),
    Element(13, "uint64", "uint64", "uint", 64),
    Element(14, "complex64", "complex64", "complex", 64),
    Element(15, "complex128", "complex128", "complex", 128),
    Element(16, "bfloat16", "bfloat16", "float", 16),
    Element(17, "float8e4m3fn", "float8_e4m3fn", "float", 8),
    Element(18, "float8e4m3fnuz", "float8_e4m3fnuz", "float", 8),
    Element(19, "float8e5m2", "float8_e5m2", "float", 8),
    Element(20, "float8e5m2fnuz", "float8_e5m2fnuz", "float", 8),
    Element(21, "uint4", "uint4", "uint", 4),
    Element(22, "int4", "int4", "int", 4),
    Element(23, "float4e2m1", "float4_e2m1fn", "float", 4),
    Element(24, "float8e8m0", "float8_e8m0fnu", "float", 8),
    Element(25, "uint2", "uint2", "uint", 2),
    Element(26, "int2", "int2", "int", 2),
    Element(27, "float6e2m3", "float6_e2m3fn", "float", 6),
    Element(28, "float6e3m2", "float6_e3m2fn", "float", 6),
)
_BY_CODE = {element.code: element for element in ELEMENTS}
_BY_NAME = {element.numpy_name: element for element in ELEMENTS}

BOOL, STRING = np.dtype(bool), np.dtype(object)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
INT8, INT16, INT32, INT64 = np.dtype(np.int8), np.dtype(np.int16), np.dtype(np.int32), np.dtype(np.int64)
UINT8, UINT16, UINT32, UINT64 = np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.uint32), np.dtype(np.uint64)


@functools.cache
def from_name(numpy_name: str) -> DType:
    if numpy_name in np.sctypeDict:
        return np.dtype(numpy_name)
    import ml_dtypes

    dtype: DType = np.dtype(getattr(ml_dtypes, numpy_name))
    return dtype


def from_code(code: int) -> DType:
    if code not in _BY_CODE:
        raise ValueError(f"{code} is not an ONNX element type")
    return from_name(_BY_CODE[code].numpy_name)


@functools.cache
def element(dtype: DType) -> Element:
    if dtype.name not in _BY_NAME:
        raise ValueError(f"{dtype} is not an ONNX element type")
    return _BY_NAME[dtype.name]


def is_float(dtype: DType) -> bool:
    return element(dtype).kind == "float"


def is_integer(dtype: DType) -> bool:
    return element(dtype).kind in ("int", "uint")


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and greatest value of an integer or boolean type."""
    kind, bits = element(dtype).kind, element(dtype).bits
    if kind == "bool":
        return 0, 1
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if kind == "int" else (0, (1 << bits) - 1)


def widened(dtype: DType) -> DType:
    """The type to compute in: float32 for the narrower floats, and otherwise the type itself."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def packed_bytes(dtype: DType, shape: Sequence[int]) -> int:
    """The size of a tensor in a file, where elements of under a byte are packed."""
    return (math.prod(shape) * element(dtype).bits + 7) // 8
