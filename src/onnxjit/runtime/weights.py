"""The weight store. Each weight is kept once, however many of a model's plans use it, and is mapped from the cache."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from blake3 import blake3

from onnxjit.background import Background
from onnxjit.mapped import fingerprint, forget_pages
from onnxjit.runtime.cache import Cache
from onnxjit.runtime.layout import ALIGNMENT
from onnxjit.runtime.memory import Bytes, aligned
from onnxjit.runtime.plan import Weight

Array = npt.NDArray[Any]

# A mapping holds a file descriptor open, and a process has few of those.
_LEAST_MAPPED_BYTES = 1 << 20
# New weights wait in memory until they fill a file. Files grow with the model, so that there are few of them.
_LEAST_FILE_BYTES, _FILE_GROWTH = 16 << 20, 1 / 16


class _NewFile(NamedTuple):
    name: str
    size: int
    arrays: dict[str, Array]
    weights: dict[str, Weight]
    writing: Background


class Weights:
    """A file stays in memory for as long as a plan uses it, whatever becomes of it in the cache."""

    def __init__(self, cache: Cache, precompiled: Cache | None = None) -> None:
        self._cache, self._precompiled = cache, precompiled or Cache()
        self._files: weakref.WeakValueDictionary[str, Bytes] = weakref.WeakValueDictionary()
        self._known: dict[str, Weight] = {}
        self._waiting: dict[str, Array] = {}
        self._rarely_read: dict[str, bool] = {}
        self._waiting_bytes = self._written_bytes = 0
        # One file is written while the next is packed.
        self._new_file: _NewFile | None = None
        # The files of the plan that is being made, which nothing else holds yet.
        self._unopened: dict[str, Bytes] = {}

    def put(self, array: Array) -> str:
        """Store an array, and give its key."""
        return self.derive(array, "", lambda: array)[0]

    def derive(
        self, source: Array, method: str, make: Callable[[], Array], *, is_rarely_read: bool = False
    ) -> tuple[str, str, list[int]]:
        """Store what `make` makes of `source`, unless `method` has before. Gives its key, dtype and shape."""
        key = blake3(f"{fingerprint(source)} {method}".encode()).hexdigest(16)
        if self._new_file and key in self._new_file.arrays:
            self._finish_writing()
        if (known := self._known.get(key)) and (file := self._file(known.file)) is not None:
            self._unopened[known.file] = file
            return key, known.dtype, known.shape
        if key not in self._waiting:
            self._waiting[key] = make()
            self._waiting_bytes += self._waiting[key].nbytes
            self._rarely_read[key] = is_rarely_read
            forget_pages(source)
        made = self._waiting[key]
        if self._waiting_bytes >= max(_LEAST_FILE_BYTES, self._written_bytes * _FILE_GROWTH):
            self._write()
        return key, made.dtype.name, list(made.shape)

    def begin_writing(self) -> None:
        """Of those that wait, if they are enough for a file, since few more will come."""
        if self._waiting_bytes >= _LEAST_MAPPED_BYTES:
            self._write()

    def locate(self, keys: Iterable[str]) -> list[Weight]:
        if self._waiting:
            self._write()
        self._finish_writing()
        return [self._known[key] for key in keys]

    def learn(self, weights: Iterable[Weight]) -> None:
        """Take note of a cached plan's weights, so that a new plan need not pack them again."""
        self._known = {weight.key: weight for weight in weights} | self._known

    def open(self, weights: Iterable[Weight]) -> dict[str, Bytes] | None:
        """The bytes of each by its key, or None if the cache has lost any."""
        views = {}
        for weight in weights:
            if (file := self._file(weight.file)) is None:
                return None
            views[weight.key], self._known[weight.key] = file[weight.offset : weight.offset + weight.size], weight
        self._unopened = {}
        return views

    def forget_unused(self) -> None:
        self._known = {key: weight for key, weight in self._known.items() if weight.file in self._files}

    def _write(self) -> None:
        self._finish_writing()
        # Those that are rarely read lie together, so that their pages stay on disk until they are wanted.
        arrays = {key: self._waiting[key] for key in sorted(self._waiting, key=self._rarely_read.__getitem__)}
        self._waiting, self._rarely_read, self._waiting_bytes = {}, {}, 0
        name, size, weights = f"weights-{blake3(' '.join(arrays).encode()).hexdigest(16)}", 0, {}
        for key, array in arrays.items():
            weights[key] = Weight(key, array.dtype.name, list(array.shape), name, size, array.nbytes)
            size += array.nbytes + -array.nbytes % ALIGNMENT
        writing = Background(lambda: self._cache.write(name, _pieces(arrays.values())))
        self._new_file = _NewFile(name, size, arrays, weights, writing)
        self._written_bytes += size

    def _finish_writing(self) -> None:
        if self._new_file is None:
            return
        (name, size, arrays, weights, writing), self._new_file = self._new_file, None
        writing.wait()
        file = self._file(name)
        self._unopened[name] = self._held(name, size, _pieces(arrays.values())) if file is None else file
        self._known |= weights

    def _file(self, name: str) -> Bytes | None:
        if (file := self._files.get(name)) is not None:
            return file
        if (mapping := self._precompiled.map(name) or self._cache.map(name)) is None:
            return None
        if len(mapping) >= _LEAST_MAPPED_BYTES:
            return self._files.setdefault(name, np.frombuffer(mapping, np.uint8))
        with mapping:
            return self._held(name, len(mapping), [mapping.read()])

    def _held(self, name: str, size: int, pieces: Iterable[bytes | memoryview]) -> Bytes:
        block, start = aligned(size).data, 0
        for piece in pieces:
            block[start : start + len(piece)] = piece
            start += len(piece)
        # An array made from a buffer is the base of its views, so they keep it alive.
        return self._files.setdefault(name, np.frombuffer(block.toreadonly(), np.uint8))


def _pieces(arrays: Iterable[Array]) -> Iterator[bytes | memoryview]:
    for array in arrays:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        yield bytes(-array.nbytes % ALIGNMENT)
        forget_pages(array)
