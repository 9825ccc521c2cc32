"""The benchmarks' bound on the speed-up from many cores."""

import sys

import numpy as np
import pytest
from comparing import normal
from support import assert_same, parse

from benchmarks import cores


def test_counts_take_tasks_for_equal_and_times_do_not():
    timing = cores.Timing([np.array([9.0, 1, 1, 1]), np.ones(5)], between_steps=100)
    assert timing.by_counts(1) == timing.by_times(1) - 100 == 17
    assert timing.by_counts(4) == 3 + 2
    assert timing.by_times(4) == 100 + 9 + 2


def test_an_idle_thread_takes_from_the_far_end_of_another_share():
    assert cores.last_end(np.array([5.0, 2, 4, 1, 1, 1]), 2) == 7


@pytest.mark.skipif(sys.platform == "win32", reason="it has no clock_gettime")
def test_every_task_is_run_and_timed_with_the_grid_of_its_thread_count():
    x, w = normal(12, 384), normal(384, 384)
    model = parse("(float[12,384] x) => (y) { y = MatMul(x, w) }", w=w)

    def calls():
        (y,) = yield {"x": x}
        assert_same([y], [x @ w], 1e-4, 1e-4)

    alone, team = cores.measure(model.SerializeToString(), calls, [1, 16], repeats=2)
    (few,), (many,) = alone.steps, team.steps
    assert len(few) < len(many)
    assert len(many) % 16 == 0
    assert many.min() >= 0 < many.sum()
