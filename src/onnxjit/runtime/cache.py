"""The disk cache. It holds executable code, so it is private; it is disposable, so no fault in it stops a run.

Each model has a folder of entries, named by a cryptographic hash so that no model can pass for another. An entry ends
with a checksum of its name and content, which finds damage. It is written once, and only ever removed by unlinking.
A precompiled folder is the same, but is trusted because it was named, and so may belong to anyone.
"""

import contextlib
import mmap
import os
import random
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import platformdirs
import xxhash
from blake3 import blake3

from onnxjit.errors import Fail
from onnxjit.files import remove_abandoned_drafts, write_atomically

DEFAULT_LIMIT_BYTES = 20 << 30
_CHECKSUM_BYTES = 16
_FOLDER_PREFIX = "model-"
# A folder's name starts with this much of its model's digest, so that those of one model can be found.
_FAMILY_DIGITS = 8
# Entries are mapped, so a copy over one would change running code. Windows refuses that by itself, and would also
# refuse to remove a read-only file.
_ENTRY_MODE = 0o600 if os.name == "nt" else 0o400


def root() -> Path:
    return Path(os.environ.get("ONNXJIT_CACHE_DIR") or platformdirs.user_cache_dir("onnxjit", appauthor=False))


def is_used(*, for_file: bool) -> bool:
    """A model that is given as bytes may have been decrypted, so it stays off the disk unless a folder is named."""
    is_off = os.environ.get("ONNXJIT_CACHE", "").lower() in ("0", "off", "false", "no")
    return not is_off and (for_file or bool(os.environ.get("ONNXJIT_CACHE_DIR")))


def folder_name(key: str, model: str) -> str:
    return f"{_FOLDER_PREFIX}{model[:_FAMILY_DIGITS]}{blake3(key.encode()).hexdigest()}"


def folders_of(folder: Path, model: str) -> list[Path]:
    """Those for a model with this digest, whoever made them and however."""
    return sorted(path for path in folder.iterdir() if path.name.startswith(_FOLDER_PREFIX + model[:_FAMILY_DIGITS]))


class Usage(NamedTuple):
    last_used: float
    size: int
    folder: Path


def usage(folder: Path) -> list[Usage]:
    """Each model's folder, the longest unused first."""
    found = []
    for model in folder.glob(f"{_FOLDER_PREFIX}{'[0-9a-f]' * 32}*"):
        with contextlib.suppress(OSError):
            entries = model.iterdir() if os.access(model, os.R_OK) else ()
            found.append(Usage(model.stat().st_mtime, sum(entry.stat().st_size for entry in entries), model))
    return sorted(found)


def evict(folder: Path, limit: int, spare: Path | None = None) -> None:
    """Remove models, the longest unused first, until at most `limit` bytes are left."""
    for model in usage(folder):
        remove_abandoned_drafts(model.folder)
        with contextlib.suppress(OSError):
            os.utime(model.folder, (model.last_used, model.last_used))
    models = usage(folder)
    total = sum(model.size for model in models)
    for model in models:
        if total > limit and model.folder != spare:
            shutil.rmtree(model.folder, ignore_errors=True)
            total -= model.size


class Cache:
    """A cache that keeps nothing, for sessions that do without one."""

    fault: str | None = None  # why an entry that is there could not be used

    def read(self, name: str) -> bytes | None:
        return None

    def map(self, name: str) -> mmap.mmap | None:
        """An entry as shared, read-only memory."""
        return None

    def write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        pass

    def trim(self) -> None:
        """Hold the whole cache to its limit, sparing these entries."""


