"""Simplifications that keep a file standard, and that put weights where the quantisers find them."""

import math
from collections import Counter

import numpy as np
from onnx import NodeProto, TensorProto

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.ir import Value
from onnxjit.tools.annotation import OneNode
from onnxjit.tools.editing import Editor, Scope
from onnxjit.tools.model_file import ONNXModel
from onnxjit.tools.protos import all_graphs, attributes_of, input_of, operands_of, operator_of, subgraphs

_MAX_COPIED = 1024  # elements; a larger weight that others read too would be stored twice
# They say that a weight is quantised, which a runtime must still see.
_NEVER_FOLDED = ("QuantizeLinear", "DequantizeLinear")


def simplify(model: ONNXModel) -> None:
    Editor(model).rewrite(_ConstantFolding(model), "Folding constants")
    editor = Editor(model)
    editor.rewrite(_fold_normalisation, "Folding normalisations")
    graphs = list(all_graphs(model.proto.graph))
    results = {name for graph in graphs for node in graph.node for name in node.output}
    weights = {tensor.name for graph in graphs for tensor in graph.initializer}
    editor.drop_unread((results | weights) - {info.name for info in model.proto.graph.input})


class _ConstantFolding:
    """What weights alone decide becomes a weight, unless it is much larger than they are."""

    def __init__(self, model: ONNXModel) -> None:
        self._model, self._one_node = model, OneNode(model.proto, model.tensors)
        self._overridable = {info.name for info in model.proto.graph.input}

    def __call__(self, scope: Scope, node: NodeProto) -> bool:
        names = [name for name in node.input if name]
        is_decided = all(name in scope.stored and name not in self._overridable for name in names)
        gives_output = any(info.name in node.output for info in scope.graph.output)
        if not is_decided or gives_output or node.op_type in _NEVER_FOLDED or any(subgraphs(node)):
            return False
        if any(_readings(scope)[name] > 1 and math.prod(scope.stored[name].dims) > _MAX_COPIED for name in names):
            return False
        operands = {name: Value.of(self._model.read(scope.stored[name])) for name in names}
        arrays = [result.constant for result in self._one_node.apply(Builder(), node, operands) or ()]
        tensors = [array for array in arrays if array is not None and array.dtype != dtypes.STRING]
        if not tensors or len(tensors) < len(arrays):
            return False
        for name, array in zip(filter(None, node.output), tensors, strict=True):
            scope.define(name, array)
        return True


def _fold_normalisation(scope: Scope, node: NodeProto) -> bool:
    """A BatchNormalization becomes part of the weights and the bias of the Conv before it."""
    is_inference = len(node.output) == 1 and not attributes_of(node).get("training_mode")
    if operator_of(node) != "BatchNormalization" or not is_inference or len(node.input) != 5:
        return False
    conv = next((other for other in reversed(scope.emitted) if node.input[0] in other.output), None)
    if conv is None or operator_of(conv) != "Conv" or _readings(scope)[node.input[0]] > 1:
        return False
    names = [*node.input[1:], *filter(None, conv.input[1:])]
    overridable = {info.name for info in scope.editor.root.graph.input}
    weights = [weight for name in names if (weight := scope.weight(name)) and weight.name not in overridable]
    if len(weights) < len(names) or any(weight.element_type != TensorProto.FLOAT for weight in weights):
        return False
    scale, shift, mean, variance, filters, *bias = (weight.read().astype(np.float64) for weight in weights)
    if any(vector.shape != filters.shape[:1] for vector in (scale, shift, mean, variance, *bias)):
        return False
    factor = scale / np.sqrt(variance + attributes_of(node).get("epsilon", 1e-5))
    folded = {
        conv.input[1]: (filters.T * factor).T,
        input_of(conv, 2) or node.input[2]: (sum(bias) - mean) * factor + shift,
    }
    conv.input[1:] = [scope.editor.store(f"{name}_folded", new.astype(np.float32)) for name, new in folded.items()]
    conv.output[0] = node.output[0]
    return True


def _readings(scope: Scope) -> Counter[str]:
    def count() -> Counter[str]:
        operands = [name for node in scope.graph.node for name in operands_of(node)]
        return Counter([*operands, *(info.name for info in scope.graph.output)])

    return scope.editor.once(("readings", scope), count)
