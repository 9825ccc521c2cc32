"""Operators of object detectors, and decoding images."""

import io
import math
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, fix, maximum, minimum
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import operator, require
from onnxjit.ops.common import as_optional, as_value, common_dtype, item

Operand = Array | Value

# Far more than a region within any real image needs.
MAX_REGION_SAMPLES = 1 << 26
_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def _pooled_type(x: Operand, rois: Operand, roi_width: int, bins: list[int]) -> TensorType:
    require(len(x.shape) == 4 and x.shape[2] > 0 and x.shape[3] > 0, "the input must be images of some pixels")
    require(len(rois.shape) == 2 and rois.shape[1] == roi_width, f"the regions must be [count, {roi_width}]")
    require(len(bins) == 2 and min(bins) > 0, "the output's height and width must be positive")
    require(dtypes.is_float(common_dtype(x, rois)), "the input must hold floats")
    return TensorType(x.dtype, (rois.shape[0], x.shape[1], *bins))


def _check_regions(corners: Array, image_indices: Array, images: int) -> None:
    require(np.isfinite(corners).all(), "the regions must be finite")
    require(((image_indices >= 0) & (image_indices < images)).all(), f"a batch index is out of range for {images}")


def _roi_align_type(
    x: Operand,
    rois: Operand,
    batch_indices: Operand,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    **_: Any,
) -> TensorType:
    require(mode in ("avg", "max"), f"there is no mode {mode!r}")
    require(coordinate_transformation_mode in ("half_pixel", "output_half_pixel"), "the coordinate mode is unknown")
    require(sampling_ratio >= 0, "sampling_ratio must not be negative")
    require(dtypes.is_integer(batch_indices.dtype), "the batch indices must be integers")
    result = _pooled_type(x, rois, 4, [output_height, output_width])
    require(batch_indices.shape == rois.shape[:1], "there must be one batch index for each region")
    return result


@operator("RoiAlign", rule=_roi_align_type)
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    shape = _roi_align_type(
        x,
        rois,
        batch_indices,
        coordinate_transformation_mode=coordinate_transformation_mode,
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
    ).shape
    is_centred = coordinate_transformation_mode == "half_pixel"
    wide = dtypes.widened(x.dtype)
    corners = rois.astype(wide) * spatial_scale - (0.5 if is_centred else 0)
    _check_regions(corners, batch_indices, len(x))
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    if not is_centred:
        extents = np.maximum(extents, 1)
    # With channels last, each pixel that is picked is one run of memory.
    images = np.ascontiguousarray(x.transpose(0, 2, 3, 1), wide)
    result = np.zeros(tuple(map(fix, shape)), wide)
    for pooled, index, (left, top), (width, height) in zip(result, batch_indices, starts, extents, strict=True):
        down = sampling_ratio or math.ceil(height / output_height)
        across = sampling_ratio or math.ceil(width / output_width)
        if min(down, across) <= 0:
            continue
        require(down * across * output_height * output_width <= MAX_REGION_SAMPLES, "a region needs too many samples")
        rows, row_weights = _linear_taps(top, height, output_height, down, x.shape[2])
        columns, column_weights = _linear_taps(left, width, output_width, across, x.shape[3])
        terms = images[index][rows[:, None, :, None], columns[:, None]]
        terms *= (row_weights[:, None, :, None] * column_weights[:, None])[..., None]
        bins = terms.sum((2, 3)) / (down * across) if mode == "avg" else terms.max((2, 3))
        pooled[...] = bins.transpose(2, 0, 1)
    return result.astype(x.dtype, copy=False)


def _linear_taps(start: np.floating, extent: np.floating, bins: int, samples: int, size: int) -> tuple[Array, Array]:
    """For each bin along one axis, the two pixels around each of its samples, and their weights."""
    dtype, bin_size = start.dtype, extent / bins
    bin_starts = start + np.arange(bins, dtype=dtype)[:, None] * bin_size
    positions = bin_starts + (np.arange(samples, dtype=dtype) + 0.5) * bin_size / samples
    is_near = (positions >= -1) & (positions <= size)
    fractions, lower = np.modf(positions.clip(0, size - 1))
    indices = np.hstack([lower, np.minimum(lower + 1, size - 1)]).astype(np.intp)
    return indices, np.hstack([(1 - fractions) * is_near, fractions * is_near])


def _max_roi_pool_type(x: Operand, rois: Operand, *, pooled_shape: list[int], **_: Any) -> TensorType:
    return _pooled_type(x, rois, 5, pooled_shape)


@operator("MaxRoiPool", rule=_max_roi_pool_type)
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: list[int], spatial_scale: float = 1.0) -> Array:
    result = np.zeros(tuple(map(fix, _max_roi_pool_type(x, rois, pooled_shape=pooled_shape).shape)), x.dtype)
    regions = rois.astype(dtypes.widened(x.dtype))
    scaled = regions[:, 1:] * spatial_scale
    _check_regions(scaled, regions[:, 0], len(x))
    corners = np.trunc(scaled + np.copysign(0.5, scaled))
    for pooled, index, (left, top, right, bottom) in zip(result, regions[:, 0].astype(int), corners, strict=True):
        columns = _bin_slices(left, right, pooled_shape[1], x.shape[3])
        for i, rows in _bin_slices(top, bottom, pooled_shape[0], x.shape[2]).items():
            strip = x[index, :, rows].max(1)
            for j, span in columns.items():
                pooled[:, i, j] = strip[:, span].max(1)
    return result


