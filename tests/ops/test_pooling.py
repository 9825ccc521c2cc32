import numpy as np
import pytest
from layer_support import check, check_one_plan, check_rejected, normal, reference
from support import peer


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_random_geometry(op, seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    kernel = rng.integers(1, 4, rank)
    attributes = {
        "kernel_shape": kernel.tolist(),
        "strides": rng.integers(1, 4, rank).tolist(),
        "dilations": rng.integers(1, 2 + seed % 2, rank).tolist(),
        "pads": rng.integers(0, np.tile(kernel, 2)).tolist(),
        "ceil_mode": int(rng.integers(2)),
    }
    choice = int(rng.integers(2))
    own = {"MaxPool": {"outputs": 2, "storage_order": choice}, "LpPool": {"p": 2 + choice}}
    attributes |= own.get(op, {"count_include_pad": choice * (max(attributes["dilations"]) == 1)})
    check(op, {"x": normal(rng, 2, 3, *rng.integers(5, 9, rank))}, **attributes)


@pytest.mark.parametrize(("dilation", "oracle"), [(1, peer), (2, reference)])
def test_overhanging_taps_count_as_padding_only_in_dilated_windows(dilation, oracle):
    attributes = {"kernel_shape": [3], "strides": [2], "dilations": [dilation], "ceil_mode": 1, "count_include_pad": 1}
    check("AveragePool", {"x": np.ones((1, 1, 6), "f")}, oracle=oracle, **attributes)


def test_padding_never_wins_a_maximum():
    x = np.float32([[[-np.inf, -np.inf, np.nan, 1]]])
    want = [np.float32([[[-np.inf, np.nan, 1]]]), np.int64([[[0, 2, 3]]])]
    check("MaxPool", {"x": x}, outputs=2, kernel_shape=[2], strides=[2], pads=[1, 1], oracle=want)
    check("MaxPool", {"x": np.int8([[[-128, -5]]])}, kernel_shape=[2], pads=[1, 1])


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(op):
    check(op, {"x": normal(np.random.default_rng(0), 2, 3, 4, 5)}, opset=21)


def test_misfits_are_rejected():
    x = np.ones((1, 1, 2), "f")
    check_rejected("does not fit", "MaxPool", {"x": x}, kernel_shape=[5])
    check_rejected("must have 1 elements", "AveragePool", {"x": x}, kernel_shape=[1, 1])
    check_rejected("index is outside", "MaxUnpool", {"x": x, "i": np.int64([[[0, 3]]])}, kernel_shape=[2])


@pytest.mark.parametrize("attributes", [{"ceil_mode": 1, "pads": [1, 1]}, {"auto_pad": "SAME_UPPER"}])
def test_new_sizes_share_a_plan(attributes):
    def inputs(size):
        return {"x": np.ones((1, 2, size), "f")}

    check_one_plan("MaxPool", inputs, [(1,), (4,), (5,)], kernel_shape=[2], strides=[2], **attributes)
