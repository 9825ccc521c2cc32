"""A model's files, held so that whatever is read from them later is what was hashed at first.

A later plan may need a weight that no plan has packed yet, or need it packed another way. So a session reads only a
copy that nobody saves over: in the cache, or else in a temporary file without a name, or else in memory.
"""

import contextlib
import functools
import mmap
import os
import posixpath
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from blake3 import blake3

from onnxjit.background import Background
from onnxjit.errors import Fail, InvalidGraph, MissingWeights, NoSuchFile
from onnxjit.graph.dtypes import Array
from onnxjit.mapped import forget_pages, whole_file
from onnxjit.runtime import cache

_MAX_HELD_BYTES = 4 << 20
_PIECE_BYTES = 256 << 10
# Larger, since the thread that writes waits for the GIL after each.
_WRITTEN_PIECE_BYTES = 4 << 20
# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class Content:
    """Bytes that never change, to be read by position."""

    def __init__(self, name: str, data: bytes | mmap.mmap, digest: str) -> None:
        self.name, self.size, self.digest = name, len(data), digest
        self._data = whole_file(data, digest)

    @property
    def is_ort_format(self) -> bool:
        return self.read(4, 4) == b"ORTM"

    def read(self, offset: int, length: int) -> bytes:
        return self.view(offset, length).tobytes()

    def view(self, offset: int, length: int) -> Array:
        """The same, without a copy."""
        return self._data[offset : offset + length]

    def pieces(self) -> Iterator[memoryview]:
        return _pieces_of(self.view(0, self.size))


class _Cached(Content):
    """A large file's copy in the cache, which stays mapped even if it is evicted."""

    def __init__(self, name: str, path: Path, size: int, digest: str) -> None:
        self.name, self.size, self.digest = name, size, digest
        self._path, self._cache = path.absolute(), cache.DiskCache(f"file {digest}")
        # A warm start never reads it, so an old copy is checked only when something does.
        self._is_checked = False

    def map(self) -> bool:
        mapping = self._cache.map_unchecked("file")
        if mapping is None or len(mapping) < self.size:
            return False
        self._data = whole_file(mapping, self.digest)[: self.size]
        return True

    def write(self, original: BinaryIO, meanwhile: Callable[[], None] | None = None) -> bool:
        written = blake3()  # the file may have changed since it was hashed

        def pieces() -> Iterator[bytes]:
            for piece in _pieces_in(original, _WRITTEN_PIECE_BYTES):
                written.update(piece)
                yield piece

        writing = Background(lambda: self._cache.write("file", pieces()))
        try:
            if meanwhile:
                meanwhile()
        finally:
            writing.wait()
        self._cache.trim()
        self._is_checked = "file" in self._cache.fresh and written.hexdigest() == self.digest
        self._cache.fresh.clear()
        return self.map() and self._is_sound()

    def _is_sound(self) -> bool:
        self._is_checked = self._is_checked or _digest(_pieces_of(self._data)) == self.digest
        return self._is_checked

    def view(self, offset: int, length: int) -> Array:
        if not self._is_sound():
            with _opened(self._path, self.name) as original:
                if _digest(_pieces_in(original)) != self.digest or not self.write(original):
                    raise Fail(
                        f"the cache's copy of {self.name} is damaged and cannot be made again; make a new session"
                    )
        return super().view(offset, length)


class _Deferred(Content):
    """A large file that a precompiled folder stands in for, so that it is copied only if it has to be read."""

    def __init__(self, name: str, size: int, digest: str, copy: Callable[[], Content]) -> None:
        self.name, self.size, self.digest = name, size, digest
        self._make_copy = copy

    @functools.cached_property
    def _copy(self) -> Content:
        if (copy := self._make_copy()).digest != self.digest:
            raise Fail(f"{self.name} has changed since this session was made; make a new session")
        return copy

    def view(self, offset: int, length: int) -> Array:
        return self._copy.view(offset, length)


def _pieces_of(data: Array) -> Iterator[memoryview]:
    for offset in range(0, len(data), _PIECE_BYTES):
        piece = data[offset : offset + _PIECE_BYTES]
        yield piece.data
        forget_pages(piece)


