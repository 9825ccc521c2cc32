import numpy as np
import pytest
from tracing import check, check_refused, check_with_peer, normal

TIED = np.float32([[1, 3, 3, 1], [2, 2, 0, 0], [1, 3, 3, 1]])


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_positions_among_ties(op, last):
    check_with_peer(op, [TIED], axis=-1, keepdims=0, select_last_index=last)
    check_with_peer(op, [TIED], select_last_index=last)


def test_hardmax():
    check_with_peer("Hardmax", [TIED], axis=0)
    check("Hardmax", [normal(2, 0)], normal(2, 0))


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [0, 1, 3])
def test_top_k_prefers_earlier_ties(largest, k):
    check_with_peer("TopK", [TIED, [k]], outputs=2, largest=largest)
    check_with_peer("TopK", [TIED, [k]], outputs=2, largest=largest, axis=0)


def test_top_k_of_extreme_values():
    check("TopK", [np.uint64([0, 2**64 - 1, 5]), [2]], (np.uint64([2**64 - 1, 5]), np.int64([1, 2])))
    check("TopK", [np.float32([np.inf, np.nan, 0]), [2]], (np.float32([np.nan, np.inf]), np.int64([1, 0])))


@pytest.mark.parametrize("attributes", [{}, {"sorted": 0}, {"axis": 0}, {"axis": -1, "sorted": 0}])
def test_unique(attributes):
    check_with_peer("Unique", [TIED], outputs=4, **attributes)
    check_with_peer("Unique", [TIED.astype(str).astype(object)], outputs=4, **attributes)


def test_unique_of_nothing():
    check("Unique", [normal(0, 2)], (normal(0, 2), np.int64([])), axis=0)


def test_misfits_are_refused():
    check_refused("ArgMax", [normal(0, 2)], "axis is empty")
    check_refused("TopK", [TIED, [5]], "cannot take 5 of 4", outputs=2)
    check_refused("TopK", [TIED, [-1]], "cannot take -1 of 4", outputs=2)
