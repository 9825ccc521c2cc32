"""Reaching native memory from Python. Indexing a memoryview is many times quicker than going through ctypes."""

import ctypes
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import numpy.typing as npt

from onnxjit.runtime.layout import ALIGNMENT

Bytes: TypeAlias = npt.NDArray[np.uint8]

# The whole address space. The word at `address` is `WORDS[address >> 3]`.
BYTES = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")
WORDS = BYTES.cast("q")
# NumPy takes a buffer that starts at zero for none.
_BYTES_FROM_ONE = memoryview((ctypes.c_char * (1 << 62)).from_address(1))
# Where NumPy keeps an array's data pointer, which is part of its binary interface, in words from the object.
DATA_POINTER = object.__basicsize__ // 8


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# These work without the GIL, and tracemalloc sees them.
allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_RawMalloc", ctypes.pythonapi))
free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_RawFree", ctypes.pythonapi))
# Large blocks get huge pages only if they are asked for.
ADVISE = function_address(ctypes.CDLL(None).madvise) if sys.platform == "linux" else 0


def address_of(array: npt.NDArray[Any]) -> int:
    return WORDS[(id(array) >> 3) + DATA_POINTER]


def array_at(address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    return np.ndarray(shape, dtype, _BYTES_FROM_ONE, address - 1)


def aligned(size: int) -> Bytes:
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -address_of(block) % ALIGNMENT
    return block[start : start + size]


class Spares:
    """Where one run's output blocks go when their arrays die, on whatever thread. It frees those that are left."""

    _free = staticmethod(free)

    def __init__(self) -> None:
        self.blocks: list[tuple[int, int]] = []  # each with its capacity

    def __del__(self) -> None:
        for block, _ in self.blocks:
            self._free(block)


class _Block(ctypes.Array[ctypes.c_char]):
    """Memory from `allocate`, which is freed with the last array over it. One type serves every size."""

    _type_, _length_ = ctypes.c_char, 1 << 62
    _free = staticmethod(free)  # the module's names may be gone at exit

    def __del__(self) -> None:
        self._free(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an output's memory is copied through its array")


class _ReusableBlock(_Block):
    spares: weakref.ref[Spares]
    extent: tuple[int, int]

    def __del__(self) -> None:
        if spares := self.spares():
            spares.blocks.append(self.extent)
        else:
            self._free(self)


def owning(block: int, start: int, shape: Sequence[int], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    owner: Any = _Block.from_address(block)
    return np.ndarray(shape, dtype, owner, start - block)


def borrowing(
    spares: Spares, block: int, capacity: int, start: int, shape: Sequence[int], dtype: np.dtype[Any]
) -> npt.NDArray[Any]:
    """Like `owning`, but the block goes to `spares` afterwards, if that is still there."""
    owner: Any = _ReusableBlock.from_address(block)
    owner.spares, owner.extent = weakref.ref(spares), (block, capacity)
    return np.ndarray(shape, dtype, owner, start - block)
