"""Finding things in ONNX's messages."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from onnxjit.errors import InvalidArgument
from onnxjit.graph.ir import Node, Value
from onnxjit.labels import Label
from onnxjit.model.order import in_order

Names = Collection[str] | None
STANDARD_DOMAINS = ("", "ai.onnx")


def name_set(argument: str, names: Names) -> frozenset[str]:
    if isinstance(names, str):
        raise InvalidArgument(f"{argument} must be a list of names, not the string {names!r}")
    return frozenset(names or ())


def operator_of(node: NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def input_of(node: NodeProto, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


def opset_of(model: ModelProto) -> int | None:
    return next((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), None)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in all_graphs(model.graph):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        for attribute in itertools.chain.from_iterable(node.attribute for node in graph.node):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def names_read(root: GraphProto) -> set[str]:
    graphs = list(all_graphs(root))
    operands = {name for graph in graphs for node in graph.node for name in node.input}
    return operands | {info.name for graph in graphs for info in graph.output}


def operands_of(node: NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs read from outside."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [*(name for inner in graph.node for name in operands_of(inner)), *(info.name for info in graph.output)]
        names += [name for name in read if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def sorted_nodes(graph: GraphProto) -> list[NodeProto]:
    """Each after those it reads from."""
    values = {name: Value(name) for node in graph.node for name in node.output}

    def outline(node: NodeProto) -> Node:
        inputs, outputs = [values.get(name) for name in operands_of(node)], [values[name] for name in node.output]
        return Node(node.op_type, inputs, outputs, label=Label(node.op_type, node.name))

    protos = {outline(node): node for node in graph.node}
    return [protos[node] for node in in_order(list(protos))]


def remove_named(items: Any, names: set[str]) -> bool:
    """From a repeated field. Say whether there were any."""
    places = [index for index, item in enumerate(items) if item.name in names]
    for index in reversed(places):
        del items[index]
    return bool(places)
