"""Packed weights. Each is stored once, by content, however many of a model's plans use it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

from onnxjit.runtime.cache import Cache
from onnxjit.runtime.memory import ALIGNMENT, Bytes, aligned
from onnxjit.runtime.plan import Weight


class Weights:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._files: dict[str, Bytes] = {}
        self._by_digest: dict[str, Weight] = {}

    def store(self, arrays: Sequence[npt.NDArray[Any]]) -> list[Weight]:
        """Put those that are new into one file, in order."""
        contents = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
        digests = [xxhash.xxh3_128_hexdigest(content.data) for content in contents]
        new = {
            digest: content for digest, content in zip(digests, contents, strict=True) if digest not in self._by_digest
        }
        if new:
            name = f"weights-{xxhash.xxh3_128_hexdigest(' '.join(new).encode())}"
            sizes = [-(-content.size // ALIGNMENT) * ALIGNMENT for content in new.values()]
            file, offset = aligned(sum(sizes)), 0
            for (digest, content), size in zip(new.items(), sizes, strict=True):
                file[offset : offset + content.size] = content
                file[offset + content.size : offset + size] = 0
                self._by_digest[digest] = Weight(digest, name, offset, content.size)
                offset += size
            self._cache.write(name, file.data)
            if not self._map(name):
                file.flags.writeable = False
                self._files[name] = file
        return [self._by_digest[digest] for digest in digests]

    def open(self, weights: Sequence[Weight]) -> list[Bytes] | None:
        """Their bytes, or None if the cache has lost any."""
        if not all(weight.file in self._files or self._map(weight.file) for weight in weights):
            return None
        self._by_digest |= {weight.digest: weight for weight in weights}
        return [self._files[weight.file][weight.offset : weight.offset + weight.size] for weight in weights]

    def _map(self, name: str) -> bool:
        mapping = self._cache.map(name)
        if mapping is not None:
            self._files[name] = np.frombuffer(mapping, np.uint8)
        return mapping is not None
