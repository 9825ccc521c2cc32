"""The type of each value in a model file.

A node is typed by the compiler's rule for its operator. Where that cannot tell, ONNX's own inference is asked, and
then what the file states.
"""

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

import onnxjit.ops.catalogue  # noqa: F401 (importing it defines the operators)
from onnxjit import errors
from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder, holds_dims
from onnxjit.graph.dims import NeedsData, same
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Graph, TensorType, Value
from onnxjit.graph.operator import REJECTIONS
from onnxjit.limits import MAX_SYMBOLIC_ELEMENTS
from onnxjit.model.reader import GraphReader
from onnxjit.model.source import ModelSource
from onnxjit.model.tensors import TensorReader
from onnxjit.tools.named_dims import UNKNOWN, NamedDims
from onnxjit.tools.protos import all_graphs, attributes_of, input_of, operands_of, operator_of, sorted_nodes, subgraphs

# A tensor whose rank is known is a value. Anything else is ONNX's message, which is empty if nothing is known.
Typed: TypeAlias = Value | TypeProto
Names: TypeAlias = ChainMap[str, Typed]

INT_MAX = 2**31 - 1
_CODES = {element.code for element in dtypes.ELEMENTS}


class OneNode:
    """Makes models of single nodes, so that one which is unknown or invalid costs only its own results."""

    def __init__(self, model: ModelProto, tensors: TensorReader) -> None:
        self._tensors = tensors
        self._empty = ModelProto(ir_version=onnx.IR_VERSION, opset_import=model.opset_import, functions=model.functions)

    def model(self, node: NodeProto) -> ModelProto:
        model = ModelProto()
        model.CopyFrom(self._empty)
        model.graph.node.append(node)
        for name in filter(None, node.output):
            model.graph.output.add(name=name)
        return model

    def apply(self, builder: Builder, node: NodeProto, operands: Mapping[str, Value]) -> list[Value] | None:
        """Its named results, or None if the rules cannot tell. A node that is not valid raises."""
        model = self.model(node)
        for name in operands:
            model.graph.input.add(name=name)
        with contextlib.suppress(errors.NotImplemented):
            graph = GraphReader(model, self._tensors, {}, {}).read()
            with contextlib.suppress(NeedsData, *REJECTIONS):
                return _traced(builder, graph, operands.values())
        return None


def _traced(builder: Builder, graph: Graph, operands: Iterable[Value]) -> list[Value]:
    traced = dict(zip(graph.inputs, operands, strict=True))
    for node in graph.nodes:
        inputs = [value and traced.get(value, value) for value in node.inputs]
        traced.update(zip(node.outputs, builder.emit(node.op, inputs, node.attributes, len(node.outputs)), strict=True))
    return [traced.get(value, value) for value in graph.outputs]


def annotate(
    model: ModelProto,
    tensors: TensorReader | None = None,
    int_max: int = INT_MAX,
    merges: bool = False,
    guesses: bool = False,
    *,
    keeps_ports: bool = False,
) -> None:
    """Fill in `value_info` and the types of inputs and outputs. Large weights are not read.

    With `keeps_ports`, an input or output that has a type stays as it is.
    """
    _Annotator(model, tensors or TensorReader(ModelSource(b"")), int_max, merges, guesses).annotate(
        model.graph, keeps_ports
    )


