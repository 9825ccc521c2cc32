"""Finding the sequences that are only appended to and then joined, and so need never be lists."""

from collections.abc import Iterator
from typing import NamedTuple

from onnxjit.graph.ir import Graph, Node, Value


class Joining(NamedTuple):
    axis: int
    is_new_axis: bool


def joined_sequences(graph: Graph) -> dict[Value, Joining]:
    """Every value that stands for such a sequence at some stage of its growth, and how it is joined in the end."""
    nodes = list(graph.walk())
    joins = [node for node in nodes if node.op == "ConcatFromSequence" and "axis" in node.attributes]
    if not joins:
        return {}
    neighbours: dict[Value, list[Value]] = {}
    for first, second in (pair for node in nodes for pair in _stages(node)):
        neighbours.setdefault(first, []).append(second)
        neighbours.setdefault(second, []).append(first)
    escaping = {*graph.inputs, *graph.bound, *graph.outputs, *(value for node in nodes for value in _escaping(node))}

    joined: dict[Value, Joining] = {}
    for join in (join for join in joins if join.input(0) not in joined):
        stages, waiting = {join.input(0)}, [join.input(0)]
        while waiting:
            new = set(neighbours.get(waiting.pop(), ())) - stages
            stages |= new
            waiting += new
        ways = {_joining(other) for other in joins if other.input(0) in stages}
        if len(ways) == 1 and stages.isdisjoint(escaping) and not any(value.is_constant for value in stages):
            joined |= dict.fromkeys(stages, *ways)
    return joined


def _joining(node: Node) -> Joining:
    return Joining(node.attributes["axis"], bool(node.attributes.get("new_axis")))


def _is_append(node: Node) -> bool:
    return node.op == "SequenceInsert" and node.optional(2) is None


def _stages(node: Node) -> Iterator[tuple[Value, Value]]:
    """Pairs of values of which one is what the other becomes."""
    if node.op == "Identity" or _is_append(node):
        yield node.input(0), node.output
    elif node.op == "If":
        for branch in node.subgraphs().values():
            yield from zip(branch.outputs, node.outputs, strict=False)
    elif node.op == "Loop":
        body = node.attributes["body"]
        for first, *later in zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], node.outputs, strict=False):
            yield from ((first, stage) for stage in later if first)


def _escaping(node: Node) -> list[Value | None]:
    """The values that a node reads or makes in any way but those that rows can stand in for."""
    if node.op == "Identity":
        return []
    if _is_append(node):
        return node.inputs[1:]
    if node.op in ("SequenceEmpty", "SequenceConstruct", "If"):
        return node.inputs
    if node.op == "ConcatFromSequence":
        return [*node.outputs]
    if node.op == "Loop":
        body, carried = node.attributes["body"], len(node.inputs[2:])
        at_edges = *body.inputs[:2], *body.outputs[:1], *body.outputs[1 + carried :]
        absent = [carrier for first, carrier in zip(node.inputs, body.inputs, strict=False) if first is None]
        return [*node.inputs[:2], *at_edges, *absent, *node.outputs[carried:]]
    in_subgraphs = (value for graph in node.subgraphs().values() for value in (*graph.inputs, *graph.outputs))
    return [*node.inputs, *node.outputs, *in_subgraphs]
