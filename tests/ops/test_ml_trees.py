import numpy as np
import pytest
from support import assert_same, loaded, peer, plain, single_node

from onnxjit.errors import Fail
from onnxjit.graph.specialise import specialise

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
REGRESSOR, CLASSIFIER = "ai.onnx.ml.TreeEnsembleRegressor", "ai.onnx.ml.TreeEnsembleClassifier"
ROWS = np.random.default_rng(0).choice(np.float32([0, 1, 2, 3, np.nan]), (60, 4))


def random_trees(prefix, targets, least_weight=-0.3, votes_for_all=True):
    """Three full trees of depth 3, listed in no order but with the root first, and a tree that is only a leaf."""
    random = np.random.default_rng(1)
    nodes = [(tree, int(node)) for tree in (7, 2, 30) for node in (0, *random.permutation(14) + 1)] + [(31, 0)]
    is_leaf = [node >= 7 or tree == 31 for tree, node in nodes]
    leaves = [pair for pair, leaf in zip(nodes, is_leaf, strict=True) if leaf]
    votes = [(*leaf, target) for leaf in leaves for target in targets if votes_for_all or random.random() < 0.4]
    return {
        "nodes_treeids": [tree for tree, _ in nodes],
        "nodes_nodeids": [node for _, node in nodes],
        "nodes_modes": ["LEAF" if leaf else MODES[random.integers(6)] for leaf in is_leaf],
        "nodes_truenodeids": [2 * node + 1 if node < 7 else 0 for _, node in nodes],
        "nodes_falsenodeids": [2 * node + 2 if node < 7 else 0 for _, node in nodes],
        "nodes_featureids": random.integers(0, 4, len(nodes)).tolist(),
        "nodes_values": random.integers(0, 4, len(nodes)).astype(float).tolist(),
        "nodes_missing_value_tracks_true": random.integers(0, 2, len(nodes)).tolist(),
        f"{prefix}_treeids": [vote[0] for vote in votes],
        f"{prefix}_nodeids": [vote[1] for vote in votes],
        f"{prefix}_ids": [vote[2] for vote in votes],
        f"{prefix}_weights": random.uniform(least_weight, 0.25, len(votes)).tolist(),
    }


def check(op, x, outputs, **attributes):
    model = single_node(op, {"x": x}, outputs, **attributes)
    assert_same(plain(model, {"x": x}), peer(model, {"x": x}), atol=1e-4 if "PROBIT" in attributes.values() else 1e-6)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_regressor_whose_leaves_vote_on_some_targets(aggregate, dtype):
    trees = random_trees("target", range(3), votes_for_all=False)
    check(REGRESSOR, ROWS.astype(dtype), 1, n_targets=3, aggregate_function=aggregate, **trees)


@pytest.mark.parametrize("post_transform", ["NONE", "PROBIT"])
def test_regressor_adds_its_base_to_the_average(post_transform):
    attributes = {"aggregate_function": "AVERAGE", "base_values": [0.1, 0.2], "post_transform": post_transform}
    check(REGRESSOR, ROWS, 1, n_targets=2, **attributes, **random_trees("target", range(2), 0))


def test_regressor_of_one_target_reads_one_weight_a_leaf():
    check(REGRESSOR, ROWS, 1, n_targets=1, **random_trees("target", [0, 0]))


