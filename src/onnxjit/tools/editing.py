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
from onnxjit.tools.model_file import ONNXModel
from onnxjit.tools.progress import with_progress
from onnxjit.tools.protos import (
    all_graphs,
    attributes_of,
    input_of,
    names_read,
    operator_of,
    remove_named,
    sorted_nodes,
    subgraphs,
)

Made = TypeVar("Made")
Rule = Callable[["Scope", NodeProto], bool]

_WEIGHT_CARRIERS = ("Constant", "Identity", "Transpose")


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


class FreshNames:
    def __init__(self, root: GraphProto) -> None:
        self._taken = {name for graph in all_graphs(root) for name in _all_names(graph)}
        self.given: set[str] = set()

    def __call__(self, hint: str) -> str:
        candidates = itertools.chain([hint], (f"{hint}_{number}" for number in itertools.count(2)))
        name = next(name for name in candidates if name not in self._taken and name not in self.given)
        self.given.add(name)
        return name


class Editor:
    def __init__(self, model: ONNXModel) -> None:
        self.model = model
        self.root = Scope(self, model.proto.graph, None)
        self.fresh = FreshNames(self.root.graph)
        self._made: dict[Hashable, Any] = {}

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

    def quantise(self, rule: Rule) -> None:
        if not self.rewrite(rule, "Quantising"):
            warnings.warn("nothing in the model was quantised with these settings", stacklevel=3)

    def rewrite(self, rule: Rule, activity: str) -> bool:
        """Offer each node to `rule`, which emits what takes its place and returns True, or declines. Say if any was."""
        read_before = names_read(self.root.graph)
        scopes = list(self.root.innermost_first())
        nodes = [(scope, node) for scope in scopes for node in sorted_nodes(scope.graph)]
        replaced = False
        for scope, node in with_progress(nodes, activity, len(nodes)):
            if rule(scope, node):
                replaced = True
            else:
                scope.emitted.append(node)
        for scope in scopes:
            del scope.graph.node[:]
            scope.graph.node.extend(scope.emitted)
        self.drop_unread(read_before | self.fresh.given)
        return replaced

    def drop_unread(self, candidates: set[str]) -> None:
        """Remove those of these weights and results that nothing reads."""
        while self._drop((candidates - names_read(self.root.graph)) | {""}):
            pass

    def _drop(self, unread: set[str]) -> bool:
        dropped = False
        for graph in all_graphs(self.root.graph):
            if graph is self.root.graph:
                remove_named(graph.input, unread & {tensor.name for tensor in graph.initializer})
            dropped |= remove_named(graph.initializer, unread)
            remove_named(graph.value_info, unread)
            for index, node in reversed(list(enumerate(graph.node))):
                if unread.issuperset(node.output):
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

    def define(self, name: str, array: Array) -> None:
        """Let a weight of this graph take the place of a node's result."""
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        self.stored[name] = self.graph.initializer[-1]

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


def _all_names(graph: GraphProto) -> Iterator[str]:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    named: list[Any] = [*graph.input, *graph.value_info, *graph.initializer, *sparse, *graph.node]
    yield from (item.name for item in named)
    yield from (name for node in graph.node for name in node.output)