def _bin_slices(first: np.floating, last: np.floating, bins: int, size: int) -> dict[int, slice]:
    """The pixels of each bin that has any."""
    edges = np.arange(bins + 1, dtype=first.dtype) * (np.maximum(last - first + 1, 1) / bins)
    starts = (first + np.floor(edges[:-1])).clip(0, size).astype(int)
    ends = (first + np.ceil(edges[1:])).clip(0, size).astype(int)
    return {i: slice(starts[i], ends[i]) for i in range(bins) if starts[i] < ends[i]}


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    _require_scored(boxes, scores)
    limit = _setting(max_output_boxes_per_class, "number of boxes", 0)
    most_overlap = _setting(iou_threshold, "IoU threshold", 0)
    require(0 <= most_overlap <= 1, f"the IoU threshold must be from 0 to 1, not {most_overlap}")
    least_score = _setting(score_threshold, "score threshold", None)
    is_candidate = np.ones(scores.shape, bool) if least_score is None else scores > least_score
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    table = np.concatenate([low, high, (high - low).prod(2, keepdims=True)], 2).transpose(0, 2, 1)
    selected = []
    for image, label in np.argwhere(is_candidate.any(2)).tolist():
        candidates = np.flatnonzero(is_candidate[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = _survivors(table[image][:, ranked], limit, most_overlap)
        selected += [(image, label, box) for box in ranked[kept].tolist()]
    return np.array(selected, np.int64).reshape(-1, 3)


def _require_scored(boxes: Operand, scores: Operand) -> None:
    require(len(scores.shape) == 3, "the scores must be [batch, classes, boxes]")
    require(boxes.shape == (scores.shape[0], scores.shape[2], 4), "the boxes must be [batch, boxes, 4], as scored")


@operator("onnxjit.FindSurvivors")
def find_survivors(
    boxes: Array, scores: Array, *settings: Array | None, center_point_box: int = 0
) -> tuple[Array, Array]:
    """What NonMaxSuppression keeps, as positions in the flattened scores, followed by anything; and how many."""
    room = _survivor_types(as_value(boxes), as_value(scores), *map(as_optional, settings))[0].shape[0]
    kept = non_max_suppression(boxes, scores, *settings, center_point_box=center_point_box)
    positions = (kept[:, 0] * scores.shape[1] + kept[:, 1]) * scores.shape[2] + kept[:, 2]
    return np.pad(positions, (0, fix(room) - len(kept))), np.array([len(kept)], np.int64)


@find_survivors.infer
def _survivor_types(boxes: Value, scores: Value, *settings: Value | None, **_: int) -> tuple[TensorType, TensorType]:
    _require_scored(boxes, scores)
    for setting, name in zip(settings, ("number of boxes", "IoU threshold", "score threshold"), strict=False):
        require(setting is None or setting.size <= 1, f"the {name} must have one element")
    batch, classes, count = scores.shape
    room = room_for_survivors(count, settings[0] if settings else None)
    return TensorType(dtypes.INT64, (batch * classes * room,)), TensorType(dtypes.INT64, (1,))


def room_for_survivors(boxes: Dim, limit: Value | None) -> Dim:
    """The most that one class can keep."""
    if limit is None or limit.constant is None or limit.constant.size != 1 or limit.dtype != dtypes.INT64:
        return boxes
    return minimum(boxes, maximum(limit.constant.item(), 0))


def _setting(operand: Array | None, name: str, default: Any) -> Any:
    return default if operand is None or operand.size == 0 else item(operand, name)


def _survivors(boxes: Array, limit: int, most_overlap: float) -> list[int]:
    """Which boxes no better one overlaps. Each is a column, best first: its low corner, high corner and area."""
    kept: list[int] = []
    boxes, remaining = np.ascontiguousarray(boxes), np.arange(boxes.shape[1])
    while remaining.size and len(kept) < limit:
        kept.append(remaining[0])
        best, others = boxes[:, :1], boxes[:, 1:]
        sides = np.maximum(np.minimum(best[2:4], others[2:4]) - np.maximum(best[:2], others[:2]), 0)
        shared = sides[0] * sides[1]
        stays = ~(shared / (best[4] + others[4] - shared) > most_overlap)
        boxes, remaining = others.compress(stays, 1), remaining[1:][stays]
    return kept


@operator("ImageDecoder")
def image_decoder(encoded: Array, *, pixel_format: str = "RGB") -> Array:
    require(pixel_format in ("RGB", "BGR", "Grayscale"), f"there is no pixel_format {pixel_format!r}")
    require(encoded.dtype == dtypes.UINT8 and encoded.ndim == 1, "the input must be a vector of bytes")
    try:
        from PIL import Image
    except ImportError as error:
        raise ValueError("decoding images needs Pillow: pip install pillow") from error
    is_grey = pixel_format == "Grayscale"
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_IMAGE_FORMATS) as image:
            pixels = np.atleast_3d(np.array(image.convert("L" if is_grey else "RGB")))
    except Image.DecompressionBombError as error:
        raise ValueError(str(error)) from error
    except (OSError, SyntaxError, ValueError):
        # The specification asks for an empty image, not an error.
        return np.empty((0, 0, 1 if is_grey else 3), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
