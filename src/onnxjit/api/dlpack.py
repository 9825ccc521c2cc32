"""Sharing the host's memory through DLPack.

NumPy takes neither a bare capsule nor a narrow float, so such a tensor passes through it as unsigned integers.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array

_CPU = (1, 0)
_UNSIGNED = 1
_NARROW_FLOATS = {
    4: "bfloat16",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _NARROW_FLOATS.items()}
# Where the code of the elements' type lies, by the capsule's name.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(array: Array, **options: Any) -> Any:
    if array.dtype.name not in _CODES:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    _type_code(capsule).value = _CODES[array.dtype.name]
    return capsule


def take(data: Any) -> Array:
    """From an object with `__dlpack__`, or from a capsule."""
    lender = _Lender(data)
    array = np.from_dlpack(lender)
    if not lender.has_flags and not array.flags.writeable:
        # An older capsule cannot say that it is read-only, so only writable memory is put in one.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return array.view(dtypes.from_name(lender.narrow_float)) if lender.narrow_float else array


class _Lender:
    def __init__(self, data: Any) -> None:
        self._data = data
        self.narrow_float: str | None = None
        self.has_flags = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._data.__dlpack__(**options) if hasattr(self._data, "__dlpack__") else self._data
        code = _type_code(capsule)
        self.narrow_float, self.has_flags = _NARROW_FLOATS.get(code.value), not _is_named(capsule, b"dltensor")
        if self.narrow_float:
            code.value = _UNSIGNED
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU


def _type_code(capsule: object) -> ctypes.c_uint8:
    for name, offset in _CODE_OFFSETS.items():
        if _is_named(capsule, name):
            return ctypes.c_uint8.from_address(_pointer(capsule, name) + offset)
    raise ValueError("it is not a DLPack capsule, or has been used")
