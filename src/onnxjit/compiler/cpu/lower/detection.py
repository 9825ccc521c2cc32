"""The operators of object detectors. Their checks and their arithmetic on boxes are terms that the kernels evaluate."""

import math

from onnxjit.compiler.cpu.kernels.regions import PIXELS_IN_BIN, CropAndResize, MaxRoiPool, RoiAlign
from onnxjit.compiler.cpu.kernels.suppression import Join, Suppression
from onnxjit.compiler.cpu.lowering import CpuLowering, lowers
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import is_static
from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, maximum, minimum
from onnxjit.graph.dtypes import BOOL, INT64
from onnxjit.graph.ir import Node
from onnxjit.ops.vision import MAX_REGION_SAMPLES, room_for_survivors


def _columns(x: Tensor) -> list[Tensor]:
    """The tensors along a short last axis."""
    assert isinstance(x.shape[-1], int)
    return [x.narrowed(x.rank - 1, column, 1).split(x.shape[:-1]) for column in range(x.shape[-1])]


def _operand(lowering: CpuLowering, node: Node, position: int) -> Tensor:
    return lowering.stored(lowering.read(node.input(position)).widened())


def _setting(lowering: CpuLowering, node: Node, position: int) -> Tensor | None:
    value = node.optional(position)
    return None if value is None or is_static(value.size, 0) else _operand(lowering, node, position).split([])


@lowers("onnxjit.FindSurvivors", fusible=False)
def find_survivors(lowering: CpuLowering, node: Node) -> list[Tensor] | None:
    if not all(dtypes.is_float(node.input(position).dtype) for position in range(2)):
        return None
    boxes, scores = _operand(lowering, node, 0), _operand(lowering, node, 1)
    limit, most_overlap, least_score = (_setting(lowering, node, position) for position in range(2, 5))
    limit = limit or Tensor.filled(0, INT64)
    overlap = (most_overlap or Tensor.filled(0, boxes.dtype)).to(boxes.dtype)
    is_valid = (overlap >= 0) & overlap.apply("less_equal", 1, dtype=BOOL)
    overlap = overlap.checked(is_valid.apply("not"), lowering.failure(node, "the IoU threshold must be from 0 to 1"))
    if least_score is None:
        is_candidate = Tensor.filled(True, BOOL, scores.shape)
    else:
        is_candidate = least_score.to(scores.dtype).broadcast(scores.shape) < scores

    columns = _columns(boxes)
    pairs = list(zip(columns[:2], columns[2:], strict=True))
    if node.attributes["center_point_box"]:
        edges = [centre.apply(side, size * 0.5) for side in ("sub", "add") for centre, size in pairs]
    else:
        edges = [first.apply(side, second) for side in ("min", "max") for first, second in pairs]
    *groups, count = scores.shape
    kept = lowering.allocate(INT64, [*groups, room_for_survivors(count, node.optional(2))])
    counts = lowering.allocate(INT64, groups)
    lowering.add(Suppression(scores, is_candidate, tuple(edges), limit.to(INT64), overlap, kept, counts))
    positions, total = (lowering.allocate(INT64, value.shape) for value in node.outputs)
    lowering.add(Join(kept, counts, positions, total))
    return [positions, total]


