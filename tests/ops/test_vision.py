import io
import sys

import numpy as np
import pytest
from PIL import Image
from support import assert_same, peer, plain, single_node

from onnxjit.errors import Fail


def uniform(low, high, *shape):
    return np.random.default_rng(len(shape)).uniform(low, high, shape).astype(np.float32)


def check(op, feeds, **attributes):
    model = single_node(op, feeds, opset=21, **attributes)
    assert_same(plain(model, feeds), peer(model, feeds), atol=1e-5)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "sizes"), [("nearest", (4, 5)), ("linear", (4, 5)), ("cubic", (4, 5)), ("linear", (3, 4, 2))]
)
def test_grid_sample(mode, sizes, padding_mode, align_corners):
    feeds = {"x": uniform(-1, 1, 2, 3, *sizes), "grid": uniform(-3, 3, 2, *sizes[::-1], len(sizes))}
    check("GridSample", feeds, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


@pytest.mark.parametrize(("padding_mode", "ends"), [("zeros", [0, 0]), ("border", [1, 3])])
def test_grid_sample_at_places_that_are_not_finite(padding_mode, ends):
    feeds = {"x": np.float32([[[1, 2, 3]]]), "grid": np.float32([[[-np.inf], [np.inf], [np.nan]]])}
    model = single_node("GridSample", feeds, padding_mode=padding_mode)
    assert_same(plain(model, feeds), [np.float32([[[*ends, np.nan]]])])


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("sizes", [(3, 5), (2, 4, 3)])
def test_affine_grid(sizes, align_corners):
    feeds = {"theta": uniform(-1, 1, 2, len(sizes), len(sizes) + 1), "size": np.int64([2, 1, *sizes])}
    check("AffineGrid", feeds, align_corners=align_corners)


REGIONS = np.float32([[0, 0, 9, 7], [-4, -3, 5.5, 2.5], [3, 3, 3, 3], [12, 9, 30, 30], [40, 40, 50, 50]])
IMAGES = np.int64([0, 1, 1, 0, 1])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
def test_roi_align(mode, sampling_ratio, coordinates):
    check(
        "RoiAlign",
        {"x": uniform(-1, 1, 2, 3, 8, 9), "rois": REGIONS, "images": IMAGES},
        mode=mode,
        sampling_ratio=sampling_ratio,
        coordinate_transformation_mode=coordinates,
        output_height=2,
        output_width=3,
        spatial_scale=0.5,
    )


@pytest.mark.parametrize(
    ("rois", "images", "cause"),
    [(REGIONS, -IMAGES, "batch index"), (REGIONS + np.nan, IMAGES, "finite"), (REGIONS * 1e9, IMAGES, "too many")],
)
def test_roi_align_refusals(rois, images, cause):
    feeds = {"x": uniform(-1, 1, 2, 3, 8, 9), "rois": rois, "images": images}
    with pytest.raises(Fail, match=cause):
        plain(single_node("RoiAlign", feeds), feeds)


def test_max_roi_pool():
    feeds = {"x": uniform(-1, 1, 2, 3, 8, 9), "rois": np.column_stack([IMAGES, REGIONS]).astype(np.float32)}
    check("MaxRoiPool", feeds, pooled_shape=[2, 3], spatial_scale=0.5)


@pytest.mark.parametrize("center_point_box", [0, 1])
@pytest.mark.parametrize("limit", [0, 5, 2**62])
def test_non_max_suppression(center_point_box, limit):
    feeds = {"boxes": uniform(0, 10, 2, 200, 4), "scores": uniform(0, 1, 2, 3, 200).round(1)}
    feeds |= {"limit": np.int64([limit]), "overlap": np.float32([0.3]), "score": np.float32([0.2])}
    check("NonMaxSuppression", feeds, center_point_box=center_point_box)


def decode(data):
    feeds = {"x": np.frombuffer(data, np.uint8)}
    return plain(single_node("ImageDecoder", feeds, pixel_format="BGR"), feeds)[0]


def test_a_damaged_image_decodes_to_nothing():
    pixels = uniform(0, 255, 16, 20, 3).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    assert_same(decode(file.getvalue()), pixels[..., ::-1])
    assert decode(file.getvalue()[:200]).shape == (0, 0, 3)


def test_decoding_without_pillow_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(Fail, match="pip install pillow"):
        decode(b"image")
