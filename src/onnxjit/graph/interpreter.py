"""Plain evaluation of a loaded graph, one NumPy call a node: what compiled runs are checked against."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxjit.errors import Fail
from onnxjit.graph.builder import evaluate
from onnxjit.graph.ir import Declared, Graph, Node, Value, failure
from onnxjit.graph.operator import OPERATORS, REJECTIONS
from onnxjit.graph.streams import Streams, with_stream


def interpret(
    graph: Graph,
    inputs: Sequence[Any],
    outer: Mapping[Value, Any] | None = None,
    observe: Callable[[Node, list[Any]], None] | None = None,
    streams: Streams | None = None,
) -> list[Any]:
    """The graph's outputs. `observe` is shown each node of this graph with its results."""
    streams = {} if streams is None else streams
    bound = {value: constant.contents for value, constant in graph.bound.items()}
    known = ChainMap(dict(zip(graph.inputs, inputs, strict=True)), bound, dict(outer or {}))

    def read(value: Value | None) -> Any:
        return value and (value.contents if value.is_constant else known[value])

    for node in graph.nodes:
        captured = {value: read(value) for value in node.captures}
        bodies = {name: _Body(subgraph, captured, streams) for name, subgraph in node.subgraphs().items()}
        operands = [read(value) for value in node.inputs]
        attributes = with_stream(node.op, node.label, node.attributes | bodies, streams)
        results = run_node(node.op, node.label, operands, attributes, len(node.outputs))
        known.update(zip(node.outputs, results, strict=True))
        if observe:
            observe(node, results)
    return [read(value) for value in graph.outputs]


def run_node(op: str, label: str, operands: Sequence[Any], attributes: Mapping[str, Any], outputs: int) -> list[Any]:
    """Evaluate one node. A failure names it."""
    operator = OPERATORS[op]
    try:
        return evaluate(operator, operands, operator.complete(attributes, outputs), outputs)
    except REJECTIONS as error:
        raise Fail(failure(label, operands, error)) from error
    except AttributeError as error:
        # Operators on tensors ask their operands for a type or a shape without testing what they are.
        if isinstance(error.obj, list | dict) or (error.obj is None and any(operand is None for operand in operands)):
            raise Fail(failure(label, operands, "an operand is not a tensor")) from error
        raise


@dataclass
class _Body:
    graph: Graph
    captured: Mapping[Value, Any]
    streams: Streams

    @property
    def declared_outputs(self) -> list[Declared]:
        return [value.declared for value in self.graph.outputs]

    def __call__(self, *inputs: Any) -> list[Any]:
        return interpret(self.graph, inputs, self.captured, streams=self.streams)
