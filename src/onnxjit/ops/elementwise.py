"""Defining the primitives that work on each element alone. Their operands share one type and broadcast together."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.graph.dims import Dim
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import Operator, define
from onnxjit.ops.common import Kinds, as_value, broadcast, common_dtype, require_choice, require_kind, widened


def elementwise(
    name: str,
    kinds: Kinds,
    *,
    result: DType | None = None,
    choices: Mapping[str, Sequence[object]] | None = None,
    on_dims: Callable[..., Dim] | None = None,
    compares_dims: bool = False,
) -> Callable[[Callable[..., Any]], Operator]:
    """Define an operator by a NumPy function, which is given narrow floats as float32.

    `result` is its element type, if not the operands'. `choices` lists what each attribute may be.
    `on_dims` does the same as the function for one dim of each operand.
    """

    def rule(*operands: Value, **attributes: Any) -> TensorType:
        for attribute, allowed in (choices or {}).items():
            require_choice(attribute, attributes[attribute], allowed)
        dtype = common_dtype(*operands)
        require_kind(dtype, kinds)
        return TensorType(result or dtype, broadcast(*(operand.shape for operand in operands)))

    def decorate(function: Callable[..., Any]) -> Operator:
        @functools.wraps(function)
        def evaluation(*operands: Array, **attributes: Any) -> Array:
            dtype = rule(*map(as_value, operands), **attributes).dtype
            return np.asarray(function(*map(widened, operands), **attributes)).astype(dtype, copy=False)

        return define(
            name,
            evaluation=evaluation,
            rule=rule,
            dim_evaluation=each_dim(on_dims) if on_dims else None,
            compares_dims=compares_dims,
            elementwise=True,
        )

    return decorate


def unary(name: str, function: Callable[[Array], Array], kinds: Kinds, **options: Any) -> Operator:
    return elementwise(name, kinds, **options)(lambda x: function(x))


def binary(name: str, function: Callable[[Array, Array], Array], kinds: Kinds, **options: Any) -> Operator:
    return elementwise(name, kinds, **options)(lambda left, right: function(left, right))


def each_dim(function: Callable[..., Dim]) -> Callable[..., Any]:
    """Apply a function of dims to broadcast arrays of them."""

    def evaluation(*operands: Array, **attributes: Any) -> Any:
        return np.frompyfunc(functools.partial(function, **attributes), len(operands), 1)(*operands)

    return evaluation
