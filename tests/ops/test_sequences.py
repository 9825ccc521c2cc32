import numpy as np
import pytest
from support import assert_same, peer, plain, single_node

from onnxjit.errors import Fail

ITEMS = [np.full((2, 1), value, np.float32) for value in range(3)]
MATRIX = np.arange(10, dtype=np.float32).reshape(2, 5)


@pytest.mark.parametrize(
    ("op", "feeds", "attributes"),
    [
        ("SequenceAt", {"s": ITEMS, "at": np.int32(-3)}, {}),
        ("SequenceErase", {"s": ITEMS}, {}),
        ("SequenceErase", {"s": ITEMS, "at": np.int64(-2)}, {}),
        ("SequenceInsert", {"s": ITEMS, "t": MATRIX, "at": np.int64(3)}, {}),
        ("SequenceInsert", {"s": ITEMS, "t": MATRIX, "at": np.int64(-1)}, {}),
        ("ConcatFromSequence", {"s": ITEMS}, {"axis": -1}),
        ("ConcatFromSequence", {"s": ITEMS}, {"axis": -1, "new_axis": 1}),
        ("SplitToSequence", {"x": MATRIX}, {"axis": -1, "keepdims": 0}),
        ("SplitToSequence", {"x": MATRIX, "split": np.int64(2)}, {"axis": 1}),
        ("SplitToSequence", {"x": MATRIX, "split": np.int64([0, 4, 1])}, {"axis": 1}),
    ],
)
def test_agrees_with_onnxruntime(op, feeds, attributes):
    model = single_node(op, feeds, **attributes)
    assert_same(plain(model, feeds), peer(model, feeds))
    assert len(ITEMS) == 3


@pytest.mark.parametrize(
    ("op", "feeds", "attributes", "cause"),
    [
        ("SequenceAt", {"s": ITEMS, "at": np.int64(3)}, {}, "position 3 is out of range"),
        ("SequenceErase", {"s": []}, {}, "out of range for a sequence of 0"),
        ("SequenceInsert", {"s": ITEMS, "t": np.int64([1])}, {}, "one element type"),
        ("ConcatFromSequence", {"s": []}, {"axis": 0}, "empty"),
        ("SplitToSequence", {"x": MATRIX, "split": np.int64(0)}, {}, "must be positive"),
        ("SplitToSequence", {"x": MATRIX, "split": np.int64([3, -1])}, {}, "do not split"),
    ],
)
def test_refusals(op, feeds, attributes, cause):
    with pytest.raises(Fail, match=cause):
        plain(single_node(op, feeds, **attributes), feeds)