@pytest.mark.parametrize("post_transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_classifier_of_three_classes(post_transform):
    trees = random_trees("class", range(3), 0, votes_for_all=post_transform == "PROBIT")
    check(CLASSIFIER, ROWS, 2, classlabels_int64s=[5, 3, 9], post_transform=post_transform, **trees)


@pytest.mark.parametrize("base", [{}, {"base_values": [-0.3]}])
@pytest.mark.parametrize(
    ("post_transform", "least_weight"), [("NONE", 0), ("NONE", -0.3), ("LOGISTIC", -0.3), ("SOFTMAX", -0.3)]
)
def test_binary_classifier_with_one_score(base, post_transform, least_weight):
    trees = random_trees("class", [0], least_weight)
    check(CLASSIFIER, ROWS, 2, classlabels_strings=["no", "yes"], post_transform=post_transform, **base, **trees)


@pytest.mark.parametrize("targets", [[0], [0, 1]])
def test_binary_classifier_with_positive_weights_picks_the_higher_score(targets):
    trees = random_trees("class", targets, 0)
    model = single_node(CLASSIFIER, {"x": ROWS}, 2, classlabels_int64s=[4, 8], post_transform="LOGISTIC", **trees)
    labels, scores = plain(model, {"x": ROWS})
    assert_same(scores, peer(model, {"x": ROWS})[1])
    assert_same(labels, np.int64([4, 8])[scores.argmax(1)])


def test_string_labels_leave_the_forest_typed():
    model = single_node(CLASSIFIER, {"x": ROWS}, 2, classlabels_strings=list("abc"), **random_trees("class", range(3)))
    region = specialise(loaded(model).graph, [ROWS])
    assert region.rest is None
    assert "onnxjit.Forest" in [node.op for node in region.graph.nodes]
    assert [node.op for node in region.graph.nodes if node.output.type is None] == ["onnxjit.Decode"]


def test_no_rows():
    model = single_node(REGRESSOR, {"x": ROWS[:0]}, n_targets=2, **random_trees("target", range(2)))
    assert_same(plain(model, {"x": ROWS[:0]}), [np.zeros((0, 2), np.float32)])


@pytest.mark.parametrize(
    ("name", "first", "cause"),
    [
        ("nodes_truenodeids", [0], "cycle"),
        ("nodes_falsenodeids", [99], "tree 7 has no node 99"),
        ("nodes_featureids", [4], "need 5 features"),
        ("nodes_featureids", [-1], "feature is out of range"),
        ("nodes_featureids", [2**32], "feature is out of range"),
        ("nodes_nodeids", [1], "same id"),
        ("nodes_modes", ["BRANCH_ANY"], "unknown mode"),
        ("nodes_values", [], "different lengths"),
        ("target_ids", [2], "target is out of range"),
        ("target_treeids", [8], "tree 8 has no node"),
    ],
)
def test_broken_trees_are_refused(name, first, cause):
    trees = random_trees("target", range(2))
    trees[name][:1] = first
    with pytest.raises(Fail, match=cause):
        plain(single_node(REGRESSOR, {"x": ROWS}, n_targets=2, **trees), {"x": ROWS})


def member_tree(**changes):
    """The root is listed last, so the member sets must follow their branches into a new order."""
    attributes = {
        "tree_roots": [1],
        "nodes_modes": np.uint8([6, 6]),
        "nodes_featureids": [0, 0],
        "nodes_splits": np.float32([0, 0]),
        "nodes_trueleafs": [1, 1],
        "nodes_truenodeids": [1, 0],
        "nodes_falseleafs": [1, 0],
        "nodes_falsenodeids": [2, 0],
        "membership_values": np.float32([2, 3, np.nan, 1, np.nan]),
        "leaf_targetids": [0, 0, 0],
        "leaf_weights": np.float32([10, 20, 30]),
    }
    feeds = {"x": np.float32([[0], [1], [2], [3], [np.nan]])}
    return plain(single_node("ai.onnx.ml.TreeEnsemble", feeds, n_targets=1, **attributes | changes), feeds)[0]


def test_member_sets():
    assert_same(member_tree(), np.float32([[30], [10], [20], [20], [30]]))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tree_roots": [2]}, "out of range"),
        ({"nodes_truenodeids": [-1, 0]}, "out of range"),
        ({"nodes_trueleafs": [0, 1]}, "cycle"),
        ({"membership_values": np.float32([1, np.nan])}, "1 member sets for 2 nodes"),
    ],
)
def test_broken_indexed_trees_are_refused(changes, cause):
    with pytest.raises(Fail, match=cause):
        member_tree(**changes)
