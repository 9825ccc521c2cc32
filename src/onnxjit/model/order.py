"""Putting nodes in an order in which they can run."""

from collections.abc import Iterator, Sequence

from onnxjit.errors import InvalidGraph
from onnxjit.graph.ir import Node, Value


def in_order(nodes: Sequence[Node]) -> list[Node]:
    """Each node after those it reads from. An order that is already right is kept."""
    waiting = set(nodes)
    ordered: list[Node] = []
    # The depth-first path, with what each of its nodes has yet to visit. A dict is both a stack and a set.
    path: dict[Node, Iterator[Value]] = {}
    for root in nodes:
        if root in waiting:
            path[root] = root.reads()
        while path:
            node, reads = path.popitem()
            producer = next((value.producer for value in reads if value.producer in waiting), None)
            if producer is None:
                waiting.remove(node)
                ordered.append(node)
                continue
            path[node] = reads
            if producer in path:
                raise InvalidGraph(f"the graph has a cycle: {producer.label} depends on its own result")
            path[producer] = producer.reads()
    return ordered
