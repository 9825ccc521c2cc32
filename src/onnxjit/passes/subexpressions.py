"""Recognising nodes that compute the same thing."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from onnxjit.graph.dims import simplify, structure
from onnxjit.graph.ir import Node, Value

# Larger arrays are equal only if they are the same object, so that no weights are read.
_MAX_COMPARED_BYTES = 4096


def expression_key(node: Node) -> Hashable:
    """Equal for pure nodes whose results are equal. Comparing keys adds no guard."""
    attributes = tuple((name, _key(attribute)) for name, attribute in sorted(node.attributes.items()))
    return node.op, len(node.outputs), tuple(map(_operand_key, node.inputs)), attributes


def _operand_key(value: Value | None) -> Hashable:
    return _key(value.contents) if value and value.is_constant else value


def _key(item: Any) -> Hashable:
    if isinstance(item, list | tuple):
        return tuple(map(_key, item))
    if isinstance(item, float):
        return item.hex()  # tells 0.0 from -0.0
    if not isinstance(item, np.ndarray):
        return item
    if item.nbytes > _MAX_COMPARED_BYTES:
        return "array", id(item)
    if item.dtype == object:
        return item.shape, tuple(e if isinstance(e, str) else structure(simplify(e)) for e in item.flat)
    return item.dtype, item.shape, item.tobytes()
