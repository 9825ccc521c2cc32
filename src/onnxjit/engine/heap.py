"""Python's side of a run's descriptors: lending Python's values to generated code, and taking its results.

A descriptor is known by its address. Generated code counts the references to each, and hands back those that were lent
when it has none left. A heap that an exception has passed through is not used again, so nothing here is unwound.
"""

import ctypes
import functools
import math
import struct
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.runtime import layout, memory
from onnxjit.runtime.layout import KEPT_BLOCK_BYTES, UNROUNDED, Descriptor, Run, Spare
from onnxjit.runtime.memory import DATA_POINTER, WORDS, address_of, array_at

# So many references that generated code never lets go of them all.
PINNED = 1 << 62
# An arena is given back after this many runs in a row that need under a quarter of it.
_SMALL_RUNS = 8
# Of a run's outputs. `malloc` reuses a little cheaply, but gives much back to the system, which clears each page again.
_BYTES_LEFT_TO_MALLOC = 4 << 20

# How many views of small tensors are remembered.
_MAX_VIEWS = 256
# A descriptor's first words, up to its capacity, and its first few sizes: all that tells one small tensor from another.
_KEY_RANK = 4
_key_of = functools.partial(
    struct.Struct(f"{8 * Descriptor.PEAK}s{8 * (Descriptor.SHAPE - Descriptor.PEAK)}x{8 * _KEY_RANK}s").unpack_from,
    memory.BYTES,
)

_FOREIGN = ">" if np.little_endian else "<"

# Plain integers, since an enum's members are slow to look up.
_REFERENCES, _TYPE, _ITEM_BYTES = int(Descriptor.REFERENCES), int(Descriptor.TYPE), int(Descriptor.ITEM_BYTES)
_RANK, _FIXED_AXES, _DATA = int(Descriptor.RANK), int(Descriptor.FIXED_AXES), int(Descriptor.DATA)
_IS_LENT, _BLOCK, _CAPACITY = int(Descriptor.IS_LENT), int(Descriptor.BLOCK), int(Descriptor.CAPACITY)
_NEXT, _SHAPE, _FREE_LIST = int(Descriptor.NEXT), int(Descriptor.SHAPE), int(Run.FREE_LIST)
_RETURNED, _SPARES = int(Run.RETURNED), int(Run.SPARES)
_ndarray, _asarray, _dtype_of = np.ndarray, np.asarray, functools.cache(dtypes.from_code)


@dataclass(slots=True)
class Loan:
    """A pinned descriptor, through which each run lends one value."""

    descriptor: int
    kind: object = None


