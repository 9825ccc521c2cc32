"""From protobuf messages to graphs: names are resolved, functions inlined and old nodes upgraded."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxjit.errors import InvalidGraph
from onnxjit.graph import ir
from onnxjit.graph.ir import Declared, Graph, Node, Value
from onnxjit.graph.operator import require
from onnxjit.labels import Label
from onnxjit.model import functions, order, ports, validate
from onnxjit.model.official import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
)
from onnxjit.model.protobuf import text
from onnxjit.model.tensors import TensorReader
from onnxjit.model.type_check import TypeChecker
from onnxjit.model.upgrade import upgrade

# Operators that only one session has. For each name, a function turns a node of some opset into one that can run.
Foreign = Mapping[str, Callable[[Node, int | None], Node]]

_FIRST_IR_WITH_OVERRIDES = 4
_COUNTING_OUTPUTS = ("Split", "If", "Loop", "Scan", "SequenceMap")
_CONSTANT_TYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
# These make their subgraphs' inputs to suit what is declared. Other operators' subgraphs take what they are given.
_GENERATING = {f"com.microsoft.{name}" for name in ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")}


@dataclass
class _Scope:
    """What the names in one graph, or in one call of a function, stand for."""

    opsets: Mapping[str, int]
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)  # None for an input that a call left out
    arguments: Mapping[str, _Attribute] = field(default_factory=dict)

    def define(self, name: str, value: Value | None) -> None:
        if name in self.values.maps[0]:
            raise ValueError(f"{name!r} is defined twice")
        self.values[name] = value

    def find(self, name: str) -> Value | None:
        try:
            return self.values[name]
        except KeyError:
            raise ValueError(f"{name!r} is not an input, a weight or the output of any node") from None


@dataclass
class _Attribute:
    proto: AttributeProto
    scope: _Scope  # where it was written, which for a function's argument is not where it is used


class GraphReader:
    def __init__(
        self, model: ModelProto, tensors: TensorReader, fixed_dims: Mapping[str, int], foreign: Foreign
    ) -> None:
        self.model = model
        self.tensors = tensors
        self.fixed_dims = fixed_dims
        self.foreign = foreign
        self.functions = functions.Functions.of(model)
        self.checker = validate.NodeChecker()
        self.types = TypeChecker()
        self.node_count = 0

    def read(self) -> Graph:
        functions.survey(self.model.graph, self.functions, self.foreign)
        # Files from before opsets existed mean the first.
        opsets = functions.opset_versions(self.model.opset_import) or {"": 1}
        try:
            return self._graph(self.model.graph, _Scope(opsets), depth=0)
        except ValueError as error:
            raise InvalidGraph(str(error)) from error

    def _graph(self, proto: GraphProto, outer: _Scope, depth: int) -> Graph:
        scope = replace(outer, values=outer.values.new_child())
        graph = Graph([], [], [])
        weights = self._weights(proto)
        for info in proto.input:
            name = text(info.name)
            if name in weights and (depth or self.model.ir_version < _FIRST_IR_WITH_OVERRIDES):
                continue
            value = Value(name, declared=Declared() if depth else self._declared_input(info))
            scope.define(name, value)
            if not depth:
                self.types.declare(value, ports.type_string(info.type))
            if name in weights:
                graph.bound[value] = weights.pop(name)
                validate.check_default(value, graph.bound[value])
            else:
                graph.inputs.append(value)
        for name, weight in weights.items():
            scope.define(name, weight)
        self._nodes(proto.node, scope, graph.nodes, depth, {})
        graph.outputs = [self._output(info, scope, graph.nodes, depth) for info in proto.output]
        graph.nodes = order.in_order(graph.nodes)
        return graph

    def _weights(self, proto: GraphProto) -> dict[str, Value]:
        """Of two weights with one name, the later counts: some exporters repeat shared ones."""
        stored: list[tuple[str, TensorProto | SparseTensorProto]] = [(t.name, t) for t in proto.initializer]
        stored += [(t.values.name, t) for t in proto.sparse_initializer]
        weights = {}
        for raw_name, tensor in stored:
            name = text(raw_name)
            try:
                weights[name] = Value.of(self.tensors.read(tensor), name)
            except (ValueError, MemoryError) as error:
                raise InvalidGraph(f"the weight {name!r} cannot be read: {error}") from error
        return weights

    def _declared(self, info: ValueInfoProto) -> Declared:
        try:
            return ports.declared(info.type, self.fixed_dims)
        except ValueError as error:
            raise ValueError(f"the type of {text(info.name)!r} is not valid: {error}") from error

    def _declared_input(self, info: ValueInfoProto) -> Declared:
        """Exporters write an empty shape for one that they do not know, and onnxruntime lets any array pass for it."""
        declared = self._declared(info)
        return declared._replace(shape=declared.shape or None)

    def _output(self, info: ValueInfoProto, scope: _Scope, nodes: list[Node], depth: int) -> Value:
        name, declared = text(info.name), self._declared(info)
        value = scope.find(name)
        if value is None:
            raise ValueError(f"the output {name!r} is an input that was left out")
        if not depth:
            self.types.check_output(value, name, ports.type_string(info.type))
            return value
        if value.is_constant:
            return replace(value, declared=declared)
        is_own_result = name in scope.values.maps[0] and value.producer is not None
        if not is_own_result:
            # An input or an outer value has a declaration of its own.
            nodes.append(_forward(value, Value(name)))
            value = nodes[-1].output
        value.declared = declared
        return value

    def _nodes(
        self, protos: Iterable[NodeProto], scope: _Scope, nodes: list[Node], depth: int, results: Mapping[str, Value]
    ) -> None:
        """Add to `nodes`. `results` are values that already exist for some names: the outputs of a call."""
        functions.check_depth(depth)
        # Every output is defined before any input is looked up, since a file's nodes may be out of order.
        pending: list[tuple[NodeProto, str, list[Value]]] = []
        label = ""
        try:
            for proto in protos:
                self.node_count += 1
                names, domain = _output_names(proto), functions.domain_name(proto.domain)
                label = Label(text(proto.op_type), text(proto.name) or next(filter(None, names), ""), domain)
                if proto.op_type == "Constant" and not domain:
                    self._constant(proto, names, scope, depth)
                    continue
                outputs = [results.get(name) or Value(name) for name in names]
                for name, output in zip(names, outputs, strict=True):
                    if name:
                        scope.define(name, output)
                pending.append((proto, label, outputs))
            functions.check_size(self.node_count)
            for proto, label, outputs in pending:
                self._node(proto, label, outputs, scope, nodes, depth)
        except (ValueError, MemoryError) as error:
            raise InvalidGraph(f"{label} is not valid: {error}") from error

    def _constant(self, proto: NodeProto, names: list[str], scope: _Scope, depth: int) -> None:
        attributes = _attributes(proto, scope)
        require(len(names) == 1 and not proto.input, "it must have one output and no input")
        # Old files use the newer attributes too.
        kept = validate.newest_form("Constant").accept({name: a.proto for name, a in attributes.items()})
        require(len(kept) == 1, "it must have exactly one value")
        contents = self._attribute(attributes[kept[0]], depth)
        array = np.asarray(contents, _CONSTANT_TYPES.get(kept[0].removesuffix("s")))
        scope.define(names[0], Value.of(array, names[0]))

    def _node(
        self, proto: NodeProto, label: str, outputs: list[Value], scope: _Scope, nodes: list[Node], depth: int
    ) -> None:
        inputs = [scope.find(text(name)) if name else None for name in proto.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = _attributes(proto, scope)
        if function := self.functions.called_by(proto):
            self._inline(function, inputs, outputs, attributes, scope, nodes, depth + 1)
            return
        domain = functions.domain_name(proto.domain)
        version = scope.opsets.get(domain)
        if bind := self.foreign.get(op := functions.operator_name(domain, proto.op_type)):
            converted = {name: self._attribute(attribute, depth) for name, attribute in attributes.items()}
            nodes.append(bind(Node(op, inputs, outputs, converted, label), version))
            return
        form = self.checker.form(domain, text(proto.op_type), version)
        form.check_operands(inputs, len(outputs))
        kept = form.accept({name: attribute.proto for name, attribute in attributes.items()})
        converted = {name: self._attribute(attributes[name], depth) for name in kept}
        if form.types:
            self.types.check_node(proto.op_type, form.types, inputs, outputs, converted)
        node = Node(op, inputs, outputs, converted, label)
        if node.op == "Loop":
            _give_declared_ranks(converted["body"], attributes["body"].proto.g)
        if node.op in _GENERATING:
            for name, subgraph in node.subgraphs().items():
                self._declare_inputs(subgraph, attributes[name].proto.g)
        node.captures = ir.free_values(node.subgraphs().values())
        for current in upgrade(node, version):
            self.checker.check_current(current)
            nodes.append(current)

    def _declare_inputs(self, graph: Graph, proto: GraphProto) -> None:
        infos = {text(info.name): info for info in proto.input}
        for value in graph.inputs:
            value.declared = self._declared_input(infos[value.name])

    def _inline(
        self,
        function: FunctionProto,
        inputs: list[Value | None],
        outputs: list[Value],
        attributes: Mapping[str, _Attribute],
        caller: _Scope,
        nodes: list[Node],
        depth: int,
    ) -> None:
        fits = len(inputs) <= len(function.input) and len(outputs) <= len(function.output)
        require(fits, f"the function has {len(function.input)} inputs and {len(function.output)} outputs")
        opsets = {**caller.opsets, **functions.opset_versions(function.opset_import)}
        scope = _Scope(opsets)
        defaults = {text(a.name): _Attribute(a, _Scope(opsets, scope.values)) for a in function.attribute_proto}
        scope.arguments = {**defaults, **attributes}
        for index, name in enumerate(function.input):
            scope.define(text(name), inputs[index] if index < len(inputs) else None)
        results = list(zip(map(text, function.output), outputs, strict=False))
        self._nodes(function.node, scope, nodes, depth, dict(results))
        for name, output in results:
            value = scope.find(name)
            if value is None:
                raise ValueError(f"the function returns its input {name!r}, which was left out")
            if output.producer is None:
                nodes.append(_forward(value, output))

    def _attribute(self, attribute: _Attribute, depth: int) -> Any:
        proto = attribute.proto
        match validate.attribute_type(proto):
            case AttributeProto.INT:
                return proto.i
            case AttributeProto.FLOAT:
                return proto.f
            case AttributeProto.STRING:
                return text(proto.s)
            case AttributeProto.INTS:
                return list(proto.ints)
            case AttributeProto.FLOATS:
                return list(proto.floats)
            case AttributeProto.STRINGS:
                return [text(string) for string in proto.strings]
            case AttributeProto.TENSOR:
                return self.tensors.read(proto.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.tensors.read(proto.sparse_tensor)
            case AttributeProto.TENSORS | AttributeProto.SPARSE_TENSORS:
                return [*map(self.tensors.read, proto.tensors), *map(self.tensors.read, proto.sparse_tensors)]
            case AttributeProto.TYPE_PROTO:
                return ports.type_string(proto.tp)
            case AttributeProto.GRAPH:
                return self._graph(proto.g, attribute.scope, depth + 1)
        raise ValueError(f"the attribute {text(proto.name)!r} has a type that no operator takes")


def _attributes(node: NodeProto, scope: _Scope) -> dict[str, _Attribute]:
    """A node's attributes. One that refers to an argument which the call left out is left out too."""
    attributes = {}
    for proto in node.attribute:
        name = text(proto.name)
        if name in attributes:
            raise ValueError(f"it has the attribute {name!r} twice")
        if not proto.ref_attr_name:
            attributes[name] = _Attribute(proto, scope)
        elif argument := scope.arguments.get(text(proto.ref_attr_name)):
            attributes[name] = argument
    return attributes


def _output_names(node: NodeProto) -> list[str]:
    """Without the blanks at the end, unless the number of outputs is part of the node's meaning."""
    names = [text(name) for name in node.output]
    while len(names) > 1 and not names[-1] and node.op_type not in _COUNTING_OUTPUTS:
        names.pop()
    return names


def _give_declared_ranks(body: Graph, proto: GraphProto) -> None:
    """A Loop's iteration number and condition are scalars, but some exporters' bodies declare them as vectors."""
    for position, (value, info) in enumerate(zip(body.inputs[:2], proto.input, strict=False)):
        if len(info.type.tensor_type.shape.dim) == 1:
            body.inputs[position] = Value(value.name)
            operands: list[Value | None] = [body.inputs[position], Value.of(np.ones(1, np.int64))]
            body.nodes.insert(0, Node("Reshape", operands, [value], label=Label("Reshape", value.name)))


def _forward(value: Value, output: Value) -> Node:
    return Node("Identity", [value], [output], label=Label("Identity", output.name))