class _Annotator:
    def __init__(self, model: ModelProto, tensors: TensorReader, int_max: int, merges: bool, guesses: bool) -> None:
        infos = (info for graph in all_graphs(model.graph) for info in (*graph.input, *graph.output, *graph.value_info))
        self._dims = NamedDims(_dim_names(infos), int_max, merges)
        self._builder = Builder(scope=self._dims)
        self._tensors = tensors
        self._one_node = OneNode(model, self._tensors)
        self._guesses = guesses
        # The last visit to each graph. Types are written at the end, when no more sizes will merge.
        self._visits: dict[int, tuple[GraphProto, Sequence[Typed], Names]] = {}

    def annotate(self, root: GraphProto, keeps_ports: bool) -> None:
        self._graph(root, ChainMap(), [self._read(info.type, least=1) for info in root.input])
        for graph, inputs, names in self._visits.values():
            del graph.value_info[:]
            for name in (name for node in graph.node for name in node.output if name and _is_typed(names[name])):
                graph.value_info.add(name=name, type=self._written(names[name]))
            outputs = [(info, names[info.name]) for info in graph.output]
            for info, found in (*zip(graph.input, inputs, strict=False), *outputs):
                if not (keeps_ports and _is_typed(info.type)):
                    _state(info, self._written(found))

    def _graph(self, graph: GraphProto, outer: Names, inputs: Sequence[Typed]) -> list[Typed]:
        names = outer.new_child({info.name: given for info, given in zip(graph.input, inputs, strict=False)})
        # A weight that is listed as an input too is taken at its word, as old exporters list them all,
        # unless that input has a named size.
        defaults = {info.name for info in graph.input if _dim_names([info]) - {""}}
        names.update({tensor.name: self._weight(tensor) for tensor in graph.initializer if tensor.name not in defaults})
        for sparse in graph.sparse_initializer:
            names[sparse.values.name] = self._read(helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims))
        stated = {info.name: info.type for info in (*graph.value_info, *graph.output)}
        for node in sorted_nodes(graph):
            _require_defined(operands_of(node), names)
            if not node.output:
                raise errors.InvalidGraph(f"the {node.op_type} node {node.name!r} has no outputs")
            for name, found in zip(filter(None, node.output), self._node(node, names), strict=True):
                names[name] = found if _is_typed(found) else self._assumed(node, names, stated.get(name))
        self._visits[id(graph)] = graph, inputs, names
        _require_defined((info.name for info in graph.output), names)
        return [names[info.name] for info in graph.output]

    def _subgraph(self, graph: GraphProto, outer: Names, inputs: Sequence[Typed]) -> list[Typed]:
        with self._dims.conditionally():
            return self._graph(graph, outer, inputs)

    def _weight(self, tensor: TensorProto) -> Typed:
        if math.prod(tensor.dims) <= MAX_SYMBOLIC_ELEMENTS:
            with contextlib.suppress(ValueError, errors.Error):  # its file need not be at hand
                return Value.of(self._tensors.read(tensor))
        return self._read(helper.make_tensor_type_proto(tensor.data_type, tensor.dims))

    def _node(self, node: NodeProto, names: Names) -> Sequence[Typed]:
        op = operator_of(node)
        if op == "Constant" and (tensor := attributes_of(node).get("value")):
            return [self._weight(tensor)]
        if op == "Identity" and input_of(node, 0):
            return [names[node.input[0]]]
        if op == "If":
            _require_subgraphs(node, "then_branch", "else_branch")
            branches = [self._subgraph(graph, names, []) for graph in subgraphs(node)]
            results = [self._either(*pair) for pair in zip(*branches, strict=False)]
        elif op == "Loop":
            _require_subgraphs(node, "body")
            results = self._loop(node, names)
        else:
            return self._by_rule(node, names) or self._by_onnx(node, names)
        if len(results) != len(node.output):
            raise errors.InvalidGraph(f"the {op} node {node.name!r} and its subgraph have other numbers of outputs")
        return [result for name, result in zip(node.output, results, strict=True) if name]

    def _by_rule(self, node: NodeProto, names: Names) -> list[Value] | None:
        operands = {name: each if isinstance(each := names[name], Value) else Value() for name in node.input if name}
        if any(subgraphs(node)) or _chooses_by_size(node, operands):
            return None
        results = self._one_node.apply(self._builder, node, operands)
        self._builder.nodes.clear()
        return results and [self._with_elements(result) for result in results]

    def _by_onnx(self, node: NodeProto, names: Names) -> list[Typed]:
        model = self._one_node.model(node)
        for name in operands_of(node):
            operand = names[name]
            if isinstance(operand, Value) and operand.constant is not None:
                model.graph.initializer.append(numpy_helper.from_array(operand.constant, name))
            elif _is_typed(operand):
                model.graph.input.add(name=name, type=self._written(operand))
        # ONNX's inference trusts that each input has a type.
        if all(_is_typed(names[name]) for name in node.input if name):
            with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
                model = onnx.shape_inference.infer_shapes(model)
        given = _dim_names(model.graph.input)

        def read(info: ValueInfoProto) -> Typed:
            # ONNX names the sizes that it does not know, and would give another node's the same names.
            for dim in info.type.tensor_type.shape.dim:
                if dim.HasField("dim_param") and dim.dim_param not in given:
                    dim.Clear()
            return self._read(info.type)

        for graph, inferred in zip(subgraphs(node), subgraphs(model.graph.node[0]), strict=True):
            self._subgraph(graph, names, [*map(read, inferred.input)])
        return [*map(read, model.graph.output)]

    def _loop(self, node: NodeProto, names: Names) -> list[Typed]:
        """A carried size holds only if the body gives it back."""
        body = attributes_of(node)["body"]
        defaults = (helper.make_tensor_type_proto(code, None) for code in (TensorProto.INT64, TensorProto.BOOL))
        stated = zip((info.type for info in body.input), defaults, strict=False)
        counters = [self._read(given if _is_typed(given) else default) for given, default in stated]
        # Joining a value with itself forgets its contents.
        carried = [self._either(names[name], names[name]) for name in node.input[2:] if name]
        widened: set[tuple[int, int]] = set()
        while True:
            results = self._subgraph(body, names, [*counters, *carried])[1:]
            pairs = list(zip(carried, results, strict=False))
            changes = {(position, axis) for position, pair in enumerate(pairs) for axis in _changes(*pair)}
            if changes <= widened:
                break
            widened |= changes
            carried = [self._either(*pair) for pair in pairs]
        count, rows = self._dims.new_size(), results[len(carried) :]
        stacks = [Value(type=TensorType(r.dtype, (count, *r.shape))) if isinstance(r, Value) else r for r in rows]
        return [*map(self._either, carried, results), *stacks]

    def _either(self, one: Typed, other: Typed) -> Typed:
        if not (isinstance(one, Value) and isinstance(other, Value) and one.rank == other.rank):
            return _unranked(self._written(one if _is_typed(one) else other))
        sizes = (a if same(a, b) else self._dims.new_size() for a, b in zip(one.shape, other.shape, strict=True))
        return Value(type=TensorType(one.dtype, tuple(sizes)))

    def _assumed(self, node: NodeProto, names: Names, stated: TypeProto | None) -> Typed:
        if stated is not None and _is_typed(stated):
            return self._read(stated)
        first = names.get(input_of(node, 0))
        if self._guesses and isinstance(first, Value):
            return Value(type=TensorType(first.dtype, tuple(self._dims.new_size() for _ in first.shape)))
        return TypeProto()

    def _read(self, proto: TypeProto, least: int = 0) -> Typed:
        tensor = proto.tensor_type
        if not tensor.HasField("shape") or tensor.elem_type not in _CODES:
            return TypeProto.FromString(proto.SerializeToString())
        shape = tuple(self._dims.read(dim, least) for dim in tensor.shape.dim)
        return self._with_elements(Value(type=TensorType(dtypes.from_code(tensor.elem_type), shape)))

    def _with_elements(self, value: Value) -> Value:
        """Each of a few integers from data is a symbol, so that it leaves open only the size that it decides."""
        fixed = [size for size in value.shape if isinstance(size, int)]
        is_small = len(fixed) == value.rank and math.prod(fixed) <= MAX_SYMBOLIC_ELEMENTS

        def symbols() -> Array:
            low, high = dtypes.integer_range(value.dtype)
            elements = [self._dims.symbol(1, low, high, is_data=True) for _ in range(math.prod(fixed))]
            return np.array(elements, object).reshape(fixed)

        if is_small and holds_dims(value.dtype) and value.contents is None and value.derive is None:
            value.derive = symbols
        return value

    def _written(self, typed: Typed) -> TypeProto:
        if isinstance(typed, TypeProto):
            return typed
        return helper.make_tensor_type_proto(dtypes.element(typed.dtype).code, [*map(self._dims.write, typed.shape)])


