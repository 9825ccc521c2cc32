"""onnxruntime's own format, the FlatBuffer of `.ort` files, translated to the message of an ONNX file.

Each number is a field's position in its table in onnxruntime's ort.fbs. What only serves onnxruntime's kernels is left
out: edges, type constraints, and the rewrites that it may apply while loading.
"""

import math

from onnxjit import errors
from onnxjit.model import protobuf
from onnxjit.model.flatbuffer import Table
from onnxjit.model.official import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TensorShapeProto,
    TypeProto,
    ValueInfoProto,
)
from onnxjit.model.source import Content

_NEWEST_VERSION = 6
_TENSOR, _SEQUENCE, _MAP = 1, 2, 3  # of TypeInfoValue
_SIZE, _NAME = 1, 2  # of DimensionValueType


def translate(content: Content, min_cut_bytes: float = math.inf) -> ModelProto:
    """Weights of `min_cut_bytes` or more become references to their place in the file, as in `protobuf.parse`."""
    model = ModelProto()
    try:
        session = Table.root(content)
        if (version := int(session.string(0))) > _NEWEST_VERSION:
            raise errors.NotImplemented(
                f"it is in version {version} of the ORT format, and the newest that onnxjit knows is {_NEWEST_VERSION}"
            )
        _Translator(content, min_cut_bytes).model(_required(session, 1, "the model"), model)
    except ValueError as error:
        raise errors.InvalidProtobuf(f"{content.name} is a truncated or damaged ORT file: {error}") from error
    return model


def _required(table: Table, field: int, what: str) -> Table:
    if (inner := table.table(field)) is None:
        raise ValueError(f"{what} is missing")
    return inner


def _text(string: bytes) -> str:
    return string.decode(errors="backslashreplace")


class _Translator:
    """Each method fills a message in from a table."""

    def __init__(self, content: Content, min_cut_bytes: float) -> None:
        self._content, self._min_cut_bytes = content, min_cut_bytes

    def model(self, table: Table, model: ModelProto) -> None:
        model.ir_version = table.number(0, "q")
        for opset in table.tables(1):
            model.opset_import.add(domain=_text(opset.string(0)), version=opset.number(1, "q"))
        model.producer_name, model.producer_version = _text(table.string(2)), _text(table.string(3))
        model.domain, model.model_version = _text(table.string(4)), table.number(5, "q")
        model.doc_string, model.graph.doc_string = _text(table.string(6)), _text(table.string(8))
        self.graph(_required(table, 7, "the graph"), model.graph)
        for entry in table.tables(9):
            model.metadata_props.add(key=_text(entry.string(0)), value=_text(entry.string(1)))

    def graph(self, table: Table, graph: GraphProto) -> None:
        graph.SetInParent()
        for tensor in table.tables(0):
            self.tensor(tensor, graph.initializer.add())
        for tensor in table.tables(7):
            sparse = graph.sparse_initializer.add(dims=tensor.numbers(2, "q"))
            self.tensor(_required(tensor, 0, "a sparse tensor's list of values"), sparse.values)
            self.tensor(_required(tensor, 1, "a sparse tensor's list of indices"), sparse.indices)
        for node in table.tables(2):
            self.node(node, graph.node.add())
        values = {value.string(0): value for value in table.tables(1)}
        inputs, outputs = table.strings(5), table.strings(6)
        made = {name for node in graph.node for name in node.output if name}.difference(map(_text, outputs))
        inner = [name for name in values if _text(name) in made]
        for names, infos in ((inputs, graph.input), (outputs, graph.output), (inner, graph.value_info)):
            for name in names:
                self.value(values.get(name), infos.add(name=_text(name)))

    def value(self, table: Table | None, info: ValueInfoProto) -> None:
        if table and (stated := table.table(2)):
            self.type(stated, info.type)

    def node(self, table: Table, node: NodeProto) -> None:
        node.name, node.domain, node.op_type = (_text(table.string(field)) for field in (0, 2, 5))
        node.input.extend(map(_text, table.strings(8)))
        node.output.extend(map(_text, table.strings(9)))
        for attribute in table.tables(10):
            self.attribute(attribute, node.attribute.add())

    def attribute(self, table: Table, attribute: AttributeProto) -> None:
        attribute.name, attribute.type = _text(table.string(0)), table.number(2, "i")
        match attribute.type:
            case AttributeProto.FLOAT:
                attribute.f = table.number(3, "f")
            case AttributeProto.INT:
                attribute.i = table.number(4, "q")
            case AttributeProto.STRING:
                attribute.s = table.string(5)
            case AttributeProto.TENSOR:
                self.tensor(_required(table, 6, "an attribute's tensor"), attribute.t)
            case AttributeProto.GRAPH:
                self.graph(_required(table, 7, "an attribute's graph"), attribute.g)
            case AttributeProto.FLOATS:
                attribute.floats.extend(table.numbers(8, "f"))
            case AttributeProto.INTS:
                attribute.ints.extend(table.numbers(9, "q"))
            case AttributeProto.STRINGS:
                attribute.strings.extend(table.strings(10))
            case AttributeProto.TENSORS:
                for tensor in table.tables(11):
                    self.tensor(tensor, attribute.tensors.add())
            case _:
                raise ValueError(f"the attribute {attribute.name!r} has a type that no operator takes")

    def tensor(self, table: Table, tensor: TensorProto) -> None:
        tensor.name, tensor.data_type = _text(table.string(0)), table.number(3, "i")
        tensor.dims.extend(table.numbers(2, "q"))
        tensor.string_data.extend(table.strings(5))
        raw = table.vector(4, 1)
        if len(raw) >= self._min_cut_bytes:
            tensor.external_data.append(protobuf.reference(TensorProto.RAW_DATA_FIELD_NUMBER, raw.start, len(raw)))
        elif raw:
            tensor.raw_data = self._content.read(raw.start, len(raw))

    def type(self, table: Table, proto: TypeProto) -> None:
        kind, details = table.number(1, "B"), _required(table, 2, "a type")
        if kind == _TENSOR:
            proto.tensor_type.elem_type = details.number(0, "i")
            if shape := details.table(1):
                self.shape(shape, proto.tensor_type.shape)
        elif kind == _SEQUENCE:
            self.type(_required(details, 0, "the type of a sequence's items"), proto.sequence_type.elem_type)
        elif kind == _MAP:
            proto.map_type.key_type = details.number(0, "i")
            self.type(_required(details, 1, "the type of a map's values"), proto.map_type.value_type)
        else:
            raise ValueError(f"it has a type of the unknown kind {kind}")

    def shape(self, table: Table, shape: TensorShapeProto) -> None:
        shape.SetInParent()
        for dimension in table.tables(0):
            dim, value = shape.dim.add(), dimension.table(0)
            if denotation := dimension.string(1):
                dim.denotation = _text(denotation)
            if value and value.number(0, "b") == _SIZE:
                dim.dim_value = value.number(1, "q")
            elif value and value.number(0, "b") == _NAME:
                dim.dim_param = _text(value.string(2))
