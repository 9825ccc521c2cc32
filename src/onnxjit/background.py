"""Doing one piece of work, which mostly waits or runs without the GIL, while the caller does another."""

import threading
from collections.abc import Callable


class Background:
    def __init__(self, work: Callable[[], object]) -> None:
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._do, args=(work,), name="onnxjit-background")
        try:
            self._thread.start()
        except RuntimeError:  # at the limit of threads, or at exit
            work()

    def _do(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error

    def wait(self) -> None:
        """Raises what the work raised. In a child that was forked meanwhile, the work stays undone."""
        if self._thread.is_alive():
            self._thread.join()
        error, self._error = self._error, None
        if error:
            raise error
