"""Quantising and dequantising, as elementwise terms."""

import numpy as np

from onnxjit.compiler.loops.lower.elementwise import as_number, decoded, from_number
from onnxjit.compiler.loops.lowering import Lowering, lowers
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.compiler.loops.terms import Apply, Constant, Convert
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import FLOAT32, FLOAT64, INT32, DType
from onnxjit.graph.ir import Node
from onnxjit.ops.quantisation import division_dtype, parameter_axis

# Between this and its inverse, nothing that decides a step overflows or underflows in `_split_reciprocal`'s product.
_LEAST_INVERTIBLE = 2.0**-60
# That product is within this of the quotient, relatively, before its last rounding.
_SPLIT_ERROR = 2.0**-45


def _parameter(lowering: Lowering, node: Node, position: int, dtype: DType) -> Tensor | None:
    """A scale or a zero point, spread over the node's input."""
    shape, value = node.output.shape, node.optional(position)
    if value is None:
        return Tensor.filled(0, dtype, shape)
    known = value.constant
    parameter = decoded(lowering, lowering.read(value) if known is None else lowering.table(known.astype(dtype)))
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
    x = decoded(lowering, lowering.read(node.input(0)))
    scale, zero = _parameter(lowering, node, 1, working), _parameter(lowering, node, 2, working)
    if not (x and scale and zero):
        return None
    return (_centred(x, zero) * scale).rounded_to(node.output.dtype)


def _centred(x: Tensor, zero: Tensor) -> Tensor:
    """x minus its zero point. If x has only just been quantised, that need not pass through integers."""
    match x.term:
        case Convert(Apply("add", [Apply("round_to_int32") as rounded, added])) if zero.number is not None:
            bounds = tuple(Constant(limit - zero.number, FLOAT32) for limit in dtypes.integer_range(x.dtype))
            if zero.dtype == FLOAT32 and added is Constant(zero.number, INT32) and rounded.arguments[1:] == bounds:
                return x.with_term(Apply("round_between", rounded.arguments, FLOAT32), FLOAT32)
    return x.to(zero.dtype) if zero.term is Constant(0, zero.dtype) else x.to(zero.dtype) - zero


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
    is_constant = division == FLOAT32 and scale.number is not None
    if lowering.has_fma and is_constant and (parts := _split_reciprocal(scale.number, dtype)):
        quotient = dividend.apply("mul_by_sum", *parts)
    else:
        quotient = (dividend / divisor).rounded_to(division).widened()
    # Clamping before the zero point is added keeps the rounding exact.
    bounds = [
        Tensor.filled(limit - zero.number, FLOAT32, x.shape)
        if zero.number is not None
        else (Tensor.filled(limit, INT32, x.shape) - zero).to(FLOAT32)
        for limit in dtypes.integer_range(dtype)
    ]
    return from_number(quotient.apply("round_to_int32", *bounds, dtype=INT32) + zero, dtype)


def _split_reciprocal(scale: float, dtype: DType) -> tuple[float, float] | None:
    """Two float32s for which `fma(x, high, x * low)` quantises every x just as `x / scale` does, if there are such.

    A division would be the slowest step of an integer product's epilogue, and one reciprocal misses ties.
    """
    if not _LEAST_INVERTIBLE < scale < 1 / _LEAST_INVERTIBLE:
        return None
    # With both parts positive, an infinity stays one.
    high = np.float32(1 / scale)
    if float(high) >= 1 / scale:
        high = np.nextafter(high, np.float32(0))
    low = np.float32(1 / scale - float(high))

    # Only the floats next to a tie could land on its other side, and only if their quotients are hard to round.
    least, greatest = dtypes.integer_range(dtype)
    ties = ((np.arange(greatest - least) + 0.5) * scale).astype(FLOAT32)
    neighbours = (ties.view(INT32)[:, None] + np.arange(-2, 3, dtype=INT32)).view(FLOAT32)
    quotients = neighbours.astype(FLOAT64) / scale
    below, above = (np.rint((quotients * (1 + error)).astype(FLOAT32)) for error in (-_SPLIT_ERROR, _SPLIT_ERROR))
    return (float(high), float(low)) if np.array_equal(below, above) else None
