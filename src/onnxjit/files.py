"""Writing a file so that readers see all of it or none of it."""

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from onnxjit.errors import Fail

_DRAFT_SUFFIX = ".partial"
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


def write_atomically(path: Path, pieces: Iterable[bytes | memoryview], mode: int = 0o666) -> None:
    draft = path.parent / f".{os.urandom(8).hex()}{_DRAFT_SUFFIX}"
    try:
        with open(os.open(draft, _NEW_FILE, mode), "wb") as file:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                _lock(file.fileno())
            file.writelines(pieces)
        draft.replace(path)
    except OSError as error:
        raise Fail(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def remove_abandoned_drafts(folder: Path) -> None:
    """Those of processes that were killed. A writer that is still at work holds a lock on its draft."""
    with contextlib.suppress(OSError):
        for draft in folder.glob(f".*{_DRAFT_SUFFIX}"):
            with contextlib.suppress(OSError):
                with draft.open("rb") as file:
                    _lock(file.fileno())
                draft.unlink()


def _lock(descriptor: int) -> None:
    # Windows needs none, since it refuses to remove a file that is open.
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
