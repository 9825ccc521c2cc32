"""Reading the fields of many blocks at once. Every array here has one row for each block."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnxjit.graph.dtypes import Array


class Blocks(NamedTuple):
    rows: Array

    def read(self, offset: int, count: int, dtype: str = "u1") -> Array:
        """Little-endian numbers, from this byte on."""
        field = np.dtype(dtype).newbyteorder("<")
        numbers = np.ascontiguousarray(self.rows[:, offset : offset + count * field.itemsize]).view(field)
        return numbers.astype(np.float32 if field.kind == "f" else np.int32)

    def half(self, offset: int) -> Array:
        return self.read(offset, 1, "f2")

    def codes(self, offset: int, count: int, bits: int, run: int = 1) -> Array:
        """Codes of under a byte. Each `run` bytes give their lowest codes first, then their next lowest, and so on."""
        runs = self.read(offset, count * bits // 8).reshape(len(self.rows), -1, 1, run)
        return flat(runs >> np.arange(0, 8, bits, dtype=np.int32)[:, None] & (1 << bits) - 1)


class Format(NamedTuple):
    elements: int
    size: int  # in bytes
    decode: Callable[[Blocks], Array]


def flat(x: Array) -> Array:
    return x.reshape(len(x), -1)


def bit_fields(words: Array, bits: int, count: int) -> Array:
    """The lowest `count` fields of each word."""
    return flat(words[..., None] >> np.arange(count) * bits & (1 << bits) - 1)


def scaled(values: Array, scale: Array, factors: Array | None = None) -> Array:
    """Values times the block's scale and, if they are given, one factor for each equal part of the block."""
    scales = scale if factors is None else scale * factors.astype(np.float32)
    return spread(scales, values) * values.astype(np.float32)


def spread(parts: Array, like: Array) -> Array:
    return parts.repeat(like.shape[1] // parts.shape[1], axis=1)
