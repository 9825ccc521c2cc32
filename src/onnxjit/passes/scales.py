"""Folding a constant factor or term for each channel into the weights before it. BatchNorm folds this way.

Folding moves the roundings, so it is kept to products that round anyway. One with whole weights may be counting.
"""

import numpy as np

from onnxjit import limits
from onnxjit.graph.dims import same_shape
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Node, Value
from onnxjit.passes.patterns import WIDE_FLOATS, safely, with_constant, with_rank
from onnxjit.passes.rule import Rewriter, rule

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_SCALINGS = {"Mul": np.multiply, "Div": np.divide}
# Trained weights show a fraction among this many, which spares reading the rest.
_SAMPLE = 1024


@rule(*_SCALINGS)
def fold_scale_into_convolution(b: Rewriter, node: Node) -> Value | None:
    match = _convolution_before(b, node)
    if match is None:
        return None
    conv, bias, factors = match
    weights, scaling = _own_weights(b, conv), _SCALINGS[node.op]
    if weights is None:
        return None
    if conv.op == "Conv":
        scaled = safely(scaling, weights, factors.reshape(-1, *[1] * (weights.ndim - 1)))
    else:
        # The axes are [group, inputs of the group, outputs of the group, window].
        groups, outputs = conv.attributes["group"], weights.shape[1]
        grouped = weights.reshape(groups, len(weights) // groups, outputs, -1)
        scaled = safely(scaling, grouped, factors.reshape(groups, 1, outputs, 1))
    scaled_bias = safely(scaling, bias, factors)
    if scaled is None or scaled_bias is None:
        return None
    return b.like(conv, conv.input(0), scaled.reshape(weights.shape), scaled_bias if conv.optional(2) else None)


@rule("Add")
def fold_shift_into_convolution(b: Rewriter, node: Node) -> Value | None:
    match = _convolution_before(b, node)
    if match is None:
        return None
    conv, bias, terms = match
    shifted = safely(np.add, bias, terms)
    return None if shifted is None else b.like(conv, conv.input(0), conv.input(1), shifted)


@rule(*_SCALINGS)
def fold_scale_into_matmul(b: Rewriter, node: Node) -> Value | None:
    match = _matmul_before(b, node)
    if match is None:
        return None
    matmul, bias, factors = match
    weights, scaling = _own_weights(b, matmul), _SCALINGS[node.op]
    scaled = None if weights is None else safely(scaling, weights, factors)
    scaled_bias = None if bias is None else safely(scaling, bias, factors)
    if scaled is None or (bias is not None and scaled_bias is None):
        return None
    product = b.MatMul(matmul.input(0), scaled)
    return product if bias is None else b.Add(product, scaled_bias)


@rule("Add")
def fold_shift_into_matmul(b: Rewriter, node: Node) -> Value | None:
    match = _matmul_before(b, node)
    if match is None:
        return None
    matmul, bias, terms = match
    shifted = None if bias is None else safely(np.add, bias, terms)
    return None if shifted is None else b.Add(matmul.output, shifted)


def _convolution_before(b: Rewriter, node: Node) -> tuple[Node, Array, Array] | None:
    """The convolution that only `node` reads, its bias, and the node's constant for each channel."""
    match = _per_channel(b, node, axis=1)
    conv = match and b.sole_producer(match[0], *_CONVOLUTIONS)
    if not match or not conv or _may_be_exact(conv):
        return None
    old_bias = conv.optional(2)
    bias = old_bias.constant if old_bias else np.zeros_like(match[1])
    return None if bias is None else (conv, bias, match[1])


def _matmul_before(b: Rewriter, node: Node) -> tuple[Node, Array | None, Array] | None:
    """The product that only `node` reads, the bias added in between if any, and the node's constant for each column."""
    match = _per_channel(b, node, axis=node.output.rank - 1)
    if match is None:
        return None
    (product, constants), bias = match, None
    add = b.sole_producer(product, "Add")
    if add and (biased := _per_channel(b, add, axis=add.output.rank - 1)):
        product, bias = biased
    matmul = b.sole_producer(product, "MatMul")
    if matmul is None or matmul.input(1).rank < 2 or _may_be_exact(matmul):
        return None
    return matmul, bias, constants


def _may_be_exact(product: Node) -> bool:
    weights = product.input(1).constant
    return weights is None or all(np.array_equal(part, np.rint(part)) for part in (weights.flat[:_SAMPLE], weights))


def _per_channel(b: Rewriter, node: Node, axis: int) -> tuple[Value, Array] | None:
    """The node's variable operand, and its constant as a vector along `axis`, if it varies along no other."""
    match = with_constant(node)
    shape = node.output.shape
    if match is None or node.output.dtype not in WIDE_FLOATS or not 0 <= axis < len(shape):
        return None
    x, constant = match
    if node.op == "Div" and x is not node.input(0):
        return None
    channels = shape[axis]
    if not isinstance(channels, int) or not same_shape(x.shape, shape):
        return None
    if constant.size != with_rank(constant.shape, len(shape))[axis]:
        return None
    return x, np.broadcast_to(constant.reshape(-1), channels)


def _own_weights(b: Rewriter, node: Node) -> Array | None:
    """The node's constant weights, unless scaling them would keep two copies of a large tensor."""
    weights = node.input(1)
    if weights.constant is None or weights.constant.size == 0:
        return None
    is_shared = b.use_counts[weights] > 1
    return None if is_shared and weights.constant.nbytes > limits.MAX_FOLDED_BYTES else weights.constant
