"""The formats in which an index selects four or eight elements from a fixed codebook.

`codebooks.npz` holds the tables that define these formats. They are the ggml authors', under `codebooks.LICENSE`.
"""

import functools
from pathlib import Path

import numpy as np

from onnxjit.graph.dtypes import Array
from onnxjit.ops.gguf.blocks import Blocks, Format, bit_fields, flat, scaled, spread


@functools.cache
def _codebooks() -> dict[str, Array]:
    with np.load(Path(__file__).with_name("codebooks.npz")) as tables:
        return dict(tables)


def _signed(name: str, indices: Array, is_negative: Array) -> Array:
    return flat(_codebooks()[name][indices]) * (1 - 2 * is_negative)


def _with_parity(sevens: Array) -> Array:
    """Eight sign bits from seven: the last makes the number of negative elements even."""
    return bit_fields(sevens | (np.bitwise_count(sevens) & 1) << 7, 1, 8)


def _with_control_words(blocks: Blocks, name: str, indices: Array, words: Array, unit: float) -> Array:
    """A word holds the signs of 32 elements, and their factor in its top four bits."""
    values = _signed(name, indices, _with_parity(bit_fields(words, 7, 4)))
    return scaled(values, blocks.half(0), ((words >> 28 & 15) + 0.5) * unit)


def _iq2_xxs(blocks: Blocks) -> Array:
    words = blocks.read(2, 16, "i4")
    return _with_control_words(blocks, "iq2xxs", bit_fields(words[:, ::2], 8, 4), words[:, 1::2], 0.25)


def _iq3_xxs(blocks: Blocks) -> Array:
    return _with_control_words(blocks, "iq3xxs", blocks.read(2, 64), blocks.read(66, 8, "i4"), 0.5)


def _iq2_xs(blocks: Blocks) -> Array:
    words = blocks.read(2, 32, "u2")
    values = _signed("iq2xs", words & 511, _with_parity(words >> 9))
    return scaled(values, blocks.half(0), (blocks.codes(66, 16, 4) + 0.5) / 4)


def _iq2_s(blocks: Blocks) -> Array:
    values = _signed("iq2s", blocks.codes(66, 32, 2) << 8 | blocks.read(2, 32), blocks.codes(34, 256, 1))
    return scaled(values, blocks.half(0), (blocks.codes(74, 16, 4) + 0.5) / 4)


def _iq3_s(blocks: Blocks) -> Array:
    values = _signed("iq3s", blocks.codes(66, 64, 1) << 8 | blocks.read(2, 64), blocks.codes(74, 256, 1))
    return scaled(values, blocks.half(0), 2 * blocks.codes(106, 8, 4) + 1)


def _shifted_trits(indices: Array, is_lowered: Array) -> Array:
    trits = flat(_codebooks()["iq1s"][indices])
    return trits + spread(np.where(is_lowered, -0.125, 0.125), trits)


def _iq1_s(blocks: Blocks) -> Array:
    words = blocks.read(34, 8, "u2")
    values = _shifted_trits(bit_fields(words, 3, 4) << 8 | blocks.read(2, 32), words >> 15)
    return scaled(values, blocks.half(0), 2 * (words >> 12 & 7) + 1)


def _iq1_m(blocks: Blocks) -> Array:
    nibbles, words = blocks.codes(32, 32, 4), blocks.read(48, 4, "u2")
    values = _shifted_trits((nibbles & 7) << 8 | blocks.read(0, 32), nibbles >> 3)
    # The block's scale is spread over the top nibbles of the four words.
    scale = (words >> 12 << np.arange(0, 16, 4)).sum(axis=1, keepdims=True).astype(np.uint16).view(np.float16)
    return scaled(values, scale.astype(np.float32), 2 * bit_fields(words, 3, 4) + 1)


FORMATS = {
    "iq1_s": Format(256, 50, _iq1_s),
    "iq1_m": Format(256, 56, _iq1_m),
    "iq2_xxs": Format(256, 66, _iq2_xxs),
    "iq2_xs": Format(256, 74, _iq2_xs),
    "iq2_s": Format(256, 82, _iq2_s),
    "iq3_xxs": Format(256, 98, _iq3_xxs),
    "iq3_s": Format(256, 110, _iq3_s),
}
