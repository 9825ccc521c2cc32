"""Checking a node's inputs and attributes: as written, against ONNX's schema; once upgraded, against our operator."""

import functools
import inspect
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx.defs
from onnx import AttributeProto

from onnxjit.graph.ir import Node, Value, describe
from onnxjit.graph.operator import OPERATORS, require
from onnxjit.model.functions import operator_name

_ANY_NUMBER = sys.maxsize
_FIELDS = {
    "f": AttributeProto.FLOAT,
    "i": AttributeProto.INT,
    "s": AttributeProto.STRING,
    "t": AttributeProto.TENSOR,
    "g": AttributeProto.GRAPH,
    "floats": AttributeProto.FLOATS,
    "ints": AttributeProto.INTS,
    "strings": AttributeProto.STRINGS,
}
_ANNOTATIONS = {
    "int": AttributeProto.INT,
    "float": AttributeProto.FLOAT,
    "str": AttributeProto.STRING,
    "list[int]": AttributeProto.INTS,
    "list[float]": AttributeProto.FLOATS,
    "list[str]": AttributeProto.STRINGS,
    "Subgraph": AttributeProto.GRAPH,
}
# onnxruntime ignores attributes that these do not define, and its optimiser leaves some behind.
_UNCHECKED_ATTRIBUTES = ("LayerNormalization", "SimplifiedLayerNormalization")
# onnxruntime had these in the default domain before ONNX did.
_EARLY_OPERATORS = ("LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu")


