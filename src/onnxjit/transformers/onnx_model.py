"""Searching a model's nodes, as libraries do to choose the ones to quantise."""

from collections.abc import Sequence

from onnx import ModelProto, NodeProto

from onnxjit.api.saving import messages_in


class OnnxModel:
    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self._nodes = [message for message in messages_in(model.graph) if isinstance(message, NodeProto)]
        self._producers = {name: node for node in self._nodes for name in node.output if name}

    def nodes(self) -> list[NodeProto]:
        """Those of subgraphs included."""
        return list(self._nodes)

    def get_nodes_by_op_type(self, op_type: str) -> list[NodeProto]:
        return [node for node in self._nodes if node.op_type == op_type]

    def match_parent_path(
        self, node: NodeProto, parent_op_types: Sequence[str], parent_input_index: Sequence[int | None] | None = None
    ) -> list[NodeProto] | None:
        """The chain of producers that has these operators, each reached by the given input or the first that fits."""
        path = []
        for op_type, index in zip(parent_op_types, parent_input_index or [None] * len(parent_op_types), strict=True):
            names = node.input if index is None else node.input[index : index + 1]
            parents = (self._producers[name] for name in names if name in self._producers)
            parent = next((parent for parent in parents if parent.op_type == op_type), None)
            if parent is None:
                return None
            path.append(node := parent)
        return path
