"""A model in memory, as the optimiser returns it and as libraries search it for the nodes to quantise."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnxjit.errors import InvalidArgument
from onnxjit.tools.editing import FreshNames
from onnxjit.tools.model_file import FilePath, ONNXModel
from onnxjit.tools.protos import all_graphs, opset_of, sorted_nodes
from onnxjit.transformers import float16


class OnnxModel:
    """Nodes and weights include those of subgraphs."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model

    def graph(self) -> GraphProto:
        return self.model.graph

    def graphs(self) -> list[GraphProto]:
        return list(all_graphs(self.model.graph))

    def nodes(self) -> list[NodeProto]:
        return [node for graph in self.graphs() for node in graph.node]

    def get_nodes_by_op_type(self, op_type: str) -> list[NodeProto]:
        return [node for node in self.nodes() if node.op_type == op_type]

    def get_initializer(self, name: str) -> TensorProto | None:
        return next((tensor for graph in self.graphs() for tensor in graph.initializer if tensor.name == name), None)

    def get_graph_inputs_excluding_initializers(self) -> list[ValueInfoProto]:
        return [info for info in self.model.graph.input if self.get_initializer(info.name) is None]

    def get_opset_version(self) -> int | None:
        return opset_of(self.model)

    def get_operator_statistics(self, include_domain: bool = False) -> dict[str, int]:
        prefixes = {node.domain: f"{node.domain}:" if include_domain and node.domain else "" for node in self.nodes()}
        return dict(Counter(prefixes[node.domain] + node.op_type for node in self.nodes()))

    def output_name_to_node(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes() for name in node.output if name}

    def input_name_to_nodes(self) -> dict[str, list[NodeProto]]:
        readers: dict[str, list[NodeProto]] = {}
        for node in self.nodes():
            for name in filter(None, node.input):
                readers.setdefault(name, []).append(node)
        return readers

    def match_parent_path(
        self,
        node: NodeProto,
        parent_op_types: Sequence[str],
        parent_input_index: Sequence[int | None] | None = None,
        output_name_to_node: dict[str, NodeProto] | None = None,
    ) -> list[NodeProto] | None:
        """The chain of producers that has these operators, each reached by the given input or the first that fits."""
        path, producers = [], output_name_to_node or self.output_name_to_node()
        for op_type, index in zip(parent_op_types, parent_input_index or [None] * len(parent_op_types), strict=True):
            names = node.input if index is None else node.input[index : index + 1]
            parents = (producers[name] for name in names if name in producers)
            parent = next((parent for parent in parents if parent.op_type == op_type), None)
            if parent is None:
                return None
            path.append(node := parent)
        return path

    def topological_sort(self, is_deterministic: bool = False, dump_model_on_failure: bool = False) -> None:
        for graph in reversed(self.graphs()):
            nodes = sorted_nodes(graph)
            del graph.node[:]
            graph.node.extend(nodes)

    def convert_float_to_float16(self, use_symbolic_shape_infer: bool = True, **kwargs: Any) -> None:
        """Takes the arguments of `float16.convert_float_to_float16`, but keeps input and output types by default."""
        kwargs.setdefault("keep_io_types", True)
        self.model = float16.convert_float_to_float16(self.model, **kwargs)

    def convert_model_float32_to_float16(self, cast_input_output: bool = True) -> None:
        self.convert_float_to_float16(keep_io_types=cast_input_output)

    def change_graph_inputs_to_int32(self) -> None:
        """Each int64 input is fed as int32 instead, and widened inside the model."""
        graph, fresh = self.model.graph, FreshNames(self.model.graph)
        for info in self.get_graph_inputs_excluding_initializers():
            if info.type.tensor_type.elem_type == TensorProto.INT64:
                if any(output.name == info.name for output in graph.output):
                    raise InvalidArgument(f"the input {info.name!r} is an output too, so it must stay int64")
                info.type.tensor_type.elem_type, wide = TensorProto.INT32, fresh(f"{info.name}_int64")
                for node in self.nodes():
                    node.input[:] = [wide if name == info.name else name for name in node.input]
                graph.node.insert(0, helper.make_node("Cast", [info.name], [wide], fresh(wide), to=TensorProto.INT64))

    def save_model_to_file(
        self,
        output_path: FilePath,
        use_external_data_format: bool = False,
        all_tensors_to_one_file: bool = True,
        size_threshold: int = 1024,
        convert_attribute: bool = False,
    ) -> None:
        """External weights always share one file."""
        self.save(self.model, output_path, use_external_data_format, size_threshold=size_threshold)

    @staticmethod
    def save(
        model: ModelProto,
        output_path: FilePath,
        save_as_external_data: bool = False,
        all_tensors_to_one_file: bool = True,
        size_threshold: int = 1024,
        convert_attribute: bool = False,
    ) -> None:
        Path(output_path).parent.mkdir(parents=True, exist_ok=True)
        ONNXModel(model).save(output_path, save_as_external_data, least_bytes=size_threshold)
