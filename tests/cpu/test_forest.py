import numpy as np
import pytest
from support import assert_same, plain, run_with_kernels, session, single_node, with_open_dims

FEATURES = 5
# Few distinct values, so that features often equal thresholds.
VALUES = [-np.inf, -1, -0.0, 0, 0.5, 1, np.inf, np.nan]


def ensemble(rng, dtype, *, trees, targets, aggregate, modes):
    fields = ("featureids", "modes", "splits", "missing_value_tracks_true", "truenodeids", "trueleafs", "falsenodeids")
    nodes, leaves, members = [], [], []

    def grow(depth):
        if depth == 0 or (depth < 6 and rng.random() < 0.3):
            leaves.append((rng.integers(targets), rng.standard_normal()))
            return len(leaves) - 1, 1
        number, mode = len(nodes), rng.choice(modes)
        nodes.append(None)
        members.extend([*rng.choice(VALUES[:-1], 2), np.nan] * int(mode == 6))
        nodes[number] = (
            rng.integers(FEATURES),
            mode,
            rng.choice(VALUES),
            rng.integers(2),
            *grow(depth - 1),
            *grow(depth - 1),
        )
        return number, 0

    roots = [grow(6)[0] for _ in range(trees)]
    attributes = {f"nodes_{name}": list(column) for name, column in zip((*fields, "falseleafs"), zip(*nodes))}  # noqa: B905
    attributes["nodes_modes"] = np.uint8(attributes["nodes_modes"])
    attributes["nodes_splits"] = np.array(attributes["nodes_splits"], dtype)
    if members:
        attributes["membership_values"] = np.array(members, dtype)
    model = single_node(
        "ai.onnx.ml.TreeEnsemble",
        {"x": np.zeros((1, FEATURES), dtype)},
        n_targets=targets,
        aggregate_function=aggregate,
        tree_roots=roots,
        leaf_targetids=[target for target, _ in leaves],
        leaf_weights=np.array([weight for _, weight in leaves], dtype),
        **attributes,
    )
    return with_open_dims(model)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("trees", "targets", "aggregate", "modes"),
    [(1, 1, 1, [0]), (8, 2, 0, [0, 1, 2, 3]), (9, 3, 2, [4, 5]), (20, 21, 3, range(7)), (7, 16, 1, [6, 0])],
)
def test_every_test_with_missing_and_infinite_features(dtype, trees, targets, aggregate, modes):
    rng = np.random.default_rng(trees)
    model = ensemble(rng, dtype, trees=trees, targets=targets, aggregate=aggregate, modes=modes)
    compiled = session(model)
    for rows in (1, 0, 5, 1100):
        feeds = {"x": rng.choice([*VALUES, 0.25, -7], (rows, FEATURES)).astype(dtype)}
        got, kernels = run_with_kernels(compiled, feeds)
        assert "forest" in kernels and "numpy" not in kernels
        assert_same(got, plain(model, feeds), atol=1e-5)
