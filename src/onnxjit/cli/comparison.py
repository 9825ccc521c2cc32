"""How far one result is from another."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array

# GPUs round a narrow float after every node, and one step at a Cast or in a cache can grow on its way out.
_ROUNDINGS_ALLOWED = 8


def error(got: Any, expected: Any) -> float:
    """The largest relative error of any element. Anything but floats must be equal, or the error is infinite."""
    if isinstance(expected, dict):
        has_same_keys = isinstance(got, dict) and got.keys() == expected.keys()
        return _largest(error(got[key], item) for key, item in expected.items()) if has_same_keys else math.inf
    if isinstance(expected, list):
        return _largest(map(error, got, expected)) if isinstance(got, list) and len(got) == len(expected) else math.inf
    got, expected = np.asarray(got), np.asarray(expected)
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return math.inf
    if expected.dtype.kind == "U" or dtypes.element(expected.dtype).kind not in ("float", "complex"):
        return 0.0 if np.array_equal(got, expected) else math.inf
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    return _float_error(got.astype(wide), expected.astype(wide))


def allowance(expected: Any, tolerance: float) -> float:
    """The tolerance, raised for floats too narrow to meet it."""
    if isinstance(expected, list):
        return max((allowance(item, tolerance) for item in expected), default=tolerance)
    if isinstance(expected, np.ndarray) and dtypes.widened(expected.dtype) != expected.dtype:
        import ml_dtypes

        epsilon = ml_dtypes.finfo(expected.dtype).eps  # type: ignore[no-untyped-call,unused-ignore]
        return max(tolerance, _ROUNDINGS_ALLOWED * float(epsilon))
    return tolerance


def _largest(errors: Iterable[float]) -> float:
    return max(errors, default=0.0)


def _float_error(got: Array, expected: Array) -> float:
    is_finite = np.isfinite(expected)
    if not np.array_equal(got[~is_finite], expected[~is_finite], equal_nan=True):
        return math.inf
    got, expected = got[is_finite], expected[is_finite]
    if np.array_equal(got, expected):
        return 0.0
    # An element near zero is often a difference of larger ones, so it is measured against the tensor's mean too.
    magnitudes = np.abs(expected)
    with np.errstate(all="ignore"):
        worst = float(np.max(np.abs(got - expected) / (magnitudes + (magnitudes.mean() or 1))))
    return math.inf if math.isnan(worst) else worst
