"""Tree ensembles. Each expands to one `onnxjit.Forest`, whose tables `forest.py` describes, and ordinary primitives."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import Function, composite, require
from onnxjit.ops.ml import scores
from onnxjit.ops.ml.forest import forest
from onnxjit.ops.ml.tree_tables import (
    NO_VOTE,
    IndexedNodes,
    NamedNodes,
    Structure,
    Votes,
    build_tables,
    integers,
    numbers,
)

# In the order of TreeEnsemble's codes.
_AGGREGATE_FUNCTIONS = ("AVERAGE", "SUM", "MIN", "MAX")


def _also_takes(fields: type) -> Callable[[Function], Function]:
    """Declare that a function's `**` parameter stands for the fields of a dataclass."""

    def declare(function: Function) -> Function:
        *own, _ = inspect.signature(function).parameters.values()
        signature = inspect.Signature([*own, *inspect.signature(fields).parameters.values()])
        vars(function)["__signature__"] = signature
        return function

    return declare


@composite("ai.onnx.ml.TreeEnsemble")
@_also_takes(IndexedNodes)
def tree_ensemble(
    b: Builder,
    x: Value,
    *,
    aggregate_function: int = 1,
    n_targets: int | None = None,
    post_transform: int = 0,
    **nodes: Any,
) -> Value:
    require(dtypes.is_float(x.dtype), "the input must hold floats")
    require(0 <= aggregate_function < len(_AGGREGATE_FUNCTIONS), f"there is no aggregate {aggregate_function}")
    require(0 <= post_transform < len(scores.POST_TRANSFORMS), f"there is no post_transform {post_transform}")
    trees, votes = IndexedNodes(**nodes).read()
    totals = _totals(b, x, trees, votes, n_targets, _AGGREGATE_FUNCTIONS[aggregate_function])
    return b.cast(scores.transformed(b, totals, scores.POST_TRANSFORMS[post_transform]), x.dtype)


@composite("ai.onnx.ml.TreeEnsembleRegressor")
@_also_takes(NamedNodes)
def tree_ensemble_regressor(
    b: Builder,
    x: Value,
    *,
    aggregate_function: str = "SUM",
    base_values: list[float] | None = None,
    base_values_as_tensor: Array | None = None,
    n_targets: int | None = None,
    post_transform: str = "NONE",
    target_ids: list[int] | None = None,
    target_nodeids: list[int] | None = None,
    target_treeids: list[int] | None = None,
    target_weights: list[float] | None = None,
    target_weights_as_tensor: Array | None = None,
    **nodes: Any,
) -> Value:
    require(aggregate_function in _AGGREGATE_FUNCTIONS, f"there is no aggregate {aggregate_function!r}")
    weights = numbers(target_weights, target_weights_as_tensor)
    trees, votes = NamedNodes(**nodes).read(target_treeids, target_nodeids, integers(target_ids), weights)
    if n_targets == 1:
        # For decision paths, skl2onnx repeats each leaf's weight, and relies on onnxruntime to read only the first.
        _, firsts = np.unique(votes.leaf, return_index=True)
        votes = Votes(*(column[firsts] for column in votes))
    totals = _totals(b, x, trees, votes, n_targets, aggregate_function)
    totals = _with_base(b, totals, numbers(base_values, base_values_as_tensor))
    return b.cast(scores.transformed(b, totals, post_transform), dtypes.FLOAT32)


@composite("ai.onnx.ml.TreeEnsembleClassifier")
@_also_takes(NamedNodes)
def tree_ensemble_classifier(
    b: Builder,
    x: Value,
    *,
    base_values: list[float] | None = None,
    base_values_as_tensor: Array | None = None,
    class_ids: list[int] | None = None,
    class_nodeids: list[int] | None = None,
    class_treeids: list[int] | None = None,
    class_weights: list[float] | None = None,
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: list[int] | None = None,
    classlabels_strings: list[str] | None = None,
    post_transform: str = "NONE",
    **nodes: Any,
) -> tuple[Value, Value]:
    labels = scores.class_labels(classlabels_int64s, classlabels_strings)
    weights, base = numbers(class_weights, class_weights_as_tensor), numbers(base_values, base_values_as_tensor)
    trees, votes = NamedNodes(**nodes).read(class_treeids, class_nodeids, integers(class_ids), weights)
    voted = np.unique(votes.target)
    if len(labels) == 2 and voted.tolist() in ([0], [1]):
        # Converters give a binary classifier one score: that of the second class, usually under the first one's id.
        totals = _totals(b, x, trees, votes._replace(target=np.zeros_like(votes.target)), 1, "SUM")
        score = _with_base(b, totals, base[voted] if len(base) == 2 else base)
        # Nothing states whether it is a probability or a margin. Margins have negative weights or a logistic.
        is_probability = post_transform != "LOGISTIC" and bool((weights >= 0).all())
        classes = scores.class_above(b, score, 0.5 if is_probability else 0)
        result = scores.both_classes(b, score, post_transform, is_probability=is_probability)
    else:
        totals = _with_base(b, _totals(b, x, trees, votes, len(labels), "SUM"), base)
        classes, result = scores.best_class(b, totals), scores.transformed(b, totals, post_transform)
    return scores.labelled(b, classes, labels), b.cast(result, dtypes.FLOAT32)


def _totals(b: Builder, x: Value, trees: Structure, votes: Votes, targets: int | None, function: str) -> Value:
    if targets is None:
        targets = int(votes.target.max(initial=0)) + 1
    aggregate = "sum" if function == "AVERAGE" else function.lower()
    dtype = dtypes.FLOAT64 if dtypes.FLOAT64 in (x.dtype, trees.threshold.dtype) else dtypes.FLOAT32
    tables = build_tables(trees, votes, targets, aggregate, dtype)
    totals = b.call(forest.name, scores.as_rows(b, x, dtype), *tables, aggregate=aggregate)
    if function == "AVERAGE":
        return b.Div(totals, len(tables.roots))
    if aggregate != "sum" and (tables.leaf_values == NO_VOTE[aggregate]).any():
        return b.Where(b.Equal(totals, NO_VOTE[aggregate]), 0, totals)
    return totals


def _with_base(b: Builder, totals: Value, base: Array) -> Value:
    if not base.size:
        return totals
    require(len(base) in (1, totals.shape[1]), f"there are {len(base)} base values for {totals.shape[1]} targets")
    return b.Add(totals, base.astype(totals.dtype))
