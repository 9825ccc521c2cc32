"""Arrays that view a model's file, so that its weights are neither copied nor kept in memory while it compiles."""

import mmap
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt
from blake3 import blake3

# By the identity of the array over a whole file, which is the base of all its views: its digest, and its memory.
_files: dict[int, tuple[str, bytes | mmap.mmap]] = {}
_LEAST_BYTES_TO_FORGET = 1 << 16


def whole_file(content: bytes | mmap.mmap, digest: str) -> npt.NDArray[np.uint8]:
    array = np.frombuffer(content, np.uint8)
    _files[id(array)] = digest, content
    weakref.finalize(array, _files.pop, id(array)).atexit = False
    return array


def views_a_file(array: npt.NDArray[Any]) -> bool:
    return id(array.base) in _files


def fingerprint(array: npt.NDArray[Any]) -> str:
    """Equal only for arrays that are equal. A view of a file is known by its place, without being read."""
    digest = blake3(f"{array.dtype.name} {array.shape}".encode())
    if array.base is not None and views_a_file(array):
        place = array.ctypes.data - array.base.ctypes.data
        digest.update(f"{_files[id(array.base)][0]} {place} {array.strides}".encode())
    else:
        # In the order of its memory, which spares a transposed array a copy.
        order = np.argsort([-stride for stride in array.strides], stable=True).tolist()
        digest.update(f"{order}".encode())
        digest.update(np.ascontiguousarray(array.transpose(order)).reshape(-1).view(np.uint8).data)
    return digest.hexdigest(16)


def forget_pages(array: npt.NDArray[Any]) -> None:
    """If the array views a mapped file, stop counting that as this process's memory. It stays readable."""
    _, content = _files.get(id(array.base), (None, None))
    if isinstance(content, mmap.mmap) and array.nbytes >= _LEAST_BYTES_TO_FORGET and hasattr(mmap, "MADV_DONTNEED"):
        content.madvise(mmap.MADV_DONTNEED)
