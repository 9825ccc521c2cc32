"""Padding and cropping."""

from typing import Any

import numpy as np

from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, fix, maximum, minimum, present, same
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import as_optional, as_value, axis_indices, common_dtype, require_choice, vector, zero

# How many elements an axis must keep for each mode to have something to pad it with.
_ELEMENTS_NEEDED = {"constant": 0, "edge": 1, "wrap": 1, "reflect": 2}


def pad_amounts(rank: int, pads: Value, axes: Value | None = None) -> list[tuple[Dim, Dim]]:
    """What a Pad adds before and after each axis. Expanding the node moves any negative amounts to a Slice."""
    sizes = vector(pads, "the pads")
    padded = axis_indices(range(rank) if axes is None else vector(axes, "the axes"), rank)
    require(len(sizes) == 2 * len(padded), f"there must be {2 * len(padded)} pads, not {len(sizes)}")
    amounts: list[tuple[Dim, Dim]] = [(0, 0)] * rank
    for position, axis in enumerate(padded):
        amounts[axis] = sizes[position], sizes[position + len(padded)]
    return amounts


def _cropped(amount: Dim) -> Dim:
    return -amount if amount < 0 else 0


def _added(amount: Dim) -> Dim:
    return 0 if amount < 0 else amount


@operator("Pad", compares_dims=True)
def pad(
    x: Array, pads: Array, constant_value: Array | None = None, axes: Array | None = None, *, mode: str = "constant"
) -> Array:
    _pad_type(as_value(x), as_value(pads), as_optional(constant_value), as_optional(axes), mode=mode)
    return _padded(x, pads, zero(x.dtype) if constant_value is None else constant_value, axes, mode)


@pad.on_dims
def _pad_dims(
    x: Array, pads: Array, constant_value: Array | None = None, axes: Array | None = None, *, mode: str
) -> Array:
    fixed = np.vectorize(fix, [np.int64])
    fill = np.array(0, object) if constant_value is None else constant_value
    return _padded(x, fixed(pads), fill, None if axes is None else fixed(axes), mode)


def _padded(x: Array, pads: Array, fill: Array, axes: Array | None, mode: Any) -> Array:
    amounts = pad_amounts(x.ndim, as_value(pads), as_optional(axes))
    widths = [(present(_added(before)), present(_added(after))) for before, after in amounts]
    ends = [size - _cropped(after) for size, (_, after) in zip(x.shape, amounts, strict=True)]
    kept = x[*(slice(_cropped(before), end) for (before, _), end in zip(amounts, ends, strict=True)), ...]
    if mode != "constant":
        return np.pad(kept, widths, mode) if widths else kept
    result = np.empty([size + sum(width) for size, width in zip(kept.shape, widths, strict=True)], x.dtype)
    result[...] = fill.reshape(())
    result[*(slice(before, before + size) for size, (before, _) in zip(kept.shape, widths, strict=True)), ...] = kept
    return result


@pad.infer
def _pad_type(
    x: Value, pads: Value, constant_value: Value | None = None, axes: Value | None = None, *, mode: str
) -> TensorType:
    require_choice("mode", mode, _ELEMENTS_NEEDED)
    require(constant_value is None or constant_value.size == 1, "the constant must have one element")
    shape = []
    for size, (before, after) in zip(x.shape, pad_amounts(x.rank, pads, axes), strict=True):
        kept = size - _cropped(before) - _cropped(after)
        require(kept >= 0, f"the pads crop more than the {present(size)} elements of an axis")
        if mode != "constant":
            is_extended = _added(before) + _added(after)
            has_enough = kept >= _ELEMENTS_NEEDED[mode] or (not is_extended and (kept > 0 or size == 0))
            require(has_enough, f"an axis is left with {present(kept)} elements, too few for {mode} mode")
        shape.append(size + before + after)
    return TensorType(common_dtype(x, constant_value), tuple(shape))


@pad.expand
def _crop_first(
    b: Builder, x: Value, pads: Value, constant_value: Value | None = None, axes: Value | None = None, *, mode: str
) -> Value | None:
    _pad_type(x, pads, constant_value, axes, mode=mode)
    amounts = pad_amounts(x.rank, pads, axes)
    befores, afters = [before for before, _ in amounts], [after for _, after in amounts]
    if all(same(amount, 0) for amount in befores + afters):
        return x
    if all(amount >= 0 for amount in befores + afters):
        return None
    ends = [size - _cropped(after) for size, after in zip(x.shape, afters, strict=True)]
    kept = b.Slice(x, [*map(_cropped, befores)], ends)
    return b.Pad(kept, [*map(_added, befores + afters)], constant_value, mode=mode)


@composite("CenterCropPad")
def center_crop_pad(b: Builder, x: Value, shape: Value, *, axes: list[int] | None = None) -> Value:
    changed = axis_indices(range(x.rank) if axes is None else axes, x.rank)
    targets = vector(shape, "the shape")
    require(len(targets) == len(changed), f"there must be {len(changed)} sizes, not {len(targets)}")
    require(all(target >= 0 for target in targets), "a size cannot be negative")
    for axis, target in zip(changed, targets, strict=True):
        size = x.shape[axis]
        start = maximum(size - target, 0) // 2
        x = b.Slice(x, [start], [start + minimum(size, target)], [axis])
        missing = target - x.shape[axis]
        x = b.Pad(x, [missing // 2, missing - missing // 2], None, [axis])
    return x
