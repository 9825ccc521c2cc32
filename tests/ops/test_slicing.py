import itertools

import numpy as np
import pytest
from support import parse
from tracing import check, check_refused, normal, run_region, shape_guards, trace

LOWEST, HIGHEST = -(2**63), 2**63 - 1
BOUNDS = (LOWEST, -6, -2, -1, 0, 1, 3, HIGHEST)


def sliced(x, start, end, step):
    # Going backwards, ONNX clamps a start before the axis to its first element, and Python does not.
    return x[0 if step < 0 and start < -len(x) else start : end : step]


@pytest.mark.parametrize("step", [1, 2, -1, -3, HIGHEST, LOWEST])
def test_one_unguarded_graph_serves_every_length(step):
    for start, end in itertools.product(BOUNDS, repeat=2):
        weights = {"s": [start], "e": [end], "a": [0], "k": [step]}
        region = trace(parse("(float[n] x) => (y) { y = Slice(x, s, e, a, k) }", **weights), normal(4))
        assert not shape_guards(region)
        for length in (0, 1, 2, 4, 9):
            x = normal(length)
            np.testing.assert_array_equal(run_region(region, x)[0], sliced(x, start, end, step))


@pytest.mark.parametrize(
    ("start", "end", "step"), [(1, HIGHEST, 2), (-1, LOWEST, -1), (HIGHEST, 2, 1), (3, HIGHEST, -1)]
)
def test_fed_bounds(start, end, step):
    x = normal(2, 5)
    check("Slice", [x, [start], [end], [-1], [step]], x[:, start:end:step])


def test_steps_without_axes():
    x = normal(4, 5)
    check("Slice", [x, np.int32([0]), np.int32([4]), None, np.int32([2])], x[::2])


def test_split():
    x = np.array(list("abcdefg"), object)
    check("Split", [x], (x[:3], x[3:6], x[6:]), num_outputs=3)
    check("Split", [normal(2, 3), [0, 3]], (normal(2, 0), normal(2, 3)), axis=-1)


def test_misfits_are_refused():
    x = normal(5)
    check_refused("Slice", [x, [0], [1], [0], [0]], "cannot be 0")
    check_refused("Slice", [x, [0], [1, 1]], "differ in length")
    check_refused("Slice", [x, [0], [1], [1]], "out of range")
    check_refused("Split", [x, [2, 2]], "cannot be split", outputs=2)
    check_refused("Split", [x, [6, -1]], "cannot be split", outputs=2)
    check_refused("Split", [x], "cannot be split", outputs=4, num_outputs=4)
