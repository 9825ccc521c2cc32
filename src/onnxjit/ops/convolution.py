"""Convolutions over any number of spatial axes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, Shape, concrete, fix, maximum, product
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import Tensor, float_dtype, require_choice, require_rank, require_shape, widened
from onnxjit.ops.layers import along, narrow, positions, reshape, transpose, widen
from onnxjit.ops.window import Window, declared_window, leading_pad, per_axis, slide


def _kernel(x_shape: Sequence[Dim], w_shape: Sequence[Dim], group: int, kernel_shape: list[int] | None) -> list[int]:
    require(len(x_shape) == len(w_shape) >= 3, "the input and the weights must have one rank, of at least 3")
    require(group >= 1 and w_shape[0] % group == 0, f"the weights do not divide into {group} groups")
    is_as_stated = not kernel_shape or tuple(kernel_shape) == tuple(w_shape[2:])
    require(is_as_stated, f"kernel_shape {kernel_shape} is not that of the weights")
    return list(kernel_shape or map(fix, w_shape[2:]))


def conv_window(
    x_shape: Sequence[Dim],
    w_shape: Sequence[Dim],
    *,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    **attributes: Any,
) -> Window:
    kernel = _kernel(x_shape, w_shape, group, kernel_shape)
    require(x_shape[1] == w_shape[1] * group, f"the weights take {concrete(w_shape[1]) * group} input channels")
    window = slide(x_shape[2:], kernel, **attributes)
    if not attributes.get("auto_pad", "").startswith("SAME"):
        require(all(size >= 1 for size in window.output), f"a window of {window.extents} does not fit the input")
    return window


def transposed_window(
    x_shape: Sequence[Dim],
    w_shape: Sequence[Dim],
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **attributes: Any,
) -> Window:
    kernel = _kernel(x_shape, w_shape, group, kernel_shape)
    require(x_shape[1] == w_shape[0], f"the weights take {concrete(w_shape[0])} input channels")
    rank = len(kernel)
    window = declared_window(rank, kernel, auto_pad=auto_pad, **attributes)
    extras = per_axis("output_padding", output_padding, rank, 0)
    if output_shape:
        # Some exporters include the batch and the channels.
        output_shape = per_axis("output_shape", output_shape[2 * (len(output_shape) == rank + 2) :], rank, 0)
    for axis, (size, stride, extent) in enumerate(zip(x_shape[2:], window.strides, window.extents, strict=True)):
        reach = (size - 1) * stride + extent
        if output_shape or auto_pad.startswith("SAME"):
            count = output_shape[axis] if output_shape else size * stride
            window.pads_begin[axis] = leading_pad(maximum(reach + extras[axis] - count, 0), auto_pad)
        else:
            count = reach + extras[axis] - window.pads_begin[axis] - window.pads_end[axis]
            require(count >= 0, "the pads are larger than the output")
        window.pads_end[axis] = reach - window.pads_begin[axis] - count
        window.output.append(count)
    return window


def convolve(x: Array, w: Array, window: Window, group: int) -> Array:
    """One matrix product for each tap, in the operands' own type."""
    batch, (filters, depth) = len(x), w.shape[:2]
    sizes = [concrete(size) for size in window.output]
    y = np.zeros((batch, group, filters // group, math.prod(sizes)), x.dtype)
    multiply = np.multiply if depth == 1 else np.matmul
    by_tap = np.moveaxis(w, (0, 1), (-2, -1))
    for tap, patch in window.gather(x, 0):
        matrices = np.ascontiguousarray(by_tap[tap]).reshape(group, filters // group, depth)
        y += multiply(matrices, np.ascontiguousarray(patch).reshape(batch, group, depth, y.shape[-1]))
    return y.reshape(batch, filters, *sizes)


def _finished(y: Array, bias: Array | None, like: Array) -> Array:
    if bias is not None:
        y = y + widened(bias).reshape(len(bias), *[1] * (y.ndim - 2))
    return y.astype(like.dtype, copy=False)


def _result_type(x: Tensor, w: Tensor, bias: Tensor | None, filters: Dim, window: Window) -> TensorType:
    require_shape("the bias", bias, [filters])
    return TensorType(float_dtype(x, w, bias), (x.shape[0], filters, *window.output))


@operator("Conv")
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    geometry: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    window = conv_window(x.shape, w.shape, group=group, kernel_shape=kernel_shape, **geometry)
    _result_type(x, w, bias, len(w), window)
    return _finished(convolve(widened(x), widened(w), window, group), bias, x)


@conv.infer
def _conv_type(x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any) -> TensorType:
    window = conv_window(x.shape, w.shape, **attributes)
    return _result_type(x, w, bias, w.shape[0], window)


@operator("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    window = transposed_window(
        x.shape,
        w.shape,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        output_padding=output_padding,
        output_shape=output_shape,
        pads=pads,
        strides=strides,
    )
    depth, width = len(w) // group, w.shape[1]
    _result_type(x, w, bias, group * width, window)
    columns = widened(x).reshape(len(x), group, depth, math.prod(x.shape[2:]))
    matrices = widened(w).reshape(group, depth, width, math.prod(window.kernel)).transpose(3, 0, 2, 1)
    parts = (matrix @ columns for matrix in np.ascontiguousarray(matrices))
    y = window.overlap_add(parts, (len(x), group * width, *x.shape[2:]), window.output, columns.dtype)
    return _finished(y, bias, x)


@conv_transpose.infer
def _conv_transpose_type(x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> TensorType:
    window = transposed_window(x.shape, w.shape, **attributes)
    return _result_type(x, w, bias, w.shape[1] * attributes["group"], window)


@conv_transpose.expand
def _by_fed_weights(b: Builder, x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value | None:
    """The kernels sort the taps before the run. Without them, it is a product whose rows are then overlapped."""
    dtype, shape = _conv_transpose_type(x, w, bias, **attributes)
    window = transposed_window(x.shape, w.shape, **attributes)
    if not _is_fed(w) or x.size == 0 or w.size == 0 or max(window.dilations) > 1:
        return None
    (batch, channels, *sizes), group, taps = x.shape, attributes["group"], math.prod(window.kernel)
    matrices = transpose(b, reshape(b, widen(b, w), [group, channels // group, w.shape[1] * taps]), [0, 2, 1])
    columns = b.MatMul(matrices, reshape(b, widen(b, x), [batch, group, channels // group, product(sizes)]))
    reach = [(size - 1) * step + taps for size, step, taps in zip(sizes, window.strides, window.kernel, strict=True)]
    columns = reshape(b, columns, [batch, shape[1] * taps, product(sizes)])
    image = b.Col2Im(columns, reach, window.kernel, strides=window.strides)
    y = b.Pad(image, [0, 0, *(-pad for pad in window.pads_begin), 0, 0, *(-pad for pad in window.pads_end)])
    return _with_bias(b, y, bias, dtype)


def _is_fed(value: Value) -> bool:
    """Whether an input has a part in it."""
    waiting, seen = [value], {value}
    while waiting:
        value = waiting.pop()
        if value.producer is None and not value.is_constant:
            return True
        operands = set(value.producer.reads() if value.producer else ()) - seen
        waiting += operands
        seen |= operands
    return False


def _with_bias(b: Builder, y: Value, bias: Value | None, dtype: DType) -> Value:
    return b.cast(b.Add(y, along(b, widen(b, bias), 1, y.rank)) if bias else y, dtype)


@operator("DeformConv")
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    geometry: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    _deform_conv_type(x, w, offset, bias, mask, group=group, offset_group=offset_group, **geometry)
    window = conv_window(x.shape, w.shape, group=group, **geometry)
    batch, (filters, depth), sizes = len(x), w.shape[:2], offset.shape[2:]
    taps, count = math.prod(window.kernel), math.prod(sizes)
    images = widened(x).reshape(batch, offset_group, x.shape[1] // offset_group, *x.shape[2:])
    shifts = widened(offset).reshape(batch, offset_group, taps, len(sizes), count)
    origins = np.indices(sizes).reshape(len(sizes), count).T * window.strides - np.array(window.pads_begin)
    y = np.zeros((batch, group, filters // group, count), images.dtype)
    for number, tap in enumerate(np.ndindex(*window.kernel)):
        samples = _sample(images, (origins + np.multiply(tap, window.dilations)).T + shifts[:, :, number])
        if mask is not None:
            samples *= widened(mask).reshape(batch, offset_group, taps, 1, count)[:, :, number]
        matrices = widened(w[:, :, *tap]).reshape(group, filters // group, depth)
        y += matrices @ samples.reshape(batch, group, depth, count)
    return _finished(y.reshape(batch, filters, *sizes), bias, x)


def _sample(images: Array, points: Array) -> Array:
    """Interpolates [batch, group, channel, *sizes] linearly at [batch, group, axis, point], with zeros outside."""
    bordered = np.pad(images, [(0, 0)] * 3 + [(1, 2)] * (images.ndim - 3))
    sizes = bordered.shape[3:]
    flat = bordered.reshape(*images.shape[:3], math.prod(sizes))
    points = np.fmin(np.fmax(points + 1, 0), np.array(sizes)[:, None] - 2)
    low = points.astype(np.int64)
    fractions = points - low
    samples = np.zeros((*images.shape[:3], points.shape[-1]), images.dtype)
    for corner in itertools.product((0, 1), repeat=len(sizes)):
        step = np.array(corner)[:, None]
        weights = np.where(step, fractions, 1 - fractions).prod(axis=2, keepdims=True)
        indices = np.ravel_multi_index(tuple(np.moveaxis(low + step, 2, 0)), sizes)
        samples += weights * np.take_along_axis(flat, np.expand_dims(indices, 2), axis=3)
    return samples


@deform_conv.infer
def _deform_conv_type(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    offset_group: int,
    **attributes: Any,
) -> TensorType:
    result = _conv_type(x, w, bias, **attributes)
    float_dtype(x, offset, mask)
    require(offset_group >= 1 and x.shape[1] % offset_group == 0, "offset_group must divide the input channels")
    batch, _, *sizes = result.shape
    taps = offset_group * product(w.shape[2:])
    require_shape("the offsets", offset, (batch, taps * len(sizes), *sizes))
    require_shape("the mask", mask, (batch, taps, *sizes))
    return result


def _joined_channels_last(b: Builder, past: Value, x: Value) -> Value:
    """Concat along time, laid out as a convolution reads it. In a decoder, x already is."""
    batch, channels, length = x.shape
    flat = (reshape(b, transpose(b, y, [0, 2, 1]), [batch, y.shape[2] * channels]) for y in (past, x))
    return transpose(b, reshape(b, b.Concat(*flat, axis=1), [batch, past.shape[2] + length, channels]), [0, 2, 1])


@deform_conv.expand
def _sampled_product(
    b: Builder,
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    **attributes: Any,
) -> Value:
    """Each pixel's channels are a row of a table, with a border of zeros. Blends of its rows meet the weights."""
    dtype, (batch, filters, *output) = _deform_conv_type(x, w, offset, bias, mask, **attributes)
    window, rank = conv_window(x.shape, w.shape, **attributes), x.rank - 2
    group, parts, taps, count = (
        attributes["group"],
        attributes["offset_group"],
        math.prod(window.kernel),
        product(output),
    )
    bordered = b.Pad(widen(b, x), [0, 0, *[1] * rank, 0, 0, *[2] * rank])
    sizes, width = bordered.shape[2:], x.shape[1] // parts
    planes = reshape(b, bordered, [batch * parts, width, product(sizes)])
    table = reshape(b, transpose(b, planes, [0, 2, 1]), [batch * parts * product(sizes), width])

    # These are all [batch, parts, taps, count].
    shifts = reshape(b, widen(b, offset), [batch, parts, taps, rank, count])
    rows = reshape(b, b.Mul(positions(b, batch * parts), b.dims(product(sizes))), [batch, parts, 1, 1])
    shares = reshape(b, widen(b, mask), [batch, parts, taps, count]) if mask else b.constant(1, table.dtype)
    corners: list[tuple[Dim, Value]] = [(0, shares)]
    for axis, tap in enumerate(np.indices(window.kernel).reshape(rank, taps, 1)):
        starts = b.Mul(positions(b, output[axis], axis, rank), window.strides[axis])
        starts = b.Sub(reshape(b, b.Expand(starts, output), [count]), b.dims(window.pads_begin[axis] - 1))
        origins = b.cast(b.Add(starts, tap.astype(np.int64) * window.dilations[axis]), table.dtype)
        point = b.Add(origins, b.Gather(shifts, np.int64(axis), axis=3))
        point = b.Min(b.Where(b.Greater(point, 0), point, 0), b.cast(b.dims(sizes[axis] - 2), table.dtype))
        low, stride = b.Floor(point), product(sizes[axis + 1 :])
        rows, fraction = b.Add(rows, b.Mul(b.cast(low, dtypes.INT64), b.dims(stride))), b.Sub(point, low)
        sides = (0, b.Sub(1, fraction)), (stride, fraction)
        corners = [(moved + step, b.Mul(weight, share)) for moved, weight in corners for step, share in sides]

    steps = b.dims([moved for moved, _ in corners])
    weights = b.Concat(*(b.Unsqueeze(transpose(b, weight, [0, 3, 2, 1]), [4, 5]) for _, weight in corners), axis=4)
    pixels = b.Gather(table, b.Add(b.Unsqueeze(transpose(b, rows, [0, 3, 2, 1]), [4]), steps))
    samples = b.ReduceSum(b.Mul(pixels, weights), [4], keepdims=0)
    patches = transpose(b, reshape(b, samples, [batch, count, taps, group, w.shape[1]]), [0, 3, 1, 2, 4])
    matrices = transpose(b, reshape(b, widen(b, w), [group, filters // group, w.shape[1], taps]), [0, 3, 2, 1])
    depth = taps * w.shape[1]
    y = b.MatMul(
        reshape(b, patches, [batch, group, count, depth]), reshape(b, matrices, [group, depth, filters // group])
    )
    return _with_bias(b, reshape(b, transpose(b, y, [0, 1, 3, 2]), [batch, filters, *output]), bias, dtype)


@composite("CausalConvWithState")
def causal_conv_with_state(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Value, Value]:
    dtype = float_dtype(x, w, bias, past)
    require_choice("activation", activation, ("none", "silu", "swish"))
    require_rank("the input", x, 3)
    require_rank("the weights", w, 3)
    batch, channels, length = x.shape
    require_shape("the weights", w, (channels, 1, w.shape[2]))
    require(dilation >= 1 and w.shape[2] >= 1, "the dilation and the kernel's size must be at least 1")
    history = (w.shape[2] - 1) * dilation
    require_shape("the past state", past, (batch, channels, history))
    samples = b.Pad(x, [0, 0, history, 0, 0, 0]) if past is None else _joined_channels_last(b, past, x)
    state = narrow(b, samples, 2, length, length + history)
    if length == 0 or channels == 0:
        return x, state
    y = b.Conv(widen(b, samples), widen(b, w), bias and widen(b, bias), dilations=[dilation], group=fix(channels))
    return b.cast(y if activation == "none" else b.Mul(y, b.Sigmoid(y)), dtype), state


def column_window(shape: Shape, image: Sequence[Dim], block: Sequence[Dim], **attributes: Any) -> Window:
    window = slide(image, [fix(size) for size in block], **attributes)
    require(len(shape) == 3, "the input must have rank 3")
    require(all(size >= 0 for size in image), "the image's sizes must not be negative")
    require(shape[1] % math.prod(window.kernel) == 0, "the second axis must hold whole blocks")
    require(shape[2] == product(window.output), f"the image has {concrete(product(window.output))} blocks")
    return window


@operator("Col2Im")
def col2im(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    image, block = Value.of(image_shape).ints(), Value.of(block_shape).ints()
    window = column_window(x.shape, image, block, dilations=dilations, pads=pads, strides=strides)
    taps = math.prod(window.kernel)
    leading = (len(x), x.shape[1] // taps)
    parts = np.moveaxis(widened(x).reshape(*leading, taps, x.shape[2]), 2, 0)
    require(x.dtype != dtypes.STRING, "strings cannot be summed")
    return window.overlap_add(iter(parts), (*leading, *map(concrete, window.output)), image, parts.dtype).astype(
        x.dtype
    )


@col2im.infer
def _col2im_type(x: Value, image_shape: Value, block_shape: Value, **attributes: Any) -> TensorType:
    window = column_window(x.shape, image_shape.ints(), block_shape.ints(), **attributes)
    return TensorType(x.dtype, (x.shape[0], x.shape[1] // math.prod(window.kernel), *image_shape.ints()))
