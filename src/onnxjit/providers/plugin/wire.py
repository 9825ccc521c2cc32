"""A graph of fixed shapes as an ONNX file. The `onnx` package would add a second to every warm start.

The numbers are those of the fields in onnx.proto.
"""

from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dims import concrete
from onnxjit.graph.ir import Graph, Node, Value
from onnxjit.providers.plugin.piece import values_of
from onnxjit.providers.plugin.spelling import IR_VERSION, OPSET

_FLOAT, _INT, _STRING, _INTS = 1, 2, 3, 7  # of AttributeProto.AttributeType


def serialise(graph: Graph) -> bytes:
    values = values_of(graph)
    names = {value: f"v{number}" for number, value in enumerate(values)}
    body = _message(
        (1, [_node(node, names) for node in graph.nodes]),
        (2, "piece"),
        (5, [_tensor(value, names[value]) for value in values if value.is_constant]),
        (11, [_value_info(value, names[value]) for value in graph.inputs]),
        (12, [_value_info(value, names[value]) for value in graph.outputs]),
    )
    return _message((1, IR_VERSION), (7, body), (8, _message((2, OPSET))))


def _node(node: Node, names: dict[Value, str]) -> bytes:
    return _message(
        (1, [names[value] for value in node.reads()]),
        (2, names[node.output]),
        (4, node.op),
        (5, [_attribute(name, value) for name, value in node.attributes.items() if value is not None]),
    )


def _attribute(name: str, value: Any) -> bytes:
    if isinstance(value, float):
        return _message((1, name), (2, value), (20, _FLOAT))
    field, kind = (4, _STRING) if isinstance(value, str) else (8, _INTS) if np.ndim(value) else (3, _INT)
    return _message((1, name), (field, value), (20, kind))


def _tensor(value: Value, name: str) -> bytes:
    return _message((1, [*value.shape]), (2, dtypes.element(value.dtype).code), (8, name), (9, value.known().tobytes()))


def _value_info(value: Value, name: str) -> bytes:
    shape = _message((1, [_message((1, concrete(dim))) for dim in value.shape]))
    return _message((1, name), (2, _message((1, _message((1, dtypes.element(value.dtype).code), (2, shape))))))


def _message(*fields: tuple[int, Any]) -> bytes:
    """A field is a number, text or bytes, or a list of one of these."""
    parts = []
    for number, content in fields:
        for item in content if isinstance(content, list) else [content]:
            if isinstance(item, str | bytes):
                encoded = item.encode() if isinstance(item, str) else item
                parts += [_varint(number << 3 | 2), _varint(len(encoded)), encoded]
            elif isinstance(item, float):
                parts += [_varint(number << 3 | 5), np.float32(item).tobytes()]
            else:
                parts += [_varint(number << 3), _varint(int(item) % 2**64)]
    return b"".join(parts)


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
