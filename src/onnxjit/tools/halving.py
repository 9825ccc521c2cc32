"""Turning a model's float32 values into float16, with Casts around whatever must stay as it is."""

import contextlib
import math
import warnings
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, defs, helper, numpy_helper

from onnxjit.graph.dtypes import Array
from onnxjit.limits import MAX_RANK
from onnxjit.tools.annotation import annotate
from onnxjit.tools.editing import Editor, FreshNames
from onnxjit.tools.model_file import ONNXModel
from onnxjit.tools.protos import attributes_of, operator_of, opset_of, remove_named, sorted_nodes, subgraphs
from onnxjit.tools.wide_values import shifted_boxes, squares

FULL, HALF = TensorProto.FLOAT, TensorProto.FLOAT16

_CONTROL_FLOW = ("If", "Loop", "Scan")
# A rounded scale would shift a whole tensor, BitCast goes by the width of its operand, and ONNX defines
# MeanVarianceNormalization with float32 constants.
_ALWAYS_FULL = ("BitCast", "DequantizeLinear", "MeanVarianceNormalization", "QLinearMatMul", "QuantizeLinear")
_ENDLESS = 1e9  # from here on, a number stands for infinity, as in a mask or a Clip
# Their sums would overflow float16, and the products of their scales underflow.
_UNSCALED = ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger")
# The operators without a schema in ONNX that take float16, each with those of its outputs that stay float32.
_WITHOUT_SCHEMA: Mapping[str, Collection[int]] = {
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), (1, 2)),
    **{f"com.microsoft.{op}LayerNormalization": (1, 2) for op in ("Skip", "SkipSimplified")},
    **{f"com.microsoft.{op}Gelu": () for op in ("", "Bias", "BiasSplit", "Fast", "GemmFast", "Quick")},
    **{f"com.microsoft.{op}Attention": () for op in ("", "GroupQuery", "MultiHead")},
    **{f"com.microsoft.{op}": () for op in ("BiasAdd", "EmbedLayerNormalization", "FusedMatMul", "RotaryEmbedding")},
    **{f"com.microsoft.{op}": () for op in ("GatherBlockQuantized", "MatMulNBits")},
}


class Choices(NamedTuple):
    kept_ports: Collection[str]
    blocked_ops: Collection[str]
    blocked_nodes: Collection[str]
    halves_all_weights: bool
    forced_ops: Collection[str]  # those without a schema that the caller knows to take float16
    narrow: Callable[[Array], Array]


@dataclass(eq=False)
class _Tensor:
    """A value of the model, which may be of any type."""

    name: str
    type: TypeProto
    precision: int = FULL  # as it is produced; only of a float32 tensor
    weight: TensorProto | None = None
    from_sizes: bool = False  # whether it is a few numbers that were computed from shapes
    is_unscaled: bool = False  # whether it holds the sums of an integer product, or a factor of their scale
    output_name: str = ""  # of the Cast that makes it an output of the model
    wanted: set[int] = field(default_factory=set)

    @property
    def is_float(self) -> bool:
        return self.type.tensor_type.elem_type == FULL


class _Step(NamedTuple):
    node: NodeProto
    operands: Sequence[tuple[_Tensor, int] | None]  # each with the precision in which it is read
    results: list[_Tensor]


class _Plan(NamedTuple):
    graph: GraphProto
    steps: list[_Step]
    outputs: list[tuple[_Tensor, int]]
    own: list[_Tensor]


def halve(model: ONNXModel, choices: Choices) -> None:
    annotate(model.proto, model.tensors, keeps_ports=True)
    _Halver(model, choices).run()


