"""Sampling an image at computed places. A grid's coordinates run from -1 to 1, and name the last axis first."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, maximum, product
from onnxjit.graph.dtypes import DType
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require

# Where the pixels that each mode reads lie, from the one at or below the position.
_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_MAX_TAPS = 1024
_CUBIC_SHARPNESS = -0.75
# Positions are clamped to this, so that infinite ones still convert to integers.
_FAR = 2.0**40


class _Tap(NamedTuple):
    """One of the pixels that are read along an axis."""

    pixel: Value  # an index into the flattened image, and always within it
    inside: Value  # whether it was within the image before padding moved it
    distance: Value  # from the position, in pixels


def _number(b: Builder, dim: Dim, dtype: DType) -> Value:
    return b.cast(b.dims(dim), dtype)


@composite("GridSample")
def grid_sample(
    b: Builder, x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    require(mode in _OFFSETS, f"there is no mode {mode!r}")
    require(padding_mode in ("zeros", "border", "reflection"), f"there is no padding_mode {padding_mode!r}")
    require(x.rank >= 3 and grid.rank == x.rank, "the image and the grid must have one rank, of at least 3")
    batch, channels, *sizes = x.shape
    require(grid.shape[0] == batch and grid.shape[-1] == len(sizes), "the grid must be [batch, ..., image axes]")
    require(dtypes.is_float(grid.dtype), "the grid must hold floats")
    require(all(size > 0 for size in sizes), "the image is empty")
    require(len(_OFFSETS[mode]) ** len(sizes) <= _MAX_TAPS, f"it would read over {_MAX_TAPS} pixels for each result")
    is_blended = mode != "nearest"
    blend_type = dtypes.widened(x.dtype) if dtypes.is_float(x.dtype) else dtypes.FLOAT64
    points = product(grid.shape[1:-1])
    pixels = b.Reshape(b.cast(x, blend_type) if is_blended else x, [batch, channels, product(sizes)], allowzero=1)
    coordinates = b.cast(grid, dtypes.widened(grid.dtype))

    taps = []
    for axis, size in enumerate(sizes):
        column = b.Slice(coordinates, [len(sizes) - axis - 1], [len(sizes) - axis], [-1])
        position = _position(b, b.Reshape(column, [batch, 1, points], allowzero=1), size, align_corners)
        taps.append(_taps(b, position, size, product(sizes[axis + 1 :]), mode, padding_mode, align_corners))

    zero = b.constant("" if x.dtype == dtypes.STRING else 0, pixels.dtype)
    terms = []
    for corner in itertools.product(*taps):
        index = functools.reduce(b.Add, (tap.pixel for tap in corner))
        term = b.GatherElements(pixels, b.Expand(index, [batch, channels, points]), axis=2)
        if padding_mode == "zeros":
            term = b.Where(functools.reduce(b.And, (tap.inside for tap in corner)), term, zero)
        if is_blended:
            weight = functools.reduce(b.Mul, (_weight(b, tap.distance, mode) for tap in corner))
            term = b.Mul(term, b.cast(weight, blend_type))
        terms.append(term)
    return b.Reshape(b.cast(functools.reduce(b.Add, terms), x.dtype), [batch, channels, *grid.shape[1:-1]], allowzero=1)


def _position(b: Builder, coordinate: Value, size: Dim, align_corners: int) -> Value:
    """A coordinate in pixels."""
    span = b.Mul(b.Add(coordinate, 1), _number(b, size - 1 if align_corners else size, coordinate.dtype))
    position = b.Mul(span if align_corners else b.Sub(span, 1), 0.5)
    return b.Min(b.Max(position, -_FAR), _FAR)


def _taps(
    b: Builder, position: Value, size: Dim, stride: Dim, mode: str, padding_mode: str, align_corners: int
) -> list[_Tap]:
    base = b.Round(position) if mode == "nearest" else b.Floor(position)
    fraction, first = b.Sub(position, base), b.cast(base, dtypes.INT64)
    taps = []
    for offset in _OFFSETS[mode]:
        index = b.Add(first, offset)
        if padding_mode == "reflection":
            # The mirrors stand on the outer pixels' centres if corners are aligned, and otherwise on their edges.
            period = maximum(2 * size - 2, 1) if align_corners else 2 * size
            phase = b.Mod(index, period)
            padded = b.Min(phase, b.Sub(period if align_corners else period - 1, phase))
        else:
            padded = b.Min(b.Max(index, 0), size - 1)
        taps.append(_Tap(b.Mul(padded, stride), b.Equal(padded, index), b.Abs(b.Sub(fraction, offset))))
    return taps


def _weight(b: Builder, distance: Value, mode: str) -> Value:
    nearness = b.Sub(1, distance)
    if mode == "linear":
        return nearness
    # Keys' kernel, with its roots at distances 1 and 2 factored out.
    square = b.Mul(distance, distance)
    near = b.Sub(b.Add(distance, 1), b.Mul(square, _CUBIC_SHARPNESS + 2))
    remaining = b.Sub(2, distance)
    far = b.Mul(b.Mul(remaining, remaining), -_CUBIC_SHARPNESS)
    return b.Mul(nearness, b.Where(b.Less(distance, 1), near, far))


@composite("AffineGrid")
def affine_grid(b: Builder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    require(size.rank == 1 and size.shape[0] in (4, 5), "the size must have 4 or 5 elements")
    batch, _, *sizes = size.ints()
    rank = len(sizes)
    require(theta.shape == (batch, rank, rank + 1), f"theta must be [batch, {rank}, {rank + 1}]")
    require(dtypes.is_float(theta.dtype) and all(n >= 0 for n in sizes), "expected floats, and no negative size")
    wide = dtypes.widened(theta.dtype)
    matrix = b.Reshape(b.cast(theta, wide), [batch, *[1] * rank, rank, rank + 1], allowzero=1)
    grid = b.Gather(matrix, np.int64(rank), axis=-1)
    for axis, length in enumerate(sizes):
        odd_or_even = b.Range(np.int64(0 if align_corners else 1), b.dims(2 * length), np.int64(2))
        extent = _number(b, maximum(length - 1 if align_corners else length, 1), wide)
        steps = b.Sub(b.Div(b.cast(odd_or_even, wide), extent), 1)
        along_axis = b.Reshape(steps, [length, *[1] * (rank - axis)], allowzero=1)
        grid = b.Add(grid, b.Mul(along_axis, b.Gather(matrix, np.int64(rank - 1 - axis), axis=-1)))
    return b.cast(grid, theta.dtype)
