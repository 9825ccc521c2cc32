"""What the classical models share: reading rows of features, transforming scores and naming classes."""

import math

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import NeedsData, Node, Value
from onnxjit.graph.operator import require

# In the order of TreeEnsemble's codes.
POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_COUNTS_AS_ZERO = 1e-7
_WINITZKI_CONSTANT = 0.147


def as_rows(b: Builder, x: Value, dtype: DType = dtypes.FLOAT32) -> Value:
    """The input as [rows, features]. A vector is one row."""
    require(x.rank in (1, 2), "the input must have rank 1 or 2")
    require(x.dtype != dtypes.STRING, "the input must hold numbers")
    return b.cast(x if x.rank == 2 else b.Unsqueeze(x, [0]), dtype)


def transformed(b: Builder, scores: Value, post_transform: str) -> Value:
    require(post_transform in POST_TRANSFORMS, f"there is no post_transform {post_transform!r}")
    # onnxruntime takes no softmax of a single score, which would always be 1.
    if post_transform in ("SOFTMAX", "SOFTMAX_ZERO") and scores.shape[-1] == 1:
        return scores
    if post_transform == "SOFTMAX":
        return b.Softmax(scores, axis=-1)
    if post_transform == "LOGISTIC":
        return b.Sigmoid(scores)
    if post_transform == "SOFTMAX_ZERO":
        powers = b.Exp(b.Sub(scores, b.ReduceMax(scores, [-1])))
        powers = b.Where(b.LessOrEqual(b.Abs(scores), _COUNTS_AS_ZERO), 0, powers)
        return b.Div(powers, b.ReduceSum(powers, [-1]))
    return _probit(b, scores) if post_transform == "PROBIT" else scores


def _probit(b: Builder, probability: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, which ONNX's reference also uses."""
    centred = b.Sub(b.Mul(probability, 2), 1)
    logarithm = b.Log1p(b.Neg(b.Mul(centred, centred)))
    middle = b.Add(b.Mul(logarithm, 0.5), 2 / (math.pi * _WINITZKI_CONSTANT))
    root = b.Sqrt(b.Sub(b.Mul(middle, middle), b.Div(logarithm, _WINITZKI_CONSTANT)))
    return b.Mul(b.Sign(centred), b.Sqrt(b.Mul(b.Max(b.Sub(root, middle), 0), 2)))


def both_classes(b: Builder, score: Value, post_transform: str, *, is_probability: bool) -> Value:
    """The two columns of a binary classifier that scores only its second class."""
    is_margin = post_transform == "LOGISTIC" or not is_probability
    pair = b.Concat(b.Neg(score) if is_margin else b.Sub(1, score), score, axis=1)
    # onnxruntime takes no softmax of a single score, and converters rely on its results.
    return pair if post_transform in ("SOFTMAX", "SOFTMAX_ZERO") else transformed(b, pair, post_transform)


def best_class(b: Builder, scores: Value) -> Value:
    return b.ArgMax(scores, axis=1, keepdims=0)


def class_above(b: Builder, score: Value, threshold: float) -> Value:
    """Class 1 for each row whose only score is above the threshold, and otherwise class 0."""
    return b.cast(b.Greater(b.Squeeze(score, [1]), threshold), dtypes.INT64)


def class_labels(integers: list[int] | None, strings: list[str] | None) -> Array:
    require(bool(integers) != bool(strings), "it needs either integer or string class labels")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def labelled(b: Builder, indices: Value, labels: Array) -> Value:
    if labels.dtype != dtypes.STRING:
        return b.Gather(labels, indices)
    try:
        return b.call("onnxjit.Decode", indices, vocabulary=labels.tolist())
    except NeedsData:
        # Strings have no type in a compiled graph. Only this step is left to NumPy, not the model before it.
        b.nodes.append(Node("onnxjit.Decode", [indices], [Value()], {"vocabulary": labels.tolist()}, b.label))
        return b.nodes[-1].output