class Heap:
    def __init__(self) -> None:
        run = np.zeros(Run.SIZE, np.int64)
        # What the entry point is called with. ctypes passes a reference as it is, and converts any other argument.
        self.pointer, self.run = ctypes.byref(ctypes.c_int64.from_buffer(run.data)), run.data
        self.run[Run.ALLOCATE] = memory.function_address(memory.allocate)
        self.run[Run.FREE] = memory.function_address(memory.free)
        self.run[Run.ADVISE] = memory.ADVISE
        self.objects: dict[int, Any] = {}  # by the descriptor that each was lent through
        self.tables: list[dict[int, Any]] = [self.objects]  # whatever is forgotten with a descriptor
        # Views of small tensors that have one reference. Runs use the same few again, and a view is slow to make.
        self._views: dict[tuple[bytes, bytes], dtypes.Array] = {}
        self._arenas: list[int] = []
        self._small_runs: dict[int, int] = {}
        self.output_bytes = 0  # of this run, in blocks that their arrays took over
        # Of the latest two runs, since one run's outputs are often the next one's inputs.
        self.spares: list[memory.Spares] = []
        # Not at exit, when daemon threads may still be running.
        weakref.finalize(self, _free_all, self.run).atexit = False

    def new(self, references: int = 1) -> int:
        """A descriptor to lend a value through."""
        run = self.run
        if descriptor := run[_FREE_LIST]:
            run[_FREE_LIST] = WORDS[(descriptor >> 3) + _NEXT]
        else:
            if not (descriptor := memory.allocate(8 * Descriptor.SIZE)):
                raise MemoryError("a descriptor cannot be allocated")
            ctypes.memset(descriptor, 0, 8 * Descriptor.SIZE)
            WORDS[(descriptor >> 3) + Descriptor.NEXT_OF_ALL] = run[Run.ALL]
            run[Run.ALL] = descriptor
        at = descriptor >> 3
        WORDS[at + _REFERENCES], WORDS[at + _IS_LENT], WORDS[at + _FIXED_AXES] = references, True, 0
        return descriptor

    def lend(self, value: Any, references: int = 1) -> int:
        descriptor = self.new(references)
        self.put(descriptor, value)
        return descriptor

    def lend_again(self, loan: Loan, value: dtypes.Array) -> None:
        """Lend a dense array in the machine's byte order. One that is like the last needs only its address."""
        descriptor, kind = loan.descriptor, (value.dtype, value.shape)
        if kind == loan.kind:
            WORDS[(descriptor >> 3) + _DATA] = WORDS[(id(value) >> 3) + DATA_POINTER]
        else:
            describe(descriptor, *kind, address_of(value))
            loan.kind = kind
        self.objects[descriptor] = value

    def put(self, descriptor: int, value: Any) -> None:
        if isinstance(value, _ndarray):
            dtype = value.dtype
            if dtype.byteorder == _FOREIGN:
                dtype = dtype.newbyteorder("=")
            value = _asarray(value, dtype, "C")
            describe(descriptor, dtype, value.shape, WORDS[(id(value) >> 3) + DATA_POINTER])
        else:
            at = descriptor >> 3
            WORDS[at + _TYPE], WORDS[at + _RANK] = layout.ABSENT if value is None else layout.OBJECT, 0
        self.objects[descriptor] = value

    def view(self, descriptor: int) -> Any:
        """The value, perhaps as a view that is good only until the run goes on."""
        at = descriptor >> 3
        if WORDS[at + _IS_LENT]:
            return self.objects[descriptor]
        if (view := self._views.get(key := _key_of(descriptor))) is not None:
            return view
        shape = WORDS[at + _SHAPE : at + _SHAPE + WORDS[at + _RANK]].tolist()
        if (code := WORDS[at + _TYPE]) > UNROUNDED:
            with np.errstate(over="ignore"):
                return array_at(WORDS[at + _DATA], shape, dtypes.FLOAT32).astype(_dtype_of(code - UNROUNDED))
        view = array_at(WORDS[at + _DATA], shape, _dtype_of(code))
        if WORDS[at + _REFERENCES] == 1 and WORDS[at + _CAPACITY] <= KEPT_BLOCK_BYTES and len(shape) <= _KEY_RANK:
            if len(self._views) >= _MAX_VIEWS:
                self._views.clear()
            self._views[key] = view
        return view

    def share(self, descriptor: int) -> Any:
        """The value, for Python to keep. It is Python's from now on, so nothing changes it in place."""
        at = descriptor >> 3
        if not WORDS[at + _IS_LENT]:
            self.objects[descriptor] = self._detached(descriptor)
            WORDS[at + _IS_LENT] = True
        return self.objects[descriptor]

    def take(self, descriptor: int) -> Any:
        """Give up a reference, for a value that shares no memory with any other."""
        at, run = descriptor >> 3, self.run
        if (view := self._views.get(_key_of(descriptor))) is not None:
            value = view.copy()
        elif WORDS[at + _IS_LENT] or WORDS[at + _REFERENCES] > 1 or WORDS[at + _TYPE] > UNROUNDED:
            value = copy_of(self.view(descriptor))
            self.release(descriptor)
            return value
        else:
            value = self._detached(descriptor, is_output=True)
        WORDS[at + _NEXT], run[_FREE_LIST] = run[_FREE_LIST], descriptor
        return value

    def spend(self, descriptor: int) -> Any:
        """Give up a reference, for a value that may be a view, and is then good only until the next run."""
        if (view := self._views.get(_key_of(descriptor))) is not None:
            run = self.run
            WORDS[(descriptor >> 3) + _NEXT], run[_FREE_LIST] = run[_FREE_LIST], descriptor
            return view
        value = (
            self.share(descriptor) if WORDS[(descriptor >> 3) + _CAPACITY] > KEPT_BLOCK_BYTES else self.view(descriptor)
        )
        self.release(descriptor)
        return value

    def _detached(self, descriptor: int, *, is_output: bool = False) -> dtypes.Array:
        """An array that does not depend on the descriptor: a copy if it is small, or else the block's new owner."""
        at = descriptor >> 3
        if WORDS[at + _CAPACITY] <= KEPT_BLOCK_BYTES or (code := WORDS[at + _TYPE]) > UNROUNDED:
            return self.view(descriptor).copy()
        shape = WORDS[at + _SHAPE : at + _SHAPE + WORDS[at + _RANK]].tolist()
        block, capacity = WORDS[at + _BLOCK], WORDS[at + _CAPACITY]
        WORDS[at + _BLOCK] = WORDS[at + _CAPACITY] = 0
        if is_output:
            before, self.output_bytes = self.output_bytes, self.output_bytes + capacity
            if self.output_bytes > _BYTES_LEFT_TO_MALLOC:
                if before <= _BYTES_LEFT_TO_MALLOC:
                    self.spares.append(memory.Spares())
                return memory.borrowing(self.spares[-1], block, capacity, WORDS[at + _DATA], shape, _dtype_of(code))
        return memory.owning(block, WORDS[at + _DATA], shape, _dtype_of(code))

    def offer_spares(self) -> None:
        """Before a run: let it have the blocks of recent outputs that have died."""
        run = self.run
        for spares in self.spares:
            while spares.blocks:
                block, capacity = spares.blocks.pop()
                WORDS[(block >> 3) + Spare.NEXT], WORDS[(block >> 3) + Spare.CAPACITY] = run[_SPARES], capacity
                run[_SPARES] = block
        self.spares = self.spares[-1:] if self.output_bytes > _BYTES_LEFT_TO_MALLOC else []

    def release(self, descriptor: int) -> None:
        at = descriptor >> 3
        WORDS[at + _REFERENCES] = references = WORDS[at + _REFERENCES] - 1
        if not references:
            self._recycle(descriptor)

    def take_back(self) -> None:
        """Forget the lent values that generated code is done with."""
        descriptor, self.run[_RETURNED] = self.run[_RETURNED], 0
        while descriptor:
            following = WORDS[(descriptor >> 3) + _NEXT]
            self._recycle(descriptor)
            descriptor = following

    def _recycle(self, descriptor: int) -> None:
        at = descriptor >> 3
        for table in self.tables:
            table.pop(descriptor, None)
        if WORDS[at + _CAPACITY] > KEPT_BLOCK_BYTES:
            _free_block(descriptor)
        WORDS[at + _NEXT], self.run[_FREE_LIST] = self.run[_FREE_LIST], descriptor

    def arena(self, depth: int) -> int:
        """The owner of the memory for intermediate values, at a depth of calls."""
        while len(self._arenas) <= depth:
            self._arenas.append(self.new(PINNED))
        return self._arenas[depth]

    def shrink_arenas(self) -> None:
        """Call this after each run, while an arena is large."""
        capacities = []
        for arena in self._arenas:
            at = arena >> 3
            is_small = WORDS[at + Descriptor.PEAK] < WORDS[at + _CAPACITY] >> 2
            self._small_runs[arena] = self._small_runs.get(arena, 0) + 1 if is_small else 0
            WORDS[at + Descriptor.PEAK] = 0
            if self._small_runs[arena] >= _SMALL_RUNS:
                _free_block(arena)
            capacities.append(WORDS[at + _CAPACITY])
        self.run[Run.HAS_LARGE_ARENA] = max(capacities) > layout.LARGE_ARENA_BYTES


