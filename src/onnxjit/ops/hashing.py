"""The 32-bit MurmurHash3 of each element's bytes: UTF-8 for a string, and little-endian for a number."""

import itertools
import struct
from collections.abc import Iterable

import numpy as np

from onnxjit.graph.dtypes import INT32, INT64, STRING, UINT8, UINT32, Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import operator, prepared, require
from onnxjit.ops.text import shaped, strings

BLOCK_FACTORS, STATE_INCREMENT = (0xCC9E2D51, 0x1B873593), 0xE6546B64
FINAL_MIXES = (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)
_WORD = 0xFFFFFFFF


def _hash(key: bytes, seed: int) -> int:
    state = seed & _WORD
    for number, (block,) in enumerate(struct.iter_unpack("<I", key + bytes(-len(key) % 4))):
        state ^= _rotate(block * BLOCK_FACTORS[0] & _WORD, 15) * BLOCK_FACTORS[1] & _WORD
        if number < len(key) // 4:
            state = (_rotate(state, 13) * 5 + STATE_INCREMENT) & _WORD
    state ^= len(key) & _WORD
    for shift, factor in FINAL_MIXES:
        state = (state ^ state >> shift) * factor & _WORD
    return state


def _rotate(word: int, bits: int) -> int:
    return (word << bits | word >> 32 - bits) & _WORD


def _hashes(keys: Iterable[bytes], like: Array, positive: int, seed: int) -> Array:
    return shaped((_hash(key, seed) for key in keys), UINT32, like).view(UINT32 if positive else INT32)


@operator("com.microsoft.MurmurHash3")
def murmur_hash3(x: Array, *, positive: int = 1, seed: int = 0) -> Array:
    if x.dtype == STRING:
        return _hashes(map(str.encode, strings(x)), x, positive, seed)
    require(x.itemsize in (4, 8), f"it cannot hash {x.dtype}")
    return _hashes((number.tobytes() for number in x.flat), x, positive, seed)


@murmur_hash3.infer
def _hash_type(x: Value, *, positive: int, seed: int) -> TensorType:
    require(x.dtype.itemsize in (4, 8), f"it cannot hash {x.dtype}")
    return TensorType(UINT32 if positive else INT32, x.shape)


@prepared("onnxjit.Utf8", reason="it hands the bytes of strings to generated code")
class Utf8:
    """The bytes of all the strings, and where each string ends among them."""

    def run(self, x: Array) -> tuple[Array, Array]:
        keys = [*map(str.encode, strings(x))]
        return np.frombuffer(bytearray().join(keys), UINT8), shaped(itertools.accumulate(map(len, keys)), INT64, x)


@operator("onnxjit.HashBytes")
def hash_bytes(data: Array, ends: Array, *, positive: int = 1, seed: int = 0) -> Array:
    spans = itertools.pairwise([0, *ends.ravel().tolist()])
    return _hashes((data[start:end].tobytes() for start, end in spans), ends, positive, seed)


@hash_bytes.infer
def _hashed_bytes_type(data: Value, ends: Value, *, positive: int, seed: int) -> TensorType:
    require(data.dtype == UINT8 and ends.dtype == INT64, "it needs bytes, and where each key ends")
    return TensorType(UINT32 if positive else INT32, ends.shape)
