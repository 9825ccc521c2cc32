"""How a rewrite is defined: a named function that looks at one node and may decline."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Node, Value


class Rewriter(Builder):
    """A builder that also knows how often each value is read."""

    def __init__(self, *, fold: bool = True) -> None:
        super().__init__(fold=fold)
        self.use_counts: Counter[Value] = Counter()  # being a graph output counts as a use

    def sole_producer(self, value: Value | None, *ops: str) -> Node | None:
        """The node that makes `value`, if it is one of `ops` and nothing else reads the value."""
        node = producer(value, *ops)
        return node if value and self.use_counts[value] == 1 else None


def producer(value: Value | None, *ops: str) -> Node | None:
    return value.producer if value and value.type and value.producer and value.producer.op in ops else None


Rewrite = Callable[[Rewriter, Node], Value | tuple[Value, ...] | None]


@dataclass(frozen=True)
class Rule:
    name: str
    ops: tuple[str, ...]
    rewrite: Rewrite


RULES: list[Rule] = []


def rule(*ops: str) -> Callable[[Rewrite], Rewrite]:
    """Register a rewrite for nodes of these operators. It returns what replaces the node's outputs, or None.

    The function's name is what switches it off.
    """

    def register(rewrite: Rewrite) -> Rewrite:
        RULES.append(Rule(rewrite.__name__, ops, rewrite))
        return rewrite

    return register
