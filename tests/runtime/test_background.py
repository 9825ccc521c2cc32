import threading

import numpy as np
import pytest

from onnxjit.background import Background
from onnxjit.runtime import weights
from onnxjit.runtime.cache import Cache


def test_waiting_raises_what_the_work_raised():
    work = Background(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        work.wait()


def test_the_caller_does_the_work_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    workers = []
    Background(lambda: workers.append(threading.current_thread())).wait()
    assert workers == [threading.current_thread()]


def test_a_weight_that_is_being_written_is_not_packed_again(monkeypatch):
    monkeypatch.setattr(weights, "_LEAST_FILE_BYTES", 1)
    store, first, second = weights.Weights(Cache()), np.arange(8.0), np.ones(8)
    key = store.derive(first, "doubled", lambda: 2 * first)[0]
    assert store.derive(first, "doubled", pytest.fail)[0] == key
    other = store.put(second)
    opened = store.open(store.locate([key, other]))
    assert opened[key].tobytes() == (2 * first).tobytes()
    assert opened[other].tobytes() == second.tobytes()
