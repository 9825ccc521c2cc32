"""Parts of a model as files of their own, which any runtime can run."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, helper

from onnxjit.cli.feeds import Feed
from onnxjit.cli.inlining import Inlined, counting, defined
from onnxjit.cli.runners import Results
from onnxjit.tools.model_file import ONNXModel
from onnxjit.tools.protos import all_graphs, attributes_of, operands_of, operator_of, opset_of, sorted_nodes

Runner = Callable[[Path, Feed], Results]

# Smaller weights may decide shapes, which onnxruntime cannot read from a second file.
_LEAST_EXTERNAL_BYTES = 4096
_MOST_UNROLLED_NODES = 10_000
_FIRST_OPSET_WITH_TODAYS_SCAN = 9
_ITERATIONS = "onnxjit/iterations"


class Excerpts:
    """One model with one feed. Its weights are written to the folder once, and all excerpts share them."""

    def __init__(self, model: Path, feed: Feed, folder: Path) -> None:
        self._path, self._feed = folder / "excerpt.onnx", feed
        ONNXModel(model).save(self._path, apart=True, least_bytes=_LEAST_EXTERNAL_BYTES)
        self.model = onnx.load(self._path, load_external_data=False)
        self.nodes = sorted_nodes(self.model.graph)
        self.conditions: list[str] = []  # of the nodes that are inlined
        self._opset = opset_of(self.model) or 1

    def inline_branches(self, runner: Runner) -> None:
        """Replace each If by the branch that this feed takes, so that its nodes can be reached."""
        while choices := [node for node in self.nodes if operator_of(node) == "If"]:
            conditions = self.run(runner, [node.input[0] for node in choices])
            for node in choices:
                with self._replacing(node) as inlined:
                    inlined.branch(conditions[node.input[0]].item())
            self.nodes = sorted_nodes(GraphProto(node=self.nodes))

    def unroll(self, node: NodeProto, runner: Runner) -> bool:
        """Likewise for a Loop or Scan, unless it is another node or would become too many."""
        if operator_of(node) not in ("Loop", "Scan") or self._opset < _FIRST_OPSET_WITH_TODAYS_SCAN:
            return False
        count = self._iterations(node, runner)
        if not 0 < count * (1 + len(attributes_of(node)["body"].node)) <= _MOST_UNROLLED_NODES:
            return False
        with self._replacing(node) as inlined:
            (inlined.loop if node.op_type == "Loop" else inlined.scan)(count)
        self.nodes = sorted_nodes(GraphProto(node=self.nodes))
        return True

    def _iterations(self, node: NodeProto, runner: Runner) -> int:
        if node.op_type == "Scan":
            name, axis = node.input[-1], attributes_of(node).get("scan_input_axes", [0])[-1]
            return self.run(runner, [name])[name].shape[axis]
        counted = copy.copy(self)
        counted.nodes = [counting(node, _ITERATIONS) if other is node else other for other in self.nodes]
        return len(counted.run(runner, [_ITERATIONS])[_ITERATIONS])

    @contextlib.contextmanager
    def _replacing(self, node: NodeProto) -> Iterator[Inlined]:
        graph = self.model.graph
        inlined = Inlined(node, defined(graph) | defined(GraphProto(node=self.nodes)), self._opset)
        yield inlined
        self.nodes = [*(other for other in self.nodes if other is not node), *inlined.graph.node]
        self.conditions += inlined.conditions
        graph.initializer.extend(inlined.graph.initializer)
        graph.sparse_initializer.extend(inlined.graph.sparse_initializer)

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