def _pieces_in(file: BinaryIO, size: int = _PIECE_BYTES) -> Iterator[bytes]:
    file.seek(0)
    while piece := file.read(size):
        yield piece


def _digest(pieces: Iterable[bytes | memoryview]) -> str:
    state = blake3()
    for piece in pieces:
        state.update(piece)
    return state.hexdigest()


def _in_memory(name: str, data: bytes) -> Content:
    return Content(name, data, _digest([data]))


def _in_temporary_file(name: str, original: BinaryIO) -> Content:
    with tempfile.TemporaryFile() as copy:
        copy.writelines(_pieces_in(original))
        copy.flush()
        return Content(name, mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ), _digest(_pieces_in(copy)))


@contextlib.contextmanager
def _opened(path: Path, name: str) -> Iterator[BinaryIO]:
    try:
        descriptor = os.open(path, _OPEN_FLAGS)
    except (OSError, ValueError) as error:
        raise NoSuchFile(f"cannot open {name}: {getattr(error, 'strerror', error)}") from error
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise NoSuchFile(f"cannot open {name}: it is not a regular file")
    try:
        with open(descriptor, "rb") as file:
            yield file
    except OSError as error:
        raise NoSuchFile(f"cannot read {name}: {error.strerror}") from error


def _copy(
    path: Path, name: str, *, is_cached: bool, is_deferred: bool = False, meanwhile: Callable[[], None] | None = None
) -> Content:
    """With the cache turned off, nothing is written to the disk."""
    with _opened(path, name) as original:
        if (is_cached or is_deferred) and os.fstat(original.fileno()).st_size > _MAX_HELD_BYTES:
            digest = _digest(_pieces_in(original))
            if is_deferred:
                copy = functools.partial(_copy, path.absolute(), name, is_cached=is_cached)
                return _Deferred(name, original.tell(), digest, copy)
            cached = _Cached(name, path, original.tell(), digest)
            if cached.map() or cached.write(original, meanwhile):
                return cached
            with contextlib.suppress(OSError, ValueError):
                return _in_temporary_file(name, original)
            original.seek(0)
        return _in_memory(name, original.read())


class ModelSource:
    """A model given as a path or as bytes. `folder` says where the external weights of the latter lie."""

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        folder: str | os.PathLike[str] | None = None,
        *,
        may_cache: bool = False,
        defers_copies: bool = False,
        while_copying: Callable[[], None] | None = None,
        in_memory: Mapping[str, bytes] | None = None,
    ) -> None:
        """`while_copying` is other work, for when a large file is new to the cache.

        `in_memory` holds files of external weights by their locations, which are then not looked for on the disk.
        """
        self._given = {posixpath.normpath(location): data for location, data in (in_memory or {}).items()}
        self.is_cached = may_cache and cache.is_used(for_file=not (isinstance(model, bytes) or self._given))
        self._copy = functools.partial(
            _copy, is_cached=self.is_cached, is_deferred=defers_copies, meanwhile=while_copying
        )
        self._external: dict[str, Content] = {}
        self.path = None if isinstance(model, bytes) else Path(model)
        if isinstance(model, bytes):
            self.main = _in_memory("the model", model)
        else:
            self.main = self._copy(Path(model), os.fspath(model))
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
        return self.main.read(0, self.main.size)

    def external(self, location: str) -> Content:
        """A file of external weights. It is opened once and kept."""
        if location not in self._external:
            self._external.setdefault(location, self._open_external(location))
        return self._external[location]

    def _open_external(self, location: str) -> Content:
        name = f"{location!r} (external weights of {self.name})"
        if (given := self._given.get(posixpath.normpath(location))) is not None:
            return _in_memory(name, given)
        try:
            return self._copy(self._confined(location), name)
        except NoSuchFile as error:
            raise MissingWeights(str(error)) from error.__cause__

    def external_digest(self, locations: Iterable[str]) -> str:
        digests = "".join(self.external(location).digest for location in locations)
        return blake3(digests.encode()).hexdigest()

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
