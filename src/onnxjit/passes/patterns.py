"""Questions that several families of rules ask. None of them adds a guard."""

from collections.abc import Sequence

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, same
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Node, Value
from onnxjit.mapped import forget_pages
from onnxjit.passes.rule import producer

# Rules that reorder arithmetic keep to these: in narrower floats, one rounding more or less is visible.
WIDE_FLOATS = (dtypes.FLOAT32, dtypes.FLOAT64)


def before_expand(value: Value) -> Value:
    """What `value` is an Expand of, or else the value itself."""
    expand = producer(value, "Expand")
    return expand.input(0) if expand else value


def is_all(value: Value, number: float) -> bool:
    """Whether every element is known to equal this number."""
    contents = before_expand(value).constant
    if contents is None or contents.size == 0:
        return False
    # `item` compares in Python, where -1 and 0.5 are not first cast to the element type.
    return contents.item(0) == number and bool((contents == contents.flat[0]).all())


def with_constant(node: Node) -> tuple[Value, Array] | None:
    """The operands of a commutative node of which exactly one is constant, that one last."""
    left, right = node.input(0), node.input(1)
    if left.is_constant:
        left, right = right, left
    return (left, right.known()) if right.is_constant and not left.is_constant else None


def with_rank(shape: Sequence[Dim], rank: int) -> tuple[Dim, ...]:
    """The shape as broadcasting sees it."""
    return (1,) * (rank - len(shape)) + tuple(shape)


def broadcast_to(shapes: Sequence[Sequence[Dim]], target: Sequence[Dim]) -> bool:
    """Whether these shapes always broadcast to exactly `target`."""
    if max(map(len, shapes)) != len(target):
        return False
    columns = zip(*(with_rank(shape, len(target)) for shape in shapes), strict=True)
    return all(
        any(same(dim, size) for dim in column) and all(same(dim, size) or same(dim, 1) for dim in column)
        for column, size in zip(columns, target, strict=True)
    )


def are_powers_of_two(numbers: Array) -> bool:
    """Multiplying by these does not round."""
    return bool((np.abs(np.frexp(numbers)[0]) == 0.5).all())


def safely(operation: np.ufunc, left: Array, right: Array) -> Array | None:
    """`operation(left, right)`, unless a float is not finite, overflows or underflows."""
    try:
        with np.errstate(all="raise"):
            result = np.asarray(operation(left, right))
    except FloatingPointError:
        return None
    forget_pages(left)
    return result if np.isfinite(result).all() else None
