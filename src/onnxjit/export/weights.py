"""An export's file of weights: a checksum and the notice, and then each weight once, aligned.

The library holds the same checksum. It is a sum of scrambled words, so that NumPy and five lines of C are both quick.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from onnxjit.export import NOTICE
from onnxjit.runtime.layout import ALIGNMENT
from onnxjit.runtime.memory import Bytes

CHECKSUM_STEP, CHECKSUM_FACTOR = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93
_CHECKSUM_BYTES, _PIECE_BYTES = 8, 1 << 20


class WeightFile:
    def __init__(self, weights: Mapping[str, Bytes]) -> None:
        self._weights, self.offsets, self.size = weights, dict[str, int](), ALIGNMENT
        for key, weight in weights.items():
            self.offsets[key] = self.size
            self.size += len(weight) + -len(weight) % ALIGNMENT
        self.checksum, position = 0, 0
        for piece in self._body():
            words = np.frombuffer(piece, np.uint64)
            mixed = words + np.arange(position, position + len(words), dtype=np.uint64) * CHECKSUM_STEP
            mixed = (mixed ^ mixed >> 32) * CHECKSUM_FACTOR
            self.checksum = (self.checksum + int((mixed ^ mixed >> 29).sum())) % (1 << 64)
            position += len(words)

    def _body(self) -> Iterator[bytes]:
        yield NOTICE.encode().ljust(ALIGNMENT - _CHECKSUM_BYTES)
        for weight in self._weights.values():
            for start in range(0, len(weight), _PIECE_BYTES):
                piece = weight[start : start + _PIECE_BYTES].tobytes()
                yield piece + bytes(-len(piece) % ALIGNMENT)

    def pieces(self) -> Iterator[bytes]:
        yield self.checksum.to_bytes(_CHECKSUM_BYTES, "little")
        yield from self._body()
