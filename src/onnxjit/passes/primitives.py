"""Spelling out the primitives that a provider lacks, in ONNX's own operators."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Graph, Value
from onnxjit.ops.attention_cache import UPDATE_CACHE, update_cache_in_steps
from onnxjit.ops.attention_primitive import ATTEND, attend_in_steps


def _attend(b: Builder, *operands: Any, **attributes: Any) -> Value:
    return attend_in_steps(b, *operands, **attributes).y


_IN_STEPS: dict[str, Callable[..., Value]] = {ATTEND: _attend, UPDATE_CACHE: update_cache_in_steps}


def spell_out_primitives(graph: Graph, kept: Collection[str]) -> Graph | None:
    """None if it has no primitive but those that are kept. The result takes over the nodes of `graph`."""
    unwanted = _IN_STEPS.keys() - kept
    if not any(node.op in unwanted and node.output.type for node in graph.nodes):
        return None
    b, replacements = Builder(), dict[Value, Value]()
    for node in graph.nodes:
        node.inputs = [value and replacements.get(value, value) for value in node.inputs]
        node.captures = [replacements.get(value, value) for value in node.captures]
        if node.op in unwanted and node.output.type:
            b.label = node.label
            result = replacements[node.output] = _IN_STEPS[node.op](b, *node.inputs, **node.attributes)
            result.name = node.output.name
        else:
            b.nodes.append(node)
    return replace(graph, nodes=b.nodes, outputs=[replacements.get(value, value) for value in graph.outputs])
