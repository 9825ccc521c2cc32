import numpy as np
import pytest
from layer_support import check, check_one_plan, check_rejected, normal, primitives, reference
from support import peer

X = normal(np.random.default_rng(0), 2, 2, 7, 10)
TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
TARGETS = [
    {"scales": np.float32([1, 1, 2, 0.5])},
    {"scales": np.float32([1, 1, 0.75, 1.25])},
    {"scales": None, "sizes": np.int64([2, 2, 1, 16])},
]
MODES = [
    *({"nearest_mode": rounding} for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    {"mode": "linear", "antialias": 1},
    {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
]


def check_resize(x, target, roi=None, **options):
    check("Resize", {"x": x, "roi": roi} | target, constants=["roi", "scales"], **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_every_mode(transformation, mode):
    for target in TARGETS:
        # ONNX's reference takes the wrong neighbours just below a whole number, which these coordinates reach.
        oracle = peer if transformation == "half_pixel_symmetric" and target is TARGETS[1] else reference
        # Compiling every combination would take minutes.
        compiles = target is TARGETS[1] and (transformation == "half_pixel" or mode is MODES[0])
        check_resize(X, target, coordinate_transformation_mode=transformation, oracle=oracle, compiles=compiles, **mode)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_crop_and_resize(mode):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0, "axes": [3, 2]}
    target = {"scales": None, "sizes": np.int64([5, 4])}
    check_resize(X, target, np.float32([-0.25, 0.125, 0.75, 1.5]), mode=mode, oracle=reference, **options)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio(policy):
    target = {"scales": None, "sizes": np.int64([9, 9])}
    check_resize(X, target, axes=[2, 3], keep_aspect_ratio_policy=policy, mode="linear", oracle=reference)


@pytest.mark.parametrize(("rounding", "middle"), [("round_prefer_ceil", 13), ("round_prefer_floor", 12)])
def test_an_exact_tie(rounding, middle):
    want = np.float32([1, 5, 9, middle, 16, 20, 24])
    check_resize(
        np.arange(26, dtype="f"), {"scales": None, "sizes": np.int64([7])}, nearest_mode=rounding, oracle=[want]
    )


@pytest.mark.parametrize(("before", "after"), [(14, 2), (14, 32), (28, 46), (45, 39)])
def test_a_coordinate_that_is_whole_is_not_rounded_down(before, after):
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    want = np.float32(np.arange(after) * before // after)
    check_resize(np.arange(before, dtype="f"), {"scales": None, "sizes": np.int64([after])}, oracle=[want], **options)


def test_a_scale_of_a_third_takes_every_third_element():
    x = np.arange(30, dtype="f")
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    check_resize(x, {"scales": np.float32([1 / 3])}, oracle=[x[::3]], **options)


def test_integers_are_rounded_and_saturated():
    check_resize(np.uint8([0, 255, 255, 0, 7]), {"scales": np.float32([2])}, mode="cubic", oracle=reference)


def test_repetition_is_one_gather():
    inputs = {"x": X, "roi": None, "scales": np.float32([1, 1, 1, 3])}
    assert primitives("Resize", inputs, constants=["scales"]) == ["Range", "Div", "Gather"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("target", TARGETS[1:])
def test_new_sizes_share_a_plan(target, mode):
    def inputs(height, width):
        return {"x": np.ones((2, 2, height, width), "f"), "roi": None} | target

    check_one_plan("Resize", inputs, [(3, 4), (8, 16), (21, 33)], constants=list(target), **mode)


def test_misfits_are_rejected():
    def rejected(cause, scales, sizes=None, x=X):
        check_rejected(cause, "Resize", {"x": x, "roi": None, "scales": scales, "sizes": sizes}, constants=["scales"])

    rejected("exactly one", np.ones(4, "f"), np.ones(4, np.int64))
    rejected("positive", np.float32([1, 1, 0, 1]))
    rejected("scales must have", np.ones(3, "f"))
    rejected("negative", None, np.int64([2, 2, -1, 2]))
    rejected("empty axis", None, np.int64([3]), np.ones(0, "f"))
