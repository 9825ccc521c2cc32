"""Writing a file so that readers see all of it or none of it."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from onnxjit.errors import Fail


def write_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    draft = path.parent / f".{os.urandom(8).hex()}.partial"
    try:
        with draft.open("xb") as file:
            file.writelines(pieces)
        draft.replace(path)
    except OSError as error:
        raise Fail(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
