"""Linking x86-64 ELF objects into this process, which spares a warm start the 50 MB that LLVM takes.

Kernels are position-independent and have no writable data, so one read-only image holds them all. On Windows they
are ELF objects too, with that system's calling convention.
"""

import ctypes
import mmap
import struct
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnxjit.codegen import execution_denied

_ALLOCATED, _RELOCATIONS, _SYMBOLS = 2, 4, 2  # SHF_ALLOC, SHT_RELA, SHT_SYMTAB
_GLOBAL = 1
_RELATIVE_32 = (2, 4)  # R_X86_64_PC32 and R_X86_64_PLT32
# `jmp [rip]`, which the address follows. A library may lie further away than a call reaches.
_FAR_JUMP = b"\xff\x25\0\0\0\0"


class _Section(NamedTuple):
    kind: int
    flags: int
    content: bytes
    link: int
    applies_to: int
    alignment: int


def _sections(code: bytes) -> Iterator[_Section]:
    table, entry_size, count = struct.unpack_from("<40xQ10xHH", code)
    for number in range(count):
        kind, flags, start, size, *rest = struct.unpack_from("<4xIQ8xQQIIQ", code, table + number * entry_size)
        yield _Section(kind, flags, code[start : start + size], *rest)


if sys.platform == "win32":
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.VirtualAlloc.restype = ctypes.c_void_p
    _RESERVE_AND_COMMIT, _RELEASE, _READ_WRITE, _READ_EXECUTE = 0x3000, 0x8000, 0x04, 0x20

    def _library_with(name: str) -> ctypes.CDLL:
        return ctypes.CDLL("ntdll" if name == "__chkstk" else "ucrtbase")

    def executable(code: bytes | bytearray) -> tuple[object, int]:
        """Memory from which this code can run, and its address."""
        size = ctypes.c_size_t(len(code))
        if not (start := _kernel.VirtualAlloc(None, size, _RESERVE_AND_COMMIT, _READ_WRITE)):
            raise MemoryError("no memory is left for generated code")
        memory = ctypes.c_char.from_address(start)
        weakref.finalize(memory, _kernel.VirtualFree, ctypes.c_void_p(start), None, _RELEASE).atexit = False
        ctypes.memmove(start, bytes(code), len(code))
        if not _kernel.VirtualProtect(ctypes.byref(memory), size, _READ_EXECUTE, ctypes.byref(ctypes.c_ulong())):
            raise execution_denied(ctypes.get_last_error())
        return memory, start

else:
    _process = ctypes.CDLL(None, use_errno=True)
    _process.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def _library_with(name: str) -> ctypes.CDLL:
        return ctypes.CDLL("libm.so.6")

    def executable(code: bytes | bytearray) -> tuple[object, int]:
        """Memory from which this code can run, and its address."""
        memory = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
        memory.write(code)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        if _process.mprotect(start, len(code), mmap.PROT_READ | mmap.PROT_EXEC):
            raise execution_denied(ctypes.get_errno())
        return memory, start


def _external(name: str) -> bytes:
    return _FAR_JUMP + struct.pack("<Q", ctypes.cast(_library_with(name)[name], ctypes.c_void_p).value)


class Image:
    """Object code loaded into this process. It is freed with this object."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        self._offsets: dict[str, int] = {}
        image = bytearray()
        # Where a distance goes, what it leads to (an offset, or a name that may be defined later), and what is added.
        references = [reference for code in objects for reference in self._append(image, code)]
        for place, target, addend in references:
            if isinstance(target, str) and target not in self._offsets:
                self._offsets[target] = len(image)
                image += _external(target)
            offset = self._offsets[target] if isinstance(target, str) else target
            struct.pack_into("<i", image, place, offset + addend - place)

        self._memory, self._start = executable(image)

    def _append(self, image: bytearray, code: bytes) -> Iterator[tuple[int, int | str, int]]:
        sections, starts = list(_sections(code)), {}
        for number, section in enumerate(sections):
            if section.flags & _ALLOCATED:
                image += bytes(-len(image) % max(section.alignment, 1))
                starts[number] = len(image)
                image += section.content

        (table,) = (section for section in sections if section.kind == _SYMBOLS)
        names, symbols = sections[table.link].content, list[int | str]()
        for name_start, info, home, offset in struct.iter_unpack("<IBxHQ8x", table.content):
            name = names[name_start : names.index(0, name_start)].decode()
            symbols.append(starts[home] + offset if home in starts else name)
            if home in starts and info >> 4 == _GLOBAL:
                self._offsets[name] = starts[home] + offset

        for section in sections:
            if section.kind == _RELOCATIONS and section.applies_to in starts:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", section.content):
                    assert kind in _RELATIVE_32, f"relocation {kind} is not supported"
                    yield starts[section.applies_to] + offset, symbols[symbol], addend

    def address(self, name: str) -> int:
        return self._start + self._offsets[name]

    def keep_forever(self) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))
