"""Old forms of operators, made current."""

from onnxjit.graph.ir import Node

RETIRED: dict[str, str] = {}


def upgrade(node: Node, version: int | None) -> list[Node]:
    return [node]
