"""Arithmetic, logic and casts."""

import functools
import math
from dataclasses import replace

import numpy as np

from onnxjit.compiler.loops import terms
from onnxjit.compiler.loops.lowering import Lowering, lowers
from onnxjit.compiler.loops.scalars import SCALARS
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT8, INT64, UINT8, DType
from onnxjit.graph.ir import Node

_SCALAR_OF = {op: name for name, scalar in SCALARS.items() for op in scalar.operators}


def is_computable(*tensors: Tensor) -> bool:
    """Whether registers hold these as numbers, not merely as bits."""
    return all(dtypes.widened(t.dtype) == t.term.dtype for t in tensors)


def _finished(result: Tensor, node: Node) -> Tensor:
    """On a GPU, each operator on narrow floats rounds its result. The CPU has widened them by now."""
    return result.rounded_to(node.output.dtype)


def _numbers(lowering: Lowering, node: Node) -> list[Tensor] | None:
    operands = lowering.operands(node)
    return [operand.widened() for operand in operands] if is_computable(*operands) else None


@lowers(*_SCALAR_OF)
def scalar_function(lowering: Lowering, node: Node) -> Tensor | None:
    name, operands = _SCALAR_OF[node.op], _numbers(lowering, node)
    if not operands or not (SCALARS[name].takes_integers or dtypes.is_float(node.output.dtype)):
        return None
    first, *rest = operands
    return _finished(first.apply(name, *rest, dtype=dtypes.widened(node.output.dtype)), node)


@lowers("Reciprocal")
def reciprocal(lowering: Lowering, node: Node) -> Tensor | None:
    if not (operands := _numbers(lowering, node)):
        return None
    return _finished(Tensor.filled(1, operands[0].dtype, operands[0].shape) / operands[0], node)


@lowers("Min", "Max")
def extreme(lowering: Lowering, node: Node) -> Tensor | None:
    if not (operands := _numbers(lowering, node)):
        return None
    x, bound = sorted(operands, key=lambda operand: operand.number is not None)
    is_number = bound.number is not None and not math.isnan(bound.number)
    op = {"Min": "at_most", "Max": "at_least"}[node.op] if is_number else node.op.lower()
    return x.apply(op, bound, dtype=node.output.dtype)


@lowers("Div", "Mod")
def divide(lowering: Lowering, node: Node) -> Tensor | None:
    if not (operands := _numbers(lowering, node)):
        return None
    x, y = operands
    if dtypes.is_integer(y.dtype) and not y.number:
        y = y.checked(y.equals(0), lowering.failure(node, "integer division by zero"))
    if node.op == "Div":
        return _finished(x / y, node)
    remainder = x.apply("remainder", y)
    if node.attributes["fmod"] or y.dtype.kind == "u":
        return _finished(remainder, node)
    if dtypes.is_float(y.dtype):
        return None
    has_other_sign = (remainder.apply("xor", y) < 0) & remainder.equals(0).apply("not")
    return has_other_sign.select(remainder + y, remainder)


@lowers("BitShift")
def shift(lowering: Lowering, node: Node) -> Tensor | None:
    if not (operands := _numbers(lowering, node)):
        return None
    x, amount = operands
    return x.apply(f"shift_{node.attributes['direction'].lower()}", amount, 8 * x.dtype.itemsize)


@lowers("IsInf")
def is_inf(lowering: Lowering, node: Node) -> Tensor | None:
    if not (operands := _numbers(lowering, node)):
        return None
    wanted = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if node.attributes[name]]
    tests = (operands[0].equals(sign * math.inf) for sign in wanted)
    return functools.reduce(Tensor.__or__, tests, Tensor.filled(False, BOOL, node.output.shape))


@lowers("Where")
def where(lowering: Lowering, node: Node) -> Tensor:
    condition, chosen, other = lowering.operands(node)
    return condition.select(chosen, other)


def as_number(x: Tensor) -> Tensor | None:
    """In a type that registers compute with. Integers of under a byte are extended to one."""
    if is_computable(x):
        return x.widened()
    element = dtypes.element(x.dtype)
    if not dtypes.is_integer(x.dtype):
        return None
    byte, spare = x.widened().to(INT8 if element.kind == "int" else UINT8), 8 - element.bits
    return byte.apply("shift_left", spare, 8).apply("shift_right", spare, 8)


def decoded(lowering: Lowering, x: Tensor) -> Tensor | None:
    """The same, and floats of a byte or less are looked up in a table."""
    if not dtypes.is_float(x.dtype) or x.dtype.itemsize > 1:
        return as_number(x)
    bits = np.arange(256, dtype=np.uint8) & (1 << dtypes.element(x.dtype).bits) - 1
    numbers = lowering.table(bits.view(x.dtype).astype(FLOAT32)).gathered(0, x.widened().to(INT64))
    return replace(numbers, stride_hints=x.stride_hints)


def from_number(x: Tensor, dtype: DType) -> Tensor | None:
    element = dtypes.element(dtype)
    if dtypes.is_integer(dtype) and element.bits < 8:
        if dtypes.is_float(x.dtype):
            return None  # ml_dtypes decides what a float that is out of range becomes
        bits = x.to(UINT8).apply("and", (1 << element.bits) - 1)
        return bits.with_term(bits.term, dtype)
    register = terms.register_dtype(dtype)
    # Going through float32 would round twice.
    rounds_twice = register != dtype and x.dtype != FLOAT32 and x.dtype.itemsize >= 4 and dtype != dtypes.FLOAT16
    if register != dtypes.widened(dtype) or rounds_twice or (register != dtype and x.dtype == FLOAT64):
        return None
    return x.to(register).rounded_to(dtype)


@lowers("Cast")
def cast(lowering: Lowering, node: Node) -> Tensor | None:
    x = decoded(lowering, lowering.read(node.input(0)))
    return x and from_number(x, node.output.dtype)
