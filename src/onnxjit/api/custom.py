"""Operators that users write as Python functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxjit.api.feeds import as_strings
from onnxjit.errors import InvalidArgument
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array

_RESERVED_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


def register_operator(name: str, function: Callable[..., Any], *, domain: str) -> None:
    """Run the nodes of type `name` in `domain` by calling `function`, in every session of this process.

    It takes inputs as positional parameters and attributes as keyword-only ones, and returns an array
    or a tuple of arrays. Registering a name again replaces its function.
    """
    import onnxjit.ops.catalogue  # noqa: F401 (the built-in operators must be defined first)
    from onnxjit.graph.operator import CUSTOM, OPERATORS, Operator

    qualified = f"{domain}.{name}"
    if domain in _RESERVED_DOMAINS or qualified.startswith("onnxjit."):
        raise InvalidArgument(f"cannot register {name}: the domain {domain!r} is reserved; choose one of your own")
    if qualified in OPERATORS and qualified not in CUSTOM:
        raise InvalidArgument(f"cannot register {qualified}: it is a built-in operator")
    try:
        inspect.signature(function)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"cannot register {qualified}: {error}") from error
    # Not pure, so that no result is folded into a cached plan that would outlive the function.
    OPERATORS[qualified] = Operator(qualified, evaluation=_guarded(function), pure=False)
    CUSTOM.add(qualified)


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def evaluation(*inputs: Any, **attributes: Any) -> tuple[Array, ...]:
        try:
            results = function(*map(_private, inputs), **{name: _private(item) for name, item in attributes.items()})
        except Exception as error:
            # The caller adds the node's name to a ValueError.
            raise ValueError(f"{type(error).__name__}: {error}") from error
        return tuple(map(_as_tensor, results if isinstance(results, tuple) else [results]))

    return evaluation


def _private(value: Any) -> Any:
    """A copy that the function may change or keep: the original may be a weight, or memory that the run reuses."""
    if isinstance(value, list):
        return [_private(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value


def _as_tensor(result: Any) -> Array:
    array = np.array(result)
    if array.dtype.kind not in "OUST":
        return np.asarray(array, dtypes.from_name(dtypes.element(array.dtype).numpy_name))
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise ValueError(f"its function returned {type(result).__name__}, which is not a tensor of numbers or strings")
    return as_strings(array)
