"""Lowering the pieces of a partition, and what passes between them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from onnxjit.graph.builder import DIMS, Builder
from onnxjit.graph.ir import Graph, Node, Value
from onnxjit.labels import Label
from onnxjit.providers.interface import Buffer, Form, Provider, Step, failures_of
from onnxjit.providers.partition import Partition, Piece

_PLAIN = Form()


def lower(partition: Partition, inputs: Sequence[Buffer]) -> tuple[list[Step], list[Buffer]]:
    """The steps of the whole graph, and the buffers that then hold its outputs."""
    return _Assembly(partition, inputs).finish()


class _Assembly:
    def __init__(self, partition: Partition, inputs: Sequence[Buffer]) -> None:
        self._partition, self._cpu = partition, partition.providers[-1]
        self._uses = partition.graph.uses()
        self._steps: list[Step] = []
        # Each form of a value is made once. They are told apart by identity, so no name can collide.
        self._held = {value: {_PLAIN: buffer} for value, buffer in zip(partition.graph.inputs, inputs, strict=True)}

    def finish(self) -> tuple[list[Step], list[Buffer]]:
        for piece in self._partition.pieces:
            self._add(piece)
        outputs = self._partition.graph.outputs
        self._convert([(value, _PLAIN) for value in outputs if not value.is_constant])
        return self._steps, [Buffer.holding(v) if v.is_constant else self._held[v][_PLAIN] for v in outputs]

    def _add(self, piece: Piece) -> None:
        provider, inside = piece.provider, set(piece.nodes)
        outputs = [value for node in piece.nodes for value in node.outputs if self._leaves(value, inside)]
        if not outputs and provider is not self._cpu:
            return
        nodes, constants = self._with_rematerialised(piece)
        made = {value for node in nodes for value in node.outputs} | constants.keys()
        inputs = list(dict.fromkeys(v for node in nodes for v in node.reads() if not v.is_constant and v not in made))
        if dims := [value for value in inputs if value not in self._held]:
            self._add_dims(dims)

        graph = _copy(Graph(inputs, outputs, nodes), constants)
        with failures_of(provider.name, exempt=provider is self._cpu):
            wanted = list(zip(inputs, _forms(provider, graph.inputs, graph), strict=True))
            offered = _forms(provider, graph.outputs, graph)
        self._convert(wanted)
        with failures_of(provider.name, exempt=provider is self._cpu):
            steps, results = provider.lower(graph, [self._held[value][form] for value, form in wanted])
            self._held |= {value: {form: buffer} for value, form, buffer in zip(outputs, offered, results, strict=True)}
        self._steps += steps

    def _leaves(self, value: Value, inside: set[Node]) -> bool:
        readers = self._uses.get(value, [])
        return None in readers if value.producer in self._partition.rematerialised else not inside.issuperset(readers)

    def _with_rematerialised(self, piece: Piece) -> tuple[list[Node], dict[Value, Value]]:
        """The piece's nodes with the rematerialised ones that it takes, and constants for those that it declines."""
        rematerialised, declined = self._partition.rematerialised, self._partition.declined[piece.provider]
        nodes, constants = set(piece.nodes), {}
        waiting = [value for node in piece.nodes for value in node.reads()]
        while waiting:
            value = waiting.pop()
            node = value.producer
            if node is None or node not in rematerialised or node in nodes:
                continue
            if node not in declined:
                nodes.add(node)
                waiting += node.reads()
            elif node.op != DIMS:
                constants[value] = Value.of(self._partition.constants.contents(value), value.name)
        return sorted(nodes, key=self._partition.order.__getitem__), constants

    def _add_dims(self, values: list[Value]) -> None:
        """Have the CPU write out dims that a provider cannot."""
        steps, results = self._cpu.lower(_copy(Graph([], values, [v.producer for v in values if v.producer]), {}), [])
        self._steps += steps
        self._held |= {value: {_PLAIN: buffer} for value, buffer in zip(values, results, strict=True)}

    def _convert(self, wanted: Iterable[tuple[Value, Form]]) -> None:
        """Have the CPU make those of these forms that do not exist yet."""
        for value, form in wanted:
            held = self._held[value]
            if form not in held:
                source = _PLAIN if _PLAIN in held else next(iter(held))
                steps, [held[form]] = self._cpu.lower(_conversion(value, source, form), [held[source]])
                self._steps += steps


def _copy(graph: Graph, constants: dict[Value, Value]) -> Graph:
    """One that shares only constants with the original. Values keep what is known of their contents."""
    copies = constants | {value: replace(value, producer=None) for value in graph.inputs}
    nodes = []
    for node in graph.nodes:
        copies |= {value: replace(value) for value in node.outputs}
        inputs = [value and copies.get(value, value) for value in node.inputs]
        outputs, captures = [copies[v] for v in node.outputs], [copies.get(v, v) for v in node.captures]
        nodes.append(Node(node.op, inputs, outputs, dict(node.attributes), node.label, captures))
    return Graph([copies[value] for value in graph.inputs], [copies[value] for value in graph.outputs], nodes)


def _forms(provider: Provider, values: Sequence[Value], piece: Graph) -> list[Form]:
    """Spelt so that equal forms compare equal."""
    forms = []
    for value in values:
        dtype, axes = provider.form(value, piece)
        is_cast = dtype is not None and dtype != value.dtype
        is_transposed = axes is not None and list(axes) != sorted(axes)
        forms.append(Form(dtype if is_cast else None, axes if is_transposed else None))
    return forms


def _conversion(value: Value, source: Form, target: Form) -> Graph:
    b = Builder()
    b.label = Label("Convert", value.name)
    x = start = Value(value.name, source.type_of(value))
    if source.axes:
        x = b.Transpose(x, perm=np.argsort(source.axes).tolist())
    x = b.cast(b.cast(x, value.dtype), target.type_of(value).dtype)
    if target.axes:
        x = b.Transpose(x, perm=list(target.axes))
    return Graph([start], [x], b.nodes)
