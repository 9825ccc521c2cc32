"""Checks and small rearrangements that the expansions of this package share."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import Function, Operator, require


def as_int64(b: Builder, name: str, x: Value) -> Value:
    require(dtypes.is_integer(x.dtype), f"{name} must hold integers")
    return b.cast(x, dtypes.INT64)


def add_all(b: Builder, first: Value, *others: Value | None) -> Value:
    """The sum of the terms that are given, in the type of the first."""
    for other in others:
        if other is not None:
            first = b.Add(first, b.cast(other, first.dtype))
    return first


def split(b: Builder, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    return b.emit("Split", [x, list(sizes)], {"axis": axis}, len(sizes))


def look_up(b: Builder, table: Value, indices: Value) -> Value:
    """Rows of a table. Unlike in Gather, a negative index is out of range."""
    indices = as_int64(b, "an index tensor", indices)
    return b.Gather(table, b.Where(b.Less(indices, 0), b.dims(table.shape[0]), indices))


def on_channels_first(b: Builder, x: Value, is_channels_last: int, compute: Callable[[Value], Value]) -> Value:
    """Apply a function of [N, C, ...] tensors to one in either layout."""
    if not is_channels_last:
        return compute(x)
    return b.Transpose(compute(to_channels_first(b, x)), perm=[0, *range(2, x.rank), 1])


def to_channels_first(b: Builder, x: Value) -> Value:
    require(x.rank >= 3, "a channels-last tensor must have at least three axes")
    return b.Transpose(x, perm=[0, x.rank - 1, *range(1, x.rank - 1)])


def takes_attributes_of(source: Operator | Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a function's `**` parameter holds the attributes of another, so that the loader checks them."""

    def declare(function: Function) -> Function:
        signature = inspect.signature(function)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        lender = source.signature if isinstance(source, Operator) else inspect.signature(source)
        borrowed = [p for p in lender.parameters.values() if p.kind is p.KEYWORD_ONLY and p.name != "outputs"]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *borrowed])
        return function

    return declare
