"""Packed weights. Each is stored once, by content, however many of a model's plans use it."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from blake3 import blake3

from onnxjit.runtime.cache import Cache
from onnxjit.runtime.memory import ALIGNMENT, Bytes, aligned
from onnxjit.runtime.plan import Weight

# A mapping holds a file descriptor open, and a process has few of those.
_LEAST_MAPPED_BYTES = 1 << 20


class Weights:
    """A file stays in memory for as long as a plan uses it, whatever becomes of it in the cache."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._files: weakref.WeakValueDictionary[str, Bytes] = weakref.WeakValueDictionary()
        self._by_digest: dict[str, Weight] = {}
        # The files of the plan that is being made, which nothing else holds yet.
        self._unopened: list[Bytes] = []

    def store(self, arrays: Sequence[npt.NDArray[Any]]) -> list[Weight]:
        """Put those that are new into one file, in order."""
        contents = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
        digests = [blake3(content.data).hexdigest() for content in contents]
        self._unopened, new = [], {}
        for digest, content in zip(digests, contents, strict=True):
            known = self._by_digest.get(digest)
            if known and (file := self._files.get(known.file)) is not None:
                self._unopened.append(file)
            else:
                new[digest] = content
        if new:
            self._write(new)
        return [self._by_digest[digest] for digest in digests]

    def open(self, weights: Sequence[Weight]) -> list[Bytes] | None:
        """Their bytes, or None if the cache has lost any."""
        views = []
        for weight in weights:
            file = self._files.get(weight.file)
            if file is None and (file := self._load(weight.file)) is None:
                return None
            views.append(file[weight.offset : weight.offset + weight.size])
        self._by_digest |= {weight.digest: weight for weight in weights}
        self._unopened = []
        return views

    def forget_unused(self) -> None:
        self._by_digest = {digest: weight for digest, weight in self._by_digest.items() if weight.file in self._files}

    def _write(self, contents: dict[str, Bytes]) -> None:
        name = f"weights-{blake3(' '.join(contents).encode()).hexdigest()}"
        sizes = [-(-content.size // ALIGNMENT) * ALIGNMENT for content in contents.values()]
        block, offset, weights = aligned(sum(sizes)), 0, {}
        for (digest, content), size in zip(contents.items(), sizes, strict=True):
            block[offset : offset + content.size] = content
            block[offset + content.size : offset + size] = 0
            weights[digest] = Weight(digest, name, offset, content.size)
            offset += size
        self._cache.write(name, [block.data])
        file = self._load(name)
        self._unopened.append(self._hold(name, block.data) if file is None else file)
        self._by_digest |= weights

    def _load(self, name: str) -> Bytes | None:
        mapping = self._cache.map(name)
        if mapping is None:
            return None
        if len(mapping) >= _LEAST_MAPPED_BYTES:
            return self._hold(name, memoryview(mapping))
        with mapping:
            block = aligned(len(mapping))
            block.data[:] = mapping.read()
        return self._hold(name, block.data)

    def _hold(self, name: str, memory: memoryview) -> Bytes:
        # An array made from a buffer is the base of its views, so they keep it alive.
        file = self._files[name] = np.frombuffer(memory.toreadonly(), np.uint8)
        return file
