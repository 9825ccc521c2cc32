"""Finding where compiled code parts from plain evaluation, by cutting the graph short and bisecting."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import click

from onnxjit import InferenceSession, set_seed
from onnxjit.api.feeds import FeedReader
from onnxjit.cli import comparison
from onnxjit.cli.display import Report
from onnxjit.cli.feeds import Feed
from onnxjit.cli.options import SessionRecipe
from onnxjit.graph.interpreter import interpret
from onnxjit.graph.ir import Graph, Node, Value, describe
from onnxjit.model.load import load
from onnxjit.model.source import ModelSource

# Every run starts from this, so that random operators draw the same numbers.
_SEED = 0


class Reference:
    """Every value of a model, as plain evaluation gives it for one feed."""

    def __init__(self, recipe: SessionRecipe, session: InferenceSession, feed: Feed, tolerance: float) -> None:
        self._session, self._tolerance = session, tolerance
        set_seed(_SEED)
        # First, because the session is what refuses a feed that does not fit.
        self._compiled_outputs = session.run(None, feed)

        model = load(ModelSource(recipe.model))
        self._graph = model.graph
        self._inputs, overrides = FeedReader(model.manifest).read(feed)
        if overrides:
            raise click.ClickException(f"verify cannot override the initializers {list(overrides)}")
        self._values: dict[Value, Any] = {}
        set_seed(_SEED)
        self._outputs = interpret(self._graph, self._inputs, observe=self._record)

    def _record(self, node: Node, results: list[Any]) -> None:
        self._values.update(zip(node.outputs, results, strict=True))

    def compare_outputs(self) -> list[Report]:
        names = [port.name for port in self._session.get_outputs()]
        return list(map(self._compare, names, self._compiled_outputs, self._outputs))

    def first_difference(self, announce: Callable[[str], None]) -> Report | None:
        """A node such that the graph agrees when it is cut before it, and differs when it is cut after it."""
        nodes = self._graph.nodes

        @functools.cache
        def differences_after(index: int) -> list[Report]:
            announce(f"Bisecting: compiling {index + 1} of {len(nodes)} nodes")
            start = _start_of(self._graph, index + 1)
            results = zip(start.outputs, self._run_compiled(start), strict=True)
            compared = [self._compare(value.name, got, self._values[value]) for value, got in results]
            return [value for value in compared if not value["agrees"]]

        index = bisect.bisect_left(range(len(nodes)), True, key=lambda index: bool(differences_after(index)))
        return {"node": nodes[index].label, "values": differences_after(index)} if index < len(nodes) else None

    def _compare(self, name: str, got: Any, expected: Any) -> Report:
        error = comparison.error(got, expected)
        agrees = error <= comparison.allowance(expected, self._tolerance)
        return {"name": name, "type": describe(expected), "error": error, "agrees": agrees}

    def _run_compiled(self, graph: Graph) -> Sequence[Any]:
        set_seed(_SEED)
        return self._session._engine.run_graph(graph, self._inputs)


def _start_of(graph: Graph, count: int) -> Graph:
    """The first nodes. Only values that the others need become outputs, so the rest is fused as it usually is."""
    needed = {*graph.outputs, *(value for node in graph.nodes[count:] for value in node.reads())}
    nodes = graph.nodes[:count]
    return replace(graph, nodes=nodes, outputs=[value for node in nodes for value in node.outputs if value in needed])
