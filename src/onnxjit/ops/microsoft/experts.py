"""Mixtures of experts. A router picks a few experts for each token, and grouped products read only their weights."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import ceil_div, fix, product
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import TensorType, Value
from onnxjit.graph.operator import composite, operator, require
from onnxjit.ops.common import Tensor, float_dtype, require_choice, require_rank, require_shape, widened
from onnxjit.ops.layers import narrow, positions, reshape, widen
from onnxjit.ops.microsoft.nbits import check_block_size, unpack_fields
from onnxjit.ops.microsoft.operands import takes_attributes_of

# From [rows, depth] and each row's experts, [rows, count], to [rows, count, columns].
Projection: TypeAlias = Callable[[Value, Value], Value]

_ACTIVATIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "relu": lambda b, x: b.Relu(x),
    "relu2": lambda b, x: b.Mul(b.Relu(x), b.Relu(x)),
    "gelu": lambda b, x: b.Gelu(x, approximate="tanh"),
    "geglu": lambda b, x: b.Gelu(x, approximate="tanh"),
    "silu": lambda b, x: b.Swish(x),
    "identity": lambda b, x: x,
}
# The sparse mixer weighs an expert only against those whose scores are within this fraction of its own.
_SPARSE_MIXER_MARGIN = 0.02


def unpack_expert(
    weights: Array, scales: Array, zero_points: Array | None, expert: int, bits: int
) -> tuple[Array, Array, Array]:
    """One expert's codes, as uint8 [columns, blocks, block], with their scales and zero points, [columns, blocks]."""
    columns = weights.shape[1]
    own_scales = scales[expert].reshape(columns, -1)
    if zero_points is None:
        zeros = np.full(own_scales.shape, 1 << bits - 1, np.uint8)
    else:
        zeros = unpack_fields(zero_points[expert], bits)[..., : scales.shape[-1]].reshape(own_scales.shape)
    return unpack_fields(weights[expert], bits).reshape(*own_scales.shape, -1), own_scales, zeros


@operator("onnxjit.GroupedMatMulNBits", foldable=False)
def grouped_matmul_nbits(
    x: Array,
    weights: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: int,
    accuracy_level: int = 0,
) -> Array:
    """GroupedMatMul with transposed weights, which have a scale for each column or for each block of one."""
    dtype = _grouped_matmul_nbits_type(x, weights, indices, scales, zero_points, bits=bits).dtype
    y = np.empty((*indices.shape, weights.shape[1]), dtype)
    for expert in np.unique(indices):
        codes, own_scales, zeros = unpack_expert(weights, scales, zero_points, expert, bits)
        matrix = (codes.astype(np.float32) - zeros[..., None]) * widened(own_scales)[..., None]
        rows, slots = np.nonzero(indices == expert)
        y[rows, slots] = widened(x[rows]) @ matrix.reshape(len(matrix), -1).T
    return y


@grouped_matmul_nbits.infer
def _grouped_matmul_nbits_type(
    x: Tensor, weights: Tensor, indices: Tensor, scales: Tensor, zero_points: Tensor | None = None, **attributes: int
) -> TensorType:
    bits, (experts, columns, size) = attributes["bits"], weights.shape
    require(weights.dtype == dtypes.UINT8, "quantised weights must be uint8")
    require(size * 8 == x.shape[1] * bits, "the weights must have a code for each element of their input")
    require(columns > 0 and size > 0, "the weights must not be empty")
    require(dtypes.is_float(scales.dtype) and scales.dtype.itemsize in (2, 4), "the scales must be of 16 or 32 bits")
    require_shape("the scales", scales, (experts, columns, *scales.shape[2:3]))
    if zero_points is not None:
        require(zero_points.dtype == dtypes.UINT8, "the zero points must be uint8")
        require_shape("the zero points", zero_points, (*scales.shape[:-1], ceil_div(scales.shape[-1] * bits, 8)))
    return TensorType(float_dtype(x), (*indices.shape, columns))


def _best(b: Builder, scores: Value, count: int) -> Value:
    """As in onnxruntime, the later of equal experts wins."""
    last = scores.shape[1] - 1
    backwards = b.Slice(scores, [last], [-last - 2], [1], [-1])
    return b.Sub(b.dims(last), b.emit("TopK", [backwards, [count]], {}, 2)[1])