class Folder(Cache):
    """One model's entries, to be read. Those of a private folder must be this user's alone."""

    def __init__(self, folder: Path, *, is_private: bool = False) -> None:
        self.folder, self._is_private = folder, is_private
        self.fresh: set[str] = set()  # the entries that have just been written, and not mapped yet

    def names(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir() if not path.name.startswith("."))

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError), self._open(name) as file:
            data = file.read()
            content = data[:-_CHECKSUM_BYTES]
            checksum = self._checksum(name)
            checksum.update(content)
            if checksum.digest() == data[-_CHECKSUM_BYTES:]:
                return content
            self.fault = f"the entry {name} is damaged"
        return None

    def map_unchecked(self, name: str) -> mmap.mmap | None:
        """For an entry that is seldom read, and whose reader knows what it should hold. The checksum follows it."""
        with contextlib.suppress(OSError, ValueError), self._open(name) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return None

    def map(self, name: str) -> mmap.mmap | None:
        with contextlib.suppress(OSError), self._open(name) as file:
            # Checked through a small buffer: pages read through the mapping would count as this process's memory.
            left, checksum = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES, self._checksum(name)
            if name in self.fresh:
                self.fresh.discard(name)
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            while left > 0 and (chunk := file.read(min(left, 1 << 18))):
                checksum.update(chunk)
                left -= len(chunk)
            if file.read() == checksum.digest():
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self.fault = f"the entry {name} is damaged"
        return None

    def _with_checksum(self, name: str, pieces: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        checksum = self._checksum(name)
        for piece in pieces:
            checksum.update(piece)
            yield piece
        yield checksum.digest()

    def _checksum(self, name: str) -> xxhash.xxh3_128:
        return xxhash.xxh3_128(f"{self.folder.name}/{name}".encode())

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        try:
            if self._is_private:
                _require_private(self.folder.lstat())
            with open(self.folder / name, "rb") as file:
                # The open file is checked as well, since the folder could have been swapped in between.
                if self._is_private:
                    _require_private(os.fstat(file.fileno()))
                yield file
        except PermissionError as error:
            self.fault = "it is closed to this user" if error.errno else str(error)
            raise


class Published(Folder):
    """One model's entries in a precompiled folder that is being written. Here a failure to write is an error."""

    def __init__(self, root: Path, key: str, model: str) -> None:
        super().__init__(root / folder_name(key, model))
        # Whatever the umask. A folder that has other things in it is left as its owner wants it.
        for folder in (*reversed(root.parents), root, self.folder):
            if not folder.exists() or (folder == root and not any(root.iterdir())):
                folder.mkdir(exist_ok=True)
                with contextlib.suppress(PermissionError):  # a mount may be another user's
                    folder.chmod(folder.stat().st_mode | 0o555)

    def write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        write_atomically(self.folder / name, self._with_checksum(name, pieces), _ENTRY_MODE)
        (self.folder / name).chmod(_ENTRY_MODE | 0o444)


class DiskCache(Folder):
    """One model's entries in the cache."""

    def __init__(self, key: str, model: str = "") -> None:
        # The user is part of the name, so that several can share one root.
        user = os.geteuid() if hasattr(os, "geteuid") else 0
        super().__init__(root().absolute() / folder_name(f"{user} {key}", model), is_private=True)
        self._written = 0
        with contextlib.suppress(OSError):
            _require_private(self.folder.lstat())
            remove_abandoned_drafts(self.folder)
            os.utime(self.folder)

    def write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        with contextlib.suppress(OSError, Fail):
            self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(0o700, exist_ok=True)
            _require_private(self.folder.lstat())
            write_atomically(self.folder / name, self._with_checksum(name, pieces), _ENTRY_MODE)
            self._written += (self.folder / name).stat().st_size
            self.fresh.add(name)

    def trim(self) -> None:
        # Listing every model is slow, so it is done about once for each thousandth of the limit that is written.
        setting = os.environ.get("ONNXJIT_CACHE_BYTES", "")
        limit = int(setting) if setting.isdecimal() else DEFAULT_LIMIT_BYTES
        written, self._written = self._written, 0
        if 1000 * written > limit * random.SystemRandom().random():
            with contextlib.suppress(OSError):
                evict(self.folder.parent, limit, self.folder)


def _require_private(status: os.stat_result) -> None:
    if stat.S_ISLNK(status.st_mode):
        raise PermissionError("it is a link, which could lead anywhere")
    if hasattr(os, "geteuid") and status.st_uid != os.geteuid():
        raise PermissionError("it belongs to another user")
    if hasattr(os, "geteuid") and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("other users can write to it")
