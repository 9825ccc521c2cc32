import numpy as np
import pytest
from support import parse
from tracing import check, check_refused, live_ops, normal, run_region, serves, trace

MODES = ("constant", "edge", "reflect", "wrap")
X = normal(4, 5)


@pytest.mark.parametrize("mode", MODES)
def test_negative_pads_crop_first(mode):
    check("Pad", [X, [-1, 2, 2, -2]], np.pad(X[1:, :3], [(0, 2), (2, 0)], mode), mode=mode)


@pytest.mark.parametrize("mode", MODES)
def test_an_empty_axis_that_is_left_alone(mode):
    check("Pad", [normal(2, 0), [1, 0, 1, 0]], normal(4, 0), mode=mode)


def test_wrapping_several_times():
    check("Pad", [X, [11, 12], None, [-1]], np.pad(X, [(0, 0), (11, 12)], "wrap"), mode="wrap")


@pytest.mark.parametrize(("pads", "size"), [([-5, 2], 2), ([-7, 3], 1), ([4, -8], 1), ([-2, -3], 0)])
def test_an_axis_cropped_to_nothing(pads, size):
    check("Pad", [X, pads, np.float32(7), [1]], np.full((4, size), 7, np.float32))
    for mode in MODES[1:]:
        check_refused("Pad", [X, pads, None, [1]], "no elements", mode=mode)


def test_other_element_types():
    check("Pad", [np.array(["a"], object), [1, 0]], np.array(["", "a"], object))
    check("Pad", [np.int64([1]), [0, 1], np.int64(2**60 + 1)], np.int64([1, 2**60 + 1]))
    check("Pad", [np.float32(3), np.int64([])], np.float32(3))


def test_kernels_see_no_negative_pads():
    region = trace(parse("(float[n] x) => (y) { y = Pad(x, p) }", p=np.int64([-1, 2])), normal(3))
    assert live_ops(region.graph) == ["Slice", "Pad"]
    assert serves(region, normal(9))
    np.testing.assert_array_equal(run_region(region, normal(9))[0], np.pad(normal(9)[1:], (0, 2)))


def test_center_crop_pad():
    check("CenterCropPad", [X, [7, 2]], np.pad(X[:, 1:3], [(1, 2), (0, 0)]))


def test_misfits_are_refused():
    check_refused("Pad", [X, [0, -9, 0, 0]], "crop more")
    check_refused("Pad", [X, [0, -(2**63), 0, 0]], "crop more")
    check_refused("Pad", [X, [0, 2**62, 0, 2**62]], "")
    check_refused("Pad", [X, [0, 5, 0, 0]], "shorter than its axis", mode="reflect")
    check_refused("Pad", [X, [1, 1]], "must be 4 pads")
    check_refused("Pad", [X, [1, 1, 1, 1]], "mode must be", mode="mirror")
