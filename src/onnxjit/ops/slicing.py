"""Taking evenly spaced parts of a tensor."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import MAX_SIZE, Dim, ceil_div, concrete, maximum, minimum, negative, provably_at_most, same
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import as_optional, as_value, axis_index, axis_indices, vector


class AxisRange(NamedTuple):
    """The positions `start + i * step` for `i < size`. When there are none, `start` may lie outside the axis."""

    start: Dim
    step: Dim
    size: Dim


def slice_ranges(
    shape: Sequence[Dim], starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> list[AxisRange]:
    """What a Slice takes from each axis of its input."""
    firsts, lasts = vector(starts, "the starts"), vector(ends, "the ends")
    sliced = axis_indices(range(len(firsts)) if axes is None else vector(axes, "the axes"), len(shape))
    strides: Sequence[Dim] = [1] * len(firsts) if steps is None else vector(steps, "the steps")
    require(len(firsts) == len(lasts) == len(sliced) == len(strides), "starts, ends, axes and steps differ in length")
    ranges = [AxisRange(0, 1, size) for size in shape]
    for axis, start, end, step in zip(sliced, firsts, lasts, strides, strict=True):
        ranges[axis] = _axis_range(shape[axis], start, end, step)
    return ranges


def _from_front(bound: Dim, length: Dim) -> Dim:
    if provably_at_most(bound, -MAX_SIZE - 1):
        return -1  # before the front of any axis, which exporters spell as the least int64
    return bound + length * negative(bound)


def _axis_range(length: Dim, start: Dim, end: Dim, step: Dim) -> AxisRange:
    step = maximum(minimum(step, MAX_SIZE), -MAX_SIZE)  # no axis is longer, and sizes must fit in 64 bits
    require(step != 0, "a step cannot be 0")
    start, end = _from_front(start, length), _from_front(end, length)
    if step > 0:  # the direction counts as structure, so it is guarded even if it was fed
        end = minimum(end, length)
        # Subtracting before clamping the start cancels the length in the likes of `x[-1:]`.
        span = minimum(end - start, end)
        start = maximum(start, 0)
    else:
        start = minimum(maximum(start, 0), length - 1)
        span = start - maximum(end, -1)
    size = ceil_div(maximum(span, 0), abs(step))
    # Starts and steps that reach no element may be huge. They must not overflow an address.
    if not provably_at_most(start, MAX_SIZE):
        start = minimum(start, length)
    return AxisRange(start, 1 if provably_at_most(size, 1) else step, size)


@operator("Slice", moves="first")
def slice_(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    ranges = slice_ranges(as_value(x).shape, as_value(starts), as_value(ends), as_optional(axes), as_optional(steps))
    for axis, (start, step, size) in enumerate(ranges):
        before = (slice(None),) * axis
        x = x[*before, concrete(start) :: concrete(step)][*before, : concrete(size)]
    return x


@slice_.infer
def _slice_type(x: Value, *bounds: Value) -> TensorType:
    return TensorType(x.dtype, tuple(taken.size for taken in slice_ranges(x.shape, *bounds)))


@slice_.expand
def _skip_slice(b: Builder, x: Value, *bounds: Value) -> Value | None:
    ranges = zip(slice_ranges(x.shape, *bounds), x.shape, strict=True)
    return x if all(same(taken.step, 1) and same(taken.size, length) for taken, length in ranges) else None


@composite("Split")
def split_(
    b: Builder, x: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Value, ...]:
    length = x.shape[axis_index(axis, x.rank)]
    if split is not None and split.size == 0:
        split = None
    require(split is None or num_outputs is None, "split and num_outputs cannot both be given")
    require(num_outputs in (None, outputs), f"num_outputs is {num_outputs}, but there are {outputs} outputs")
    if split is None:
        chunk = ceil_div(length, outputs)
        sizes = [*[chunk] * (outputs - 1), length - chunk * (outputs - 1)]
    else:
        sizes = vector(split, "the sizes")
    require(len(sizes) == outputs, f"there are {len(sizes)} sizes for {outputs} outputs")
    fits = all(size >= 0 for size in sizes) and sum(sizes) == length
    require(fits, f"an axis of {concrete(length)} cannot be split into {[*map(concrete, sizes)]}")
    edges: list[Dim] = [0, *accumulate(sizes)]
    return tuple(b.Slice(x, [start], [end], [axis]) for start, end in pairwise(edges))
