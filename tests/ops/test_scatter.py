import numpy as np
import pytest
from tracing import check, check_refused, check_with_peer, normal

X = normal(3, 4)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_repeated_targets_accumulate(reduction):
    check_with_peer("ScatterND", [X, [[2], [0], [-1], [2]], normal(4, 4)], reduction=reduction)
    check_with_peer("ScatterElements", [X, [[1, 1, -3], [0, 3, 0]], normal(2, 3)], axis=-1, reduction=reduction)


def test_means_floor_and_do_not_overflow():
    attributes = {"reduction": "mean", "opset": 29}
    x, updates = np.int64([2**63 - 1, -1, 5]), np.int64([2**63 - 3, -2])
    check("ScatterElements", [x, [0, 1], updates], np.int64([2**63 - 2, -2, 5]), **attributes)
    check("ScatterND", [[1e308, 1.0], [[0], [0]], [1.3e308, 1.6e308]], np.float64([1.3e308, 1]), **attributes)


def test_an_empty_tuple_addresses_the_whole_tensor():
    check("ScatterND", [X, np.zeros((2, 0), np.int64), np.stack([X, X])], 3 * X, reduction="add")


def test_nothing_to_write():
    check("ScatterND", [X, np.zeros((0, 1), np.int64), normal(0, 4)], X)


def test_strings():
    check("ScatterND", [np.array(["a", "b"], object), [1], np.array("z", object)], np.array(["a", "z"], object))


def test_tensor_scatter():
    cache, update = np.zeros((2, 3), np.float32), np.float32([[1, 2], [3, 4]])
    check("TensorScatter", [cache, update], np.float32([[1, 2, 0], [3, 4, 0]]), axis=1)
    check("TensorScatter", [cache, update, [1, 5]], np.float32([[0, 1, 2], [4, 0, 3]]), axis=1, mode="circular")
    check_refused("TensorScatter", [cache, update, [1, 2]], "out of range", axis=1)


def test_misfits_are_refused():
    check_refused("ScatterND", [X, [[3]], normal(1, 4)], "out of range")
    check_refused("ScatterND", [X, [[0]], normal(4)], "must have the shape")
    check_refused("ScatterElements", [X, [[-4]], normal(1, 1)], "out of range")
    check_refused("ScatterElements", [X, [[0]], normal(1, 1)], "reduction must be", reduction="sum")
