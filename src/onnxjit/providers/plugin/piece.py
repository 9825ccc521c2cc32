"""A piece of a graph as plain data, from which a graph of fixed shapes can be made for any values of its dims."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, Expr, simplify, structure
from onnxjit.graph.ir import Graph, Node, TensorType, Value


def is_settled(node: Node) -> bool:
    """Whether its results follow from the dims, so that a backend sees constants in its place."""
    return all(value.contents is not None for value in node.outputs)


def values_of(graph: Graph) -> list[Value]:
    inner = (value for node in graph.nodes for value in (*node.reads(), *node.outputs))
    return list(dict.fromkeys([*graph.inputs, *inner, *graph.outputs]))


def describe(graph: Graph) -> tuple[dict[str, Any], list[Dim]]:
    """The description, and the dims that it leaves open."""
    open_dims: dict[object, tuple[int, Dim]] = {}

    def spelt(dim: Dim) -> int | list[int]:
        """An open dim is its position, in a list."""
        dim = simplify(dim)
        return [open_dims.setdefault(structure(dim), (len(open_dims), dim))[0]] if isinstance(dim, Expr) else int(dim)

    def described(value: Value) -> dict[str, Any]:
        entry: dict[str, Any] = {"dtype": value.dtype.name, "shape": [*map(spelt, value.shape)]}
        if value.contents is not None and value.contents.dtype == value.dtype:
            entry["array"] = value.contents
        elif value.contents is not None:
            entry["elements"] = [*map(spelt, value.contents.flat)]
        return entry

    nodes = [node for node in graph.nodes if not is_settled(node)]
    numbers = {value: number for number, value in enumerate(values_of(Graph(graph.inputs, graph.outputs, nodes)))}
    description = {
        "values": [*map(described, numbers)],
        "inputs": [numbers[value] for value in graph.inputs],
        "outputs": [numbers[value] for value in graph.outputs],
        "nodes": [
            {
                "op": node.op,
                "label": node.label,
                "attributes": node.attributes,
                "inputs": [value and numbers[value] for value in node.inputs],
                "outputs": [numbers[value] for value in node.outputs],
            }
            for node in nodes
        ],
    }
    return description, [dim for _, dim in open_dims.values()]


def instantiate(description: Mapping[str, Any], dims: Sequence[int]) -> Graph:
    """It has the nodes that are not settled, in their order."""

    def sizes(spelt: list[int | list[int]]) -> tuple[int, ...]:
        return tuple(dims[dim[0]] if isinstance(dim, list) else dim for dim in spelt)

    def made(entry: Mapping[str, Any]) -> Value:
        dtype, shape = dtypes.from_name(entry["dtype"]), sizes(entry["shape"])
        if "elements" in entry:
            return Value.of(np.array(sizes(entry["elements"]), dtype).reshape(shape))
        return Value.of(entry["array"]) if "array" in entry else Value(type=TensorType(dtype, shape))

    values = [*map(made, description["values"])]
    nodes = [
        Node(
            node["op"],
            [None if number is None else values[number] for number in node["inputs"]],
            [values[number] for number in node["outputs"]],
            dict(node["attributes"]),
            node["label"],
        )
        for node in description["nodes"]
    ]
    return Graph([values[n] for n in description["inputs"]], [values[n] for n in description["outputs"]], nodes)
