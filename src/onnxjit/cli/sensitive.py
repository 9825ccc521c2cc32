"""The nodes at which the last digit of an input can change a result by a whole step."""

from onnx import NodeProto, TensorProto

from onnxjit.tools.protos import attributes_of, input_of, subgraphs

TIE, ROUNDING, RANDOM, GROWTH = "a near tie", "a rounding step", "random numbers", "a growing rounding error"

_CHOOSE = """ArgMax ArgMin Equal Greater GreaterOrEqual Hardmax Less LessOrEqual NonMaxSuppression NonZero Sign TopK
    Unique Binarizer TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor"""
_ROUND_THEIR_INPUT = """Ceil Floor Round DynamicQuantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul MatMulNBits"""
_DRAW = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike Sampling"
_KINDS = {
    op: kind for ops, kind in ((_CHOOSE, TIE), (_ROUND_THEIR_INPUT, ROUNDING), (_DRAW, RANDOM)) for op in ops.split()
}
_SMOOTH_CASTS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def kind_of(node: NodeProto) -> str | None:
    if quantises(node) or (node.op_type == "Cast" and attributes_of(node)["to"] not in _SMOOTH_CASTS):
        return ROUNDING
    if node.op_type == "Dropout" and input_of(node, 2):  # it may be in training mode
        return RANDOM
    if any(kind_of(inner) for graph in subgraphs(node) for inner in graph.node):
        return TIE
    return _KINDS.get(node.op_type)


def quantises(node: NodeProto) -> bool:
    """Whether it ends in rounding to integers, which a runtime does as a part of the layer before."""
    return node.op_type.startswith("QLinear") or node.op_type in ("QuantizeLinear", "QGemm")


def is_approximate(node: NodeProto) -> bool:
    """Whether the model leaves it to each runtime to round this node's input, to as few as 8 bits."""
    return node.op_type == "MatMulNBits" and attributes_of(node).get("accuracy_level", 0) > 1
