"""Resize, one axis at a time, as gathers weighted by small vectors.

Source coordinates are ratios of integers, so that a tie between two pixels is recognised exactly.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from onnxjit.graph import dims, dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, ceil_div, concrete, exact_quotient, maximum, minimum, provably_at_most, same
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.common import axis_indices, require_choice, require_shape
from onnxjit.ops.layers import along, positions, reshape
from onnxjit.ops.matmul import numeric_dtype

_CROP = "tf_crop_and_resize"
_TRANSFORMATIONS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    _CROP,
)
# Denominators up to the first are taken as intended. The second is as fine as float32 is near 1.
_SIMPLE_DENOMINATOR, _FINEST_DENOMINATOR = 1 << 12, 1 << 24
_DENOMINATORS = np.arange(1.0, _SIMPLE_DENOMINATOR + 1)


class _Axis(NamedTuple):
    """One axis, resized from `before` to `after` by the scale `up / down`."""

    number: int
    before: Dim
    after: Dim
    up: Dim
    down: Dim


class _Coordinates(NamedTuple):
    """Output position `i` lies at `(i * step + offset) / unit` in the input."""

    step: Dim
    offset: Dim
    unit: Dim

    def numerators(self, b: Builder, count: Dim) -> Value:
        return b.Add(b.Mul(positions(b, count), b.dims(self.step)), b.dims(self.offset))


def _intended(number: float) -> Fraction:
    """The simple fraction that a float32 stands for, as 1/3 for 0.33333334, or else a close one."""
    numerators = np.round(_DENOMINATORS * number)
    fits = (numerators / _DENOMINATORS).astype(np.float32) == np.float32(number)
    down = int(np.where(fits, _DENOMINATORS, _FINEST_DENOMINATOR).min())
    return Fraction(round(number * down), down)


@composite("onnxjit.ExactScales")
def exact_scales(b: Builder, x: Value, scales: Value, *, axes: list[int] | None = None) -> Value:
    """Scales that only the run can tell, as integers: rows of the new sizes, the numerators and the denominators."""
    if scales.contents is not None:
        return scales
    sizes = [x.shape[number] for number in axis_indices(axes or range(x.rank), x.rank)]
    require(scales.size == len(sizes), f"scales must have {len(sizes)} elements")
    narrow = reshape(b, b.cast(scales, dtypes.FLOAT32), [len(sizes), 1])
    wide = b.cast(narrow, dtypes.FLOAT64)
    # As `_intended` and `dims.scale` do it.
    nearest = b.Div(b.Round(b.Mul(wide, _DENOMINATORS)), _DENOMINATORS)
    fits = b.Equal(b.cast(nearest, dtypes.FLOAT32), narrow)
    down = b.ReduceMin(b.Where(fits, _DENOMINATORS, np.float64(_FINEST_DENOMINATOR)), [1])
    before = b.cast(reshape(b, b.dims(sizes), [len(sizes), 1]), dtypes.FLOAT32)
    up = b.Where(b.Less(wide, math.inf), b.Round(b.Mul(wide, down)), 0)
    columns = (b.cast(column, dtypes.INT64) for column in (b.Mul(before, narrow), up, down))
    return b.Transpose(b.Concat(*columns, axis=1))


def _exactly_scaled_axes(x: Value, numbers: Sequence[int], exact: Value) -> list[_Axis]:
    terms, axes = exact.ints(), []
    for position, number in enumerate(numbers):
        (after, up, down), before = terms[position :: len(numbers)], x.shape[number]
        require(up > 0 and down > 0 and after >= 0, "a scale must be positive and finite")
        stays = number < min(2, x.rank - 2) and up == down
        axes.append(_Axis(number, before, before, 1, 1) if stays else _Axis(number, before, after, up, down))
    return axes


def _scaled_axes(x: Value, numbers: Sequence[int], scales: Value) -> list[_Axis]:
    if scales.dtype == dtypes.INT64 and scales.shape == (3, len(numbers)):
        return _exactly_scaled_axes(x, numbers, scales)
    require(scales.size == len(numbers), f"scales must have {len(numbers)} elements")
    axes = []
    for number, scale in zip(numbers, map(float, scales.array().flat), strict=True):
        require(0 < scale < math.inf, f"a scale must be positive and finite, not {scale}")
        size = x.shape[number]
        axes.append(_Axis(number, size, dims.scale(size, scale), *_intended(scale).as_integer_ratio()))
    return axes


def _sized_axes(x: Value, numbers: Sequence[int], sizes: Value, policy: str) -> list[_Axis]:
    require(sizes.size == len(numbers), f"sizes must have {len(numbers)} elements")
    axes = []
    for number, after in zip(numbers, sizes.ints(), strict=True):
        before = x.shape[number]
        require(after >= 0, "a size must not be negative")
        # The batch and the channels nearly always stay, which is worth a guard.
        stays = number < min(2, x.rank - 2) and concrete(before) == concrete(after) and before == after
        factor = 1 if stays or same(before, after) else exact_quotient(after, before)
        axes.append(_Axis(number, before, after, *((factor, 1) if isinstance(factor, int) else (after, before))))
    if policy == "stretch":
        return axes
    up, down = axes[0].up, axes[0].down
    for axis in axes[1:]:
        if (axis.up * down < up * axis.down) == (policy == "not_larger"):
            up, down = axis.up, axis.down
    return [axis._replace(after=(2 * axis.before * up + down) // (2 * down), up=up, down=down) for axis in axes]


def _coordinates(axis: _Axis, transformation: str) -> _Coordinates:
    _, before, after, up, down = axis
    up = maximum(up, 1)
    match transformation:
        case "asymmetric":
            return _Coordinates(down, 0, up)
        case "align_corners":
            return _Coordinates(before - 1, 0, maximum(after - 1, 1))
        case "tf_half_pixel_for_nn":
            return _Coordinates(2 * down, down, 2 * up)
        case "half_pixel_symmetric":
            return _Coordinates(2 * down, down - up + before * up - after * down, 2 * up)
        case "pytorch_half_pixel":
            # A lone output lies at zero.
            return _Coordinates(2 * down, (down - up) * minimum(after - 1, 1), 2 * up)
    return _Coordinates(2 * down, down - up, 2 * up)


def _cropped_coordinates(axis: _Axis, region: Sequence[float]) -> _Coordinates:
    fractions = [_intended(float(bound)) for bound in region]
    unit = min(math.lcm(*(fraction.denominator for fraction in fractions)), _FINEST_DENOMINATOR)
    start, end = (round(fraction * unit) * (axis.before - 1) for fraction in fractions)
    if axis.after <= 1:
        return _Coordinates(0, start + end, 2 * unit)
    return _Coordinates(end - start, start * (axis.after - 1), unit * (axis.after - 1))


def _gather(b: Builder, x: Value, axis: _Axis, indices: Value) -> Value:
    """Beyond its edges the input repeats them."""
    return b.Gather(x, b.Max(b.Min(indices, b.dims(axis.before - 1)), 0), axis=axis.number)


def _nearest(b: Builder, x: Value, axis: _Axis, coordinates: _Coordinates, rounding: str) -> Value:
    step, offset, unit = (2 * term for term in coordinates)
    half = coordinates.unit
    offset += {"floor": 0, "ceil": unit - 1, "round_prefer_floor": half - 1, "round_prefer_ceil": half}[rounding]
    repeats = axis.up
    is_whole = all(isinstance(term, int) for term in (step, offset, repeats)) and same(unit, step * repeats)
    if is_whole and 0 <= offset < step and same(axis.after, axis.before * repeats):
        return b.Gather(x, b.Div(positions(b, axis.after), repeats), axis=axis.number)
    numerators = b.Max(_Coordinates(step, offset, unit).numerators(b, axis.after), 0)
    return b.Gather(x, b.Min(b.Div(numerators, b.dims(unit)), b.dims(axis.before - 1)), axis=axis.number)


@dataclass
class _Interpolator:
    b: Builder
    # The coefficient of the cubic kernel, or None for the linear one.
    cubic: float | None
    antialias: bool
    exclude_outside: bool

    @property
    def radius(self) -> int:
        return 1 if self.cubic is None else 2

    def __call__(self, x: Value, axis: _Axis, coordinates: _Coordinates) -> Value:
        b, unit = self.b, self.b.dims(coordinates.unit)
        numerators = coordinates.numerators(b, axis.after)
        # No coordinate that is used lies below -1, so this division rounds down.
        low = b.Sub(b.Div(b.Add(numerators, unit), unit), 1)
        fraction = b.Div(b.cast(b.Sub(numerators, b.Mul(low, unit)), x.dtype), b.cast(unit, x.dtype))
        return (self._stretched if self.antialias else self._unrolled)(x, axis, low, fraction)

    def _piece(self, distance: Value, index: int) -> Value:
        """The kernel at distances from `index` to `index + 1`."""
        if self.cubic is None:
            return self.b.Sub(1, distance)
        a = self.cubic
        leading, *others = (a, -5 * a, 8 * a, -4 * a) if index else (a + 2, -a - 3, 0, 1)
        total = self.b.constant(leading, distance.dtype)
        for coefficient in others:
            total = self.b.Add(self.b.Mul(total, distance), coefficient)
        return total

    def _inside(self, weight: Value, axis: _Axis, indices: Value) -> Value:
        b = self.b
        if not self.exclude_outside:
            return weight
        return b.Where(b.And(b.GreaterOrEqual(indices, 0), b.Less(indices, b.dims(axis.before))), weight, 0)

    def _unrolled(self, x: Value, axis: _Axis, low: Value, fraction: Value) -> Value:
        b = self.b
        samples, weights = [], []
        for tap in range(1 - self.radius, 1 + self.radius):
            indices = b.Add(low, tap)
            distance, piece = (b.Sub(tap, fraction), tap - 1) if tap > 0 else (b.Sub(fraction, tap), -tap)
            samples.append(_gather(b, x, axis, indices))
            weights.append(self._inside(self._piece(distance, piece), axis, indices))
        if self.exclude_outside:
            total = functools.reduce(b.Add, weights)
            weights = [b.Div(weight, total) for weight in weights]
        terms = (b.Mul(s, along(b, w, axis.number, x.rank)) for s, w in zip(samples, weights, strict=True))
        return functools.reduce(b.Add, terms)

    def _stretched(self, x: Value, axis: _Axis, low: Value, fraction: Value) -> Value:
        """Antialiasing widens the kernel by the factor that the axis shrinks by."""
        b, up = self.b, maximum(axis.up, 1)
        down = maximum(axis.down, up)
        reach = ceil_div(self.radius * down, up)
        taps = b.Sub(positions(b, 2 * reach), b.dims(reach - 1))
        indices = b.Add(along(b, low, 0, 2), taps)
        shrink = b.Div(b.cast(b.dims(up), x.dtype), b.cast(b.dims(down), x.dtype))
        distance = b.Mul(b.Abs(b.Sub(b.cast(taps, x.dtype), along(b, fraction, 0, 2))), shrink)
        weights = b.constant(0, x.dtype)
        for piece in reversed(range(self.radius)):
            weights = b.Where(b.Less(distance, piece + 1), self._piece(distance, piece), weights)
        weights = self._inside(weights, axis, indices)
        weights = b.Div(weights, b.ReduceSum(weights, [1]))
        weights = reshape(b, weights, [*weights.shape] + [1] * (x.rank - axis.number - 1))
        return b.ReduceSum(b.Mul(_gather(b, x, axis, indices), weights), [axis.number + 1], keepdims=0)


def _is_given(operand: Value | None) -> bool:
    """Opset 11 has no optional inputs here, and passes empty tensors instead."""
    return operand is not None and operand.size != 0


@composite("Resize")
def resize(
    b: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    transformation = coordinate_transformation_mode
    require_choice("mode", mode, ("nearest", "linear", "cubic"))
    require_choice("coordinate_transformation_mode", transformation, _TRANSFORMATIONS)
    if mode == "nearest":
        require_choice("nearest_mode", nearest_mode, ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"))
    require_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller"))
    require(_is_given(scales) != _is_given(sizes), "exactly one of scales and sizes must be given")
    numbers = axis_indices(axes or range(x.rank), x.rank)
    if sizes is not None and _is_given(sizes):
        resized = _sized_axes(x, numbers, sizes, keep_aspect_ratio_policy)
    else:
        assert scales is not None
        resized = _scaled_axes(x, numbers, scales)
    plan = _plan(resized, transformation, roi, bool(antialias))
    y = x if mode == "nearest" else b.cast(x, _working_dtype(x))
    interpolate = _Interpolator(b, cubic_coeff_a if mode == "cubic" else None, bool(antialias), bool(exclude_outside))
    for axis, coordinates in plan:
        y = _nearest(b, y, axis, coordinates, nearest_mode) if mode == "nearest" else interpolate(y, axis, coordinates)
    if transformation == _CROP:
        for axis, coordinates in plan:
            y = _extrapolate(b, y, axis, coordinates, extrapolation_value)
    if dtypes.is_integer(x.dtype) and mode != "nearest":
        least, greatest = dtypes.integer_range(x.dtype)
        y = b.Min(b.Max(b.Round(y), least), math.nextafter(greatest + 1, 0) // 1)
    return b.cast(y, x.dtype)


def _plan(
    axes: list[_Axis], transformation: str, roi: Value | None, antialias: bool
) -> list[tuple[_Axis, _Coordinates]]:
    """The axes that change. The last gathers single elements, so it comes where the tensor is smallest."""
    regions = [[0.0, 1.0]] * len(axes)
    if transformation == _CROP and roi is not None and _is_given(roi):
        require_shape("roi", roi, [2 * len(axes)])
        regions = roi.array().reshape(2, -1).T.tolist()
    plan = []
    for axis, region in zip(axes, regions, strict=True):
        if same(axis.up, axis.down) and region == [0, 1]:
            continue
        require(axis.before > 0 or axis.after == 0, "an empty axis cannot be resized to a longer one")
        is_crop = transformation == _CROP
        plan.append((axis, _cropped_coordinates(axis, region) if is_crop else _coordinates(axis, transformation)))
    shrinking = [entry for entry in plan if antialias or provably_at_most(entry[0].up, entry[0].down)]
    numbers = [axis.number for axis, _ in shrinking]
    others = [entry for entry in plan if entry[0].number not in numbers]
    return sorted(shrinking, key=lambda entry: entry[0].number) + sorted(others, key=lambda entry: -entry[0].number)


def _working_dtype(x: Value) -> dtypes.DType:
    if dtypes.is_float(numeric_dtype(x)):
        return dtypes.widened(x.dtype)
    return dtypes.FLOAT32 if x.dtype.itemsize < 4 else dtypes.FLOAT64


def _extrapolate(b: Builder, y: Value, axis: _Axis, coordinates: _Coordinates, fill: float) -> Value:
    numerators = coordinates.numerators(b, axis.after)
    is_outside = b.Or(b.Less(numerators, 0), b.Greater(numerators, b.dims((axis.before - 1) * coordinates.unit)))
    return b.Where(along(b, is_outside, axis.number, y.rank), b.cast(b.constant(fill, dtypes.FLOAT32), y.dtype), y)
