"""Finding the values whose range is too wide for a narrow type, by what they are made from and what they lead to."""

import math
from collections.abc import Callable, Collection

from onnx import NodeProto, TensorProto

from onnxjit.tools.editing import Scope
from onnxjit.tools.protos import input_of, operator_of

_MAX_HOPS = 6
_MILDEST_MASK = -1e4  # the first BERT's
_MOVES = ("Cast", "Expand", "Flatten", "Reshape", "Slice", "Unsqueeze")


def squares(scope: Scope) -> set[str]:
    """Those of a normalisation that is spelt out, and their means, up to the root."""

    def is_square(node: NodeProto) -> bool:
        op, other = operator_of(node), input_of(node, 1)
        return (op == "Mul" and other == input_of(node, 0)) or (op == "Pow" and _scalar(scope, other) == 2)

    return _leading_to(scope, "Sqrt", ("Add", "ReduceMean", "ReduceSum"), is_square)


def masked_scores(scope: Scope) -> set[str]:
    """An attention mask and the scores that it is added to, up to the Softmax."""

    def is_mask(node: NodeProto) -> bool:
        numbers = (_scalar(scope, name) for name in node.input)
        return operator_of(node) in ("Mul", "Where") and any(number <= _MILDEST_MASK for number in numbers)

    return _leading_to(scope, "Softmax", ("Add", "Where", *_MOVES), is_mask)


def shifted_boxes(scope: Scope) -> set[str]:
    """Detectors move each class's boxes far from the others', so that one NonMaxSuppression serves for all."""
    casts = {node.output[0] for node in scope.graph.node if operator_of(node) == "Cast"}

    def is_shift(node: NodeProto) -> bool:
        return operator_of(node) == "Mul" and not casts.isdisjoint(node.input)

    return _leading_to(scope, "NonMaxSuppression", ("Add", *_MOVES), is_shift)


def _leading_to(scope: Scope, end: str, carriers: Collection[str], is_start: Callable[[NodeProto], bool]) -> set[str]:
    producers = {name: node for node in scope.graph.node for name in node.output if name}

    def path(name: str, hops: int) -> set[str]:
        node = producers.get(name)
        if node is not None and is_start(node):
            return {name}
        if node is None or not hops or operator_of(node) not in carriers:
            return set()
        before = {found for operand in node.input for found in path(operand, hops - 1)}
        return before | {name} if before else before

    ends = (node for node in scope.graph.node if operator_of(node) == end)
    return {name for node in ends for name in path(input_of(node, 0), _MAX_HOPS)}


def _scalar(scope: Scope, name: str) -> float:
    """NaN unless it is a weight of one number."""
    weight = scope.weight(name)
    if weight is None or math.prod(weight.shape) != 1 or weight.element_type == TensorProto.STRING:
        return math.nan
    return float(weight.read().item())
