"""A model's files, held so that whatever is read from them later is what was hashed at first.

A later plan may need a weight that no plan has packed yet, or need it packed another way. So a large file is copied to
the cache, and the session reads only that copy. Without a cache it holds the file open, and notices if it changes.
"""

import functools
import os
import stat
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath

import numpy as np
from blake3 import blake3

from onnxjit.errors import Fail, InvalidGraph, NoSuchFile
from onnxjit.graph.dtypes import Array
from onnxjit.mapped import forget_pages, whole_file
from onnxjit.runtime import cache

_MAX_HELD_BYTES = 4 << 20
_PIECE_BYTES = 256 << 10
# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class Content:
    """Bytes in memory, to be read by position."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self.size = len(data)
        self.digest = blake3(data).hexdigest()
        self._data = whole_file(data, self.digest)

    def read(self, offset: int, length: int) -> bytes:
        return self.view(offset, length).tobytes()

    def view(self, offset: int, length: int) -> Array:
        """The same, without a copy where none is needed."""
        return self._data[offset : offset + length]

    def verify(self) -> None:
        """Refuse content that is no longer what was hashed. Call this after reading."""


class _OpenFile(Content):
    """A file too large to hold. Reads share no file position, so threads and forked children may overlap."""

    def __init__(self, name: str, descriptor: int, size: int) -> None:
        self.name = name
        self.size = size
        self._descriptor = descriptor
        self._seek_lock = threading.Lock()
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.digest = _digest(self)

    def view(self, offset: int, length: int) -> Array:
        array = np.empty(max(0, min(length, self.size - offset)), np.uint8)
        self._read_into(array.data, offset)
        return array

    def _read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            try:
                count = self._read_some(buffer[: 1 << 30], offset)
            except OSError as error:
                raise NoSuchFile(f"cannot read {self.name}: {error.strerror}") from error
            if not count:
                raise self._changed()
            buffer, offset = buffer[count:], offset + count

    def verify(self) -> None:
        if _digest(self) != self.digest:
            raise self._changed()

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [buffer], offset)
        with self._seek_lock, open(self._descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer) or 0

    def _changed(self) -> Fail:
        return Fail(f"{self.name} was changed after the session opened it; make a new session")


class _Copy(Content):
    """A large file's copy in the cache, which stays mapped even if it is evicted."""

    def __init__(self, original: _OpenFile, path: Path) -> None:
        self.name, self.size, self.digest = original.name, original.size, original.digest
        self._path, self._cache = path.absolute(), cache.DiskCache(f"file {self.digest}")
        # A warm start never reads it, so an old copy is checked only when something does.
        self._is_checked = False
        self.exists = self._map() or self._write(original)

    def _map(self) -> bool:
        mapping = self._cache.map_unchecked("file")
        if mapping is None or len(mapping) < self.size:
            return False
        self._data = whole_file(mapping, self.digest)[: self.size]
        return True

    def _write(self, original: _OpenFile) -> bool:
        self._cache.write("file", pieces(original))
        self._cache.trim()
        return self._map() and self._is_sound()

    def _is_sound(self) -> bool:
        self._is_checked = True  # so that it can be read
        self._is_checked = _digest(self) == self.digest
        return self._is_checked

    def view(self, offset: int, length: int) -> Array:
        if not self._is_checked and not self._is_sound():
            original = _open(self._path, self.name, is_cached=False)
            if not (isinstance(original, _OpenFile) and original.digest == self.digest and self._write(original)):
                raise Fail(f"the cache's copy of {self.name} is damaged, and the file has changed; make a new session")
        return super().view(offset, length)


def pieces(content: Content) -> Iterator[memoryview]:
    for offset in range(0, content.size, _PIECE_BYTES):
        piece = content.view(offset, _PIECE_BYTES)
        yield piece.data
        forget_pages(piece)


def _digest(content: Content) -> str:
    state = blake3()
    for piece in pieces(content):
        state.update(piece)
    return state.hexdigest()


def _open(path: Path, name: str, *, is_cached: bool) -> Content:
    try:
        descriptor = os.open(path, _OPEN_FLAGS)
    except (OSError, ValueError) as error:
        raise NoSuchFile(f"cannot open {name}: {getattr(error, 'strerror', error)}") from error
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise NoSuchFile(f"cannot open {name}: it is not a regular file")
    if status.st_size > _MAX_HELD_BYTES:
        original = _OpenFile(name, descriptor, status.st_size)
        return copy if is_cached and (copy := _Copy(original, path)).exists else original
    with open(descriptor, "rb") as file:
        return Content(name, file.read())


class ModelSource:
    """A model given as a path or as bytes. `folder` says where the external weights of the latter lie."""

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        folder: str | os.PathLike[str] | None = None,
        *,
        may_cache: bool = False,
    ) -> None:
        self.is_cached = may_cache and cache.is_used(for_file=not isinstance(model, bytes))
        self._external: dict[str, Content] = {}
        self.path = None if isinstance(model, bytes) else Path(model)
        if isinstance(model, bytes):
            self.main = Content("the model", model)
        else:
            self.main = _open(Path(model), os.fspath(model), is_cached=self.is_cached)
        self.name = self.main.name
        self.digest = self.main.digest
        folder = folder or (self.path and self.path.parent)
        self._folder = Path(os.path.realpath(folder)) if folder else None
        # Hugging Face's cache links a model and its weights into one folder of blobs.
        self._blobs = self.path and Path(os.path.realpath(self.path)).parent

    @property
    def size(self) -> int:
        """In bytes, of all the files that are open."""
        return sum(content.size for content in (self.main, *self._external.values()))

    def read(self) -> bytes:
        data = self.main.read(0, self.main.size)
        self.main.verify()
        return data

    def external(self, location: str) -> Content:
        """A file of external weights. It is opened once and kept."""
        if location not in self._external:
            name = f"{location!r} (external weights of {self.name})"
            opened = _open(self._confined(location), name, is_cached=self.is_cached)
            self._external.setdefault(location, opened)
        return self._external[location]

    def external_digest(self, locations: Iterable[str]) -> str:
        digests = "".join(self.external(location).digest for location in locations)
        return blake3(digests.encode()).hexdigest()

    def verify(self) -> None:
        """Refuse to go on if any file was written to since it was opened."""
        for content in (self.main, *self._external.values()):
            content.verify()

    def _confined(self, location: str) -> Path:
        refusal = functools.partial("{}: the external weights {!r} {}".format, self.name, location)
        if self._folder is None:
            raise NoSuchFile(refusal("cannot be found for a model given as bytes; give its path"))
        # Windows' syntax has both separators, and drives.
        written = PureWindowsPath(location)
        if written.anchor or ".." in written.parts or "\0" in location:
            raise InvalidGraph(refusal("must be a relative path inside the model's folder"))
        target = Path(os.path.realpath(self._folder / location))
        if not target.is_relative_to(self._folder) and target.parent != self._blobs:
            raise InvalidGraph(refusal("are a link that leads out of the model's folder"))
        return target