def describe(descriptor: int, dtype: dtypes.DType, shape: tuple[int, ...], address: int) -> None:
    at = descriptor >> 3
    WORDS[at + _TYPE], WORDS[at + _ITEM_BYTES] = dtypes.element(dtype).code, dtype.itemsize
    WORDS[at + _RANK], WORDS[at + _DATA] = len(shape), address
    for word, size in enumerate(shape, at + _SHAPE):
        WORDS[word] = size


def extent(descriptor: int) -> range:
    """The addresses of a tensor's elements."""
    at = descriptor >> 3
    if WORDS[at + _TYPE] in (layout.ABSENT, layout.OBJECT):
        return range(0)
    count = math.prod(WORDS[at + _SHAPE : at + _SHAPE + WORDS[at + _RANK]])
    return range(WORDS[at + _DATA], WORDS[at + _DATA] + count * WORDS[at + _ITEM_BYTES])


def copy_of(value: Any) -> Any:
    if isinstance(value, list):
        return [copy_of(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value


def _free_block(descriptor: int) -> None:
    at = descriptor >> 3
    block, WORDS[at + _BLOCK], WORDS[at + _CAPACITY] = WORDS[at + _BLOCK], 0, 0
    memory.free(block)


def free_spares(run: memoryview) -> None:
    """Those that a run was offered and did not need."""
    while block := run[_SPARES]:
        run[_SPARES] = WORDS[(block >> 3) + Spare.NEXT]
        memory.free(block)


def _free_all(run: memoryview) -> None:
    free_spares(run)
    while descriptor := run[Run.ALL]:
        run[Run.ALL] = WORDS[(descriptor >> 3) + Descriptor.NEXT_OF_ALL]
        _free_block(descriptor)
        memory.free(descriptor)
