"""A model's files, held open so that whatever is read from them later is what was hashed at first."""

import functools
import os
import stat
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from blake3 import blake3

from onnxjit.errors import Fail, InvalidGraph, NoSuchFile

_MAX_HELD_BYTES = 4 << 20
_HASH_BUFFER_BYTES = 256 << 10
# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class Content:
    """Bytes in memory, to be read by position."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self.size = len(data)
        self.digest = blake3(data).hexdigest()
        self._data = data

    def read(self, offset: int, length: int) -> bytes:
        return self._data[offset : offset + length]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = memoryview(self._data)[offset : offset + len(buffer)]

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
        self.digest = self._hash()

    def read(self, offset: int, length: int) -> bytes:
        buffer = bytearray(max(0, min(length, self.size - offset)))
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            try:
                count = self._read_some(buffer[: 1 << 30], offset)
            except OSError as error:
                raise NoSuchFile(f"cannot read {self.name}: {error.strerror}") from error
            if not count:
                raise self._changed()
            buffer, offset = buffer[count:], offset + count

    def verify(self) -> None:
        if self._hash() != self.digest:
            raise self._changed()

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [buffer], offset)
        with self._seek_lock, open(self._descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer) or 0

    def _hash(self) -> str:
        state, buffer = blake3(), memoryview(bytearray(_HASH_BUFFER_BYTES))
        for offset in range(0, self.size, len(buffer)):
            piece = buffer[: self.size - offset]
            self.read_into(piece, offset)
            state.update(piece)
        return state.hexdigest()

    def _changed(self) -> Fail:
        return Fail(f"{self.name} was changed after the session opened it; make a new session")


def _open(path: Path, name: str) -> Content:
    try:
        descriptor = os.open(path, _OPEN_FLAGS)
    except (OSError, ValueError) as error:
        raise NoSuchFile(f"cannot open {name}: {getattr(error, 'strerror', error)}") from error
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise NoSuchFile(f"cannot open {name}: it is not a regular file")
    if status.st_size > _MAX_HELD_BYTES:
        return _OpenFile(name, descriptor, status.st_size)
    with open(descriptor, "rb") as file:
        return Content(name, file.read())


class ModelSource:
    """A model given as a path or as bytes. `folder` says where the external weights of the latter lie."""

    def __init__(self, model: str | os.PathLike[str] | bytes, folder: str | os.PathLike[str] | None = None) -> None:
        self._external: dict[str, Content] = {}
        self.path = None if isinstance(model, bytes) else Path(model)
        if isinstance(model, bytes):
            self.main = Content("the model", model)
        else:
            self.main = _open(Path(model), os.fspath(model))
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
            opened = _open(self._confined(location), f"{location!r} (external weights of {self.name})")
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
