"""Sliding windows, as convolution, pooling and their kernels all see them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np

from onnxjit.graph.dims import Dim, ceil_div, concrete, maximum
from onnxjit.graph.dtypes import Array
from onnxjit.graph.operator import require
from onnxjit.ops.common import require_choice

Tap = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each spatial axis.

    Tap `k` of output position `i` reads the input at `i * stride + k * dilation - pad_begin`. Under
    `ceil_mode` the last window may reach past `pads_end`. In a transposed window that formula leads from
    input position `i` to the output instead, and a negative `pads_end` adds positions that nothing reaches.
    """

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads_begin: list[Dim]
    pads_end: list[Dim]
    output: list[Dim]

    @property
    def extents(self) -> list[int]:
        """How many positions the dilated kernel spans."""
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def reach(self, counts: Sequence[int]) -> list[int]:
        """How many positions this many windows span."""
        axes = zip(counts, self.strides, self.extents, strict=True)
        return [max((count - 1) * stride + extent, 0) for count, stride, extent in axes]

    def taps(self, counts: Sequence[int]) -> Iterator[tuple[Tap, tuple[slice | EllipsisType, ...]]]:
        """Each tap, with the index of what it touches in a padded array over this many windows."""
        for tap in itertools.product(*map(range, self.kernel)):
            axes = zip(tap, self.dilations, self.strides, counts, strict=True)
            yield tap, (..., *(slice(k * d, k * d + count * stride, stride) for k, d, stride, count in axes))

    def gather(self, x: Array, fill: Any) -> Iterator[tuple[Tap, Array]]:
        """Each tap, with what it reads at every output position. The spatial axes of `x` come last."""
        counts = _plain(self.output)
        axes = zip(x.shape[-len(counts) :], _plain(self.pads_begin), self.reach(counts), strict=True)
        widths = [(begin, max(reach - begin - size, 0)) for size, begin, reach in axes]
        if np.any(widths):
            x = np.pad(x, [(0, 0)] * (x.ndim - len(counts)) + widths, constant_values=fill)
        return ((tap, x[index]) for tap, index in self.taps(counts))

    def overlap_add(self, parts: Iterator[Array], shape: Sequence[int], sizes: Sequence[Dim], dtype: Any) -> Array:
        """The transpose of `gather`: sums one part of this shape for each tap into an image of these sizes."""
        leading, counts = shape[: -len(sizes)], shape[-len(sizes) :]
        kept = [slice(begin, begin + size) for begin, size in zip(_plain(self.pads_begin), _plain(sizes), strict=True)]
        padded = [max(reach, part.stop) for reach, part in zip(self.reach(counts), kept, strict=True)]
        image = np.zeros((*leading, *padded), dtype)
        for (_, index), part in zip(self.taps(counts), parts, strict=True):
            image[index] += part.reshape(shape)
        return image[(*[slice(None)] * len(leading), *kept)]


def _plain(dims: Sequence[Dim]) -> list[int]:
    return [concrete(dim) for dim in dims]


def per_axis(name: str, stated: Sequence[int] | None, count: int, least: int) -> list[int]:
    """An attribute with one number for each axis, which defaults to the least that it may be."""
    numbers = list(stated or [least] * count)
    require(len(numbers) == count, f"{name} must have {count} elements, not {len(numbers)}")
    require(min(numbers) >= least, f"{name} must be at least {least}, not {numbers}")
    return numbers


def declared_window(
    rank: int,
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    **_: Any,
) -> Window:
    """The checked attributes with their defaults, as a window that has no output sizes yet."""
    require(rank >= 1, "the input must have batch, channel and spatial axes")
    require(kernel, "the kernel must have a size for each spatial axis")
    require_choice("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    widths = per_axis("pads", pads if auto_pad in ("", "NOTSET") else None, 2 * rank, 0)
    return Window(
        per_axis("the kernel's shape", kernel, rank, 1),
        per_axis("strides", strides, rank, 1),
        per_axis("dilations", dilations, rank, 1),
        [*widths[:rank]],
        [*widths[rank:]],
        [],
    )


def leading_pad(total: Dim, auto_pad: str) -> Dim:
    """The part of a total padding that goes in front. SAME_UPPER puts the odd unit at the end."""
    return total // 2 if auto_pad == "SAME_UPPER" else (total + 1) // 2


def slide(
    sizes: Sequence[Dim],
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    is_pool: bool = False,
    **attributes: Any,
) -> Window:
    """The window of a convolution or a pool over an input with these spatial sizes."""
    window = declared_window(len(sizes), kernel, auto_pad=auto_pad, **attributes)
    for axis, (size, stride, extent) in enumerate(zip(sizes, window.strides, window.extents, strict=True)):
        begin, end = window.pads_begin[axis], window.pads_end[axis]
        if auto_pad.startswith("SAME"):
            count = ceil_div(size, stride)
            total = maximum((count - 1) * stride + extent - size, 0)
            window.pads_begin[axis] = leading_pad(total, auto_pad)
            window.pads_end[axis] = total - window.pads_begin[axis]
        elif is_pool and not ceil_mode and (excess := extent - (size + begin + end)) > 0:
            # onnxruntime and ONNX's shape inference divide towards zero, so less than a stride too wide still fits.
            require(excess < 2 * stride, f"a window of {extent} does not fit an axis of {concrete(size + begin + end)}")
            count = 1 if excess < stride and size > 0 else 0
            window.pads_end[axis] = end + excess * count
        else:
            # Rounding up admits a window that overhangs, but never one that starts in the end padding.
            slack = min(end - extent + stride - 1, -1) if ceil_mode else end - extent
            count = (size + begin + slack) // stride + 1
            require(count >= 0, f"a window of {extent} does not fit an axis of {concrete(size + begin + end)}")
        window.output.append(count)
    return window
