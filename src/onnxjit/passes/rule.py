"""How a rewrite is defined: a named function that looks at one node and may decline.

A rewrite keeps NaN and infinity behaviour, and adds no guard on a size.
The one in `phases` alone changes a result on purpose. It may move a result within rounding only
where that result is inexact anyway, since any value may end up in a Floor or a comparison.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnxjit.ops.catalogue  # noqa: F401  (defines the operators)
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Dim, same_shape
from onnxjit.graph.ir import Node, TensorType, Value
from onnxjit.graph.operator import OPERATORS, REJECTIONS, Operator

ELEMENTWISE = tuple(name for name, operator in OPERATORS.items() if operator.elementwise and operator.pure)


class Rewriter(Builder):
    """A builder that also knows how each value is read."""

    def __init__(self, *, fold: bool = True) -> None:
        super().__init__(fold=fold)
        self.use_counts: Counter[Value] = Counter()  # being a graph output counts as a use

    def sole_producer(self, value: Value | None, *ops: str) -> Node | None:
        """The node that makes `value`, if it is one of `ops` and nothing else reads the value."""
        node = producer(value, *ops)
        return node if value and self.use_counts[value] == 1 else None

    def like(self, node: Node, *operands: Any, **changed_attributes: Any) -> Value:
        """The same operator on other operands."""
        return self.call(node.op, *operands, **(node.attributes | changed_attributes))

    def reshaped(self, value: Value, shape: Sequence[Dim]) -> Value:
        """`shape` must be known to fit. Checking it again could restate an earlier guard as a new one."""
        if same_shape(value.shape, shape):
            return value
        if value.is_constant:
            return self.Reshape(value, list(shape), allowzero=1)
        result = Value(type=TensorType(value.dtype, tuple(shape)))
        self.nodes.append(Node("Reshape", [value, self.dims(shape)], [result], {"allowzero": 1}, self.label))
        return result

    def expanded(self, value: Value, shape: Sequence[Dim]) -> Value:
        return value if same_shape(value.shape, shape) else self.Expand(value, list(shape))

    def _propagate(self, operator: Operator, node: Node) -> list[Value] | None:
        try:
            return super()._propagate(operator, node)
        except REJECTIONS:
            return None  # the node stays, so the run reports the fault and names it


def producer(value: Value | None, *ops: str) -> Node | None:
    """The typed node that makes `value`, if it is one of `ops`."""
    node = value.producer if value and value.type else None
    return node if node and node.op in ops else None


Rewrite = Callable[[Rewriter, Node], Value | tuple[Value, ...] | None]


@dataclass(frozen=True)
class Rule:
    name: str
    ops: tuple[str, ...]
    rewrite: Rewrite


RULES: list[Rule] = []


def rule(*ops: str) -> Callable[[Rewrite], Rewrite]:
    """Register a rewrite for nodes of these operators. It returns what replaces the node's outputs, or None.

    The function's name is what switches it off. A module's rules are tried in the order of their definition.
    """

    def register(rewrite: Rewrite) -> Rewrite:
        RULES.append(Rule(rewrite.__name__, ops, rewrite))
        return rewrite

    return register
