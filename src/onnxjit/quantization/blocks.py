"""Rounding rows of weights to a few bits, with a scale for each short block."""

from typing import NamedTuple

import numpy as np

from onnxjit.graph.dtypes import Array

_PIECE_ELEMENTS = 1 << 16  # small enough that the search stays in the processor's cache
# Steps added to a block's range. More of them make a finer grid that clips its ends; fewer shift where codes fall.
_EXTRA_STEPS = (0, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1)
_HQQ_STEPS, _HQQ_NORM, _HQQ_PENALTY, _HQQ_GROWTH = 20, 0.7, 10, 1.01  # as its authors chose them


class Rounding(NamedTuple):
    bits: int
    block_size: int
    symmetric: bool
    kept_share: float = 1  # of each block's range; the rest is clipped
    half_quadratic: bool = False


class Blocks(NamedTuple):
    codes: Array  # uint8 [rows, blocks, block size]
    scales: Array  # [rows, blocks], of the weights' type
    zero_points: Array  # uint8 [rows, blocks]; the middle code if symmetric, and floats if half-quadratic


def quantise_rows(
    rows: Array, bits: int, block_size: int, symmetric: bool, kept_share: float = 1, half_quadratic: bool = False
) -> Blocks:
    """The last block of each row is padded with zeros."""
    count, width = rows.shape
    padded = np.ascontiguousarray(np.pad(rows, [(0, 0), (0, -width % block_size)])).reshape(-1, block_size)
    if kept_share < 1:
        padded = padded.clip(padded.min(1, keepdims=True) * kept_share, padded.max(1, keepdims=True) * kept_share)
    step = max(1, _PIECE_ELEMENTS // block_size)
    parts = (padded[start : start + step] for start in range(0, len(padded), step))
    pieces = [_half_quadratic(part, bits) if half_quadratic else _quantise(part, bits, symmetric) for part in parts]
    codes, scales, zero_points = (np.concatenate(arrays) for arrays in zip(*pieces, strict=True))
    return Blocks(codes.reshape(count, -1, block_size), scales.reshape(count, -1), zero_points.reshape(count, -1))


def _quantise(blocks: Array, bits: int, symmetric: bool) -> Blocks:
    """Try a few grids for each block, fit each one's scale by least squares, and keep the one that is closest."""
    # With a column for each block, every NumPy loop below is long.
    values: Array = np.ascontiguousarray(blocks.T, np.float32)
    top, middle = (1 << bits) - 1, 1 << bits - 1
    # Blocks are brought to a peak of -1, so nothing overflows and the peak gets the side with the extra code.
    low, high = values.min(0), values.max(0)
    unit = np.where(-low >= high, -low, -high) if symmetric else np.maximum(-low, high)
    values = values / np.where(unit == 0, 1, unit)
    low, high = np.minimum(values.min(0), 0), np.maximum(values.max(0), 0)
    span = np.where(high > low, high - low, 1)

    best_fit, best_scale = np.full(len(unit), -1, np.float32), np.zeros(len(unit), np.float32)
    best_zero = np.zeros_like(best_scale)
    for extra in _EXTRA_STEPS:
        density = np.full_like(span, middle + extra) if symmetric else (top + extra) / span
        zero = np.full_like(span, middle) if symmetric else np.rint(-low * density - extra / 2).clip(0, top)
        steps = _steps(values * density, zero, top)
        agreement, energy = np.einsum("ij,ij->j", steps, values), np.einsum("ij,ij->j", steps, steps)
        scale = agreement / np.maximum(energy, 1)
        fit = agreement * scale  # the block's energy less its squared error
        is_better = fit > best_fit
        for best, candidate in ((best_fit, fit), (best_scale, scale), (best_zero, zero)):
            np.copyto(best, candidate, where=is_better)

    scales = (best_scale * unit).astype(blocks.dtype)
    stored = scales.astype(np.float32)
    codes = _steps(blocks.T / np.where(stored == 0, 1, stored), best_zero, top) + best_zero
    return Blocks(codes.T.astype(np.uint8), scales, best_zero.astype(np.uint8))


def _half_quadratic(blocks: Array, bits: int) -> Blocks:
    """Badri and Shaji's HQQ: the zero point moves by fractions, to lessen a norm that forgives outliers."""
    values: Array = np.ascontiguousarray(blocks.T, np.float32)
    top, (_, scales, whole) = (1 << bits) - 1, _quantise(blocks, bits, symmetric=False)
    scale = np.where(scales == 0, 1, scales).astype(np.float32)
    scaled, zero = values / scale, whole.astype(np.float32)
    best_zero, least_error = zero, np.full_like(zero, np.inf)
    for step in range(_HQQ_STEPS):
        codes = np.rint(scaled + zero).clip(0, top)
        error = (scaled + zero - codes) * scale
        magnitude = np.abs(error)
        total = magnitude.sum(0)
        best_zero, least_error = np.where(total < least_error, zero, best_zero), np.minimum(total, least_error)
        threshold = np.maximum(magnitude, 1e-20) ** (_HQQ_NORM - 1) / (_HQQ_PENALTY * _HQQ_GROWTH**step)
        outliers = np.sign(error) * np.maximum(magnitude - threshold, 0)
        zero = (codes - scaled + outliers / scale).mean(0)
    zero_points = best_zero.astype(blocks.dtype)
    return Blocks(np.rint(scaled + zero_points).clip(0, top).T.astype(np.uint8), scales, zero_points)


def _steps(scaled: Array, zero: Array, top: int) -> Array:
    """The nearest codes, counted from the zero point. Overwrites `scaled`."""
    np.rint(scaled, out=scaled)
    return np.minimum(np.maximum(scaled, -zero, out=scaled), top - zero, out=scaled)


def packed(codes: Array, bits: int) -> Array:
    """Several codes to a byte along the last axis, low bits first."""
    per_byte = 8 // bits
    codes = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, -codes.shape[-1] % per_byte)])
    return np.bitwise_or.reduce([codes[..., index::per_byte] << index * bits for index in range(per_byte)])
