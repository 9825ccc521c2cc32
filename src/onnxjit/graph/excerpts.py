"""Naming a part of a graph in plain numbers, so that a cached plan can say which graphs it leads to."""

from typing import NamedTuple

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.ir import Graph, Origin, Origins, Value
from onnxjit.graph.specialise import forwarder


class Excerpt(NamedTuple):
    """A graph that specialisation closed off. It holds nothing that was fed."""

    inputs: list[int]
    outputs: list[int]
    nodes: list[int | list[int]]  # a pair forwards the result of an inlined branch to its If's output
    bound: list[int]  # the values that stand for the same constants as in the whole
    known: list[tuple[int, str, list[int], str]]  # small constants: the value, dtype, shape and bytes in hexadecimal
    origins: list[tuple[list[int], list[int] | None] | None]
    carried: int | None
    unrounded: list[int]


class Numbering:
    """A graph's nodes and values, those of its subgraphs included, in an order that every process agrees on."""

    def __init__(self, whole: Graph) -> None:
        self._whole, self._nodes = whole, list(whole.walk())
        graphs = [whole, *(subgraph for node in self._nodes for subgraph in node.subgraphs().values())]
        at_edges = (value for graph in graphs for value in (*graph.inputs, *graph.bound, *graph.outputs))
        inside = (value for node in self._nodes for value in (*node.reads(), *node.outputs))
        self._values = list(dict.fromkeys([*at_edges, *inside]))
        self._node_numbers = {node: number for number, node in enumerate(self._nodes)}
        self._value_numbers = {value: number for number, value in enumerate(self._values)}
        self._makers = {value: node for node in self._nodes for value in node.outputs}

    def excerpt(self, part: Graph) -> Excerpt:
        number = self._value_numbers.__getitem__
        nodes: list[int | list[int]] = [
            self._node_numbers[node] if node in self._node_numbers else [number(node.input(0)), number(node.output)]
            for node in part.nodes
        ]
        inherited = [number(value) for value in part.bound if value in self._whole.bound]
        known = [
            (number(value), constant.dtype.name, list(constant.known().shape), constant.known().tobytes().hex())
            for value, constant in part.bound.items()
            if value not in self._whole.bound
        ]
        origins = [_plain(part.origins.get(value)) for value in part.inputs]
        inputs, outputs = [*map(number, part.inputs)], [*map(number, part.outputs)]
        return Excerpt(inputs, outputs, nodes, inherited, known, origins, part.carried, sorted(part.unrounded))

    def graph(self, excerpt: Excerpt) -> Graph:
        values, makers = self._values, self._makers
        nodes = [
            self._nodes[entry]
            if isinstance(entry, int)
            else forwarder(values[entry[0]], values[entry[1]], makers[values[entry[1]]].label)
            for entry in excerpt.nodes
        ]
        bound = {values[number]: self._whole.bound[values[number]] for number in excerpt.bound}
        for number, dtype, shape, content in excerpt.known:
            array = np.frombuffer(bytes.fromhex(content), dtypes.from_name(dtype)).reshape(shape)
            bound[values[number]] = Value.of(array, values[number].name)
        inputs, outputs = [values[n] for n in excerpt.inputs], [values[n] for n in excerpt.outputs]
        origins = {value: _origins(*plain) for value, plain in zip(inputs, excerpt.origins, strict=True) if plain}
        return Graph(inputs, outputs, nodes, bound, False, origins, excerpt.carried, frozenset(excerpt.unrounded))


def _plain(origins: Origins | None) -> tuple[list[int], list[int] | None] | None:
    if origins is None:
        return None
    return [*map(int, origins.axes)], None if origins.elements is None else [*map(int, origins.elements)]


def _origins(axes: list[int], elements: list[int] | None) -> Origins:
    return Origins([*map(Origin, axes)], None if elements is None else [*map(Origin, elements)])
