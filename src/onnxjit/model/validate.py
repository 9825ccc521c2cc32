"""Checking a node's inputs and attributes: as written, against ONNX's schema; once upgraded, against our operator."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import SupportsInt, cast

from onnxjit import errors
from onnxjit.graph.ir import Node, Value, describe
from onnxjit.graph.operator import OPERATORS, require
from onnxjit.model import type_check
from onnxjit.model.functions import operator_name
from onnxjit.model.official import AttributeProto, defs
from onnxjit.model.upgrade import retired_signature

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
    max_outputs: int
    attribute_types: Mapping[str, int | None]  # None where any type will do
    required_attributes: Collection[str]
    ignores_unknown_attributes: bool
    # From this position on, inputs form a list, in which none may be left out.
    list_start: int
    types: type_check.Constraints | None = None

    def check_operands(self, inputs: Sequence[Value | None], outputs: int) -> None:
        if len(inputs) > self.max_inputs:
            raise ValueError(f"it has {len(inputs)} inputs, but takes at most {self.max_inputs}")
        for position, name in self.required_inputs.items():
            if position >= len(inputs) or inputs[position] is None:
                raise ValueError(f"it lacks input {position} ({name})")
        require(None not in inputs[self.list_start :], "one of its list of inputs is left out")
        require(outputs, "it has no output")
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
            if expected is not None and expected != found:
                raise ValueError(f"the attribute {name!r} must be {_type_name(expected)}, not {_type_name(found)}")
        return [name for name in kept if name != "consumed_inputs"]  # the first opset's hint to work in place


class NodeChecker:
    """Remembers forms for one load only, since users may register operators at any time."""

    def __init__(self) -> None:
        self._operator_form = functools.cache(_operator_form)

    def form(self, domain: str, op_type: str, version: int | None) -> Form:
        """As in onnxruntime, a domain that the model does not import has its newest version."""
        if form := _schema_form(domain, op_type, version):
            return form
        name = operator_name(domain, op_type)
        retired = retired_signature(name)
        return _signature_form(name, retired) if retired else self._operator_form(name)

    def check_current(self, node: Node) -> None:
        form = self._operator_form(node.op)
        form.check_operands(node.inputs, len(node.outputs))
        form.check_attribute_names(node.attributes)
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


def _type_code(attribute: defs.OpSchema.Attribute) -> int:
    return int(cast(SupportsInt, attribute.type))


def _type_name(kind: int) -> str:
    return AttributeProto.AttributeType.Name(kind).lower()


@functools.lru_cache(maxsize=1024)
def _schema_form(domain: str, op_type: str, version: int | None) -> Form | None:
    if not (domain + op_type).isascii() or not defs.has_schema(op_type, domain):
        return None
    newest = defs.schema_version_map()[""][1]
    if version is not None and version > newest:
        raise errors.NotImplemented(f"it uses opset {version}, and the newest that onnxjit knows is {newest}")
    if version is None:
        schema = defs.get_schema(op_type, domain)
    elif version > 0 and defs.has_schema(op_type, version, domain):
        schema = defs.get_schema(op_type, version, domain)
    elif op_type in _EARLY_OPERATORS:
        return None
    else:
        raise ValueError(f"opset {version} does not have this operator yet")
    single = defs.OpSchema.FormalParameterOption.Single
    variadic = defs.OpSchema.FormalParameterOption.Variadic
    required = {
        position: formal.name
        for position, formal in enumerate(schema.inputs)
        if formal.option == single or (formal.option == variadic and formal.min_arity > 0)
    }
    return Form(
        required_inputs=required,
        max_inputs=schema.max_input,
        max_outputs=schema.max_output,
        attribute_types={name: _type_code(attribute) for name, attribute in schema.attributes.items()},
        required_attributes=[name for name, attribute in schema.attributes.items() if attribute.required],
        ignores_unknown_attributes=op_type in _UNCHECKED_ATTRIBUTES,
        list_start=next((i for i, formal in enumerate(schema.inputs) if formal.option == variadic), _ANY_NUMBER),
        types=type_check.constraints(schema),
    )


def _operator_form(name: str) -> Form:
    require(name in OPERATORS, f"it needs the operator {name}, which onnxjit does not have")
    return _signature_form(name, OPERATORS[name].signature)


def _signature_form(name: str, signature: inspect.Signature) -> Form:
    parameters = signature.parameters.values()
    inputs = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    attributes = [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "outputs"]
    variadic = next((p for p in parameters if p.kind is p.VAR_POSITIONAL), None)
    return Form(
        required_inputs={position: p.name for position, p in enumerate(inputs) if _is_required(p)},
        max_inputs=_ANY_NUMBER if variadic else len(inputs),
        max_outputs=_ANY_NUMBER,
        attribute_types={p.name: _annotated_type(p) for p in attributes},
        required_attributes=[p.name for p in attributes if p.default is p.empty],
        ignores_unknown_attributes=name in _UNCHECKED_ATTRIBUTES,
        list_start=len(inputs) if variadic and _annotation(variadic) == "Value" else _ANY_NUMBER,
    )


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and not _annotation(parameter).endswith("| None")


def _annotation(parameter: inspect.Parameter) -> str:
    annotation = parameter.annotation
    written = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"(\w+\.)+", "", written)  # without module names


def _annotated_type(parameter: inspect.Parameter) -> int | None:
    return _ANNOTATIONS.get(_annotation(parameter).removesuffix(" | None").replace("Sequence", "list"))


# From a node's numbers of inputs and outputs, those of its subgraphs.
_SUBGRAPH_COUNTS: dict[str, Callable[[int, int], tuple[int, int]]] = {
    "If": lambda inputs, outputs: (0, outputs),
    "Loop": lambda inputs, outputs: (max(inputs, 2), outputs + 1),
    "Scan": lambda inputs, outputs: (inputs, outputs),
    "SequenceMap": lambda inputs, outputs: (inputs, outputs),
}


def _check_subgraphs(node: Node) -> None:
    inputs, outputs = _SUBGRAPH_COUNTS[node.op](len(node.inputs), len(node.outputs))
    for name, graph in node.subgraphs().items():
        if len(graph.inputs) != inputs or len(graph.outputs) != outputs:
            found = f"{len(graph.inputs)} inputs and {len(graph.outputs)} outputs"
            raise ValueError(f"its {name} has {found}, not {inputs} and {outputs}")
