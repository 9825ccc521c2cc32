"""Evenly spaced integers that stand for real numbers: `real = (code - zero_point) * scale`."""

from dataclasses import dataclass

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.quantization.quant_utils import QuantType

# Far enough from underflow that the product of two scales is still a normal float32.
_LEAST_SCALE = 1e-18


def integer_dtype(kind: QuantType) -> DType:
    return dtypes.from_name(kind.name.removeprefix("Q").lower())


def usable_scale(scale: Array, dtype: DType) -> Array:
    """Rounded up into `dtype`, so that the grid still covers its range, and never zero."""
    scale = np.maximum(scale, _LEAST_SCALE)
    rounded = np.asarray(scale, dtype)
    return np.where(rounded < scale * (1 - 1e-6), np.nextafter(rounded, dtype.type(np.inf)), rounded)


@dataclass(frozen=True)
class Grid:
    """The scale and zero point broadcast against the values."""

    scale: Array
    zero_point: Array
    lowest: int
    highest: int

    def codes(self, values: Array) -> Array:
        steps = np.rint(values / self.scale.astype(np.float32)) + self.zero_point.astype(np.float32)
        return np.asarray(np.clip(steps, self.lowest, self.highest)).astype(self.zero_point.dtype)


@dataclass(frozen=True)
class Scheme:
    """How grids are chosen for one kind of tensor."""

    dtype: DType
    symmetric: bool
    reduce_range: bool = False
    least_range: float = 0

    def covering(self, low: Array, high: Array, least_scale: Array | float = 0) -> Grid:
        """The finest grid that holds `low`, `high` and an exact zero. Its scale has their type."""
        lowest, highest = dtypes.integer_range(self.dtype)
        if self.reduce_range:
            lowest, highest = lowest // 2, highest // 2
        below = np.minimum(low, 0).astype(np.float64)
        above = np.maximum(np.maximum(high, 0).astype(np.float64), below + self.least_range)
        middle = (lowest + highest + 1) // 2
        step = (
            np.maximum(-below, above) / (highest - middle) if self.symmetric else (above - below) / (highest - lowest)
        )
        scale = usable_scale(np.maximum(np.where(step > 0, step, 1), least_scale), low.dtype)
        zero_point = np.full(scale.shape, middle) if self.symmetric else np.rint(lowest - below / scale)
        return Grid(scale, np.asarray(np.clip(zero_point, lowest, highest)).astype(self.dtype), lowest, highest)

    def fitting(self, values: Array, axis: int | None) -> Grid:
        return self.covering(*extremes(values, axis))


def extremes(values: Array, axis: int | None) -> tuple[Array, Array]:
    """For each index along `axis`, or for the whole tensor. They broadcast against the values."""
    if axis is None:
        return np.asarray(values.min()), np.asarray(values.max())
    others = tuple(other for other in range(values.ndim) if other != axis)
    return values.min(others, keepdims=True), values.max(others, keepdims=True)


def flat(parameter: Array) -> Array:
    """A scale or zero point as ONNX's operators take it: a scalar, or a vector along one axis."""
    return parameter.reshape(()) if parameter.size == 1 else parameter.ravel()
