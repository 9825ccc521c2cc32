"""Plain evaluation of a loaded graph, one NumPy call a node: what compiled runs are checked against."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxjit.errors import Fail
from onnxjit.graph import precision
from onnxjit.graph.builder import evaluate
from onnxjit.graph.dims import concrete
from onnxjit.graph.ir import Declared, Graph, Node, Value
from onnxjit.graph.operator import OPERATORS, REJECTIONS, blame
from onnxjit.graph.specialise import specialise
from onnxjit.graph.streams import Streams, with_stream


def interpret(
    graph: Graph,
    inputs: Sequence[Any],
    outer: Mapping[Value, Any] | None = None,
    observe: Callable[[Node, list[Any]], None] | None = None,
    streams: Streams | None = None,
) -> list[Any]:
    """The graph's outputs. `observe` is shown each node of this graph with its results.

    Narrow floats are rounded where the CPU rounds them. A node that reads any is evaluated twice: as it is, which
    checks and gives its types, and then on what those floats were before rounding.
    """
    streams = {} if streams is None else streams
    bound = {value: constant.contents for value, constant in graph.bound.items()}
    known = ChainMap(dict(zip(graph.inputs, inputs, strict=True)), bound, dict(outer or {}))
    unrounded: dict[Value, Any] = {}
    caches = precision.caches(graph)

    def read(value: Value | None) -> Any:
        return value and (value.contents if value.is_constant else known[value])

    for node in graph.nodes:
        captured = {value: read(value) for value in node.captures}
        bodies = {name: _Body(subgraph, captured, streams) for name, subgraph in node.subgraphs().items()}
        operands = [read(value) for value in node.inputs]
        attributes = with_stream(node.op, node.label, node.attributes | bodies, streams)
        results = run_node(node.op, node.label, operands, attributes, len(node.outputs))
        if _computes_in_float32(node, operands, results):
            wide_operands = [value and precision.widened(unrounded.get(value, read(value))) for value in node.inputs]
            wide = _unrounded_results(node, operands, results, wide_operands)
            with np.errstate(over="ignore"):
                results = [new.astype(old.dtype, copy=False) for new, old in zip(wide, results, strict=True)]
            unrounded |= {value: new for value, new in zip(node.outputs, wide, strict=True) if value not in caches}
        known.update(zip(node.outputs, results, strict=True))
        if observe:
            observe(node, results)
    return [read(value) for value in graph.outputs]


def _computes_in_float32(node: Node, operands: Sequence[Any], results: Sequence[Any]) -> bool:
    """Sequences and subgraphs hold narrow floats as they are."""
    is_on_tensors = all(item is None or isinstance(item, np.ndarray) for item in (*operands, *results))
    reads_narrow = any(map(precision.holds_narrow, operands))
    may_be_repeated = OPERATORS[node.op].pure and not node.subgraphs()
    return reads_narrow and is_on_tensors and may_be_repeated and precision.takes_unrounded(node.op)


def _unrounded_results(node: Node, operands: list[Any], results: list[Any], wide_operands: list[Any]) -> list[Any]:
    if node.op in ("Cast", "CastLike") and results[0].dtype == operands[0].dtype:
        return wide_operands[:1]  # converters leave these where a model once cast to float32
    if node.op == "CastLike":
        wide_operands = [wide_operands[0], operands[1]]
    return run_node(node.op, node.label, wide_operands, node.attributes, len(results))


def run_node(op: str, label: str, operands: Sequence[Any], attributes: Mapping[str, Any], outputs: int) -> list[Any]:
    """Evaluate one node. A failure names it."""
    operator = OPERATORS[op]
    try:
        return evaluate(operator, operands, operator.complete(attributes, outputs), outputs)
    except (*REJECTIONS, AttributeError) as error:
        blame(label, operands, error)


@dataclass
class _Body:
    graph: Graph
    captured: Mapping[Value, Any]
    streams: Streams

    @property
    def declared_inputs(self) -> list[tuple[str, Declared]]:
        return [(value.name, value.declared) for value in self.graph.inputs]

    @property
    def declared_outputs(self) -> list[Declared]:
        return [value.declared for value in self.graph.outputs]

    def output_types(self, *inputs: Any) -> list[Declared | None]:
        closed = replace(self.graph, inputs=[*self.graph.inputs, *self.captured])
        try:
            types = specialise(closed, [*inputs, *self.captured.values()]).output_types
        except Fail:
            types = [None] * len(self.graph.outputs)
        return [Declared(x.dtype, tuple(map(concrete, x.shape))) if x else None for x in types]

    def offer(self, buffers: Mapping[int, Any]) -> None:
        """Plain evaluation always makes new arrays."""

    def __call__(self, *inputs: Any) -> list[Any]:
        return interpret(self.graph, inputs, self.captured, streams=self.streams)
