"""Operators that ONNX tried out and removed. Converters of that time wrote them, and onnxruntime still runs them."""

from onnxjit.graph.ir import Value
from onnxjit.graph.operator import require
from onnxjit.model.upgrade.rewrite import Rewrite, retired


@retired("Affine")
def _affine(r: Rewrite, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return r.Add(r.Mul(x, r.like_input(alpha)), r.like_input(beta))


@retired("Scale")
def _scale(r: Rewrite, x: Value, *, scale: float = 1.0) -> Value:
    return r.Mul(x, r.like_input(scale))


@retired("ImageScaler")
def _image_scaler(r: Rewrite, x: Value, *, scale: float = 1.0, bias: list[float] | None = None) -> Value:
    return r.Add(_scale(r, x, scale=scale), r.Reshape(r.like_input(bias or [0.0]), [-1, 1, 1]))


@retired("ScaledTanh")
def _scaled_tanh(r: Rewrite, x: Value, *, alpha: float, beta: float) -> Value:
    return _scale(r, r.Tanh(_scale(r, x, scale=beta)), scale=alpha)


@retired("ParametricSoftplus")
def _parametric_softplus(r: Rewrite, x: Value, *, alpha: float, beta: float) -> Value:
    return _scale(r, r.Softplus(_scale(r, x, scale=beta)), scale=alpha)


@retired("DynamicSlice")
def _dynamic_slice(r: Rewrite, x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return r.Slice(x, starts, ends, axes)


@retired("Crop")
def _crop(r: Rewrite, x: Value, *, border: list[int], scale: list[int] | None = None) -> Value:
    require(len(border) == 4 and min(border) >= 0, "border must hold four sizes: left, top, right and bottom")
    left, top, right, bottom = border
    ends = r.Add([top, left], scale) if scale else r.Sub(r.Shape(x, start=2), [bottom, right])
    return r.Slice(x, [top, left], ends, [2, 3])


@retired("MeanVarianceNormalization", before=9)
def _mean_variance_normalization(
    r: Rewrite, x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    return r.MeanVarianceNormalization(x, axes=axes) if normalize_variance else r.Sub(x, r.ReduceMean(x, axes))