class _Halver:
    """Plans every graph first, since a weight's precision depends on all its readers."""

    def __init__(self, model: ONNXModel, choices: Choices) -> None:
        self._model, self._choices, self._fresh = model, choices, FreshNames(model.proto.graph)
        self._plans: list[_Plan] = []
        scopes = Editor(model).root.innermost_first()
        self._too_wide = {name for scope in scopes for name in squares(scope) | shifted_boxes(scope)}

    def run(self) -> None:
        self._plan(self._model.proto.graph, ChainMap(), self._choices.kept_ports, is_blocked=False)
        for tensor in (tensor for plan in self._plans for tensor in plan.own):
            if tensor.weight is not None and tensor.is_float and self._is_halved(tensor):
                tensor.precision = HALF
                self._narrow(tensor.weight, tensor.name)
        # An output keeps its name, so if it needs a Cast, the value before that gets another.
        for tensor, precision in self._plans[-1].outputs:
            if tensor.is_float and tensor.precision != precision and not tensor.output_name:
                tensor.output_name, tensor.name = tensor.name, self._fresh(f"{tensor.name}_before_cast")
                if tensor.weight is not None:
                    tensor.weight.name = tensor.name
        for plan in self._plans:
            self._write(plan)

    def _is_halved(self, weight: _Tensor) -> bool:
        return FULL not in weight.wanted or self._choices.halves_all_weights

    def _narrow(self, stored: TensorProto, name: str) -> None:
        values = self._model.read(stored)
        if ((np.abs(values) > np.finfo(np.float16).max) & (np.abs(values) < _ENDLESS)).any():
            advice = "to keep it, put the nodes that read it in node_block_list"
            warnings.warn(f"the weight {name!r} is too large for float16, and was cut; {advice}", stacklevel=2)
        stored.CopyFrom(numpy_helper.from_array(self._choices.narrow(values), stored.name))

    def _plan(self, graph: GraphProto, outer: ChainMap[str, _Tensor], kept: Collection[str], is_blocked: bool) -> None:
        def precision(info: ValueInfoProto) -> int:
            return FULL if is_blocked or info.name in kept else HALF

        tensors = outer.new_child()
        for stored in graph.initializer:
            tensors[stored.name] = _Tensor(stored.name, _type_of(stored), weight=stored)
        for sparse in graph.sparse_initializer:
            tensors[sparse.values.name] = _Tensor(sparse.values.name, _type_of(sparse.values))
        for info in graph.input:
            default = tensors.maps[0].get(info.name)
            tensors[info.name] = _Tensor(info.name, info.type, precision(info))
            if default and default.weight is not None and default.is_float and precision(info) == HALF:
                self._narrow(default.weight, info.name)
        types = {info.name: info.type for info in graph.value_info}
        steps = []
        for node in sorted_nodes(graph):
            results = [_Tensor(name, types.get(name, TypeProto())) for name in node.output]
            steps.append(self._step(node, tensors, results, is_blocked))
            tensors.update({result.name: result for result in results if result.name})
        outputs = [(tensors[info.name], precision(info)) for info in graph.output]
        for tensor, wanted in outputs:
            tensor.wanted.add(wanted)
        self._plans.append(_Plan(graph, steps, outputs, list(tensors.maps[0].values())))

    def _step(
        self, node: NodeProto, tensors: ChainMap[str, _Tensor], results: list[_Tensor], is_blocked: bool
    ) -> _Step:
        op, choices = operator_of(node), self._choices
        operands = [tensors[name] if name else None for name in node.input]
        given = list(filter(None, operands))
        if op == "Constant":
            results[0].weight = attributes_of(node).get("value")
            return _Step(node, [], results)
        is_scaling = op in ("Cast", "Mul") and any(tensor.is_unscaled for tensor in given)
        for result in results:
            result.from_sizes = op in ("Shape", "Size") or _follows_from_sizes(result, given)
            result.is_unscaled = op in _UNSCALED or (op == "Cast" and is_scaling)
        is_blocked = (
            is_blocked
            or is_scaling
            or op in _ALWAYS_FULL
            or node.op_type in choices.blocked_ops
            or node.name in choices.blocked_nodes
            or (results[0].from_sizes and op not in ("Shape", "Size"))
            or not all(tensor.type.WhichOneof("value") for tensor in (*given, *results) if tensor.name)
        )
        is_too_wide = not is_blocked and not self._too_wide.isdisjoint([*node.input, *node.output])
        halved = None if is_blocked or is_too_wide else self._halved_ports(node, operands, results)
        for graph in subgraphs(node):
            self._plan(graph, tensors, (), is_blocked=halved is None)
        inputs, outputs = halved or ((), ())
        for position in outputs:
            results[position].precision = HALF
        reads = [(tensor, HALF if at in inputs else FULL) if tensor else None for at, tensor in enumerate(operands)]
        for tensor, precision in filter(None, reads):
            tensor.wanted.add(HALF if is_too_wide else precision)  # an exponent or an epsilon may be stored narrow
        return _Step(node, reads, results)

    def _halved_ports(
        self, node: NodeProto, operands: list[_Tensor | None], results: list[_Tensor]
    ) -> tuple[Collection[int], Collection[int]] | None:
        """The positions of the inputs and outputs that become float16, or None if the node stays as it is."""
        op = operator_of(node)
        inputs = [position for position, tensor in enumerate(operands) if tensor and tensor.is_float]
        outputs = [position for position, tensor in enumerate(results) if tensor.is_float]
        if op in _CONTROL_FLOW:
            return inputs, outputs
        if op in ("Cast", "ConstantOfShape"):
            if outputs:
                self._halve_result(node)
            return inputs, outputs
        schema = self._schema(node)
        if schema is None:
            takes_half = op in _WITHOUT_SCHEMA or node.op_type in self._choices.forced_ops
            return (inputs, set(outputs).difference(_WITHOUT_SCHEMA.get(op, ()))) if takes_half else None
        if any(not tensor.type.HasField("tensor_type") for tensor in (*operands, *results) if tensor and tensor.name):
            return None  # sequences and maps keep their float32
        flexible = {
            each.type_param_str for each in schema.type_constraints if "tensor(float16)" in each.allowed_type_strs
        }
        halved = {_variable(schema.inputs, position) for position in inputs} & flexible
        # A result whose type no input shares gets it from an attribute or by a rule of its own.
        if any(_variable(schema.outputs, position) in flexible - halved for position in outputs):
            return None
        return (
            [position for position in inputs if _variable(schema.inputs, position) in halved],
            [position for position in outputs if _variable(schema.outputs, position) in halved],
        )

    def _schema(self, node: NodeProto) -> defs.OpSchema | None:
        with contextlib.suppress(defs.SchemaError):
            if operator_of(node) == node.op_type:
                return defs.get_schema(node.op_type, opset_of(self._model.proto) or 1)
        return None

    def _halve_result(self, node: NodeProto) -> None:
        if node.op_type == "ConstantOfShape" and not node.attribute:
            node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(np.zeros(1, np.float32))))
        for attribute in node.attribute:
            if attribute.name == "to":
                attribute.i = HALF
            elif attribute.name == "value":
                self._narrow(attribute.t, node.output[0])

    def _write(self, plan: _Plan) -> None:
        graph, nodes = plan.graph, list[NodeProto]()
        casts: dict[_Tensor, str] = {}

        def read(tensor: _Tensor, precision: int) -> str:
            if not tensor.is_float or tensor.precision == precision:
                return tensor.name
            if tensor not in casts:
                is_here = graph is self._model.proto.graph and tensor.output_name
                casts[tensor] = tensor.output_name if is_here else self._fresh(f"{tensor.name}_cast")
                name = self._fresh(f"{casts[tensor]}_Cast")
                nodes.append(helper.make_node("Cast", [tensor.name], [casts[tensor]], name, to=precision))
            return casts[tensor]

        for node, operands, results in plan.steps:
            node.input[:] = [read(*operand) if operand else "" for operand in operands]
            node.output[:] = [result.name for result in results]
            nodes.append(node)
        for info, (tensor, precision) in zip(graph.output, plan.outputs, strict=True):
            info.name = read(tensor, precision)
            if tensor.is_float:
                info.type.tensor_type.elem_type = precision
        # The types of inputs and results are those in the graph itself. Every reader has been written by now.
        for tensor in plan.own:
            if tensor.is_float:
                tensor.type.tensor_type.elem_type = tensor.precision
        remove_named(graph.value_info, {info.name for info in graph.output})
        for info in graph.value_info:
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")  # its names for sizes are not those of the model's outputs
        del graph.node[:]
        graph.node.extend(nodes)


def _type_of(stored: TensorProto) -> TypeProto:
    return helper.make_tensor_type_proto(stored.data_type, None)


def _follows_from_sizes(result: _Tensor, operands: list[_Tensor]) -> bool:
    """float16 cannot count beyond 2,048, so arithmetic on shapes stays in float32."""
    sizes = [dim.dim_value for dim in result.type.tensor_type.shape.dim]
    is_small = result.type.tensor_type.HasField("shape") and len(sizes) <= 1 and 0 < math.prod(sizes) <= MAX_RANK
    computed = [operand for operand in operands if operand.weight is None]
    return is_small and bool(computed) and all(operand.from_sizes for operand in computed)


def _variable(parameters: Sequence[defs.OpSchema.FormalParameter], position: int) -> str:
    """The name that a schema has for the type at a position. The last parameter may repeat."""
    return parameters[min(position, len(parameters) - 1)].type_str
