"""Expands next to elementwise operators, which broadcast by themselves."""

import numpy as np

from onnxjit.graph.ir import Node, Value
from onnxjit.passes.patterns import before_expand, broadcast_to
from onnxjit.passes.rule import ELEMENTWISE, Rewriter, rule


@rule(*ELEMENTWISE)
def compute_before_expand(b: Rewriter, node: Node) -> Value | None:
    """f(Expand(c)) becomes Expand(f(c)) for constants, so that f folds."""
    operands = list(node.reads())
    sources = [before_expand(operand) for operand in operands]
    if sources == operands or not all(source.is_constant for source in sources):
        return None
    arrays = [source.known() for source in sources]
    if np.broadcast(*arrays).size > max(array.size for array in arrays):
        return None
    result = b.like(node, *sources)
    return b.expanded(result, node.output.shape) if result.is_constant else None


@rule(*ELEMENTWISE)
def drop_implied_expand(b: Rewriter, node: Node) -> Value | None:
    """An operand need not be expanded to sizes that the others bring."""
    operands = list(node.reads())
    for index, operand in enumerate(operands):
        others = [*operands[:index], before_expand(operand), *operands[index + 1 :]]
        if others != operands and broadcast_to([other.shape for other in others], node.output.shape):
            return b.like(node, *others)
    return None
