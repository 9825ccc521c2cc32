"""What converters emit where ONNX lacks an operator, or lacked it at the time."""

import numpy as np

from onnxjit.graph.builder import Builder
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import Tensor, as_value, float_dtype, require_choice, require_rank, single, widened
from onnxjit.ops.layers import as_scalar, reshape, widen
from onnxjit.ops.microsoft.operands import as_int64

_GRID_SAMPLE_MODES = {"bilinear": "linear", "bicubic": "cubic"}


@composite("com.microsoft.Trilu")
def trilu(b: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return b.Trilu(x, k and as_scalar(b, k, "k"), upper=upper)


@composite("com.microsoft.Range")
def range_(b: Builder, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return b.Range(
        as_scalar(b, start, "start"), as_scalar(b, limit, "limit"), as_scalar(b, delta, "delta") if delta else 1
    )


@composite("com.microsoft.ExpandDims")
def expand_dims(b: Builder, x: Value, axis: Value) -> Value:
    return b.Unsqueeze(x, [single(axis, "the axis")])


@composite("com.microsoft.GatherND")
def gather_nd(b: Builder, data: Value, indices: Value) -> Value:
    return b.GatherND(data, as_int64(b, "indices", indices))


@composite("com.microsoft.Pad")
def pad(b: Builder, data: Value, pads: Value, value: Value | None = None, *, mode: str = "constant") -> Value:
    return b.Pad(data, pads.ints(), value and as_scalar(b, value, "the value"), mode=mode)


@composite("com.microsoft.Unique")
def unique(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    require_rank("the input", x, 1)
    values, _, inverse, counts = b.emit("Unique", [x], {"sorted": 0}, 4)
    return values, inverse, counts


@composite("com.microsoft.GridSample")
def grid_sample(
    b: Builder, x: Value, grid: Value, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    mode = _GRID_SAMPLE_MODES.get(mode, mode)
    return b.GridSample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


@composite("com.microsoft.CDist")
def pairwise_distances(b: Builder, left: Value, right: Value, *, metric: str = "sqeuclidean") -> Value:
    require_choice("the metric", metric, ("sqeuclidean", "euclidean"))
    require(left.rank == right.rank == 2 and left.shape[1] == right.shape[1], "A and B must be equally wide matrices")
    rows, features = left.shape
    # Expanding the square into a matrix product would cancel away the distances between close points.
    differences = b.Sub(reshape(b, widen(b, left), [rows, 1, features]), widen(b, right))
    squares = b.ReduceSum(b.Mul(differences, differences), [2], keepdims=0)
    return b.cast(b.Sqrt(squares) if metric == "euclidean" else squares, float_dtype(left, right))


def _inverse_type(x: Tensor) -> TensorType:
    require(len(x.shape) >= 2 and x.shape[-1] == x.shape[-2], "the last two axes must form square matrices")
    return TensorType(float_dtype(x), x.shape)


@operator("com.microsoft.Inverse", rule=_inverse_type)
def inverse(x: Array) -> Array:
    dtype = _inverse_type(x).dtype
    return np.linalg.inv(widened(x)).astype(dtype)


def _crops_type(x: Value, rois: Value, batch_indices: Value, crop_size: Value, *, mode: str, **_: float) -> TensorType:
    require_choice("the mode", mode.lower(), ("bilinear", "nearest"))
    require_rank("the input", x, 4)
    require(x.shape[2] > 0 and x.shape[3] > 0, "the images are empty")
    require(batch_indices.rank == 1 and rois.shape == (batch_indices.size, 4), "each box needs one batch index")
    require(crop_size.shape == (2,) and all(n > 0 for n in crop_size.ints()), "crop_size must be two positive numbers")
    return TensorType(x.dtype, (batch_indices.size, x.shape[1], *crop_size.ints()))


@operator("com.microsoft.CropAndResize", rule=_crops_type)
def crop_and_resize(
    x: Array,
    rois: Array,
    batch_indices: Array,
    crop_size: Array,
    *,
    mode: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Array:
    _crops_type(*map(as_value, (x, rois, batch_indices, crop_size)), mode=mode)
    mode = mode.lower()
    require(((batch_indices >= 0) & (batch_indices < len(x))).all(), "a batch index is out of range")
    rois = widened(rois)
    rows, rows_inside = _sample_points(rois[:, 0], rois[:, 2], x.shape[2], int(crop_size[0]), mode)
    columns, columns_inside = _sample_points(rois[:, 1], rois[:, 3], x.shape[3], int(crop_size[1]), mode)
    images = batch_indices[:, None, None]
    crops = sum(
        x[images, :, row[:, :, None], column[:, None]] * (row_weight[:, :, None] * column_weight[:, None])[..., None]
        for row, row_weight in rows
        for column, column_weight in columns
    )
    is_inside = (rows_inside[:, :, None] & columns_inside[:, None])[..., None]
    return np.where(is_inside, crops, extrapolation_value).transpose(0, 3, 1, 2).astype(x.dtype)


def _sample_points(
    start: Array, end: Array, size: int, count: int, mode: str
) -> tuple[list[tuple[Array, Array]], Array]:
    """Along one axis, as [boxes, count]: the pixels to blend with their weights, and which points are in the image."""
    if count == 1:
        points = (0.5 * (start + end) * (size - 1))[:, None]
    else:
        step = (end - start) * (size - 1) / (count - 1)
        points = (start * (size - 1))[:, None] + np.arange(count, dtype=start.dtype) * step[:, None]
        points[:, -1] = end * (size - 1)  # rounding must not push a box's edge out of the image
    is_inside = (points >= 0) & (points <= size - 1)
    points = np.where(is_inside, points, 0)
    if mode == "nearest":
        return [(np.floor(points + 0.5).astype(np.int64), np.ones_like(points))], is_inside
    lower = np.floor(points)
    fraction = points - lower
    return [(lower.astype(np.int64), 1 - fraction), (np.ceil(points).astype(np.int64), fraction)], is_inside
