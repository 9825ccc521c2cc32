"""How far one result is from another."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from onnxjit.cli.display import Report
from onnxjit.graph import dtypes, precision
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import describe

# GPUs round a narrow float after every node, and one step at a Cast or in a cache can grow on its way out.
_ROUNDINGS_ALLOWED = 8
# A quarter of the averages of four lie exactly half way, and half of those may differ. Rounding down would change half.
_SHARE_OF_STEPS_ALLOWED = 0.2
# Of the whole result, by its norm. Language models show about 0.01.
_EIGHT_BIT_ERROR = 0.03


def compare(name: str, got: Any, expected: Any, tolerance: float) -> Report:
    found = error(got, expected)
    return {"name": name, "type": describe(expected), "error": found, "agrees": found <= allowance(expected, tolerance)}


def have_one_type(got: Any, expected: Any) -> bool:
    return describe(got) == describe(expected)


def is_a_few_steps_off(got: Any, expected: Any) -> bool:
    """Whether quantised values differ as they do when those half way between two steps fall either way."""
    if not have_one_type(got, expected) or not dtypes.is_integer(expected.dtype):
        return False
    steps = np.abs(got.astype(np.int64) - expected.astype(np.int64))
    return bool(steps.max(initial=0) <= 1 and steps.sum() <= max(1, _SHARE_OF_STEPS_ALLOWED * steps.size))


def is_roughly_equal(got: Any, expected: Any) -> bool:
    """Whether two products differ by no more than if one had 8-bit operands."""
    if not have_one_type(got, expected):
        return False
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    return bool(np.linalg.norm(got - expected) <= _EIGHT_BIT_ERROR * np.linalg.norm(expected))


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
        # Nothing is computed in 8 bits or fewer, and eight of those steps would allow any value.
        return max(tolerance, float(epsilon) * (_ROUNDINGS_ALLOWED if precision.is_narrow(expected.dtype) else 1))
    return tolerance


def allowance_inside(model: Path) -> float:
    """For the narrow floats that a model computes in, whatever its outputs are. Runtimes round those differently."""
    from onnxjit.model import protobuf
    from onnxjit.model.source import ModelSource
    from onnxjit.tools.protos import all_graphs

    graphs = list(all_graphs(protobuf.parse(ModelSource(model).main).graph))
    codes = {info.type.tensor_type.elem_type for info in graphs[0].input}
    casts = (node for graph in graphs for node in graph.node if node.op_type == "Cast")
    codes.update(attribute.i for node in casts for attribute in node.attribute if attribute.name == "to")
    narrow = [dtype for dtype in map(dtypes.from_code, filter(None, codes)) if precision.is_narrow(dtype)]
    return allowance([np.empty(0, dtype) for dtype in narrow], 0)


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
