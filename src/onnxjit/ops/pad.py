"""Padding and cropping."""

from typing import Any

import numpy as np

from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, concrete, depends_on_data, fix, maximum, minimum, provably_at_most, same
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import as_optional, as_value, axis_indices, common_dtype, require_choice, vector, zero

_MODES = ("constant", "edge", "reflect", "wrap")


def pad_amounts(rank: int, pads: Value, axes: Value | None = None) -> list[tuple[Dim, Dim]]:
    """What a Pad adds before and after each axis. Only those of a constant Pad that depend on data may be negative."""
    sizes = vector(pads, "the pads")
    padded = axis_indices(range(rank) if axes is None else vector(axes, "the axes"), rank)
    require(len(sizes) == 2 * len(padded), f"there must be {2 * len(padded)} pads, not {len(sizes)}")
    amounts: list[tuple[Dim, Dim]] = [(0, 0)] * rank
    for position, axis in enumerate(padded):
        amounts[axis] = sizes[position], sizes[position + len(padded)]
    return amounts


def may_crop(amount: Dim) -> bool:
    """The sign of an amount from data is never guarded."""
    return not provably_at_most(0, amount) if depends_on_data(amount) else amount < 0


def _cropped(amount: Dim) -> Dim:
    return maximum(-amount, 0) if depends_on_data(amount) else _added(amount) - amount


def _added(amount: Dim) -> Dim:
    return maximum(amount, 0) if depends_on_data(amount) else max(amount, 0)


def _kept(size: Dim, before: Dim, after: Dim) -> Dim:
    """How many elements cropping leaves. It is negative when the pads also crop what the other end adds."""
    return size - _cropped(before) - _cropped(after)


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
    amounts = [tuple(map(concrete, pair)) for pair in pad_amounts(x.ndim, as_value(pads), as_optional(axes))]
    sources, targets, shape = [], [], []
    for size, (before, after) in zip(x.shape, amounts, strict=True):
        kept = max(concrete(_kept(size, before, after)), 0)
        sources.append(slice(_cropped(before), _cropped(before) + kept))
        targets.append(slice(_added(before), _added(before) + kept))
        shape.append(size + before + after)
    if mode != "constant":
        return np.pad(x[tuple(sources)], np.maximum(amounts, 0), mode) if x.ndim else x
    result = np.full(shape, fill.reshape(()), x.dtype)
    result[tuple(targets)] = x[tuple(sources)]
    return result


@pad.infer
def _pad_type(
    x: Value, pads: Value, constant_value: Value | None = None, axes: Value | None = None, *, mode: str
) -> TensorType:
    require_choice("mode", mode, _MODES)
    require(constant_value is None or constant_value.size == 1, "the constant must have one element")
    shape = []
    for size, (before, after) in zip(x.shape, pad_amounts(x.rank, pads, axes), strict=True):
        require(size + before + after >= 0, f"the pads crop more than the {concrete(size)} elements of an axis")
        if mode != "constant" and not (same(before, 0) and same(after, 0)):
            kept = _kept(size, before, after)
            if kept <= 0:
                require(before == 0 and after == 0, f"an axis is left with no elements, which {mode} mode needs")
            elif mode == "reflect":
                is_short = before < kept and after < kept
                require(is_short, f"a reflection must be shorter than its axis, of {concrete(kept)}")
        shape.append(size + before + after)
    return TensorType(common_dtype(x, constant_value), tuple(shape))


@pad.expand
def _crop_first(
    b: Builder, x: Value, pads: Value, constant_value: Value | None = None, axes: Value | None = None, *, mode: str
) -> Value | None:
    shape = _pad_type(x, pads, constant_value, axes, mode=mode).shape
    amounts = pad_amounts(x.rank, pads, axes)
    befores, afters = [before for before, _ in amounts], [after for _, after in amounts]
    if all(same(amount, 0) for amount in befores + afters):
        return x
    if not any(map(may_crop, befores + afters)):
        return None
    if mode == "constant" and any(map(depends_on_data, befores + afters)):
        return None  # its kernel masks, whatever the signs
    if any(_kept(size, *amount) < 0 for size, amount in zip(x.shape, amounts, strict=True)):
        return b.Expand(zero(x.dtype) if constant_value is None else b.Reshape(constant_value, []), shape)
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
