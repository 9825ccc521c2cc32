"""The process's one pool of worker threads. They run generated code alone, and never take the GIL."""

import ctypes
import mmap
import os
import threading

import numpy as np
import numpy.typing as npt

from onnxjit.codegen import host
from onnxjit.runtime.cores import default_count
from onnxjit.runtime.layout import APART, MAX_BOARDS, MAX_THREADS, Board, Pool, Sleeper
from onnxjit.runtime.memory import address_of, function_address
from onnxjit.runtime.plan import Plan

_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
# Not `threading`, which gevent and its like patch to make coroutines: a worker would never yield to the others.
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


class ThreadPool:
    def __init__(self, plan: Plan) -> None:
        code = host.load([plan.code[plan.worker]])
        self._worker = code.address(plan.worker)
        code.keep_forever()
        self._sleepers, self._boards = _lasting(MAX_THREADS, Sleeper.SIZE), _lasting(MAX_BOARDS, Board.SIZE)
        self._shares, words = _lasting(MAX_BOARDS, MAX_THREADS * APART), _lasting(1, Pool.SIZE)[0]
        self.address, self.words = address_of(words), words.data
        # CPython's locks are portable, and work without the GIL.
        words[Pool.SLEEP] = function_address(ctypes.pythonapi.PyThread_acquire_lock)
        words[Pool.WAKE] = function_address(ctypes.pythonapi.PyThread_release_lock)
        words[Pool.SLEEPERS], words[Pool.BOARDS] = address_of(self._sleepers), address_of(self._boards)
        words[Pool.BOARD_COUNT] = MAX_BOARDS
        self.reset()

    def reset(self) -> None:
        """Start without workers or launches, as a forked child does."""
        self._growing, self.size = threading.Lock(), 1
        self._shares[: self.words[Pool.BOARDS_USED]] = 0
        self.words[Pool.WORKERS] = self.words[Pool.BOARDS_USED] = self.words[Pool.CALLERS] = 0
        self._boards[:] = 0
        self._boards[:, Board.SHARES] = [*map(address_of, self._shares)]
        self._boards[:, Board.CALLER + Sleeper.LOCK] = [_taken_lock() for _ in self._boards]

    def grow(self, threads: int) -> int:
        """Have workers for as many runs of this size as have ever overlapped, if there are cores. Gives that many."""
        with self._growing:
            overlapping, workers = max(self.words[Pool.BOARDS_USED], 1), threads - 1
            if overlapping > 1:
                cores = self.words[Pool.CORES] = min(default_count(), MAX_THREADS)
                workers = max(workers, min(workers * overlapping, cores - 2))
            for number in range(self.size - 1, workers):
                # Counted first: were Ctrl-C to come in between, two workers could later share one seat.
                self.size = number + 2
                sleeper = self._sleepers[number]
                sleeper[: Sleeper.NUMBER + 1] = 0, _taken_lock(), self.address, number
                # Where the system allows no more threads, this fails and the others take this one's tasks.
                _start_thread(self._worker, address_of(sleeper))
                self.words[Pool.WORKERS] = number + 1
            return overlapping


def _lasting(rows: int, words: int) -> npt.NDArray[np.int64]:
    """Zeros that start on a page. Workers outlive the interpreter's modules, so these must too."""
    array = np.frombuffer(mmap.mmap(-1, 8 * rows * words, access=mmap.ACCESS_COPY), np.int64)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(array))
    return array.reshape(rows, words)


def _taken_lock() -> int:
    lock = _allocate_lock()
    _acquire_lock(lock, 1)
    return lock


_pools: dict[None, ThreadPool] = {}


def pool(plan: Plan) -> ThreadPool:
    """The pool. Every plan carries a worker's code, and the first one loaded supplies it."""
    return _pools.get(None) or _pools.setdefault(None, ThreadPool(plan))


def _after_fork() -> None:
    for existing in _pools.values():
        existing.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
