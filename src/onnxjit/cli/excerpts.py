"""Parts of a model as files of their own, which any runtime can run."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, helper

from onnxjit.cli.feeds import Feed
from onnxjit.cli.runners import Results
from onnxjit.tools.model_file import ONNXModel
from onnxjit.tools.protos import all_graphs, operands_of, operator_of, sorted_nodes

Runner = Callable[[Path, Feed], Results]

# Smaller weights may decide shapes, which onnxruntime cannot read from a second file.
_LEAST_EXTERNAL_BYTES = 4096


class Excerpts:
    """One model with one feed. Its weights are written to the folder once, and all excerpts share them."""

    def __init__(self, model: Path, feed: Feed, folder: Path) -> None:
        self._path, self._feed = folder / "excerpt.onnx", feed
        ONNXModel(model).save(self._path, apart=True, least_bytes=_LEAST_EXTERNAL_BYTES)
        self.model = onnx.load(self._path, load_external_data=False)
        self.nodes = sorted_nodes(self.model.graph)
        self.conditions: list[str] = []  # of the If nodes that are inlined

    def inline_branches(self, runner: Runner) -> None:
        """Replace each If by the branch that this feed takes, so that its nodes can be reached."""
        graph = self.model.graph
        while choices := [node for node in self.nodes if operator_of(node) == "If"]:
            names = [node.input[0] for node in choices]
            self.conditions += names
            conditions = self.run(runner, names)
            nodes = [node for node in self.nodes if operator_of(node) != "If"]
            for node in choices:
                taken = "then_branch" if conditions[node.input[0]].item() else "else_branch"
                branch = helper.get_node_attr_value(node, taken)
                _rename(branch, _defined(branch) & _defined(graph, nodes), f"{node.output[0]}/")
                nodes += branch.node
                for inner, outer in zip(branch.output, node.output, strict=True):
                    nodes += [helper.make_node("Identity", [inner.name], [outer], node.name)] if outer else []
                graph.initializer.extend(branch.initializer)
                graph.sparse_initializer.extend(branch.sparse_initializer)
            self.nodes = sorted_nodes(GraphProto(node=nodes))

    def leading_to(self, names: Iterable[str], given: Collection[str] = ()) -> list[NodeProto]:
        """The nodes that compute some values from the feed and those that are given, in order."""
        needed, nodes = set(names), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(name for name in operands_of(node) if name not in given)
        return nodes[::-1]

    def run(self, runner: Runner, names: Sequence[str], given: Mapping[str, Any] | None = None) -> Results:
        """The named values. Nodes read what is `given` in place of what their producers make."""
        whole, given = self.model.graph, given or {}
        model = onnx.ModelProto(ir_version=self.model.ir_version, opset_import=self.model.opset_import)
        graph = model.graph
        graph.name = "excerpt"
        graph.node.extend(self.leading_to(names, given))
        named = set()
        for node in graph.node:  # those from different branches may share a name, which onnxruntime refuses
            node.name = "" if node.name in named else node.name
            named.add(node.name)
        read = {*names, *(name for node in graph.node for name in operands_of(node))}
        feed = {f"given/{name}": given[name] for name in read if name in given}
        for inner in all_graphs(graph):
            for node in inner.node:
                node.input[:] = [f"given/{name}" if name in given else name for name in node.input]
        graph.input.extend(info for info in whole.input if info.name in read)
        graph.input.extend(_port(name, array) for name, array in feed.items())
        graph.initializer.extend(tensor for tensor in whole.initializer if tensor.name in read)
        graph.sparse_initializer.extend(tensor for tensor in whole.sparse_initializer if tensor.values.name in read)
        # A runtime may know no other type for what a library's operator gives.
        stated = {info.name: info for info in (*whole.value_info, *whole.output)}
        made = [name for node in graph.node for name in node.output]
        graph.value_info.extend(stated[name] for name in made if name in stated and name not in names)
        graph.output.extend(stated.get(name) or onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
        for info in (*graph.value_info, *graph.output):
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
        self._path.write_bytes(model.SerializeToString())
        return runner(self._path, feed | {name: value for name, value in self._feed.items() if name in read})


def _port(name: str, array: np.ndarray[Any, Any]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _defined(graph: GraphProto, nodes: Iterable[NodeProto] = ()) -> set[str]:
    stored = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    return stored.union(*(filter(None, node.output) for node in (*graph.node, *nodes)))


def _rename(branch: GraphProto, names: Collection[str], prefix: str) -> None:
    def renamed(name: str) -> str:
        return prefix + name if name in names else name

    for graph in all_graphs(branch):
        for node in graph.node:
            node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)
        for info in (*graph.input, *graph.output, *graph.value_info):
            info.name = renamed(info.name)
        for tensor in graph.initializer:
            tensor.name = renamed(tensor.name)
