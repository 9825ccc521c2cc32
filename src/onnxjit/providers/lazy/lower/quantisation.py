"""Quantising and dequantising, as elementwise terms."""

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import FLOAT32, INT32, DType
from onnxjit.graph.ir import Node
from onnxjit.ops.quantisation import division_dtype, parameter_axis
from onnxjit.providers.lazy import terms
from onnxjit.providers.lazy.lower.elementwise import as_number, from_number
from onnxjit.providers.lazy.lowering import Lowering, lowers
from onnxjit.providers.lazy.tensor import Sums, Tensor

# A scale between this and its inverse has an inverse that is neither infinite nor subnormal.
_LEAST_INVERTIBLE = 1e-30


def _parameter(lowering: Lowering, node: Node, position: int, dtype: DType) -> Tensor | None:
    """A scale or a zero point, spread over the node's input."""
    shape, value = node.output.shape, node.optional(position)
    if value is None:
        return Tensor.filled(0, dtype, shape)
    known = value.constant
    parameter = as_number(lowering.read(value) if known is None else lowering.table(known.astype(dtype)))
    if parameter is None:
        return None
    parameter = parameter.to(dtype)
    block = node.attributes["block_size"]
    axis = parameter_axis(value.shape, shape, node.attributes["axis"], block)
    if axis is None:
        return parameter.split([]).broadcast(shape)
    if not block:
        return lowering.broadcast(parameter.split([shape[axis], *[1] * (len(shape) - axis - 1)]), shape)
    return lowering.stored(parameter).gathered(axis, Tensor.counting([shape[axis]], 0) / block)


@lowers("DequantizeLinear")
def dequantise(lowering: Lowering, node: Node) -> Tensor | None:
    working = dtypes.widened(node.output.dtype)
    x = as_number(lowering.read(node.input(0)))
    scale, zero = _parameter(lowering, node, 1, working), _parameter(lowering, node, 2, working)
    if not (x and scale and zero):
        return None
    return (_centred(x, zero) * scale).rounded_to(node.output.dtype)


def _centred(x: Tensor, zero: Tensor) -> Tensor:
    """x minus its zero point. If x has only just been quantised, that need not pass through integers."""
    shifted = x.term.args[0] if x.term.op == "convert" else x.term
    if shifted.op == "add" and zero.term.op == "constant" and zero.dtype == FLOAT32:
        rounded, added = shifted.args
        low, high = dtypes.integer_range(x.dtype)
        bounds = tuple(terms.constant(limit - zero.term.data, FLOAT32) for limit in (low, high))
        if (
            rounded.op == "round_to_int32"
            and added is terms.constant(zero.term.data, INT32)
            and rounded.args[1:] == bounds
        ):
            return x.with_term(terms.make("round_between", FLOAT32, rounded.args), FLOAT32)
    return x.to(zero.dtype) if zero.term is terms.constant(0, zero.dtype) else x.to(zero.dtype) - zero


@lowers("QuantizeLinear")
def quantise(lowering: Lowering, node: Node) -> Tensor | None:
    dtype, division = node.output.dtype, division_dtype(node.input(1).dtype, node.attributes["precision"])
    if not dtypes.is_integer(dtype) or dtypes.widened(division) != FLOAT32:
        return None
    x = as_number(lowering.read(node.input(0)))
    scale, zero = _parameter(lowering, node, 1, FLOAT32), _parameter(lowering, node, 2, INT32)
    if not (x and scale and zero):
        return None
    dividend, divisor = (operand.to(FLOAT32).rounded_to(division).widened() for operand in (x, scale))
    # A division would be most of the epilogue of an integer product, whose rescaling has rounded already.
    if division == FLOAT32 and _follows_integer_product(x) and _may_be_inverted(scale):
        quotient = dividend * (1 / scale.term.data)
    else:
        quotient = (dividend / divisor).rounded_to(division).widened()
    # Clamping before the zero point is added keeps the rounding exact.
    bounds = [
        Tensor.filled(limit - zero.term.data, FLOAT32, x.shape)
        if zero.term.op == "constant"
        else (Tensor.filled(limit, INT32, x.shape) - zero).to(FLOAT32)
        for limit in dtypes.integer_range(dtype)
    ]
    return from_number(quotient.apply("round_to_int32", *bounds, dtype=INT32) + zero, dtype)


def _may_be_inverted(scale: Tensor) -> bool:
    """Calibrated scales may. Round numbers give exact ties, which only a division rounds to even."""
    if scale.term.op != "constant" or not _LEAST_INVERTIBLE < scale.term.data < 1 / _LEAST_INVERTIBLE:
        return False
    number = np.float32(scale.term.data)
    is_short_in_binary = number.view(np.uint32) % 2**12 == 0
    return not is_short_in_binary and np.float32(f"{number:.3e}") != number


def _follows_integer_product(x: Tensor) -> bool:
    return any(isinstance(load.data, Sums) and load.dtype == INT32 for load in x.term.find("load"))
