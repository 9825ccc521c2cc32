"""Classification losses."""

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import composite, require


@composite("NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    b: Builder,
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    return b.cast(_loss(b, b.cast(x, dtypes.widened(x.dtype)), target, weight, ignore_index, reduction), x.dtype)


@composite("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    b: Builder,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Value, Value]:
    log_probabilities = b.LogSoftmax(b.cast(scores, dtypes.widened(scores.dtype)), axis=1)
    loss = _loss(b, log_probabilities, labels, weights, ignore_index, reduction)
    return b.cast(loss, scores.dtype), b.cast(log_probabilities, scores.dtype)


def _loss(b: Builder, x: Value, target: Value, weight: Value | None, ignore_index: int | None, reduction: str) -> Value:
    require(reduction in ("none", "sum", "mean"), f"there is no reduction {reduction!r}")
    require(x.rank >= 2 and target.shape == (x.shape[0], *x.shape[2:]), "the target must lack only the class axis")
    require(dtypes.is_float(x.dtype) and dtypes.is_integer(target.dtype), "expected float scores and integer targets")
    classes = x.shape[1]
    require(weight is None or weight.shape == (classes,), "there must be one weight for each class")
    target = b.cast(target, dtypes.INT64)
    ignored = b.Expand(b.constant(False), target.shape) if ignore_index is None else b.Equal(target, ignore_index)
    # A gather would count a negative class from the end, so it is moved out of range, where it is refused.
    index = b.Where(ignored, 0, b.Where(b.Less(target, 0), classes, target))
    picked = b.Squeeze(b.GatherElements(x, b.Unsqueeze(index, [1]), axis=1), [1])
    share = b.constant(1, x.dtype) if weight is None else b.Gather(b.cast(weight, x.dtype), index)
    losses = b.Where(ignored, 0, b.Mul(b.Neg(picked), share))
    if reduction == "none":
        return losses
    total = b.ReduceSum(losses, keepdims=0)
    return total if reduction == "sum" else b.Div(total, b.ReduceSum(b.Where(ignored, 0, share), keepdims=0))
