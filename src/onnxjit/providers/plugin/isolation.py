"""Loading an operator library so that onnxruntime can use it in the same process.

A library keeps its host's table of functions in a global variable, and would call one host with the other's objects.
"""

import ctypes
import importlib.util
import struct
import tempfile
from importlib.machinery import SourceFileLoader
from pathlib import Path

_ELF64 = b"\x7fELF\x02\x01"  # little-endian
_DYNAMIC_SYMBOLS = 11  # a section's type
_GLOBAL, _UNIQUE = 1, 10  # a symbol's bindings


def load(path: Path) -> ctypes.CDLL:
    # Even for a copy, since this also loads the libraries that lie beside it.
    original = ctypes.CDLL(str(path))
    if not _may_meet_onnxruntime():
        return original
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = Path(folder, path.name)
        copy.write_bytes(_without_unique_symbols(bytearray(path.read_bytes())))
        return ctypes.CDLL(str(copy))


def _may_meet_onnxruntime() -> bool:
    """Not where it is absent, or onnxjit stands in for it."""
    spec = importlib.util.find_spec("onnxruntime")
    return spec is not None and spec.name == "onnxruntime" and isinstance(spec.loader, SourceFileLoader)


def _without_unique_symbols(image: bytearray) -> bytearray:
    """GCC marks the variables of templates and inline functions so that all libraries, and all copies, share one."""
    if image.startswith(_ELF64):
        table, header_bytes, sections = struct.unpack_from("<Q10xHH", image, 0x28)
        for section in range(sections):
            kind, start, size, symbol_bytes = struct.unpack_from("<4xI16xQQ16xQ", image, table + section * header_bytes)
            for info in range(start + 4, start + size, symbol_bytes) if kind == _DYNAMIC_SYMBOLS else ():
                if image[info] >> 4 == _UNIQUE:
                    image[info] = _GLOBAL << 4 | image[info] & 0xF
    return image
