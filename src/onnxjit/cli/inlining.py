"""An If, a Loop or a Scan as the plain nodes that one feed takes it through."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from onnxjit.tools.protos import all_graphs, attributes_of, input_of

_FIRST_OPSET_WITH_AXES_AS_INPUT = 13
_FIRST_OPSET_WITH_IDENTITY_OF_SEQUENCES = 14


class Inlined:
    """The nodes and weights that replace one node. `taken` are the names that the graph around it uses."""

    def __init__(self, node: NodeProto, taken: set[str], opset: int) -> None:
        self.graph = GraphProto()
        self.conditions: list[str] = []  # the values that decide which nodes these are
        self._node, self._taken, self._opset = node, taken, opset
        self._attributes = attributes_of(node)
        self._prefix = f"{next(filter(None, node.output))}/"

    def branch(self, condition: bool) -> None:
        self.conditions.append(self._node.input[0])
        body = self._body("then_branch" if condition else "else_branch")
        renamed = {name: self._prefix + name for name in _made(body) & self._taken}
        self._give(self._copy(body, renamed))

    def loop(self, count: int) -> None:
        body, node = self._body("body"), self._node
        condition, carried = input_of(node, 1) or self._constant(True), node.input[2:]
        rows = []
        for index in range(count):
            self.conditions.append(condition)
            condition, *results = self._iteration(body, index, [self._constant(index), condition, *carried])
            carried = results[: len(carried)]
            rows.append(results[len(carried) :])
        self.conditions.append(condition)
        self._finish(carried, rows)

    def scan(self, count: int) -> None:
        body, node = self._body("body"), self._node
        states = len(node.input) - self._attributes["num_scan_inputs"]
        carried, rows = node.input[:states], []
        for index in range(count):
            items = []
            for position, name in enumerate(node.input[states:]):
                place = self._constant(count - 1 - index if self._listed("scan_input_directions", position) else index)
                items.append(self._add("Gather", [name, place], axis=self._listed("scan_input_axes", position)))
            results = self._iteration(body, index, [*carried, *items])
            carried = results[:states]
            rows.append(results[states:])
        self._finish(carried, rows)

    def _listed(self, attribute: str, position: int) -> int:
        return self._attributes[attribute][position] if attribute in self._attributes else 0

    def _body(self, attribute: str) -> GraphProto:
        """Without its weights, which all copies share."""
        body = self._attributes[attribute]
        body = _renamed(body, {name: self._prefix + name for name in _stored(body) & self._taken})
        self.graph.initializer.extend(body.initializer)
        self.graph.sparse_initializer.extend(body.sparse_initializer)
        del body.initializer[:], body.sparse_initializer[:]
        return body

    def _iteration(self, body: GraphProto, index: int, inputs: Sequence[str]) -> list[str]:
        names = {name: f"{self._prefix}{index}/{name}" for name in _made(body)}
        return self._copy(body, names | dict(zip((info.name for info in body.input), inputs, strict=True)))

    def _copy(self, body: GraphProto, names: Mapping[str, str]) -> list[str]:
        copy = _renamed(body, names)
        self.graph.node.extend(copy.node)
        return [info.name for info in copy.output]

    def _finish(self, carried: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        stacks = []
        for position, column in enumerate(zip(*rows, strict=True)):
            axis = self._listed("scan_output_axes", position)
            ordered = column[::-1] if self._listed("scan_output_directions", position) else column
            stacks.append(self._add("Concat", [self._unsqueezed(name, axis) for name in ordered], axis=axis))
        self._give([*carried, *stacks])

    def _unsqueezed(self, name: str, axis: int) -> str:
        if self._opset < _FIRST_OPSET_WITH_AXES_AS_INPUT:
            return self._add("Unsqueeze", [name], axes=[axis])
        return self._add("Unsqueeze", [name, self._constant([axis])])

    def _give(self, results: Sequence[str]) -> None:
        pairs = [(inner, outer) for inner, outer in zip(results, self._node.output, strict=False) if outer]
        renamed = {}
        if self._opset < _FIRST_OPSET_WITH_IDENTITY_OF_SEQUENCES:
            made = _made(self.graph).difference(self.conditions)
            renamed = {inner: outer for inner, outer in pairs if inner in made}
        for inner, outer in pairs:
            if renamed.get(inner) != outer:
                self.graph.node.append(helper.make_node("Identity", [inner], [outer], self._node.name))
        self.graph = _renamed(self.graph, renamed)

    def _constant(self, value: Any) -> str:
        return self._add("Constant", [], value=numpy_helper.from_array(np.array(value)))

    def _add(self, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = f"{self._prefix}{op}.{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op, inputs, [name], **attributes))
        return name


def counting(loop: NodeProto, name: str) -> NodeProto:
    """The same Loop, with a further output that has an element for each iteration."""
    copy = NodeProto()
    copy.CopyFrom(loop)
    body = helper.get_node_attr_value(copy, "body")
    copy.output.extend([""] * (len(body.output) - 1 - len(copy.output)) + [name])
    body.node.append(helper.make_node("Identity", [body.input[0].name], [f"{name}/each"]))
    body.output.add(name=f"{name}/each")
    return copy


def defined(graph: GraphProto) -> set[str]:
    return {info.name for info in graph.input} | _stored(graph) | _made(graph)


def _stored(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {x.values.name for x in graph.sparse_initializer}


def _made(graph: GraphProto) -> set[str]:
    return {name for node in graph.node for name in node.output if name}


def _renamed(original: GraphProto, names: Mapping[str, str]) -> GraphProto:
    copy = GraphProto()
    copy.CopyFrom(original)
    for graph in all_graphs(copy):
        for node in graph.node:
            node.input[:], node.output[:] = ([names.get(x, x) for x in ends] for ends in (node.input, node.output))
        for info in (*graph.input, *graph.output, *graph.value_info):
            info.name = names.get(info.name, info.name)
        for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
            tensor.name = names.get(tensor.name, tensor.name)
    return copy