def _sparse_mixer_shares(b: Builder, scores: Value, chosen: Value) -> Value:
    """Phi-3.5's router: a softmax over the near rivals of each choice, of which the first is none for the second."""
    tokens, experts = scores.shape
    own = reshape(b, b.GatherElements(scores, chosen, axis=1), [tokens, 2, 1])
    rivals, first = reshape(b, scores, [tokens, 1, experts]), reshape(b, narrow(b, chosen, 1, 0, 1), [tokens, 1, 1])
    is_far = b.Greater(b.Sub(own, rivals), b.Mul(b.Max(b.Abs(rivals), own), _SPARSE_MIXER_MARGIN))
    is_taken = b.And(b.Equal(positions(b, experts, 2, 3), first), np.array([[False], [True]]))
    powers = b.Where(b.Or(is_far, is_taken), 0.0, b.Exp(b.Sub(rivals, own)))
    return b.Reciprocal(b.ReduceSum(powers, [2], keepdims=0))


def _normalised(b: Builder, shares: Value) -> Value:
    total = b.ReduceSum(shares, [1])
    return b.Where(b.Equal(total, 0.0), 0.0, b.Div(shares, total))


def _halves(b: Builder, fused: Value, *, is_interleaved: bool) -> tuple[Value, Value]:
    width = fused.shape[2]
    require(width % 2 == 0, "a fused projection must have an even number of columns")
    if is_interleaved:
        return b.Slice(fused, [0], [width], [2], [2]), b.Slice(fused, [1], [width], [2], [2])
    return narrow(b, fused, 2, 0, width // 2), narrow(b, fused, 2, width // 2, width)


def _activated(
    b: Builder,
    gate: Value,
    linear: Value | None,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Value:
    """`linear` is the third projection, by which any activation is multiplied."""
    require_choice("activation_type", activation_type, [*_ACTIVATIONS, "swiglu"])
    require_choice("swiglu_fusion", swiglu_fusion, (0, 1, 2))
    if activation_type in ("swiglu", "geglu"):
        require((linear is None) == bool(swiglu_fusion), f"{activation_type} needs either swiglu_fusion or fc3")
        if linear is None:
            gate, linear = _halves(b, gate, is_interleaved=swiglu_fusion == 1)
    if linear is None:
        return _ACTIVATIONS[activation_type](b, gate)
    require_shape("the result of fc3", linear, gate.shape)
    if activation_type != "swiglu":
        return b.Mul(_ACTIVATIONS[activation_type](b, gate), linear)
    if swiglu_limit_after_activation:
        gate = b.Clip(b.Swish(gate, alpha=activation_alpha), None, swiglu_limit)
    else:
        gate = b.Swish(b.Clip(gate, None, swiglu_limit), alpha=activation_alpha)
    return b.Mul(gate, b.Add(b.Clip(linear, -swiglu_limit, swiglu_limit), activation_beta))


@takes_attributes_of(_activated)
def _mixture(
    b: Builder,
    x: Value,
    router: Value,
    router_weights: Value | None,
    fc1: Projection,
    fc2: Projection,
    fc3: Projection | None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    **activation: Any,
) -> Value:
    dtype = float_dtype(x, router, router_weights)
    require(x.rank in (2, 3), "the input must have rank 2 or 3")
    tokens, hidden, experts = product(x.shape[:-1]), x.shape[-1], router.shape[1]
    require_shape("router_probs", router, (tokens, experts))
    require_shape("router_weights", router_weights, router.shape)
    require(1 <= k <= experts, "k must lie between 1 and the number of experts")

    scores = widen(b, router)
    chosen = _best(b, scores, k)
    if use_sparse_mixer:
        require(k == 2 and router_weights is None, "the sparse mixer needs k = 2, and takes no router_weights")
        shares = _sparse_mixer_shares(b, scores, chosen)
    elif router_weights is not None:
        shares = b.GatherElements(widen(b, router_weights), chosen, axis=1)
        shares = _normalised(b, shares) if normalize_routing_weights else shares
    elif normalize_routing_weights:
        shares = b.Softmax(b.GatherElements(scores, chosen, axis=1))
    else:
        shares = b.GatherElements(b.Softmax(scores), chosen, axis=1)

    rows = reshape(b, widen(b, x), [tokens, hidden])
    inner = _activated(b, fc1(rows, chosen), fc3(rows, chosen) if fc3 else None, **activation)
    results = fc2(reshape(b, inner, [tokens * k, inner.shape[2]]), reshape(b, chosen, [tokens * k, 1]))
    require(results.shape[2] == hidden, "fc2 must give as many elements as the input has")
    weighted = b.Mul(reshape(b, results, [tokens, k, hidden]), reshape(b, shares, [tokens, k, 1]))
    return reshape(b, b.cast(b.ReduceSum(weighted, [1], keepdims=0), dtype), x.shape)


def _by_columns(b: Builder, x: Value, weights: Value, bits: int, *, is_last: bool) -> Value:
    """Older files state each matrix as [depth, columns], though their elements are in the same order."""
    require_rank("the experts' weights", weights, 3)
    (experts, first, second), hidden, unit = weights.shape, x.shape[-1], 8 * weights.dtype.itemsize
    is_hidden = first == hidden, second * unit == hidden * bits
    if is_hidden != (not is_last, is_last):
        return weights
    return reshape(b, weights, [experts, second * unit // bits, first * bits // unit])


def _projection(b: Builder, router: Value, weights: Value, bias: Value | None, multiply: Projection) -> Projection:
    require_rank("router_probs", router, 2)
    require(weights.shape[0] == router.shape[1], "the weights must have a matrix for each expert")
    require_shape("the experts' bias", bias, weights.shape[:2])
    if bias is None:
        return multiply
    return lambda x, chosen: b.Add(multiply(x, chosen), widen(b, b.Gather(bias, chosen)))


@composite("com.microsoft.MoE")
@takes_attributes_of(_mixture)
def mixture_of_experts(
    b: Builder,
    x: Value,
    router: Value,
    weights1: Value,
    bias1: Value | None,
    weights2: Value,
    bias2: Value | None = None,
    weights3: Value | None = None,
    bias3: Value | None = None,
    **attributes: Any,
) -> Value:
    def projection(weights: Value, bias: Value | None, *, is_last: bool = False) -> Projection:
        float_dtype(x, weights, bias)
        weights = _by_columns(b, x, weights, 8 * weights.dtype.itemsize, is_last=is_last)
        return _projection(
            b, router, weights, bias, lambda rows, chosen: b.GroupedMatMul(rows, weights, chosen, transB=1)
        )

    fc3 = projection(weights3, bias3) if weights3 else None
    return _mixture(
        b, x, router, None, projection(weights1, bias1), projection(weights2, bias2, is_last=True), fc3, **attributes
    )


@composite("com.microsoft.QMoE")
@takes_attributes_of(_mixture)
def quantised_mixture_of_experts(
    b: Builder,
    x: Value,
    router: Value,
    weights1: Value,
    scales1: Value | None,
    bias1: Value | None,
    weights2: Value,
    scales2: Value | None = None,
    bias2: Value | None = None,
    weights3: Value | None = None,
    scales3: Value | None = None,
    bias3: Value | None = None,
    zero_points1: Value | None = None,
    zero_points2: Value | None = None,
    zero_points3: Value | None = None,
    router_weights: Value | None = None,
    *float_format_scales: Value | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Value:
    require(quant_type == "int", f"quant_type {quant_type!r} is not supported")
    require(not any(float_format_scales), "global and activation scales are not supported")
    require(weights_prepacked in (-1, 0), "weights that were prepacked for CUDA are not supported")

    def projection(
        weights: Value,
        scales: Value | None,
        bias: Value | None,
        zero_points: Value | None,
        own_bits: int | None,
        *,
        is_last: bool = False,
    ) -> Projection:
        if scales is None:
            raise ValueError("quantised weights need their scales")
        bits = expert_weight_bits if own_bits is None else own_bits
        require_choice("the weights' bits", bits, (2, 3, 4, 8))
        float_dtype(x, bias)
        weights = _by_columns(b, x, weights, bits, is_last=is_last)

        def multiply(rows: Value, chosen: Value) -> Value:
            level = 0
            if scales.rank == 3 and scales.shape[2] != 1:
                block = block_size or fix(rows.shape[1]) // max(fix(scales.shape[2]), 1)
                check_block_size(block)
                require(block * scales.shape[2] == rows.shape[1], "the scales must have an element for each block")
                level = accuracy_level
            operands = rows, weights, chosen, scales, zero_points
            return b.call(grouped_matmul_nbits.name, *operands, bits=bits, accuracy_level=level)

        return _projection(b, router, weights, bias, multiply)

    fc1 = projection(weights1, scales1, bias1, zero_points1, fc1_expert_weight_bits)
    fc2 = projection(weights2, scales2, bias2, zero_points2, fc2_expert_weight_bits, is_last=True)
    fc3 = projection(weights3, scales3, bias3, zero_points3, fc3_expert_weight_bits) if weights3 else None
    if router_weights is None and 3 not in (expert_weight_bits, fc1_expert_weight_bits, fc2_expert_weight_bits):
        attributes["normalize_routing_weights"] = 1  # whatever the node says, as in onnxruntime
    return _mixture(b, x, router, router_weights, fc1, fc2, fc3, **attributes)
