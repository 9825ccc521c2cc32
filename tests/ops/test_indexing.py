import numpy as np
import pytest
from tracing import check, check_refused, check_with_peer, normal

X = normal(2, 3, 4)
WORDS = np.array(["a", "", "c"], object)


@pytest.mark.parametrize("indices", [np.int64(-1), np.int32([[0, -3], [2, 2]]), np.zeros((0, 2), np.int64)])
def test_gather(indices):
    check("Gather", [X, indices], X[:, indices], axis=-2)


def test_gathering_one_string_gives_a_tensor():
    check("Gather", [WORDS, 2], np.array("c", object))
    check("GatherND", [WORDS, [2]], np.array("c", object))


def test_gather_elements_with_smaller_indices():
    check_with_peer("GatherElements", [X, [[[0, -1], [2, 1], [1, 1], [0, -3]]]], axis=-2)


@pytest.mark.parametrize(
    ("indices", "batch_dims"), [([1, -1], 0), ([[[0], [-1]], [[2], [1]]], 1), ([[2, 3], [0, 0]], 1)]
)
def test_gather_nd(indices, batch_dims):
    check_with_peer("GatherND", [X, indices], batch_dims=batch_dims)


def test_gather_nd_of_nothing():
    check("GatherND", [normal(0, 3), np.zeros((0, 2, 1), np.int64)], normal(0, 2), batch_dims=1)


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("index", [3, -4, 2**32, -(2**63)])
def test_indices_out_of_range(op, index):
    check_refused(op, [normal(3), [index]], f"index {index} is out of range")


def test_compress():
    check("Compress", [X, [False, True]], X[:, :, 1:2], axis=-1)
    check("Compress", [WORDS, [True, False, True, False]], WORDS[::2])
    check_refused("Compress", [WORDS, [0, 1]], "must be boolean")


def test_non_zero():
    check("NonZero", [np.float32([[0, np.nan], [-0.0, 2]])], np.int64([[0, 1], [1, 1]]))
    check("NonZero", [WORDS], np.int64([[0, 2]]))


def test_reverse_sequence():
    check_with_peer("ReverseSequence", [X, [0, 1, 2]])
    check_with_peer("ReverseSequence", [X, [3, 2]], batch_axis=0, time_axis=1)
    check_refused("ReverseSequence", [X, [0, 1, 3]], "length.* out")


def test_misfits_are_refused():
    check_refused("Gather", [X, np.float32([0])], "int32 or int64")
    check_refused("GatherElements", [X, np.zeros((1, 4, 4), np.int64)], "exceed the data")
    check_refused("GatherND", [X, [0, 0, 0, 0]], "does not fit")
    check_refused("GatherND", [X, [[0]]], "batch axes", batch_dims=1)
