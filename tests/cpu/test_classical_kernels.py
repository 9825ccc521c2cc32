"""The native forms of look-ups, n-grams, hashes and SVM probabilities."""

import numpy as np
import pytest
from comparing import normal
from kernel_support import check_kernel
from support import assert_same, peer, plain, run_with_kernels, session, single_node, with_open_dims

from onnxjit.errors import Fail

LOW, HIGH = np.iinfo(np.int64).min, np.iinfo(np.int64).max
ENCODER = "ai.onnx.ml.LabelEncoder"


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("loop", np.int64([5, -3, 0, 5])),
        ("loop", np.int64([HIGH, HIGH - 2])),
        ("loop", np.int32([7])),
        ("search", np.int64([LOW, HIGH, 0, 1 << 40, 0])),
        ("search", np.random.default_rng(0).integers(1 << 30, size=1025)),
        ("search", np.float32([np.nan, 0.0, np.inf, -1.5, np.nan])),
        ("search", np.float32([np.nan])),
        ("search", np.float64([0.1, -np.inf])),
    ],
)
def test_label_encoder(kind, keys):
    others = [np.nan, -0.0, np.inf, 7] if keys.dtype.kind == "f" else [np.iinfo(keys.dtype).min, 1]
    x = np.concatenate([keys, keys + 1, keys - 1, np.array(others, keys.dtype)])
    values = np.arange(len(keys), dtype=np.float32)
    model = single_node(ENCODER, {"x": x}, keys_tensor=keys, values_tensor=values, default_tensor=np.float32([-7]))
    check_kernel(kind, model, {"x": x}, {"x": x[:1]}, {"x": x[:0]})


@pytest.mark.parametrize("x", [np.int64([[4, 9], [2, 0]]), np.float32([2.5, np.nan, -0.5, 1e30])])
def test_one_hot_encoder_with_a_repeated_category(x):
    check_kernel("loop", single_node("ai.onnx.ml.OneHotEncoder", {"x": x}, cats_int64s=[2, 0, 4, 2]), {"x": x})


@pytest.mark.parametrize(
    ("categories", "unknown"), [({"cats_int64s": [3, 5]}, [3, 4]), ({"cats_strings": ["a", "b"]}, ["a", "c"])]
)
def test_an_unknown_category_fails_the_run(categories, unknown):
    (known,) = (np.array(x, object if "a" in x else np.int64) for x in categories.values())
    runner = session(single_node("ai.onnx.ml.OneHotEncoder", {"x": known}, zeros=0, **categories))
    with pytest.raises(Fail, match=r"OneHotEncoder node .* not one of the categories"):
        runner.run(None, {"x": np.array(unknown, known.dtype)})
    assert_same(runner.run(None, {"x": known}), [np.eye(2, dtype=np.float32)])


def vectorizer(x, mode="TFIDF", skips=1, pool=(0, 2, 1, 1, 3, 0, 0, 1, 2)):
    pools = {"pool_strings": [*map(str, pool)]} if x.dtype == object else {"pool_int64s": pool}
    grams = {"ngram_counts": [0, 2, 6], "ngram_indexes": [4, 0, 2, 1, 3], "weights": [0.5, 1.0, 1.5, 2.0, 2.5]}
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": skips}
    return single_node("TfIdfVectorizer", {"x": x}, mode=mode, **pools, **grams, **lengths)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_n_grams(mode):
    x = np.random.default_rng(0).integers(-1, 5, (3, 70))
    check_kernel("scatter", vectorizer(x, mode), {"x": x}, {"x": x[:1, :2]}, {"x": x[:, :0]}, {"x": x[:0]})


def test_n_grams_of_tokens_take_no_new_plan_for_a_new_length():
    tokens = np.random.default_rng(0).integers(0, 5, 40).astype(str).astype(object)
    model = with_open_dims(vectorizer(tokens))
    runner, plans = session(model), None
    for length in (40, 0, 1, 2, 3, 4, 5, 17):
        feeds = {"x": tokens[:length]}
        outputs, kinds = run_with_kernels(runner, feeds)
        assert_same(outputs, plain(model, feeds))
        assert kinds.count("numpy") == 1
        plans = plans or runner._engine.plans()
        assert [*map(id, runner._engine.plans())] == [*map(id, plans)]


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_hashes_of_numbers(dtype):
    x = (normal(1100) * 1000).astype(dtype)
    check_kernel("murmur", single_node("com.microsoft.MurmurHash3", {"x": x}, seed=-3), {"x": x}, {"x": x[:1]})


def test_hashes_of_strings_of_every_tail(monkeypatch):
    monkeypatch.setenv("ONNXJIT_CHECKED", "1")
    x = np.array(["żabcdefgh"[:length] for length in range(10)], object).reshape(2, 5)
    model = with_open_dims(single_node("com.microsoft.MurmurHash3", {"x": x}, positive=0))
    runner = session(model)
    for feeds in ({"x": x}, {"x": x[:1, :1]}):
        outputs, kinds = run_with_kernels(runner, feeds)
        assert "murmur" in kinds
        assert_same(outputs, peer(model, feeds))


@pytest.mark.parametrize("counts", [[16, 16], [11, 11, 11], [9] * 7])
def test_svm_probabilities(counts):
    classes, vectors, x = len(counts), sum(counts), normal(40, 3)
    pairs, x[-1, 0] = classes * (classes - 1) // 2, np.nan
    model = single_node(
        "ai.onnx.ml.SVMClassifier",
        {"x": x},
        2,
        classlabels_ints=list(range(classes)),
        vectors_per_class=counts,
        kernel_type="RBF",
        kernel_params=[0.5, 0, 0],
        support_vectors=normal(3 * vectors).tolist(),
        coefficients=normal((classes - 1) * vectors).tolist(),
        rho=[0.1] * pairs,
        prob_a=[-1.5] * pairs,
        prob_b=normal(pairs).tolist(),
    )
    check_kernel("coupling", model, {"x": x}, {"x": x[:1]}, tolerance=1e-5)


@pytest.mark.parametrize("columns", [2, 4])
def test_a_long_narrow_layer_is_one_step(columns):
    x = normal(3, 1030)
    model = single_node(
        "ai.onnx.ml.LinearRegressor", {"x": x}, coefficients=normal(1030 * columns).tolist(), targets=columns
    )
    check_kernel("loop", model, {"x": x}, {"x": x[:1]}, target="avx2", tolerance=1e-4)
    assert run_with_kernels(session(model, target="avx2"), {"x": x})[1] == ["loop"]
