"""Fourier transforms, windows and mel filters. A last axis of 1 holds real numbers, and one of 2 complex ones."""

from collections.abc import Sequence

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, Shape, fix, maximum, minimum
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import as_optional, as_value, axis_index, common_dtype, item, single, with_size
from onnxjit.ops.layers import narrow, positions, reshape, transpose, widen

# Up to this length, a real signal is transformed by a matrix product. Beyond it, the FFT is quicker.
_MAX_PRODUCT_LENGTH = 512


def _require_parts(x: Array | Value) -> None:
    require(dtypes.is_float(x.dtype), f"the signal must hold floats, not {x.dtype}")
    require(x.shape[-1] in (1, 2), "the last axis must have size 1 (real) or 2 (complex)")


def _is_complex(x: Array | Value) -> bool:
    _require_parts(x)
    return bool(x.shape[-1] == 2)


def _from_parts(x: Array) -> Array:
    parts = np.ascontiguousarray(x, dtypes.widened(x.dtype))
    return (parts.view(np.result_type(parts, np.complex64)) if _is_complex(x) else parts)[..., 0]


def _to_parts(numbers: Array, dtype: DType) -> Array:
    return np.ascontiguousarray(numbers)[..., None].view(numbers.real.dtype).astype(dtype, copy=False)


def dft_geometry(
    x: Value, dft_length: Value | None, axis: Value | None, inverse: int, onesided: int
) -> tuple[int, Dim, Shape]:
    """The transform's axis and length, and the result's shape."""
    rank = x.rank
    require(rank >= 2, "the signal must have rank 2 or more")
    index = axis_index(-2 if axis is None else single(axis, "axis"), rank)
    require(index < rank - 1, "the last axis cannot be transformed")
    _require_parts(x)
    gives_real = inverse and onesided
    if dft_length is not None:
        length = single(dft_length, "dft_length")
    else:
        length = 2 * (x.shape[index] - 1) if gives_real else x.shape[index]
    require(length > 0, "the length of the transform must be positive")
    bins = length // 2 + 1 if onesided and not inverse else length
    return index, length, (*x.shape[:index], bins, *x.shape[index + 1 : -1], 1 if gives_real else 2)


@operator("DFT")
def dft(
    x: Array, dft_length: Array | None = None, axis: Array | None = None, *, inverse: int = 0, onesided: int = 0
) -> Array:
    index, length, _ = dft_geometry(as_value(x), as_optional(dft_length), as_optional(axis), inverse, onesided)
    return _to_parts(_transform(_from_parts(x), fix(length), index, inverse, onesided), x.dtype)


@dft.infer
def _dft_type(
    x: Value, dft_length: Value | None = None, axis: Value | None = None, *, inverse: int, onesided: int
) -> TensorType:
    return TensorType(x.dtype, dft_geometry(x, dft_length, axis, inverse, onesided)[2])


@dft.expand
def _dft_as_product(
    b: Builder, x: Value, dft_length: Value | None = None, axis: Value | None = None, *, inverse: int, onesided: int
) -> Value | None:
    index, length, shape = dft_geometry(x, dft_length, axis, inverse, onesided)
    if inverse or not _suits_a_product(length) or _is_complex(x):
        return None
    size, last = minimum(x.shape[index], length), x.rank - 2
    order = [*(other for other in range(last + 1) if other != index), index]
    samples = transpose(
        b, reshape(b, narrow(b, widen(b, x), index, 0, size), with_size(x.shape[:-1], index, size)), order
    )
    waves = b.constant(_waves(fix(length), fix(shape[index])).T, samples.dtype)
    sums = b.MatMul(samples, narrow(b, waves, 0, 0, size))
    parts = reshape(b, sums, [*samples.shape[:-1], shape[index], 2])
    return b.cast(transpose(b, parts, [*map(order.index, range(last + 1)), last + 1]), x.dtype)


def _suits_a_product(length: Dim) -> bool:
    return isinstance(length, int) and length <= _MAX_PRODUCT_LENGTH


def roots_of_unity(length: int) -> Array:
    """On the axes they are exact, so that the first and the middle bin of a real signal are real."""
    roots = np.exp(-2j * np.pi * np.arange(length) / length)
    on_axis = 4 * np.arange(length) % length == 0
    roots[on_axis] = roots[on_axis].round()
    return roots


def _waves(length: int, bins: int) -> Array:
    """The transform's matrix, with a real and an imaginary row for each bin."""
    matrix = roots_of_unity(length)[np.outer(np.arange(bins), np.arange(length)) % length]
    return np.stack([matrix.real, matrix.imag], 1).reshape(2 * bins, length)


