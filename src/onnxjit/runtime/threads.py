"""The process's one pool of worker threads. They run generated code alone, and never take the GIL."""

import ctypes
import os
import threading

import numpy as np

from onnxjit.codegen import host
from onnxjit.runtime.layout import Board, Mailbox
from onnxjit.runtime.memory import function_address
from onnxjit.runtime.plan import Plan

MAX_THREADS = 256

_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
# Not `threading`, which gevent and its like patch to make coroutines: a worker would never yield to the others.
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


class Pool:
    def __init__(self, plan: Plan) -> None:
        code = host.load([plan.code[plan.worker]])
        self._worker = code.address(plan.worker)
        code.keep_forever()
        self._board = np.zeros(Board.SIZE + MAX_THREADS * Mailbox.SIZE, np.int64)
        # Workers outlive the interpreter's modules, so the board must too.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._board))
        self.address = self._board.ctypes.data
        self.reset()

    def reset(self) -> None:
        """Start without workers, as a forked child does."""
        self._growing = threading.Lock()
        self._board[:] = 0
        # CPython's locks are portable, and work without the GIL.
        self._board[Board.SLEEP] = function_address(ctypes.pythonapi.PyThread_acquire_lock_timed)
        self._board[Board.WAKE] = function_address(ctypes.pythonapi.PyThread_release_lock)
        self._make_mailbox(0)
        self.size = 1

    def grow(self, size: int) -> None:
        with self._growing:
            for thread in range(self.size, size):
                # Counted first: were Ctrl-C to come in between, two workers could later share one scratch area.
                self.size = thread + 1
                # Where the system allows no more threads, this fails and the others take this one's tasks.
                _start_thread(self._worker, self._make_mailbox(thread))

    def _make_mailbox(self, thread: int) -> int:
        """Its address."""
        lock = _allocate_lock()
        _acquire_lock(lock, 1)
        mailbox = self._board[Board.SIZE + thread * Mailbox.SIZE :]
        mailbox[Mailbox.LOCK], mailbox[Mailbox.THREAD] = lock, thread
        return mailbox.ctypes.data


_pools: dict[None, Pool] = {}


def pool(plan: Plan) -> Pool:
    """The pool. Every plan carries a worker's code, and the first one loaded supplies it."""
    return _pools.get(None) or _pools.setdefault(None, Pool(plan))


def _after_fork() -> None:
    for existing in _pools.values():
        existing.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
