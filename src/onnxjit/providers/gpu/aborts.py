"""Surviving a native call that aborts, as wgpu's submit does when it finds the device lost.

Asking first is no use, since a submit is often how a loss comes to light. `abort` ends the process only
once its signal's handler has returned. So such calls are made on a thread that can be spared, and for as
long as each lasts there is a handler that, on that thread, reports the failure and never returns.
"""

import ctypes
import functools
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_SIGACTION_BYTES = 256  # more than any system's `struct sigaction`, which is only saved and put back


def survive(call: Callable[[], T]) -> T:
    """The call's result, or a `RuntimeError` if it aborts."""
    if sys.platform == "win32":  # Rust aborts there without a signal
        return call()
    outcome: Future[T] = Future()
    with _lock:
        _caller().calls.put((call, outcome))
    return outcome.result()


class _Caller:
    def __init__(self) -> None:
        self.calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._libc, self._usual_action = ctypes.CDLL(None), ctypes.create_string_buffer(_SIGACTION_BYTES)
        # Python's own signal handlers run later, on the main thread.
        self._handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(self._aborted)
        self._start()

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="onnxjit-submit", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while True:
            self._make(*self.calls.get())

    def _make(self, call: Callable[[], T], outcome: Future[T]) -> None:
        self._outcome = outcome
        self._libc.sigaction(signal.SIGABRT, None, self._usual_action)
        self._libc.signal(signal.SIGABRT, self._handler)
        try:
            try:
                result = call()
            finally:
                self._restore()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    def _restore(self) -> None:
        self._libc.sigaction(signal.SIGABRT, self._usual_action, None)

    def _aborted(self, number: int) -> None:
        self._restore()
        if threading.current_thread() is not self._thread:
            signal.raise_signal(number)
            return
        self._outcome.set_exception(RuntimeError("the driver's library aborted, and may have printed why"))
        self._start()
        threading.Event().wait()


_caller, _lock = functools.cache(_Caller), threading.Lock()
