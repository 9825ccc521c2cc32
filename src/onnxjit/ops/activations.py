"""Activation functions, each spelt out in primitives so that it fuses with its neighbours."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import Operator, composite
from onnxjit.ops.common import (
    FLOATS,
    NUMBERS,
    common_dtype,
    require_choice,
    require_kind,
    require_shape,
)
from onnxjit.ops.layers import as_scalar


def _on_floats(name: str) -> Callable[[Callable[..., Value]], Operator]:
    """Define an activation of floats. The narrow ones are computed in float32 and rounded once."""

    def decorate(expansion: Callable[..., Value]) -> Operator:
        @functools.wraps(expansion)
        def widened(b: Builder, *operands: Value, **attributes: Any) -> Value:
            dtype = common_dtype(*operands)
            require_kind(dtype, FLOATS)
            wide = [b.cast(operand, dtypes.widened(dtype)) for operand in operands]
            return b.cast(expansion(b, *wide, **attributes), dtype)

        return composite(name)(widened)

    return decorate


@composite("Relu")
def relu(b: Builder, x: Value) -> Value:
    require_kind(x.dtype, NUMBERS)
    return b.Max(x, 0)


@composite("Clip")
def clip(b: Builder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    require_kind(x.dtype, NUMBERS)
    if x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        # The bounds default to the largest finite numbers. Narrower floats may exceed theirs between operators.
        largest = np.finfo(x.dtype).max
        low, high = low or b.constant(-largest), high or b.constant(largest)
    if low is not None:
        x = b.Max(x, as_scalar(b, low, "the lower bound"))
    if high is not None:
        x = b.Min(x, as_scalar(b, high, "the upper bound"))
    return x


@composite("PRelu")
def parametric_relu(b: Builder, x: Value, slope: Value) -> Value:
    require_kind(x.dtype, NUMBERS)
    return b.Where(b.Less(x, 0), b.Mul(x, slope), x)


@composite("Shrink")
def shrink(b: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    require_kind(x.dtype, NUMBERS)
    wide = b.cast(x, dtypes.widened(x.dtype) if dtypes.is_float(x.dtype) else dtypes.FLOAT64)
    above = b.Where(b.Greater(wide, lambd), b.Sub(wide, bias), 0)
    return b.cast(b.Where(b.Less(wide, -lambd), b.Add(wide, bias), above), x.dtype)


@_on_floats("LeakyRelu")
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.009999999776482582) -> Value:
    return b.Where(b.Less(x, 0), b.Mul(x, alpha), x)


@_on_floats("ThresholdedRelu")
def thresholded_relu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.Where(b.Greater(x, alpha), x, 0)


@_on_floats("Elu")
def elu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.Where(b.Less(x, 0), b.Mul(b.Expm1(x), alpha), x)


@_on_floats("Selu")
def selu(b: Builder, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return b.Mul(b.Elu(x, alpha=alpha), gamma)


@_on_floats("Celu")
def celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.Where(b.Less(x, 0), b.Mul(b.Expm1(b.Div(x, alpha)), alpha), x)


@_on_floats("Gelu")
def gelu(b: Builder, x: Value, *, approximate: str = "none") -> Value:
    require_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        cubic = b.Mul(x, b.Add(b.Mul(b.Mul(x, x), 0.044715), 1))
        curve = b.Tanh(b.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = b.Erf(b.Mul(x, math.sqrt(0.5)))
    return b.Mul(b.Mul(x, 0.5), b.Add(curve, 1))


@_on_floats("HardSigmoid")
def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 0.20000000298023224, beta: float = 0.5) -> Value:
    return b.Min(b.Max(b.Add(b.Mul(x, alpha), beta), 0), 1)


@_on_floats("HardSwish")
def hard_swish(b: Builder, x: Value) -> Value:
    return b.Mul(x, b.HardSigmoid(x, alpha=1 / 6, beta=0.5))


@_on_floats("Softplus")
def softplus(b: Builder, x: Value) -> Value:
    # log(1 + exp(x)), rearranged so that the exponential cannot overflow.
    return b.Add(b.Relu(x), b.Log1p(b.Exp(b.Neg(b.Abs(x)))))


@_on_floats("Softsign")
def softsign(b: Builder, x: Value) -> Value:
    return b.Div(x, b.Add(b.Abs(x), 1))


@_on_floats("Mish")
def mish(b: Builder, x: Value) -> Value:
    return b.Mul(x, b.Tanh(b.Softplus(x)))


@_on_floats("Swish")
def swish(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.Mul(x, b.Sigmoid(x if alpha == 1 else b.Mul(x, alpha)))


@_on_floats("GeGLU")
def gelu_gated(b: Builder, gate: Value, linear: Value, *, approximate: str = "none") -> Value:
    require_shape("the linear input", linear, gate.shape)
    return b.Mul(b.Gelu(gate, approximate=approximate), linear)


@_on_floats("SwiGLU")
def swish_gated(b: Builder, gate: Value, linear: Value, *, alpha: float = 1.0) -> Value:
    require_shape("the linear input", linear, gate.shape)
    return b.Mul(b.Swish(gate, alpha=alpha), linear)
