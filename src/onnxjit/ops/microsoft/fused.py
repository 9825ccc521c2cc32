"""Products, convolutions and pooling with a transposition, a scale or an activation folded in."""

from collections.abc import Sequence
from typing import Any

from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require
from onnxjit.ops.common import require_choice, require_shape
from onnxjit.ops.convolution import conv
from onnxjit.ops.layers import transpose
from onnxjit.ops.microsoft.operands import add_all, on_channels_first, takes_attributes_of, to_channels_first
from onnxjit.ops.pooling import max_pool

# The activations that can be folded in, each with the attributes that its parameters stand for.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "ParametricSoftplus": ("alpha", "beta"),
    "Relu": (),
    "ScaledTanh": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}


def _parameter_names(activation: str) -> Sequence[str]:
    require_choice("the activation", activation, _ACTIVATIONS)
    return _ACTIVATIONS[activation]


def _activate(b: Builder, x: Value, activation: str, parameters: dict[str, float]) -> Value:
    if activation == "Clip":
        return b.Clip(x, parameters.get("min"), parameters.get("max"))
    if activation in ("ScaledTanh", "ParametricSoftplus"):
        require(len(parameters) == 2, f"{activation} needs an alpha and a beta")
        function = b.Tanh if activation == "ScaledTanh" else b.Softplus
        return b.Mul(function(b.Mul(x, parameters["beta"])), parameters["alpha"])
    return b.call(activation, x, **parameters)


def _oriented(b: Builder, x: Value, swap_matrix: int, rows_first: int) -> Value:
    """An operand as [..., rows, columns]. With `rows_first`, it is stored as [rows, ..., columns]."""
    order = list(range(x.rank))
    if rows_first:
        require(x.rank >= 3, "transposing the batch needs at least three axes")
        order = [*order[1:-1], 0, order[-1]]
    if swap_matrix:
        order[-2:] = reversed(order[-2:])
    return transpose(b, x, order)


@composite("com.microsoft.FusedMatMul")
def fused_matmul(
    b: Builder,
    left: Value,
    right: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    product = b.MatMul(_oriented(b, left, transA, transBatchA), _oriented(b, right, transB, transBatchB))
    return product if alpha == 1 else b.Mul(product, alpha)


@composite("com.microsoft.TransposeMatMul")
def transpose_matmul(
    b: Builder, left: Value, right: Value, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Value:
    return b.call(fused_matmul.name, left, right, alpha=alpha, transA=transA, transB=transB)


@composite("com.microsoft.SparseToDenseMatMul")
def sparse_to_dense_matmul(
    b: Builder, left: Value, right: Value, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Value:
    """Sparse tensors are made dense when they are read or fed."""
    return b.call(fused_matmul.name, left, right, alpha=alpha, transA=transA, transB=transB)


@composite("com.microsoft.FusedGemm")
def fused_gemm(
    b: Builder,
    left: Value,
    right: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    result = b.Gemm(left, right, bias, alpha=alpha, beta=beta, transA=transA, transB=transB)
    if not activation:
        return result
    names = _parameter_names(activation)
    stated = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: value for name, value in stated.items() if name in names and value is not None}
    return _activate(b, result, activation, parameters)


@composite("com.microsoft.FusedConv")
@takes_attributes_of(conv)
def fused_conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    result = b.Conv(x, weights, bias, **window)
    require_shape("Z", residual, result.shape)
    result = add_all(b, result, residual)
    if not activation:
        return result
    names = _parameter_names(activation)
    require(len(activation_params) >= len(names), f"{activation} needs {len(names)} activation_params")
    return _activate(b, result, activation, dict(zip(names, activation_params, strict=False)))


@composite("com.microsoft.NhwcConv")
@takes_attributes_of(conv)
def nhwc_conv(b: Builder, x: Value, weights: Value, bias: Value | None = None, **window: Any) -> Value:
    return on_channels_first(b, x, True, lambda image: b.Conv(image, to_channels_first(b, weights), bias, **window))


@composite("com.microsoft.NhwcMaxPool")
@takes_attributes_of(max_pool)
def nhwc_max_pool(b: Builder, x: Value, **window: Any) -> Value:
    return on_channels_first(b, x, True, lambda image: b.MaxPool(image, **window))