@dataclass(frozen=True)
class Form:
    """What a node of one operator may look like. Its checks raise `ValueError`."""

    required_inputs: Mapping[int, str]  # by position
    max_inputs: int
    is_variadic: bool
    max_outputs: int
    attribute_types: Mapping[str, int | None]  # None where any type will do
    required_attributes: Collection[str]
    ignores_unknown_attributes: bool = False

    def check_operands(self, inputs: Sequence[Value | None], outputs: int) -> None:
        if len(inputs) > self.max_inputs:
            raise ValueError(f"it has {len(inputs)} inputs, but takes at most {self.max_inputs}")
        for position, name in self.required_inputs.items():
            if position >= len(inputs) or inputs[position] is None:
                raise ValueError(f"it lacks input {position} ({name})")
        if outputs > self.max_outputs:
            raise ValueError(f"it has {outputs} outputs, but gives at most {self.max_outputs}")

    def check_attribute_names(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.attribute_types:
                raise ValueError(f"it has the unknown attribute {name!r}")
        for name in self.required_attributes:
            if name not in names:
                raise ValueError(f"it lacks the attribute {name!r}")

    def accept(self, attributes: Mapping[str, AttributeProto]) -> list[str]:
        """The names of the attributes that count. Those that start with an underscore are tools' own notes."""
        kept = [
            name
            for name in attributes
            if name in self.attribute_types or not (self.ignores_unknown_attributes or name.startswith("_"))
        ]
        self.check_attribute_names(kept)
        for name in kept:
            expected, found = self.attribute_types[name], attribute_type(attributes[name])
            if expected not in (None, found):
                raise ValueError(f"the attribute {name!r} must be {_type_name(expected)}, not {_type_name(found)}")
        return kept


class NodeChecker:
    """Remembers forms for one load only, since users may register operators at any time."""

    def __init__(self) -> None:
        self._signature_form = functools.cache(_signature_form)

    def form(self, domain: str, op_type: str, version: int | None) -> Form:
        if version is None and not domain:
            raise ValueError("the model does not import the default opset")
        return _schema_form(domain, op_type, version) or self._signature_form(operator_name(domain, op_type))

    def check_current(self, node: Node) -> None:
        form = self._signature_form(node.op)
        form.check_operands(node.inputs, len(node.outputs))
        form.check_attribute_names(node.attributes)
        if not node.outputs:
            raise ValueError("it has no output")
        if node.op in _SUBGRAPH_COUNTS:
            _check_subgraphs(node)


def attribute_type(attribute: AttributeProto) -> int:
    """The oldest files state no type, so it is read off the field that is set."""
    if attribute.type:
        return attribute.type
    return next((_FIELDS[field.name] for field, _ in attribute.ListFields() if field.name in _FIELDS), 0)


def check_default(value: Value, weight: Value) -> None:
    """An initializer that may be overridden has the element type that its input states."""
    if value.declared.dtype is not None and value.declared.dtype != weight.dtype:
        raise ValueError(f"the input {value.name!r} is {value.declared.dtype}, but its weight is {describe(weight)}")


def newest_form(op_type: str) -> Form:
    form = _schema_form("", op_type, None)
    assert form is not None
    return form


def _type_name(kind: int | None) -> str:
    return AttributeProto.AttributeType.Name(kind).lower()  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _schema_form(domain: str, op_type: str, version: int | None) -> Form | None:
    if not (domain + op_type).isascii() or not onnx.defs.has(op_type, domain):
        return None
    if version is None or version > onnx.defs.onnx_opset_version():
        schema = onnx.defs.get_schema(op_type, domain)
    elif version > 0 and onnx.defs.has(op_type, version, domain):
        schema = onnx.defs.get_schema(op_type, version, domain)
    elif op_type in _EARLY_OPERATORS:
        return None
    else:
        raise ValueError(f"opset {version} does not have this operator yet")
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    variadic = onnx.defs.OpSchema.FormalParameterOption.Variadic
    required = {
        position: formal.name
        for position, formal in enumerate(schema.inputs)
        if formal.option == single or (formal.option == variadic and formal.min_arity > 0)
    }
    return Form(
        required_inputs=required,
        max_inputs=schema.max_input,
        is_variadic=False,
        max_outputs=schema.max_output,
        attribute_types={name: int(attribute.type) for name, attribute in schema.attributes.items()},
        required_attributes=[name for name, attribute in schema.attributes.items() if attribute.required],
        ignores_unknown_attributes=op_type in _UNCHECKED_ATTRIBUTES,
    )


def _signature_form(name: str) -> Form:
    require(name in OPERATORS, f"it needs the operator {name}, which onnxjit does not have")
    parameters = OPERATORS[name].signature.parameters.values()
    inputs = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    attributes = [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "outputs"]
    is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return Form(
        required_inputs={position: p.name for position, p in enumerate(inputs) if _is_required(p)},
        max_inputs=_ANY_NUMBER if is_variadic else len(inputs),
        is_variadic=is_variadic,
        max_outputs=_ANY_NUMBER,
        attribute_types={p.name: _annotated_type(p) for p in attributes},
        required_attributes=[p.name for p in attributes if p.default is p.empty],
        ignores_unknown_attributes=name in _UNCHECKED_ATTRIBUTES,
    )


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and not _annotation(parameter).endswith("| None")


def _annotation(parameter: inspect.Parameter) -> str:
    annotation = parameter.annotation
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)


def _annotated_type(parameter: inspect.Parameter) -> int | None:
    unqualified = re.sub(r"(\w+\.)+", "", _annotation(parameter))
    return _ANNOTATIONS.get(unqualified.removesuffix(" | None").replace("Sequence", "list"))


# From a node's numbers of inputs and outputs, those of its subgraphs.
_SUBGRAPH_COUNTS = {
    "If": lambda inputs, outputs: (0, outputs),
    "Loop": lambda inputs, outputs: (max(inputs, 2), outputs + 1),
    "Scan": lambda inputs, outputs: (inputs, outputs),
    "SequenceMap": lambda inputs, outputs: (inputs, outputs),
}


def _check_subgraphs(node: Node) -> None:
    inputs, outputs = _SUBGRAPH_COUNTS[node.op](len(node.inputs), len(node.outputs))  # type: ignore[no-untyped-call]
    for name, graph in node.subgraphs().items():
        if len(graph.inputs) != inputs or len(graph.outputs) < outputs:
            found = f"{len(graph.inputs)} inputs and {len(graph.outputs)} outputs"
            raise ValueError(f"its {name} has {found}, not {inputs} and {outputs}")
