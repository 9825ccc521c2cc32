"""Replacing the nodes of a model: finding weights through scopes, naming new values, and dropping what is left over."""

import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from onnxjit.errors import InvalidGraph
from onnxjit.graph.dtypes import Array
from onnxjit.quantization.onnx_model import STANDARD_DOMAINS, ONNXModel, all_graphs, subgraphs
from onnxjit.quantization.progress import with_progress

Made = TypeVar("Made")

_WEIGHT_CARRIERS = ("Constant", "Identity", "Transpose")


def operator_of(node: NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def input_of(node: NodeProto, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


@dataclass(frozen=True)
class Weight:
    """A stored tensor with its axes in some order. Equal weights hold equal numbers."""

    scope: "Scope"
    name: str
    axes: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.scope.stored[self.name].dims[axis] for axis in self.axes)

    @property
    def element_type(self) -> int:
        return self.scope.stored[self.name].data_type

    def transposed(self, perm: list[int] | None = None) -> "Weight":
        return replace(self, axes=tuple(self.axes[axis] for axis in perm) if perm else self.axes[::-1])

    def read(self) -> Array:
        return self.scope.editor.model.read(self.scope.stored[self.name]).transpose(self.axes)


class Editor:
    def __init__(self, model: ONNXModel) -> None:
        self.model = model
        self.root = Scope(self, model.proto.graph, None)
        self._taken = {name for graph in all_graphs(self.root.graph) for name in _all_names(graph)}
        self._made: dict[Hashable, Any] = {}

    def fresh(self, hint: str) -> str:
        candidates = itertools.chain([hint], (f"{hint}_{number}" for number in itertools.count(2)))
        name = next(name for name in candidates if name not in self._taken)
        self._taken.add(name)
        return name

    def store(self, hint: str, array: Array) -> str:
        """A new weight. It goes in the outermost graph, where every subgraph can share it."""
        name = self.fresh(hint)
        self.root.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def is_quantisable(self, weight: Weight) -> bool:
        def check() -> bool:
            if weight.element_type not in (TensorProto.FLOAT, TensorProto.FLOAT16):
                return False
            values = weight.read()
            if not np.isfinite(values).all():
                warnings.warn(f"the weight {weight.name!r} holds NaN or infinity, so it stays float", stacklevel=2)
                return False
            return values.size > 0

        return self.once(("is quantisable", weight.scope, weight.name), check)

    def rewrite(self, rule: Callable[["Scope", NodeProto], bool]) -> None:
        """Offer each node to `rule`, which emits what takes its place and returns True, or declines."""
        read_before = _names_read(self.root.graph)
        scopes = list(self.root.innermost_first())
        nodes = [(scope, node) for scope in scopes for node in scope.graph.node]
        replaced = 0
        for scope, node in with_progress(nodes, "Quantising", len(nodes)):
            if rule(scope, node):
                replaced += 1
            else:
                scope.emitted.append(node)
        if not replaced:
            warnings.warn("nothing in the model was quantised with these settings", stacklevel=3)
        for scope in scopes:
            del scope.graph.node[:]
            scope.graph.node.extend(scope.emitted)
        while self._drop(read_before - _names_read(self.root.graph)):
            pass

    def _drop(self, unread: set[str]) -> bool:
        """Remove weights that are no longer read, and the nodes that carried them. Say whether there were any."""
        dropped = False
        for graph in all_graphs(self.root.graph):
            if graph is self.root.graph:
                _remove(graph.input, unread & {tensor.name for tensor in graph.initializer})
            dropped |= _remove(graph.initializer, unread)
            _remove(graph.value_info, unread)
            for index, node in reversed(list(enumerate(graph.node))):
                if operator_of(node) in _WEIGHT_CARRIERS and unread.issuperset(node.output):
                    del graph.node[index]
                    dropped = True
        return dropped


class Scope:
    """One graph, with the names that it can see and the nodes that will replace its own."""

    def __init__(self, editor: Editor, graph: GraphProto, outer: "Scope | None") -> None:
        self.editor = editor
        self.graph = graph
        self.emitted: list[NodeProto] = []
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self._outer = outer
        self._inputs = {info.name for info in graph.input}
        self._producers = {name: node for node in graph.node for name in node.output}
        for node in graph.node:
            if not node.output:
                raise InvalidGraph(f"the {node.op_type} node {node.name!r} has no outputs")
            if operator_of(node) == "Constant" and "value" in (attributes := attributes_of(node)):
                self.stored[node.output[0]] = attributes["value"]

    def innermost_first(self) -> Iterator["Scope"]:
        for node in self.graph.node:
            for graph in subgraphs(node):
                yield from Scope(self.editor, graph, self).innermost_first()
        yield self

    def weight(self, name: str, hops: int = 8) -> Weight | None:
        """What a name stands for, if it is a stored tensor or a few copies and transposes away from one."""
        if name in self.stored:
            return Weight(self, name, tuple(range(len(self.stored[name].dims))))
        node = self._producers.get(name)
        if node is None:
            return self._outer.weight(name, hops) if self._outer and name not in self._inputs else None
        source = self.weight(input_of(node, 0), hops - 1) if hops and operator_of(node) in _WEIGHT_CARRIERS else None
        if source is None or node.op_type == "Identity":
            return source
        perm = attributes_of(node).get("perm")
        return source.transposed(perm) if perm is None or sorted(perm) == list(range(source.rank)) else None

    def float_weight(self, name: str) -> Weight | None:
        weight = self.weight(name)
        return weight if weight and self.editor.is_quantisable(weight) else None

    def emit(self, op: str, *inputs: str, hint: str, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        return self.emit_many(op, *inputs, hints=[hint], **attributes)[0]

    def emit_many(self, op: str, *inputs: str, hints: list[str], **attributes: Any) -> list[str]:
        domain, _, op_type = op.rpartition(".")
        imports = self.editor.model.proto.opset_import
        if domain and all(entry.domain != domain for entry in imports):
            imports.append(helper.make_opsetid(domain, 1))
        outputs = [self.editor.fresh(hint) for hint in hints]
        name = self.editor.fresh(f"{outputs[0]}_{op_type}")
        self.emitted.append(helper.make_node(op_type, inputs, outputs, name, domain=domain or None, **attributes))
        return outputs

    def finish(self, replaced: NodeProto) -> bool:
        """Let the last node emitted give the output of the one that it replaces."""
        self.emitted[-1].output[0] = replaced.output[0]
        return True


def _names_read(root: GraphProto) -> set[str]:
    graphs = list(all_graphs(root))
    operands = {name for graph in graphs for node in graph.node for name in node.input}
    return operands | {info.name for graph in graphs for info in graph.output}


def _all_names(graph: GraphProto) -> Iterator[str]:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    named: list[Any] = [*graph.input, *graph.value_info, *graph.initializer, *sparse, *graph.node]
    yield from (item.name for item in named)
    yield from (name for node in graph.node for name in node.output)


def _remove(items: Any, names: set[str]) -> bool:
    places = [index for index, item in enumerate(items) if item.name in names]
    for index in reversed(places):
        del items[index]
    return bool(places)
