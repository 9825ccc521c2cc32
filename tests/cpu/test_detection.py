import numpy as np
import pytest
from kernel_support import TILINGS, check_kernel
from support import parse, session, single_node

from onnxjit.errors import Fail


def uniform(low, high, *shape, dtype=np.float32):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(dtype)


def detections(images, classes, count, limit=2**63 - 1, overlap=0.3, score=0.2, dtype=np.float32):
    boxes, scores = uniform(0, 10, images, count, 4, dtype=dtype), uniform(0, 1, images, classes, count, dtype=dtype)
    settings = {"limit": np.int64([limit]), "overlap": np.float32([overlap]), "score": np.float32([score])}
    return {"boxes": boxes, "scores": scores.round(1), **settings}


@pytest.mark.parametrize("target", TILINGS)
def test_suppression_at_any_size_and_setting(target):
    runs = [detections(2, 3, count) for count in (200, 0, 1, 16, 17)]
    runs += [detections(1, 40, 900, limit=limit) for limit in (-1, 0, 5)]
    runs += [detections(1, 1, 70, overlap=overlap, score=score) for overlap, score in ((0, 0), (1, -1), (0.5, 2))]
    check_kernel("suppression", single_node("NonMaxSuppression", runs[0]), *runs, detections(0, 2, 5), target=target)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_suppression_of_centred_boxes_with_a_stored_limit(dtype):
    feeds = detections(2, 2, 99, limit=7, dtype=dtype)
    check_kernel("suppression", single_node("NonMaxSuppression", feeds, constants=["limit"], center_point_box=1), feeds)


def test_suppression_of_what_is_not_a_number():
    feeds = detections(1, 2, 50) | {"score": None}
    feeds["scores"][0, :, ::7], feeds["boxes"][0, ::5, 1], feeds["boxes"][0, 1::9] = np.nan, np.nan, 3
    check_kernel("suppression", single_node("NonMaxSuppression", feeds), feeds)


@pytest.mark.parametrize("overlap", [-0.1, 1.5, np.nan])
def test_a_bad_overlap_is_refused(overlap):
    feeds = detections(1, 1, 9, overlap=overlap)
    with pytest.raises(Fail, match=r"NonMaxSuppression.*from 0 to 1"):
        session(single_node("NonMaxSuppression", feeds)).run(None, feeds)


REGIONS = np.float32([[0, 0, 9, 7], [-4, -3, 5.5, 2.5], [3, 3, 3, 3], [12, 9, 30, 30], [40, 40, 50, 50], [8, 2, 1, 9]])
IMAGES = np.int64([0, 1, 1, 0, 1, 0])
# Small images are copied with their channels last, and large ones are read as they lie.
SHAPES = [(2, 35, 8, 9), (2, 16, 40, 30), (2, 1, 1, 1), (2, 0, 3, 3)]


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("ratio", "coordinates"), [(0, "half_pixel"), (2, "output_half_pixel")])
def test_roi_align(mode, ratio, coordinates):
    runs = [{"x": uniform(-1, 1, *shape), "rois": REGIONS, "images": IMAGES} for shape in SHAPES]
    runs.append(runs[0] | {"rois": REGIONS[:0], "images": IMAGES[:0]})
    attributes = {"mode": mode, "sampling_ratio": ratio, "coordinate_transformation_mode": coordinates}
    model = single_node("RoiAlign", runs[0], output_height=2, output_width=3, spatial_scale=0.5, **attributes)
    check_kernel("roialign", model, *runs, tolerance=1e-5)


def test_roi_align_of_computed_doubles():
    text = "(double[2,9,8,9] x, double[6,4] r, int64[6] i) => (y) { n = Neg(x) y = RoiAlign<output_height=2>(n, r, i) }"
    feeds = {"x": uniform(-1, 1, 2, 9, 8, 9, dtype=np.float64), "r": REGIONS.astype(np.float64), "i": IMAGES}
    check_kernel("roialign", parse(text), feeds, tolerance=1e-12)


@pytest.mark.parametrize(
    ("rois", "images", "cause"),
    [
        (REGIONS, -IMAGES, "batch index -1"),
        (REGIONS, 2 * IMAGES, "batch index 2"),
        (REGIONS + np.nan, IMAGES, "finite"),
        (REGIONS * 1e9, IMAGES, "too many"),
    ],
)
def test_bad_regions_are_refused(rois, images, cause):
    feeds = {"x": uniform(-1, 1, 2, 3, 8, 9), "rois": rois, "images": images}
    with pytest.raises(Fail, match=cause):
        session(single_node("RoiAlign", feeds)).run(None, feeds)


def test_max_roi_pool():
    rois = np.column_stack([IMAGES, REGIONS]).astype(np.float32)
    runs = [{"x": uniform(-1, 1, *shape), "rois": rois} for shape in SHAPES]
    check_kernel("maxroipool", single_node("MaxRoiPool", runs[0], pooled_shape=[2, 3], spatial_scale=0.5), *runs)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_crop_and_resize(mode):
    given = {"boxes": REGIONS / 9.5, "images": IMAGES.astype(np.int32)}
    sizes = zip(SHAPES, [(3, 4), (1, 2), (2, 1), (2, 2)], strict=True)
    runs = [{"x": uniform(-1, 1, *shape), **given, "size": np.int32(size)} for shape, size in sizes]
    model = single_node("com.microsoft.CropAndResize", runs[0], mode=mode, extrapolation_value=7.0)
    check_kernel("cropandresize", model, *runs, tolerance=1e-5)
