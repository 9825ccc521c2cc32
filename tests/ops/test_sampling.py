import ml_dtypes
import numpy as np
import pytest
from support import assert_same, loaded, parse, plain, session, single_node

from onnxjit.errors import Fail
from onnxjit.graph.specialise import specialise
from onnxjit.ops.sampling import set_seed

COUNT = 20_000


@pytest.fixture(autouse=True)
def seeded():
    set_seed(0)


def draw(op, feeds, **attributes):
    return plain(single_node(op, feeds, **attributes), feeds)[0]


def test_set_seed_replays_a_series_of_different_draws():
    first, second = (draw("RandomNormal", {}, shape=[8]) for _ in range(2))
    set_seed(0)
    assert_same([draw("RandomNormal", {}, shape=[8]) for _ in range(2)], [first, second])
    assert not np.array_equal(first, second)


def test_a_seed_attribute_decides_the_values():
    first, again, other = (draw("RandomUniform", {}, shape=[8], seed=seed) for seed in (-1.5, -1.5, -1.25))
    assert_same(first, again)
    assert not np.array_equal(first, other)


def test_normal_moments():
    values = draw("RandomNormalLike", {"x": np.zeros(COUNT, np.int32)}, dtype=11, mean=3.0, scale=2.0)
    assert values.dtype == np.float64
    assert (values.mean(), values.std()) == pytest.approx((3, 2), abs=0.05)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_uniform_values_never_round_to_the_upper_end(dtype):
    values = draw("RandomUniformLike", {"x": np.zeros(COUNT, dtype)}, low=1.0, high=3.0)
    assert values.dtype == dtype
    assert values.min() >= 1 and values.max() < 3
    assert values.astype(float).mean() == pytest.approx(2, abs=0.02)


def test_bernoulli_frequencies():
    hits = draw("Bernoulli", {"p": np.tile(np.float32([0, 0.2, 1]), (COUNT, 1))}, dtype=9)
    assert hits.mean(0) == pytest.approx([0, 0.2, 1], rel=0.05)


def test_multinomial_frequencies():
    logits = np.float32([[-np.inf, 1000, 1000 + np.log(3), -np.inf]])
    classes = draw("Multinomial", {"x": logits}, sample_size=COUNT)
    assert np.bincount(classes[0], minlength=4) / COUNT == pytest.approx([0, 0.25, 0.75, 0], rel=0.05)


def test_dropout_scales_what_it_keeps():
    feeds = {"x": np.ones(COUNT, np.float32), "ratio": np.float32(0.75), "training": np.True_}
    y, kept = plain(single_node("Dropout", feeds, 2), feeds)
    assert_same(y, kept * np.float32(4))
    assert kept.mean() == pytest.approx(0.25, abs=0.01)
    with pytest.raises(Fail, match="ratio must be"):
        draw("Dropout", feeds | {"ratio": np.float32(1)})


def test_dropout_vanishes_outside_training():
    feeds = {"x": np.ones(4, np.float32), "ratio": np.float32(0.5), "training": np.False_}
    model = single_node("Dropout", feeds, constants=["ratio", "training"])
    assert specialise(loaded(model).graph, [feeds["x"]]).graph.nodes == []


def test_random_nodes_are_not_folded():
    graph = specialise(loaded(single_node("RandomUniform", {}, shape=[2])).graph, []).graph
    assert graph.nodes[0].op == "onnxjit.RandomKeys" and not graph.outputs[0].is_constant


@pytest.mark.parametrize("draw", ["RandomUniformLike<seed=1.0>(x)", "Dropout<seed=1>(x, half, go)"])
def test_a_seed_starts_a_stream_that_each_session_repeats(draw):
    body = f"b (int64 i, bool on) => (still, row) {{ still = Identity(on) row = {draw} }}"
    text = f"(float[] x, int64 n, bool go) => (y) {{ y = Loop<body = {body}>(n, go) }}"
    model = parse(text, half=np.float32(0.5))
    # The second rank needs another plan, which goes on with the same stream.
    feeds = [{"x": np.ones(shape, np.float32), "n": np.array(3), "go": np.True_} for shape in (64, 64, (1, 64))]
    first, second = ([s.run(None, feed)[0].reshape(3, 64) for feed in feeds] for s in (session(model), session(model)))
    assert_same(first, second)
    assert len(np.unique(np.concatenate(first), axis=0)) == 9
    assert_same(plain(model, feeds[0])[0], first[0])
