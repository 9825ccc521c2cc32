"""Linear models and support vector machines."""

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import concrete, fix_structure
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.ml import scores

# The settings of LIBSVM, so that probabilities are those of the trained model.
LEAST_PROBABILITY = 1e-7
COUPLING_TOLERANCE = 0.005
COUPLING_ROUNDS = 100
# So many distances are summed side by side, which keeps several vector registers busy.
_VECTORS_IN_TILE = 32


def _matrix(values: list[float] | None, rows: int, x: Value, name: str) -> Array:
    """An attribute that holds `rows` vectors, each as long as a row of the input."""
    flat = np.array(values or (), np.float32)
    fits = rows > 0 and flat.size % rows == 0 and x.shape[1] == flat.size // rows
    require(fits, f"{flat.size} {name} are not {rows} rows of {concrete(x.shape[1])} features")
    return flat.reshape(rows, flat.size // rows)


def _leading(values: list[float] | None, count: int, name: str) -> list[float]:
    """As in onnxruntime, whose own tutorial model relies on it, surplus values are unread."""
    values = values or []
    require(len(values) >= count, f"it needs {count} {name}, and has {len(values)}")
    return values[:count]


def _affine(b: Builder, x: Value, coefficients: list[float] | None, intercepts: list[float] | None, rows: int) -> Value:
    weights = _leading(coefficients, rows * fix_structure(x.shape[1]), "coefficients")
    products = b.MatMul(x, _matrix(weights, rows, x, "coefficients").T.copy())
    if not intercepts:
        return products
    require(len(intercepts) in (1, rows), f"there are {len(intercepts)} intercepts for {rows} scores")
    return b.Add(products, np.array(intercepts, np.float32))


@composite("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    b: Builder,
    x: Value,
    *,
    coefficients: list[float] | None = None,
    intercepts: list[float] | None = None,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    return scores.transformed(b, _affine(b, scores.as_rows(b, x), coefficients, intercepts, targets), post_transform)


@composite("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    b: Builder,
    x: Value,
    *,
    coefficients: list[float],
    classlabels_ints: list[int] | None = None,
    classlabels_strings: list[str] | None = None,
    intercepts: list[float] | None = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    x = scores.as_rows(b, x)
    if not classlabels_ints and not classlabels_strings:
        classlabels_ints = list(range(len(intercepts or ())))
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    # As in onnxruntime, there is a score for each intercept.
    columns = len(intercepts or ()) or (1 if x.shape[1] == len(coefficients) else len(labels))
    margins = _affine(b, x, coefficients, intercepts, columns)
    if columns == 1 and len(labels) == 2:
        result = scores.both_classes(b, margins, post_transform, is_probability=True)
    else:
        result = scores.transformed(b, margins, post_transform)
    if columns > 1:
        return scores.labelled(b, scores.best_class(b, margins), labels), result
    if len(labels) != 2:
        labels = np.array(["0", "1"] if classlabels_strings else [0, 1], labels.dtype)
    return scores.labelled(b, scores.class_above(b, margins, 0), labels), result


def _squared_distances(b: Builder, x: Value, vectors: Array) -> Value:
    """From each row to each vector, and then to those that fill up the last tile.

    Expanding the square into a matrix product would cancel badly on features that are not centred.
    """
    padded = np.pad(vectors, [(0, -len(vectors) % _VECTORS_IN_TILE), (0, 0)])
    tiles = padded.reshape(len(padded) // _VECTORS_IN_TILE, _VECTORS_IN_TILE, -1).transpose(0, 2, 1).copy()
    differences = b.Sub(b.Unsqueeze(x, [1, 3]), tiles)
    squares = b.ReduceSum(b.Mul(differences, differences), [2], keepdims=0)
    return b.Reshape(squares, [x.shape[0], len(padded)], allowzero=1)


def _kernel(b: Builder, x: Value, vectors: Array, kind: str, parameters: list[float] | None) -> Value:
    """The kernel of each row with each support vector."""
    require(kind in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"there is no kernel_type {kind!r}")
    require(not parameters or len(parameters) == 3, "kernel_params must be gamma, coef0 and degree")
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    if kind == "RBF":
        return b.Slice(b.Exp(b.Mul(_squared_distances(b, x, vectors), -gamma)), [0], [len(vectors)], [1])
    products = b.MatMul(x, vectors.T.copy())
    if kind == "LINEAR":
        return products
    shifted = b.Add(b.Mul(products, gamma), offset)
    return b.Pow(shifted, degree) if kind == "POLY" else b.Tanh(shifted)


@composite("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    b: Builder,
    x: Value,
    *,
    coefficients: list[float] | None = None,
    kernel_params: list[float] | None = None,
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: list[float] | None = None,
    support_vectors: list[float] | None = None,
) -> Value:
    x = scores.as_rows(b, x)
    if n_supports:
        x = _kernel(b, x, _matrix(support_vectors, n_supports, x, "support values"), kernel_type, kernel_params)
    result = _affine(b, x, coefficients, rho and rho[:1], 1)
    if one_class:
        result = b.Where(b.Greater(result, 0), np.float32(1), np.float32(-1))
    return scores.transformed(b, result, post_transform)


@composite("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    b: Builder,
    x: Value,
    *,
    classlabels_ints: list[int] | None = None,
    classlabels_strings: list[str] | None = None,
    coefficients: list[float] | None = None,
    kernel_params: list[float] | None = None,
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: list[float] | None = None,
    prob_b: list[float] | None = None,
    rho: list[float] | None = None,
    support_vectors: list[float] | None = None,
    vectors_per_class: list[int] | None = None,
) -> tuple[Value, Value]:
    labels = scores.class_labels(classlabels_ints, classlabels_strings)
    x = scores.as_rows(b, x)
    if not vectors_per_class or not any(vectors_per_class):
        margins = _affine(b, x, coefficients, rho and rho[:1], len(labels))
        result = scores.transformed(b, margins, post_transform)
        return scores.labelled(b, scores.best_class(b, margins), labels), result

    fits = len(vectors_per_class) == len(labels) >= 2 and min(vectors_per_class) >= 0
    require(fits, "it needs a count of vectors for each of two or more classes")
    pairs = len(labels) * (len(labels) - 1) // 2
    rho = _leading(rho, pairs, "values of rho")
    vectors = _matrix(support_vectors, sum(vectors_per_class), x, "support values")
    kernel = _kernel(b, x, vectors, kernel_type, kernel_params)
    margins = b.Add(b.MatMul(kernel, _pair_weights(coefficients or [], vectors_per_class)), np.array(rho, np.float32))
    if prob_a or prob_b:
        prob_a, prob_b = _leading(prob_a, pairs, "values of prob_a"), _leading(prob_b, pairs, "values of prob_b")
        logits = b.Add(b.Mul(margins, np.array(prob_a, np.float32)), np.array(prob_b, np.float32))
        coupled = b.call(couple_pairs.name, b.Sigmoid(b.Neg(logits)), classes=len(labels))
        result = scores.transformed(b, coupled, post_transform)
    elif pairs == 1:
        result = scores.both_classes(b, margins, post_transform, is_probability=post_transform != "NONE")
    else:
        result = scores.transformed(b, margins, post_transform)
    return scores.labelled(b, _most_voted(b, margins, len(labels)), labels), result


def _pair_weights(coefficients: list[float], vectors_per_class: list[int]) -> Array:
    """The weight of each support vector in the contest of each pair of classes, as [vectors, pairs].

    A vector has a coefficient against each class but its own, so later classes are one row higher.
    """
    classes = len(vectors_per_class)
    owners = np.arange(classes).repeat(vectors_per_class)[:, None]
    coefficients = _leading(coefficients, (classes - 1) * len(owners), "coefficients")
    against = np.array(coefficients, np.float32).reshape(classes - 1, -1).T
    first, second = np.triu_indices(classes, 1)
    return np.where(owners == first, against[:, second - 1], np.where(owners == second, against[:, first], 0))


def _most_voted(b: Builder, margins: Value, classes: int) -> Value:
    """Each pair votes for its second class, and a positive margin moves that vote to its first."""
    first, second = (np.eye(classes, dtype=np.float32)[side] for side in np.triu_indices(classes, 1))
    moved = b.MatMul(b.cast(b.Greater(margins, 0), dtypes.FLOAT32), first - second)
    return scores.best_class(b, b.Add(moved, second.sum(0)))


@operator("onnxjit.CouplePairs")
def couple_pairs(first_wins: Array, *, classes: int) -> Array:
    """Class probabilities from those of each pair, by the second method of Wu, Lin and Weng (2004)."""
    first, second = np.triu_indices(classes, 1)
    wins = np.zeros((len(first_wins), classes, classes))
    wins[:, first, second] = first_wins.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    wins[:, second, first] = 1 - wins[:, first, second]
    # The probabilities p minimise p'Qp, and sum to 1. At the minimum, every element of Qp equals p'Qp.
    quadratic = -wins * wins.transpose(0, 2, 1)
    quadratic[:, range(classes), range(classes)] = (wins * wins).sum(1)
    probabilities = np.full((len(wins), classes), 1 / classes)

    def residuals() -> Array:
        slopes = np.einsum("nij,nj->ni", quadratic, probabilities)
        return (slopes * probabilities).sum(1, keepdims=True) - slopes

    for _ in range(COUPLING_ROUNDS):
        has_converged = abs(residuals()).max(1) < COUPLING_TOLERANCE / classes
        if has_converged.all():
            break
        for index in range(classes):
            probabilities[:, index] += np.where(has_converged, 0, residuals()[:, index] / quadratic[:, index, index])
            probabilities /= probabilities.sum(1, keepdims=True)
    return probabilities.astype(first_wins.dtype)


@couple_pairs.infer
def _coupled_type(first_wins: Value, *, classes: int) -> TensorType:
    return TensorType(first_wins.dtype, (first_wins.shape[0], classes))
