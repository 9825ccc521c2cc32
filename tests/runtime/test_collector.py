import gc

import numpy as np
import pytest
from support import parse, session

from onnxjit import collector


@pytest.fixture(autouse=True)
def usual():
    thresholds = gc.get_threshold()
    yield thresholds
    gc.set_threshold(*thresholds)


def test_the_thresholds_come_back_even_after_an_error(usual):
    with pytest.raises(ValueError), collector.run_seldom():
        with collector.run_seldom():
            pass
        assert gc.get_threshold()[0] > usual[0]
        raise ValueError
    assert gc.get_threshold() == usual


@pytest.mark.parametrize("own", [0, 10**6])
def test_a_program_that_collects_less_often_is_left_alone(own):
    gc.set_threshold(own)
    with collector.run_seldom():
        assert gc.get_threshold()[0] == own
    assert gc.get_threshold()[0] == own


def test_a_threshold_that_is_set_meanwhile_stays():
    with collector.run_seldom():
        gc.set_threshold(123)
    assert gc.get_threshold()[0] == 123


@pytest.mark.parametrize(("body", "is_folded"), [("y = Gather(w, i)", False), ("n = Neg(w) y = Gather(n, i)", True)])
def test_a_first_run_collects_only_if_it_has_made_large_constants(body, is_folded, monkeypatch):
    passes = []
    monkeypatch.setattr(collector, "_bytes_in_cycles", 0)
    monkeypatch.setattr(gc, "collect", lambda: passes.append(1))
    compiled = session(parse(f"(int64[n] i) => (y) {{ {body} }}", w=np.ones((5000, 1000), np.float32)))
    compiled.run(None, {"i": [1]})
    assert len(passes) == is_folded
