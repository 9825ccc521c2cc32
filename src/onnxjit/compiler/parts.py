"""Cutting a long graph into subgraphs that run one after another, so that work on each is bounded."""

from dataclasses import replace

from onnxjit.graph.ir import Graph, Node
from onnxjit.ops.control import call

_NODES_IN_PART = 96


def in_parts(graph: Graph) -> Graph:
    if len(graph.nodes) <= _NODES_IN_PART:
        return graph
    uses, calls = graph.uses(), []
    for start in range(0, len(graph.nodes), _NODES_IN_PART):
        nodes = graph.nodes[start : start + _NODES_IN_PART]
        inside = set(nodes)
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        results = [value for value in made if not inside.issuperset(uses.get(value, ()))]
        read = dict.fromkeys(value for node in nodes for value in node.reads())
        captures = [value for value in read if value not in made and not value.is_constant]
        part = Node(call.name, [], [], {"body": Graph([], results, nodes)}, nodes[0].label, captures)
        part.outputs = results  # set afterwards, so that the source graph's producers stay as they are
        calls.append(part)
    return replace(graph, nodes=calls)
