"""A graph of fixed shapes, as a plugin reads it. Positions in the tables are as in `host`."""

from __future__ import annotations

from collections.abc import Collection
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from onnxjit.graph.dims import concrete
from onnxjit.graph.ir import Graph, Node, Value
from onnxjit.providers.plugin import abi
from onnxjit.providers.plugin.abi import Address, Enum, Object
from onnxjit.providers.plugin.host import API, EP_API, Tensor, Typed, copy_out
from onnxjit.providers.plugin.piece import values_of
from onnxjit.providers.plugin.spelling import CHANNELS_LAST_DOMAIN, IR_VERSION, OPSET

_OPSETS = {b"": OPSET, CHANNELS_LAST_DOMAIN.encode(): OPSET}
_INT, _INTS, _FLOAT, _FLOATS, _STRING = range(1, 6)  # of OrtOpAttrType


class Source:
    """A whole graph. Its names are made up, so they cannot collide and nothing from a model reaches the plugin."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.uses = graph.uses()
        self.numbers = {node: number for number, node in enumerate(graph.nodes)}
        values = values_of(graph)
        self.names = {value: f"v{number}_".encode() for number, value in enumerate(values)}
        self.constants = {value: Tensor(value.known()) for value in values if value.is_constant}

    def name(self, node: Node) -> str:
        return f"n{self.numbers[node]}_"


class ValueView(Typed):
    def __init__(self, value: Value, source: Source) -> None:
        super().__init__(value.dtype, [concrete(dim) for dim in value.shape])
        self.value, self.name = value, source.names[value]
        self.constant = source.constants.get(value)
        self.producer: tuple[NodeView | None, int] = None, 0
        self.consumers: list[tuple[NodeView, int]] = []
        self.is_input = self.is_output = False


class Attribute(Object):
    def __init__(self, name: str, value: Any) -> None:
        super().__init__()
        self.name = name.encode()
        if isinstance(value, str):
            self.kind, self.contents = _STRING, value.encode()
        elif np.size(value) and np.asarray(value).dtype.kind == "f":
            self.kind, self.contents = _FLOATS if np.ndim(value) else _FLOAT, np.float32(value).tobytes()
        else:
            self.kind, self.contents = _INTS if np.ndim(value) else _INT, np.int64(value).tobytes()


class NodeView(Object):
    def __init__(self, graph: GraphView, node: Node, number: int, name: str) -> None:
        super().__init__()
        self.graph, self.node, self.number, self.name = graph, node, number, name.encode()
        self.domain, _, self.op = node.op.encode().rpartition(b".")
        self.inputs = [value and graph.value(value) for value in node.inputs]
        self.outputs = [graph.value(value) for value in node.outputs]
        self.attributes = [Attribute(key, value) for key, value in node.attributes.items() if value is not None]


class GraphView(Object):
    """Some of a graph's nodes, as a graph of their own."""

    def __init__(self, source: Source, nodes: Collection[Node], name: str) -> None:
        super().__init__()
        self.source, self.name = source, name.encode()
        self._values: dict[Value, ValueView] = {}
        self.nodes = [
            NodeView(self, node, source.numbers[node], source.name(node))
            for node in sorted(nodes, key=source.numbers.__getitem__)
        ]
        for node in self.nodes:
            for position, operand in enumerate(node.inputs):
                if operand:
                    operand.consumers.append((node, position))
            for position, result in enumerate(node.outputs):
                result.producer = node, position
        inside = set(nodes)
        for value, view in self._values.items():
            if view.producer[0]:
                view.is_output = not inside.issuperset(source.uses.get(value, ()))
            else:
                view.is_input = not view.constant
        self.inputs = [view for view in self._values.values() if view.is_input]
        self.outputs = [view for view in self._values.values() if view.is_output]
        self.constants = [view for view in self._values.values() if view.constant]

    def value(self, value: Value) -> ValueView:
        if value not in self._values:
            self._values[value] = ValueView(value, self.source)
        return self._values[value]

    def as_one_node(self) -> NodeView:
        node = Node(self.name.decode(), [view.value for view in self.inputs], [])
        node.outputs = [view.value for view in self.outputs]  # set afterwards, so that they keep their producers
        return NodeView(self, node, len(self.source.numbers), self.name.decode())


