"""Identities of elementwise arithmetic."""

import math

import numpy as np

from onnxjit import limits
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import Node, Value
from onnxjit.passes.patterns import WIDE_FLOATS, is_all, safely, with_constant
from onnxjit.passes.rule import Rewriter, producer, rule

_NEUTRAL_ELEMENTS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_SIGNIFICAND_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


@rule(*_NEUTRAL_ELEMENTS)
def drop_neutral_operand(b: Rewriter, node: Node) -> Value | None:
    """x + 0, x - 0, x * 1 and x / 1."""
    left, right = node.input(0), node.input(1)
    neutral = _NEUTRAL_ELEMENTS[node.op]
    if is_all(right, neutral):
        return b.expanded(left, node.output.shape)
    if node.op in ("Add", "Mul") and is_all(left, neutral):
        return b.expanded(right, node.output.shape)
    return None


@rule("Sub")
def subtract_by_adding(b: Rewriter, node: Node) -> Value | None:
    """x - c is exactly x + -c, which other rules know."""
    constant = node.input(1).constant
    if constant is None or constant.dtype not in WIDE_FLOATS or constant.nbytes > limits.MAX_FOLDED_BYTES:
        return None
    return b.Add(node.input(0), -constant)


@rule("Div")
def divide_by_multiplying(b: Rewriter, node: Node) -> Value | None:
    """x / c becomes x * (1 / c)."""
    divisor = node.input(1).constant
    if divisor is None or divisor.dtype not in WIDE_FLOATS or divisor.nbytes > limits.MAX_FOLDED_BYTES:
        return None
    reciprocal = safely(np.divide, np.ones((), divisor.dtype), divisor)
    if reciprocal is None or (np.abs(reciprocal) < np.finfo(divisor.dtype).smallest_normal).any():
        return None
    if node.output in b.exact and not _are_powers_of_two(divisor):
        return None
    return b.Mul(node.input(0), reciprocal)


def _are_powers_of_two(numbers: Array) -> bool:
    return bool((np.abs(np.frexp(numbers)[0]) == 0.5).all())


@rule("Pow")
def expand_power(b: Rewriter, node: Node) -> Value | None:
    """Powers of 1, 2, 3, -1 and 0.5 need no logarithm."""
    x, exponent = node.input(0), node.input(1)
    if not dtypes.is_float(x.dtype):
        return None
    if is_all(exponent, 1):
        power = x
    elif is_all(exponent, 2):
        power = b.Mul(x, x)
    elif is_all(exponent, 3) and x.dtype in WIDE_FLOATS:
        power = b.Mul(b.Mul(x, x), x)
    elif is_all(exponent, -1):
        power = b.Reciprocal(x)
    elif is_all(exponent, 0.5):
        # Unlike the square root, the power takes -inf to inf and -0 to 0.
        power = b.Abs(b.Where(b.Equal(x, -math.inf), x, b.Sqrt(x)))
    else:
        return None
    return b.expanded(power, node.output.shape)


@rule("Add", "Mul")
def merge_constant_chain(b: Rewriter, node: Node) -> Value | None:
    """(x + c) + d becomes x + (c + d), and likewise for products."""
    outer = with_constant(node)
    inner_node = outer and b.sole_producer(outer[0], node.op)
    inner = inner_node and with_constant(inner_node)
    if not outer or not inner:
        return None
    (x, first), (_, second) = inner, outer
    if np.broadcast(first, second).size > max(first.size, second.size):
        return None
    merged = None
    if x.dtype in (dtypes.INT32, dtypes.INT64):
        merged = np.asarray(np.add(first, second) if node.op == "Add" else np.multiply(first, second))
    elif x.dtype in WIDE_FLOATS and node.output not in b.exact:
        merged = _merged_terms(first, second) if node.op == "Add" else _merged_factors(first, second)
    return None if merged is None else b.like(node, x, merged)


def _merged_terms(first: Array, second: Array) -> Array | None:
    """Opposite signs may round on purpose, and a term that the sum would lose may be what keeps a result from zero."""
    total = safely(np.add, first, second)
    if total is None or (np.sign(first) * np.sign(second) < 0).any():
        return None
    return total if ((total - first == second) & (total - second == first)).all() else None


def _merged_factors(first: Array, second: Array) -> Array | None:
    """If both factors grow or both shrink, the chain overflows or underflows only where their product does."""
    pulls_both_ways = np.sign(np.abs(first) - 1) * np.sign(np.abs(second) - 1) < 0
    return None if pulls_both_ways.any() else safely(np.multiply, first, second)


@rule("Cast")
def merge_casts(b: Rewriter, node: Node) -> Value | None:
    """A Cast that loses nothing need not come before another."""
    first = producer(node.input(0), "Cast")
    if first is None:
        return None
    source, middle, target = first.input(0).dtype, first.output.dtype, node.output.dtype
    if not _holds_all(middle, source):
        return None
    # Out of range, an integer wraps where a float does not; the narrowest floats have rules of their own.
    wraps_alike = dtypes.is_integer(target) and dtypes.is_float(source) == dtypes.is_float(middle)
    if target in (source, dtypes.BOOL) or target.name in _SIGNIFICAND_BITS or wraps_alike:
        return b.cast(first.input(0), target)
    return None


def _holds_all(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if narrow.name in _SIGNIFICAND_BITS:
        return wide.name in _SIGNIFICAND_BITS and wide.itemsize > narrow.itemsize
    if not dtypes.is_integer(narrow) and narrow != dtypes.BOOL:
        return False
    low, high = dtypes.integer_range(narrow)
    if dtypes.is_integer(wide):
        least, greatest = dtypes.integer_range(wide)
        return least <= low and high <= greatest
    return wide.name in _SIGNIFICAND_BITS and max(-low, high) <= 1 << _SIGNIFICAND_BITS[wide.name]


@rule("Not")
def cancel_negations(b: Rewriter, node: Node) -> Value | None:
    first = producer(node.input(0), "Not")
    return first.input(0) if first else None


@rule("Where")
def choose_constant_branch(b: Rewriter, node: Node) -> Value | None:
    for condition, branch in ((True, node.input(1)), (False, node.input(2))):
        if is_all(node.input(0), condition):
            return b.expanded(branch, node.output.shape)
    return None
