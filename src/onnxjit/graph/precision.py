"""Where float16 and bfloat16 values are rounded, for the CPU, constant folding and plain evaluation alike.

A value that is computed keeps the range and precision of float32, whatever its type says. It is rounded only by a
Cast from another type that the model itself has, in a cache that attention reads, where a loop carries or collects it,
and where it leaves the graph.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import DType
from onnxjit.graph.ir import Graph, Value
from onnxjit.graph.operator import CUSTOM, OPERATORS

_OTHER_MOVES = {"Pad", "Where", "Identity", "Squeeze", "Unsqueeze", "Tile", "Split", "onnxjit.UpdateCache"}
_SCATTERS = {"ScatterND", "ScatterElements"}
# These go by an operand's type or bits, not just by its value.
_NEED_THE_TYPE = {"BitCast", "RandomNormalLike", "RandomUniformLike", "onnxjit.LibraryCall"}
# By these a model names the type of a result, as it does with a Cast.
_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "output_datatype")


def is_narrow(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.name in ("float16", "bfloat16")


def holds_narrow(operand: Any) -> bool:
    return isinstance(operand, np.ndarray) and is_narrow(operand.dtype)


def widened(operand: Any) -> Any:
    """An array of narrow floats as float32, and anything else as it is."""
    return operand.astype(dtypes.FLOAT32) if holds_narrow(operand) else operand


def only_moves(op: str, attributes: Mapping[str, Any]) -> bool:
    """Whether each element of the result is one of an operand, so that rounding before and after are the same."""
    if op in _SCATTERS:
        return bool(attributes.get("reduction", "none") == "none")
    return op in _OTHER_MOVES or (op in OPERATORS and OPERATORS[op].moves is not None)


def takes_unrounded(op: str) -> bool:
    """Whether the operator may be given float32 in place of narrow floats."""
    return op not in _NEED_THE_TYPE and op not in CUSTOM


def rounds(op: str, attributes: Mapping[str, Any]) -> bool:
    """Whether the model asks for this node's results to be rounded to their type."""
    if op == "Cast":
        return not attributes.get("implicit")
    return not takes_unrounded(op) or any(attributes.get(name) for name in _TYPE_ATTRIBUTES)


def caches(graph: Graph) -> set[Value]:
    """The keys and values that become outputs. Attention sees them rounded now, as it will when they are fed back."""
    kept, attended = set(graph.outputs), set[Value]()
    for node in reversed(graph.nodes):
        moves = only_moves(node.op, node.attributes)
        if moves and not kept.isdisjoint(node.outputs):
            kept.update(node.reads())
        if node.op in ("MatMul", "onnxjit.Attend"):
            attended.update(value for value in node.inputs[1:3] if value)
        elif (moves or node.op in ("Cast", "Mul", "Div")) and attended.intersection(node.outputs) - kept:
            attended.update(node.reads())
    return kept & attended