API.getter(289, c_void_p, lambda value: value.name)
API.getter(290, c_void_p, lambda value: value)
API.getter(324, c_size_t, lambda value: len(value.consumers))
API.getter(326, c_void_p, lambda value: value.constant)
API.getter(327, c_void_p, lambda _: None)  # no constant is in a file
API.getter(328, c_bool, lambda value: value.is_input)
API.getter(329, c_bool, lambda _: False)  # no input is optional
API.getter(330, c_bool, lambda value: value.is_output)
API.getter(331, c_bool, lambda value: value.constant is not None)
API.getter(332, c_bool, lambda _: False)  # there is no outer scope


@API.action(323)
def _get_producer(value: ValueView, node: Address, position: Address) -> None:
    abi.store(node, c_void_p, value.producer[:1])
    abi.store(position, c_size_t, value.producer[1:])


@API.action(325)
def _get_consumers(value: ValueView, nodes: Address, positions: Address, room: int) -> None:
    abi.store(nodes, c_void_p, [node for node, _ in value.consumers[:room]])
    abi.store(positions, c_int64, [position for _, position in value.consumers[:room]])


API.getter(333, c_void_p, lambda graph: graph.name)
API.getter(334, c_void_p, lambda _: b"")  # the model's path
API.getter(335, c_int64, lambda _: IR_VERSION)
API.getter(336, c_size_t, lambda _: len(_OPSETS))
API.listing(338, lambda graph: graph.inputs)
API.listing(340, lambda graph: graph.outputs)
API.listing(342, lambda graph: graph.constants)
API.listing(344, lambda graph: graph.nodes)
API.getter(346, c_void_p, lambda _: None)  # the parent node


@API.action(337)
def _get_opsets(_graph: GraphView, domains: Address, versions: Address, room: int) -> None:
    abi.store(domains, c_void_p, list(_OPSETS)[:room])
    abi.store(versions, c_int64, list(_OPSETS.values())[:room])


def _nodes_at(address: int, count: int) -> list[Node]:
    return [abi.find(handle).node for handle in abi.fetch(address, c_size_t, count)]


@API.query(347)
def _get_view(graph: GraphView, nodes: Address, count: int) -> int:
    return GraphView(graph.source, _nodes_at(nodes, count), graph.name.decode()).given_away()


API.getter(348, c_size_t, lambda node: node.number)
API.getter(349, c_void_p, lambda node: node.name)
API.getter(350, c_void_p, lambda node: node.op)
API.getter(351, c_void_p, lambda node: node.domain)
API.getter(352, c_int, lambda _: OPSET)
API.listing(353, lambda node: node.inputs)
API.listing(355, lambda node: node.outputs)
API.listing(357, lambda _: ())  # implicit inputs
API.listing(359, lambda node: node.attributes)
API.getter(363, c_int, lambda attribute: attribute.kind)
API.getter(364, c_void_p, lambda attribute: attribute.name)
API.listing(365, lambda _: ())  # subgraphs
API.getter(367, c_void_p, lambda node: node.graph)
API.getter(368, c_void_p, lambda _: b"")  # no provider has it yet
EP_API.field(4, lambda node: node.name)  # a fused node is its own compute context


@API.query(361)
def _get_attribute(node: NodeView, name: bytes) -> Attribute | None:
    return next((attribute for attribute in node.attributes if attribute.name == name), None)


@API.action(272)
def _read_attribute(attribute: Attribute, kind: Enum, out: Address, room: int, size: Address) -> None:
    if kind != attribute.kind:
        raise TypeError(f"the attribute {attribute.name.decode()} is of another type")
    abi.store(size, c_size_t, [len(attribute.contents)])
    copy_out(attribute.contents, out, room)


class Claims(Object):
    """The groups of nodes that a plugin offers to compile."""

    def __init__(self) -> None:
        super().__init__()
        self.groups: list[list[Node]] = []


@EP_API.action(2)
def _claim(claims: Claims, nodes: Address, count: int) -> None:
    claims.groups.append(_nodes_at(nodes, count))