def _chooses_by_size(node: NodeProto, operands: Mapping[str, Value]) -> bool:
    """The compiler's rule would take the choice that suits the example sizes."""
    if operator_of(node) == "Squeeze" and not input_of(node, 1) and not node.attribute:
        return not all(x.type and all(isinstance(size, int) for size in x.shape) for x in operands.values())
    return attributes_of(node).get("keep_aspect_ratio_policy", b"stretch") != b"stretch"


def _require_defined(read: Iterable[str], names: Names) -> None:
    for name in read:
        if name not in names:
            raise errors.InvalidGraph(f"{name!r} is not an input, a weight or the output of any node")


def _require_subgraphs(node: NodeProto, *wanted: str) -> None:
    if missing := set(wanted) - {attribute.name for attribute in node.attribute if attribute.HasField("g")}:
        raise errors.InvalidGraph(f"the {node.op_type} node {node.name!r} lacks the subgraph {min(missing)!r}")


def _dim_names(infos: Iterable[ValueInfoProto]) -> set[str]:
    return {dim.dim_param for info in infos for dim in info.type.tensor_type.shape.dim}


def _state(info: ValueInfoProto, found: TypeProto) -> None:
    """What a graph's input or output states is kept where nothing better was found, and so are its denotations."""
    stated, dims = info.type.tensor_type, found.tensor_type.shape.dim
    if not _is_typed(info.type) or (found.tensor_type.HasField("shape") and not stated.HasField("shape")):
        info.type.CopyFrom(found)
    elif len(stated.shape.dim) == len(dims):
        for old, new in zip(stated.shape.dim, dims, strict=True):
            if not (new.dim_param.startswith(UNKNOWN) and old.WhichOneof("value")):
                old.MergeFrom(new)


def _is_typed(typed: Typed) -> bool:
    if isinstance(typed, Value):
        return True
    return bool(typed.tensor_type.elem_type) or typed.WhichOneof("value") not in (None, "tensor_type")


def _changes(before: Typed, after: Typed) -> list[int]:
    """The axes whose sizes differ. -1 stands for the rank."""
    if not isinstance(before, Value):
        return []
    if not isinstance(after, Value) or before.rank != after.rank:
        return [-1]
    return [axis for axis in range(before.rank) if not same(before.shape[axis], after.shape[axis])]


def _unranked(proto: TypeProto) -> TypeProto:
    """Also of the tensors inside a sequence or an optional."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            return helper.make_tensor_type_proto(proto.tensor_type.elem_type, None)
        case "sequence_type":
            return helper.make_sequence_type_proto(_unranked(proto.sequence_type.elem_type))
        case "optional_type":
            return helper.make_optional_type_proto(_unranked(proto.optional_type.elem_type))
    return proto
