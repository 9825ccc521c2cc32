"""How an upgrade is defined. It edits a node, and may add others, whose types are not known yet."""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from onnxjit.graph.ir import Node, Value

Upgrade: TypeAlias = Callable[["Rewrite"], None]
Definition = TypeVar("Definition", bound=Callable[..., Value])

EVERY_VERSION = sys.maxsize

_UPGRADES: dict[str, list[tuple[int, Upgrade]]] = defaultdict(list)
_SIGNATURES: dict[str, inspect.Signature] = {}


class Rewrite:
    """Adds nodes by name, as in `r.Shape(x)`. An operand may also be an array, or a list for an int64 vector."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.attributes = node.attributes
        self.nodes: list[Node] = []

    def __getattr__(self, op: str) -> Callable[..., Value]:
        return lambda *operands, **attributes: self.add(op, operands, [Value()], attributes).output

    def add(self, op: str, operands: Any, outputs: list[Value], attributes: dict[str, Any]) -> Node:
        self.nodes.append(Node(op, [*map(_value, operands)], outputs, attributes, self.node.label))
        return self.nodes[-1]

    def set_input(self, position: int, operand: Any) -> None:
        inputs = self.node.inputs
        inputs += [None] * (position + 1 - len(inputs))
        inputs[position] = _value(operand)

    def intercept(self, position: int) -> tuple[Value, Value]:
        """Give the node a fresh output. Returns that, and the old one, which another node must now produce."""
        fresh, old = Value(producer=self.node), self.node.outputs[position]
        self.node.outputs[position] = fresh
        return fresh, old

    def like_input(self, numbers: float | list[float]) -> Value:
        """A float attribute as a tensor with the type of the node's first input."""
        return self.CastLike(np.array(numbers, np.float32), self.node.input(0))


def upgrades(*ops: str, before: int) -> Callable[[Upgrade], Upgrade]:
    """Define what makes a node of an opset below `before` a node of that opset."""

    def register(function: Upgrade) -> Upgrade:
        for op in ops:
            _UPGRADES[op].append((before, function))
            _UPGRADES[op].sort(key=lambda entry: entry[0])
        return function

    return register


def retired(op: str, before: int = EVERY_VERSION) -> Callable[[Definition], Definition]:
    """Define a form of which ONNX has no schema, with inputs and attributes as parameters."""

    def register(definition: Definition) -> Definition:
        def replace(r: Rewrite) -> None:
            result = definition(r, *r.node.inputs, **r.attributes)
            r.node.op, r.node.inputs, r.node.attributes = "Identity", [result], {}

        upgrades(op, before=before)(replace)
        _SIGNATURES[op] = inspect.signature(functools.partial(definition, None))
        return definition

    return register


def is_retired(op: str) -> bool:
    """Whether every node of this operator is upgraded to others."""
    return any(before == EVERY_VERSION for before, _ in _UPGRADES.get(op, ()))


def retired_operators() -> set[str]:
    return set(filter(is_retired, _UPGRADES))


def retired_signature(op: str) -> inspect.Signature | None:
    return _SIGNATURES.get(op)


def upgrade(node: Node, version: int | None) -> list[Node]:
    """What stands for a node of the given opset, in no particular order. None means the newest."""
    if version is None or node.op not in _UPGRADES:
        return [node]
    rewrite = Rewrite(node)
    for before, function in _UPGRADES[node.op]:
        if version < before or before == EVERY_VERSION:
            function(rewrite)
    return [*rewrite.nodes, node]


def _value(operand: Any) -> Value | None:
    if isinstance(operand, list):
        return Value.of(np.array(operand, np.int64))
    return Value.of(np.asarray(operand)) if isinstance(operand, np.ndarray | np.generic) else operand
