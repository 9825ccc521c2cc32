import numpy as np
import pytest
from rewriting import check
from tracing import normal

INDICES = np.int32([[0, 4, 5], [-1, 2, -6]])
LOOK_UP = "GreaterOrEqual Less And Where Gather"
COMPARED = "e = Equal(x, classes); h = Cast<to=1>(e); y = MatMul(h, w)"


def test_a_comparison_with_every_class_is_a_look_up():
    body = "x = Unsqueeze(i, last);" + COMPARED
    check(body, {"i": INDICES}, LOOK_UP, last=[-1], classes=np.arange(5, dtype=np.int32), w=normal(5, 4))


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0.0, 1.0], LOOK_UP), ([0.0, 2.0], "Equal Where MatMul"), ([0.5, 1.0], "Equal Where MatMul")],
)
def test_one_hot_is_a_look_up_if_it_holds_zeros_and_ones(values, expected):
    body = "h = OneHot(i, depth, values); y = MatMul(h, w)"
    wrapping = "Cast Reshape Less Add Where "
    reshaping = "Reshape " if expected == LOOK_UP else ""
    check(body, {"i": INDICES}, wrapping + reshaping + expected, depth=5, values=values, w=normal(5, 4))


@pytest.mark.parametrize(
    ("x", "classes", "corner"),
    [
        (INDICES[..., None], [0, 1, 2, 4, 3], 0),
        (INDICES[..., None], [0, 1, 2, 3, 4], np.inf),
        (np.int32([[0, 1, 0, 3, 4]]), [0, 1, 2, 3, 4], 0),
        (np.float32([[0.5], [2]]), [0, 1, 2, 3, 4], 0),
    ],
)
def test_near_misses(x, classes, corner):
    w = normal(5, 4)
    w[0, 0] = corner
    check(COMPARED, {"x": x}, "Equal Cast MatMul", classes=np.array(classes, x.dtype), w=w)
