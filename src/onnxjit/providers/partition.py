"""Dividing a graph among providers."""

import itertools
from collections.abc import Sequence

from onnxjit.graph.ir import Graph, Node
from onnxjit.providers.interface import Buffer, Provider, Step


def lower(graph: Graph, inputs: Sequence[Buffer], providers: Sequence[Provider]) -> tuple[list[Step], list[Buffer]]:
    """Give each node to the first provider that takes it, and lower each unbroken series as one piece."""
    buffers = dict(zip(graph.inputs, inputs, strict=True))
    uses = graph.uses()
    steps: list[Step] = []
    for provider, series in itertools.groupby(graph.nodes, lambda node: _owner(node, providers)):
        nodes = list(series)
        inside = set(nodes)
        piece = Graph(
            inputs=list(dict.fromkeys(value for node in nodes for value in node.reads() if value in buffers)),
            outputs=[v for node in nodes for v in node.outputs if not inside.issuperset(uses.get(v, ()))],
            nodes=nodes,
        )
        piece_steps, results = provider.lower(piece, [buffers[value] for value in piece.inputs])
        steps += piece_steps
        buffers.update(zip(piece.outputs, results, strict=True))
    return steps, [buffers.get(value) or Buffer.holding(value) for value in graph.outputs]


def _owner(node: Node, providers: Sequence[Provider]) -> Provider:
    reasons = []
    for provider in providers:
        if (reason := provider.declined(Graph([], [], [node])).get(node)) is None:
            return provider
        reasons.append(f"{provider.name}: {reason}")
    raise NotImplementedError(f"no provider runs {node.label} ({'; '.join(reasons)})")
