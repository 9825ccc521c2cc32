"""Identities of elementwise arithmetic."""

import math

import numpy as np

from onnxjit import limits
from onnxjit.graph import dtypes, precision
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import Node, Value
from onnxjit.passes.patterns import WIDE_FLOATS, are_powers_of_two, before_expand, is_all, safely, with_constant
from onnxjit.passes.rule import Rewriter, producer, rule

# Adding +0 is not neutral: it turns -0 into +0.
_NEUTRAL_ELEMENTS = {"Add": -0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0}
# How many masks and biases are looked through, from a Softmax back to the scale of its scores.
_MAX_MASKS = 3
_SIGNIFICAND_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


@rule(*_NEUTRAL_ELEMENTS)
def drop_neutral_operand(b: Rewriter, node: Node) -> Value | None:
    """x + -0, x - 0, x * 1 and x / 1."""
    left, right = node.input(0), node.input(1)
    neutral = _NEUTRAL_ELEMENTS[node.op]
    if _is_exactly(right, neutral):
        return b.expanded(left, node.output.shape)
    if node.op in ("Add", "Mul") and _is_exactly(left, neutral):
        return b.expanded(right, node.output.shape)
    return None


def _is_exactly(value: Value, number: float) -> bool:
    """Like `is_all`, but the two zeros of a float differ."""
    if not is_all(value, number):
        return False
    if not dtypes.is_float(value.dtype):
        return True
    return bool((np.signbit(before_expand(value).known()) == np.signbit(number)).all())


@rule("Sub")
def subtract_by_adding(b: Rewriter, node: Node) -> Value | None:
    """x - c is exactly x + -c, which other rules know."""
    constant = node.input(1).constant
    if constant is None or constant.dtype not in WIDE_FLOATS or constant.nbytes > limits.MAX_FOLDED_BYTES:
        return None
    return b.Add(node.input(0), -constant)


@rule("Div")
def divide_by_power_of_two(b: Rewriter, node: Node) -> Value | None:
    """x / c is x * (1 / c) for every x only if c is a power of two."""
    reciprocal = _reciprocal_of_divisor(node)
    if reciprocal is None or not are_powers_of_two(node.input(1).known()):
        return None
    return b.Mul(node.input(0), reciprocal)


@rule("Erf", "Tanh", "Sigmoid", "Softmax")
def multiply_before_inexact_function(b: Rewriter, node: Node) -> Value | None:
    """f(x / c) becomes f(x * (1 / c)), as in GELU and attention. No model can count on the last bit of these."""
    operand = _without_division(b, node.input(0), _MAX_MASKS if node.op == "Softmax" else 0)
    return operand and b.like(node, operand)


def _without_division(b: Rewriter, value: Value, masks: int) -> Value | None:
    """A quotient that has one reader, perhaps behind some Adds and Wheres, as a product."""
    if division := b.sole_producer(value, "Div"):
        reciprocal = _reciprocal_of_divisor(division)
        return None if reciprocal is None else b.Mul(division.input(0), reciprocal)
    masking = b.sole_producer(value, "Add", "Where")
    if masking is None or not masks:
        return None
    for operand in masking.reads():
        if product := _without_division(b, operand, masks - 1):
            return b.like(masking, *(product if other is operand else other for other in masking.reads()))
    return None


def _reciprocal_of_divisor(division: Node) -> Array | None:
    """If the divisor is constant, and its reciprocal has full precision."""
    divisor = division.input(1).constant
    if divisor is None or divisor.dtype not in WIDE_FLOATS or divisor.nbytes > limits.MAX_FOLDED_BYTES:
        return None
    reciprocal = safely(np.divide, np.ones((), divisor.dtype), divisor)
    if reciprocal is None or (np.abs(reciprocal) < np.finfo(divisor.dtype).smallest_normal).any():
        return None
    return reciprocal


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
    """(x * c) * d becomes x * (c * d) where that rounds alike, and likewise for sums of integers."""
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
    elif x.dtype in WIDE_FLOATS and node.op == "Mul":
        merged = _merged_factors(first, second)
    return None if merged is None else b.like(node, x, merged)


def _merged_factors(first: Array, second: Array) -> Array | None:
    if not (are_powers_of_two(first) or are_powers_of_two(second)):
        return None  # the chain rounds twice
    # If both factors grow or both shrink, the chain overflows or underflows only where their product does.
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
    if target == source and precision.is_narrow(source) and precision.rounds(node.op, node.attributes):
        is_stored = first.input(0).producer is None
        return first.input(0) if is_stored else None  # what was computed has not been rounded yet
    # Out of range, an integer wraps where a float does not; the narrowest floats have rules of their own.
    wraps_alike = dtypes.is_integer(target) and dtypes.is_float(source) == dtypes.is_float(middle)
    if target in (source, dtypes.BOOL) or target.name in _SIGNIFICAND_BITS or wraps_alike:
        return b.like(node, first.input(0))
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
