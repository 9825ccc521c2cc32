"""Kernels draw the numbers that plain evaluation does, whose distributions are tested with the operators."""

import numpy as np
import pytest
from comparing import normal
from support import assert_same, plain, run_with_kernels, session, single_node, with_open_dims

from onnxjit import set_seed
from onnxjit.errors import Fail
from onnxjit.graph.threefry import threefry

X = normal(7, 3001)
DRAWS = [
    ("RandomNormalLike", {"x": X}, {"mean": 1.0, "scale": 0.5}),
    ("RandomNormal", {}, {"shape": [3, 5], "dtype": 11}),
    ("RandomUniformLike", {"x": X.astype(np.float16)}, {"low": -1.0}),
    ("Bernoulli", {"x": abs(X)}, {"dtype": 9}),
    ("Multinomial", {"x": X}, {"sample_size": 5}),
    ("Dropout", {"x": X, "ratio": np.float32(0.3), "training": np.True_}, {}),
]


@pytest.mark.parametrize(("op", "feeds", "attributes"), DRAWS, ids=[op for op, *_ in DRAWS])
def test_only_the_keys_are_drawn_in_numpy(op, feeds, attributes):
    model = with_open_dims(single_node(op, feeds, constants=["ratio", "training"], **attributes))
    set_seed(3)
    want = plain(model, feeds)
    for threads in (1, 3):
        set_seed(3)
        got, kinds = run_with_kernels(session(model, threads=threads), feeds)
        assert_same(got, want, atol=2e-6)
        assert kinds.count("numpy") == 1 and "loop" in kinds


def test_logits_that_give_no_distribution():
    feeds = {"x": np.float32([[0, 1], [-np.inf, -np.inf]])}
    with pytest.raises(Fail, match="must be finite"):
        session(single_node("Multinomial", feeds)).run(None, feeds)


def test_the_generator_gives_its_published_answers():
    words = np.uint32([0, 0xFFFFFFFF])
    assert np.array_equal(threefry(words, words, words, words), [[0x6B200159, 0x1CB996FC], [0x99BA4EFE, 0xBB002BE7]])
