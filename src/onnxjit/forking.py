"""Making a fork wait while other threads load or compile.

That work imports modules and takes locks inside libraries. A child forked in the middle of it would
inherit those locks with nobody to release them.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

# A fork holds this, so no further work starts while it waits.
_gate = threading.RLock()
# For each thread at such work, a lock that it holds until it is done.
_at_work: dict[int, contextlib.AbstractContextManager[Any]] = {}
_held_across: list[Any] = []
_waits: list[Callable[[], None]] = []


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    thread, working = threading.get_ident(), threading.RLock()
    if thread in _at_work:
        yield
        return
    with working:
        try:
            with _gate:
                _at_work[thread] = working
            yield
        finally:
            _at_work.pop(thread, None)


def hold_across(lock: Any) -> None:
    """For a library's lock that is also taken outside `postponed`."""
    _held_across.append(lock)


def wait_first(wait: Callable[[], None]) -> None:
    """For threads that are started inside `postponed`, and outlive it."""
    _waits.append(wait)


def _before() -> None:
    _gate.acquire()
    for working in list(_at_work.values()):
        with working:
            pass
    for wait in _waits:
        wait()
    for lock in _held_across:
        lock.__enter__()


def _after() -> None:
    for lock in _held_across:
        lock.__exit__(None, None, None)
    _gate.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
