"""The formats that hold one code for each element."""

import numpy as np

from onnxjit.graph.dtypes import Array
from onnxjit.ops.gguf.blocks import Blocks, Format, flat, scaled

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# Twice the values of float4e2m1, so the scales that go with them are halved.
_DOUBLED_FLOAT4 = np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).ravel()


def _nibbles(blocks: Blocks, offset: int, count: int = 32) -> Array:
    return blocks.codes(offset, count, 4, run=16)


def _five_bits(blocks: Blocks, offset: int) -> Array:
    return blocks.codes(offset, 32, 1) << 4 | _nibbles(blocks, offset + 4)


def _affine(codes: Array, scale: Array, factors: Array, least: Array, least_factors: Array) -> Array:
    return scaled(codes, scale, factors) - scaled(np.ones_like(codes), least, least_factors)


def _q2_k(blocks: Blocks) -> Array:
    factors = blocks.read(0, 16)
    return _affine(blocks.codes(16, 256, 2, run=32), blocks.half(80), factors & 15, blocks.half(82), factors >> 4)


def _q3_k(blocks: Blocks) -> Array:
    codes = blocks.codes(0, 256, 1, run=32) << 2 | blocks.codes(32, 256, 2, run=32)
    factors = blocks.codes(104, 16, 2, run=4) << 4 | blocks.codes(96, 16, 4, run=8)
    return scaled(codes - 4, blocks.half(108), factors - 32)


def _with_six_bit_factors(blocks: Blocks, codes: Array) -> Array:
    """Four factors have a byte each. The other four have a nibble, and the top bits of those bytes."""
    of_scale, of_least, nibbles = np.hsplit(blocks.read(4, 12), 3)
    factors = np.hstack([of_scale & 63, of_scale >> 6 << 4 | nibbles & 15])
    least_factors = np.hstack([of_least & 63, of_least >> 6 << 4 | nibbles >> 4])
    return _affine(codes, blocks.half(0), factors, blocks.half(2), least_factors)


def _q5_k(blocks: Blocks) -> Array:
    return _with_six_bit_factors(blocks, blocks.codes(16, 256, 1, run=32) << 4 | blocks.codes(48, 256, 4, run=32))


def _q6_k(blocks: Blocks) -> Array:
    codes = blocks.codes(128, 256, 2, run=32) << 4 | blocks.codes(0, 256, 4, run=64)
    return scaled(codes - 32, blocks.half(208), blocks.read(192, 16, "i1"))


def _iq4_xs(blocks: Blocks) -> Array:
    factors = blocks.codes(2, 8, 2) << 4 | blocks.codes(4, 8, 4)
    return scaled(_NONLINEAR[_nibbles(blocks, 8, 256)], blocks.half(0), factors - 32)


def _tq1_0(blocks: Blocks) -> Array:
    def trits(offset: int, run: int, per_byte: int) -> Array:
        """A byte is a base-3 fraction of 256, whose digits are shifted out at the top."""
        shifted = blocks.read(offset, run)[:, None] * 3 ** np.arange(per_byte)[:, None] % 256
        return flat(shifted * 3 >> 8)

    return scaled(np.hstack([trits(0, 32, 5), trits(32, 16, 5), trits(48, 4, 4)]) - 1, blocks.half(52))


def _mxfp4(blocks: Blocks) -> Array:
    return scaled(_DOUBLED_FLOAT4[_nibbles(blocks, 1)], np.ldexp(np.float32(1), blocks.read(0, 1) - 128))


def _nvfp4(blocks: Blocks) -> Array:
    # Each scale is an unsigned float8e4m3 whose NaN counts as zero.
    encoded = blocks.read(0, 4)
    exponent, mantissa = encoded >> 3 & 15, encoded & 7
    scales = np.ldexp((mantissa + 8 * (exponent > 0)).astype(np.float32), np.maximum(exponent, 1) - 11)
    return scaled(_DOUBLED_FLOAT4[blocks.codes(4, 64, 4, run=8)], np.where(encoded == 127, 0, scales))


FORMATS = {
    "q1_0": Format(128, 18, lambda blocks: scaled(2 * blocks.codes(2, 128, 1) - 1, blocks.half(0))),
    "q2_0": Format(64, 18, lambda blocks: scaled(blocks.codes(2, 64, 2) - 1, blocks.half(0))),
    "q4_0": Format(32, 18, lambda blocks: scaled(_nibbles(blocks, 2) - 8, blocks.half(0))),
    "q4_1": Format(32, 20, lambda blocks: scaled(_nibbles(blocks, 4), blocks.half(0)) + blocks.half(2)),
    "q5_0": Format(32, 22, lambda blocks: scaled(_five_bits(blocks, 2) - 16, blocks.half(0))),
    "q5_1": Format(32, 24, lambda blocks: scaled(_five_bits(blocks, 4), blocks.half(0)) + blocks.half(2)),
    "q8_0": Format(32, 34, lambda blocks: scaled(blocks.read(2, 32, "i1"), blocks.half(0))),
    "q8_1": Format(32, 36, lambda blocks: scaled(blocks.read(4, 32, "i1"), blocks.half(0))),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, lambda blocks: _with_six_bit_factors(blocks, blocks.codes(16, 256, 4, run=32))),
    "q5_k": Format(256, 176, _q5_k),
    "q6_k": Format(256, 210, _q6_k),
    "q8_k": Format(256, 292, lambda blocks: scaled(blocks.read(4, 256, "i1"), blocks.read(0, 1, "f4"))),
    "iq4_nl": Format(32, 18, lambda blocks: scaled(_NONLINEAR[_nibbles(blocks, 2)], blocks.half(0))),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "tq1_0": Format(256, 54, _tq1_0),
    "tq2_0": Format(256, 66, lambda blocks: scaled(blocks.codes(0, 256, 2, run=32) - 1, blocks.half(64))),
    "mxfp4": Format(32, 17, _mxfp4),
    "nvfp4": Format(64, 36, _nvfp4),
}