def _sources(lowering: CpuLowering, node: Node) -> tuple[tuple[Tensor, ...], Dim]:
    """The images' layouts, and which to read. A copy with channels last is filled only if the regions read enough."""
    x = lowering.read(node.input(0)).widened()
    if x.view is None or is_static(x.view.strides[1], 1):
        return (lowering.stored(x, innermost=1),), 0
    (images, channels, height, width), (regions, _, down, across) = x.shape, node.output.shape
    is_copied = minimum(regions * down * across * PIXELS_IN_BIN // maximum(images * height * width, 1), 1)
    if isinstance(is_copied, int):
        return (lowering.stored(x, innermost=1) if is_copied else x,), 0
    copy = lowering.allocate(x.dtype, [images * is_copied, channels, height, width], [0, 2, 3, 1])
    lowering.assign(copy, x.narrowed(0, 0, images * is_copied))
    return (x, copy), is_copied


def _image_numbers(lowering: CpuLowering, node: Node, numbers: Tensor) -> Tensor:
    whole = numbers.to(INT64)
    is_inside = (numbers >= 0) & (whole >= 0) & (whole < whole.size_like(node.input(0).shape[0]))
    return whole.checked(is_inside.apply("not"), lowering.failure(node, "the batch index {} is out of range"), whole)


def _finite(lowering: CpuLowering, node: Node, corners: Tensor) -> Tensor:
    is_finite = corners.apply("abs") < math.inf
    return corners.checked(is_finite.apply("not"), lowering.failure(node, "the regions must be finite"))


def _bins(lowering: CpuLowering, node: Node) -> Tensor:
    regions, channels, down, across = node.output.shape
    return lowering.allocate(dtypes.widened(node.output.dtype), [regions, down, across, channels])


@lowers("RoiAlign", fusible=False)
def roi_align(lowering: CpuLowering, node: Node) -> Tensor:
    attributes = node.attributes
    is_centred = attributes["coordinate_transformation_mode"] == "half_pixel"
    corners = _operand(lowering, node, 1) * attributes["spatial_scale"] - (0.5 if is_centred else 0)
    left, top, right, bottom = _columns(_finite(lowering, node, corners))
    extents = [extent if is_centred else extent.apply("max", 1) for extent in (bottom - top, right - left)]
    down, across = attributes["output_height"], attributes["output_width"]
    bin_sizes = extents[0] / down, extents[1] / across

    if ratio := attributes["sampling_ratio"]:
        counts = [Tensor.filled(ratio, corners.dtype, top.shape)] * 2
    else:
        counts = [size.apply("ceil").apply("max", 0) for size in bin_sizes]
    total = counts[0] * counts[1]
    is_too_many = total.apply("greater", MAX_REGION_SAMPLES / (down * across), dtype=BOOL)
    failure = lowering.failure(node, "a region needs too many samples")
    # A region with no samples one way has none the other way, however long it is.
    samples = tuple((total >= 1).select(count, 0).checked(is_too_many, failure).to(INT64) for count in counts)

    numbers, result = _image_numbers(lowering, node, _operand(lowering, node, 2)), _bins(lowering, node)
    averages = attributes["mode"] == "avg"
    lowering.add(RoiAlign(*_sources(lowering, node), numbers, result, (top, left), bin_sizes, samples, averages))
    return result.transposed([0, 3, 1, 2]).rounded_to(node.output.dtype)


@lowers("MaxRoiPool", fusible=False)
def max_roi_pool(lowering: CpuLowering, node: Node) -> Tensor:
    def pixel(corner: Tensor) -> Tensor:
        """Halves round away from zero."""
        scaled = _finite(lowering, node, corner * node.attributes["spatial_scale"])
        return (scaled.apply("abs") + 0.5).apply("floor") * scaled.apply("sign")

    number, *corners = _columns(_operand(lowering, node, 1))
    left, top, right, bottom = map(pixel, corners)
    extents = zip((bottom - top, right - left), node.attributes["pooled_shape"], strict=True)
    bin_sizes = tuple((extent + 1).apply("max", 1) / bins for extent, bins in extents)
    numbers, result = _image_numbers(lowering, node, number), _bins(lowering, node)
    lowering.add(MaxRoiPool(*_sources(lowering, node), numbers, result, (top, left), bin_sizes))
    return result.transposed([0, 3, 1, 2]).rounded_to(node.output.dtype)


@lowers("com.microsoft.CropAndResize", fusible=False)
def crop_and_resize(lowering: CpuLowering, node: Node) -> Tensor | None:
    x, (regions, _, *bins) = node.input(0), node.output.shape
    if x.dtype != node.input(1).dtype or not dtypes.is_float(x.dtype):
        return None
    shape = [regions, *bins]
    corners = [corner.split([regions, 1, 1]).broadcast(shape) for corner in _columns(_operand(lowering, node, 1))]
    points = []
    for axis, count in enumerate(bins):
        start, end, number = corners[axis], corners[axis + 2], Tensor.counting(shape, axis + 1)
        last, gaps = (number.size_like(size - 1).to(start.dtype) for size in (x.shape[2 + axis], count))
        position = number.to(start.dtype)
        # Rounding must not push a box's edge out of the image.
        point = position.equals(gaps).select(end * last, start * last + position * ((end - start) * last / gaps))
        point = gaps.equals(0).select((start + end) * 0.5 * last, point)
        if node.attributes["mode"].lower() == "nearest":
            point = ((point >= 0) & (last >= point)).select((point + 0.5).apply("floor"), point)
        points.append(point)
    numbers, result = _image_numbers(lowering, node, _operand(lowering, node, 2)), _bins(lowering, node)
    outside = node.attributes["extrapolation_value"]
    lowering.add(CropAndResize(*_sources(lowering, node), numbers, result, tuple(points), outside))
    return result.transposed([0, 3, 1, 2]).rounded_to(x.dtype)
