"""The values that constants alone decide, but that were not worth folding. Whoever needs one rematerialises it."""

from collections.abc import Callable
from typing import Any

from onnxjit import collector
from onnxjit.graph.builder import DIMS
from onnxjit.graph.dtypes import Array
from onnxjit.graph.interpreter import run_node
from onnxjit.graph.ir import Graph, Node, Value
from onnxjit.graph.operator import follows_from


def evaluate(node: Node, operands: list[Any]) -> list[Array]:
    return run_node(node.op, node.label, operands, node.attributes, len(node.outputs))


class Constants:
    def __init__(self, graph: Graph, evaluate: Callable[[Node, list[Any]], list[Array]] = evaluate) -> None:
        self._evaluate = evaluate
        self._contents: dict[Value, Array] = {}
        self.nodes: set[Node] = set()
        for node in graph.nodes:
            if node.op != DIMS and follows_from(node, self._is_decided) and all(value.type for value in node.outputs):
                self.nodes.add(node)

    def _is_decided(self, value: Value) -> bool:
        return value.is_constant or value.producer in self.nodes

    def contents(self, value: Value) -> Array:
        """Of a result of one of `nodes`. A chain of those may be too long for recursion."""
        waiting = [value]
        while waiting:
            node = waiting[-1].producer
            assert node is not None
            if missing := [v for v in node.reads() if not v.is_constant and v not in self._contents]:
                waiting += missing
            elif waiting.pop() not in self._contents:
                operands = [v and self._contents.get(v, v.constant) for v in node.inputs]
                self._contents.update(zip(node.outputs, self._evaluate(node, operands), strict=True))
                collector.expect_garbage(sum(self._contents[output].nbytes for output in node.outputs))
        return self._contents[value]
