"""Finding the values for which a change in the last bit could become a large one."""

from collections.abc import Sequence

from onnxjit.graph import dtypes
from onnxjit.graph.ir import Node, Value
from onnxjit.graph.operator import OPERATORS

_STEPS = {"Floor", "Ceil", "Round", "Sign", "Mod", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
# A model can count on exact results from these, unlike those of `Exp` or `MatMul`.
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Where", "Cast", "ReduceMax", "ReduceMin"}


def exact_values(nodes: Sequence[Node]) -> set[Value]:
    """The values that reach a step function through plain arithmetic and copies alone."""
    exact: set[Value] = set()
    for node in reversed(nodes):
        if _is_step(node) or (node.output in exact and _keeps_exactness(node)):
            exact.update(node.reads())
    return exact


def _is_step(node: Node) -> bool:
    return (
        node.op in _STEPS or node.output.type is None or (node.op == "Cast" and not dtypes.is_float(node.output.dtype))
    )


def _keeps_exactness(node: Node) -> bool:
    return node.op in _ARITHMETIC or (node.op in OPERATORS and OPERATORS[node.op].moves is not None)
