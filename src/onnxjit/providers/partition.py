"""Dividing a graph among providers: who gets each node, and in which pieces."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxjit.graph.builder import DIMS
from onnxjit.graph.constants import Constants
from onnxjit.graph.dtypes import STRING
from onnxjit.graph.ir import Graph, Node
from onnxjit.providers.interface import Provider, failures_of


class Piece(NamedTuple):
    provider: Provider
    nodes: list[Node]  # in the graph's order, without the rematerialised ones that they need


class Partition:
    """Each node goes to the first provider that takes it. The last provider is the CPU's, which takes any."""

    def __init__(self, graph: Graph, providers: Sequence[Provider]) -> None:
        self.graph, self.providers = graph, providers
        self.order = {node: position for position, node in enumerate(graph.nodes)}
        self.declined = {provider: _declined(graph, provider) for provider in providers[:-1]}
        self.declined[providers[-1]] = {}
        # These depend on no data, so they tie no pieces together: whichever needs one works it out itself.
        self.constants = Constants(graph)
        self.rematerialised = self.constants.nodes | {node for node in graph.nodes if node.op == DIMS}
        results = {value.producer for value in graph.outputs if not value.is_constant}
        self.owners = {
            node: self._owner(node) for node in graph.nodes if node not in self.rematerialised or node in results
        }
        # Work that waits gathers into larger pieces, so the least preferred provider goes first. Starting
        # with another may save one of its pieces at no cost to the others.
        self.pieces = min(map(self._pieces, reversed(providers)), key=self._piece_counts)

    def _owner(self, node: Node) -> Provider:
        if node.op == DIMS:
            return self.providers[-1]
        return next(provider for provider in self.providers if node not in self.declined[provider])

    def refusals(self) -> list[tuple[str, str, str]]:
        """A node's label, a provider that was preferred to its owner, and why that did not take it."""
        refusals = (
            (node.label, provider.name, self.declined[provider][node])
            for node, owner in self.owners.items()
            for provider in self.providers[: self.providers.index(owner)]
            if node.op != DIMS
        )
        return list(dict.fromkeys(refusals))

    def fallbacks(self) -> list[str]:
        """The labels of the nodes whose work the CPU does. Driving a subgraph is not work, nor are known shapes."""
        labels = (
            node.label
            for node, owner in self.owners.items()
            if owner is self.providers[-1] and not node.subgraphs() and node.output.contents is None
        )
        return list(dict.fromkeys(labels))

    def _pieces(self, provider: Provider) -> list[Piece]:
        """Providers take turns, starting with this one, and each goes on until none of its nodes is ready."""
        readers: dict[Node, list[Node]] = {node: [] for node in self.owners}
        awaited = Counter[Node]()
        for node in self.owners:
            for value in node.reads():
                if value.producer in readers and value.producer not in self.rematerialised:
                    readers[value.producer].append(node)
                    awaited[node] += 1
        ready: dict[Provider, list[int]] = {provider: [] for provider in self.providers}  # heaps of positions
        for node, owner in self.owners.items():
            if not awaited[node]:
                ready[owner].append(self.order[node])

        pieces = []
        while any(ready.values()):
            if not ready[provider]:
                provider = next(other for other in reversed(self.providers) if ready[other])
            nodes = []
            while ready[provider]:
                nodes.append(self.graph.nodes[heapq.heappop(ready[provider])])
                for reader in readers[nodes[-1]]:
                    awaited[reader] -= 1
                    if not awaited[reader]:
                        heapq.heappush(ready[self.owners[reader]], self.order[reader])
            pieces.append(Piece(provider, nodes))
        return pieces

    def _piece_counts(self, pieces: list[Piece]) -> list[int]:
        counts = Counter(piece.provider for piece in pieces)
        return [counts[provider] for provider in self.providers]


def _declined(graph: Graph, provider: Provider) -> Mapping[Node, str]:
    with failures_of(provider.name):
        declined = dict(provider.declined(graph))
    for node in graph.nodes:
        if node.subgraphs():
            declined[node] = "the CPU drives subgraphs, whose own nodes are placed separately"
        elif any(value.type is None or value.dtype == STRING for value in (*node.reads(), *node.outputs)):
            declined[node] = "it works on strings, sequences, maps or tensors whose shape depends on data"
    return declined
