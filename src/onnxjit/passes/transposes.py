"""The transpose optimiser: Transposes sink through the graph until they meet, and then merge or cancel."""

from collections import Counter
from collections.abc import Sequence

from onnxjit.graph.dims import same
from onnxjit.graph.ir import Node, Value
from onnxjit.passes.permuting import (
    PERMUTABLE,
    data_operands,
    inverse,
    is_free_to_transpose,
    is_permutable,
    keeps_order,
    perm_of,
    permuted,
    result_perm,
    transposed,
)
from onnxjit.passes.rule import Rewriter, producer, rule

# Enough for a normalisation and an activation that are spelt out. The bound keeps the search's cost constant.
_MAX_ENCLOSED_NODES = 32


@rule("Transpose")
def merge_transposes(b: Rewriter, node: Node) -> Value | None:
    first = producer(node.input(0), "Transpose")
    if first is None:
        return None
    first_perm = perm_of(first)
    return transposed(b, first.input(0), [first_perm[axis] for axis in perm_of(node)])


@rule("Transpose")
def transpose_by_reshaping(b: Rewriter, node: Node) -> Value | None:
    """Moving axes of size 1 moves no element."""
    x = node.input(0)
    return b.reshaped(x, node.output.shape) if keeps_order(x.shape, perm_of(node)) else None


# Transposes rise through DequantizeLinear instead, onto the narrower integers.
@rule(*(op for op in PERMUTABLE if op != "DequantizeLinear"))
def push_transpose_down(b: Rewriter, node: Node) -> Value | None:
    """f(Transpose(x)) becomes Transpose(f(x)), where that makes no more Transposes than there were."""
    operands = data_operands(node)
    rank = max(operand.rank for operand in operands)
    transposes = [found for value in operands if (found := producer(value, "Transpose")) and value.rank == rank]
    if not transposes or not is_permutable(node):
        return None
    perm = perm_of(transposes[0])
    if not all(_is_free_to_undo(operand, perm) for operand in operands):
        return None
    readings = Counter(operands)
    if all(b.use_counts[found.output] > readings[found.output] for found in transposes):
        return None
    result = permuted(b, node, [_undone(b, operand, perm) for operand in operands], perm)
    return transposed(b, result, result_perm(node, perm))


@rule("Transpose")
def cancel_enclosing_transposes(b: Rewriter, node: Node) -> Value | None:
    """Transpose(f(Transpose(x))) becomes f(x), also where f branches and joins again, as x * Sigmoid(x) does."""
    if node in b.recent:
        return None  # it may still be sinking, and searching at each step would be slow
    perm = inverse(perm_of(node))
    enclosed = _enclosed_nodes(b, node.input(0), perm)
    if not enclosed:
        return None
    rebuilt: dict[Value, Value] = {}
    for inner in enclosed:
        b.label = inner.label
        operands = [rebuilt.get(operand) or _undone(b, operand, perm) for operand in data_operands(inner)]
        rebuilt[inner.output] = permuted(b, inner, operands, perm)
    return rebuilt[node.input(0)]


def _enclosed_nodes(b: Rewriter, result: Value, perm: Sequence[int]) -> list[Node] | None:
    """The nodes, in order, between Transposes by `perm` and `result`, if nothing else reads from them."""
    enclosed: list[Node] = []
    readings, ready = Counter([result]), [result]
    # A node joins once all its readers have, so that the reverse is an order to build them in.
    while ready and len(enclosed) < _MAX_ENCLOSED_NODES:
        value = ready.pop()
        node = producer(value, *PERMUTABLE)
        if node is None or not is_permutable(node) or readings[value] != b.use_counts[value]:
            continue
        if max(operand.rank for operand in data_operands(node)) != len(perm) or value.rank != len(perm):
            continue
        enclosed.append(node)
        del readings[value]
        readings.update(data_operands(node))
        ready += data_operands(node)
    cancels = any(producer(value, "Transpose") for value in readings)
    return enclosed[::-1] if cancels and all(_is_free_to_undo(value, perm) for value in readings) else None


def _is_free_to_undo(value: Value, perm: Sequence[int]) -> bool:
    return _source(value, perm) is not None or is_free_to_transpose(value, inverse(perm))


def _undone(b: Rewriter, value: Value, perm: Sequence[int]) -> Value:
    """What gives `value` when it is transposed by `perm`."""
    if same(value.size, 1):
        return value
    return _source(value, perm) or transposed(b, value, inverse(perm))


def _source(value: Value, perm: Sequence[int]) -> Value | None:
    transpose = producer(value, "Transpose")
    return transpose.input(0) if transpose and perm_of(transpose) == list(perm) else None