def _transform(x: Array, length: int, axis: int, inverse: int, onesided: int) -> Array:
    if inverse:
        return (np.fft.irfft if onesided else np.fft.ifft)(x, length, axis)
    if not onesided:
        return np.fft.fft(x, length, axis)
    if np.isrealobj(x):
        return np.fft.rfft(x, length, axis)
    # A complex signal's second half is not redundant, but onnxruntime drops it all the same.
    return np.fft.fft(x, length, axis).take(range(length // 2 + 1), axis)


def stft_geometry(
    signal: Value, frame_step: Value, window: Value | None, frame_length: Value | None, onesided: int
) -> tuple[Dim, Dim, Shape]:
    """The frames' step and length, and the result's shape. PyTorch exports real signals without the last axis."""
    require(signal.rank in (2, 3), "the signal must have rank 2 or 3")
    require(dtypes.is_float(common_dtype(signal, window)), "the signal must hold floats")
    if signal.rank == 3:
        _require_parts(signal)
    batch, samples = signal.shape[:2]
    length = samples if frame_length is None else single(frame_length, "frame_length")
    if window is not None:
        require(window.rank == 1, "the window must have rank 1")
        require(frame_length is None or window.shape[0] == length, "the window must be as long as a frame")
        length = window.shape[0]
    step = single(frame_step, "frame_step")
    require(step > 0, "frame_step must be positive")
    require(0 < length <= samples, "a frame must be neither empty nor longer than the signal")
    return step, length, (batch, (samples - length) // step + 1, length // 2 + 1 if onesided else length, 2)


@operator("STFT")
def stft(
    signal: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int = 1,
) -> Array:
    step, length, _ = stft_geometry(
        as_value(signal), as_value(frame_step), as_optional(window), as_optional(frame_length), onesided
    )
    samples = _from_parts(np.atleast_3d(signal))
    frames = np.lib.stride_tricks.sliding_window_view(samples, fix(length), 1)[:, :: fix(step)]
    if window is not None:
        frames = frames * window.astype(dtypes.widened(window.dtype))
    return _to_parts(_transform(frames, fix(length), -1, inverse=0, onesided=onesided), signal.dtype)


@stft.infer
def _stft_type(
    signal: Value, frame_step: Value, window: Value | None = None, frame_length: Value | None = None, *, onesided: int
) -> TensorType:
    return TensorType(signal.dtype, stft_geometry(signal, frame_step, window, frame_length, onesided)[2])


@stft.expand
def _stft_as_convolution(
    b: Builder,
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int,
) -> Value | None:
    step, length, shape = stft_geometry(signal, frame_step, window, frame_length, onesided)
    if not isinstance(step, int) or not _suits_a_product(length) or (signal.rank == 3 and _is_complex(signal)):
        return None
    samples = reshape(b, widen(b, signal), [signal.shape[0], 1, signal.shape[1]])
    waves = _waves(fix(length), fix(shape[2]))
    filters = b.constant(waves[:, None], samples.dtype)
    if window is not None:
        filters = b.Mul(filters, widen(b, window))
    sums = b.Conv(samples, filters, strides=[step])
    return b.cast(reshape(b, transpose(b, sums, [0, 2, 1]), shape), signal.dtype)


def _cosine_sum(b: Builder, size: Value, coefficients: Sequence[float], output_datatype: int, periodic: int) -> Value:
    length = single(size, "size")
    require(length >= 0, "the size must not be negative")
    period = b.cast(b.dims(maximum(length if periodic else length - 1, 1)), dtypes.FLOAT64)
    cosine = b.Cos(b.Div(b.Mul(b.cast(positions(b, length), dtypes.FLOAT64), 2 * np.pi), period))
    total = b.Add(b.Mul(cosine, coefficients[1]), coefficients[0])
    if len(coefficients) > 2:
        total = b.Add(total, b.Mul(b.Sub(b.Mul(b.Mul(cosine, cosine), 2), 1), coefficients[2]))
    return b.Cast(total, to=output_datatype)


@composite("HannWindow")
def hann_window(b: Builder, size: Value, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    return _cosine_sum(b, size, (0.5, -0.5), output_datatype, periodic)


@composite("HammingWindow")
def hamming_window(
    b: Builder, size: Value, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1
) -> Value:
    return _cosine_sum(b, size, (alpha, -beta), output_datatype, periodic)


@composite("BlackmanWindow")
def blackman_window(b: Builder, size: Value, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    return _cosine_sum(b, size, (0.42, -0.5, 0.08), output_datatype, periodic)


def _mel_type(num_mel_bins: Value, dft_length: Value, *_: Value, output_datatype: int) -> TensorType:
    filters, length = single(num_mel_bins, "num_mel_bins"), single(dft_length, "dft_length")
    require(filters >= 0 and length >= 0, "num_mel_bins and dft_length must not be negative")
    return TensorType(dtypes.from_code(output_datatype), (length // 2 + 1, filters))


@operator("MelWeightMatrix", rule=_mel_type)
def mel_weight_matrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge_hertz: Array,
    upper_edge_hertz: Array,
    *,
    output_datatype: int = 1,
) -> Array:
    dtype, shape = _mel_type(as_value(num_mel_bins), as_value(dft_length), output_datatype=output_datatype)
    bins, filters = map(fix, shape)
    rate = item(sample_rate, "sample_rate")
    band = np.array([item(lower_edge_hertz, "lower edge"), item(upper_edge_hertz, "upper edge")], np.float64)
    require(rate > 0 and 0 <= band[0] <= band[1], "the sample rate must be positive, and the edges in order")
    # The mel scale is proportional to log(1 + hertz / 700). Corners are evenly spaced on it, and snap to bins.
    low, high = np.log1p(band / 700)
    hertz = 700 * np.expm1(np.linspace(low, high, filters + 2, endpoint=False))
    corners = (dft_length.item() + 1) * hertz // rate
    require(corners[-1] <= bins, "the upper edge is above the highest frequency of the transform")
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    offsets = np.arange(bins)[:, None] - centre
    reach = np.maximum(np.where(offsets < 0, centre - left, right - centre), 1)
    return np.maximum(1 - abs(offsets) / reach, 0).astype(dtype)
