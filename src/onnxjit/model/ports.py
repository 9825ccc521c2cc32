"""The types that a model states, and its manifest."""

from collections.abc import Mapping
from dataclasses import replace

from onnxjit.graph import dtypes
from onnxjit.graph.ir import Declared, Graph
from onnxjit.model.manifest import Manifest, Port
from onnxjit.model.official import ModelProto, TensorShapeProto, TypeProto
from onnxjit.model.protobuf import text

_ELEMENTS = {element.code: element for element in dtypes.ELEMENTS}
_TENSORS = ("tensor_type", "sparse_tensor_type")


def declared(proto: TypeProto, fixed_dims: Mapping[str, int]) -> Declared:
    kind = proto.WhichOneof("value")
    if kind not in _TENSORS:
        return Declared()
    code, shape = getattr(proto, kind).elem_type, _shape(proto, fixed_dims)
    sizes = None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape)
    return Declared(dtypes.from_code(code) if code else None, sizes)


def type_string(proto: TypeProto) -> str:
    """As in "seq(tensor(float))", or empty if no type is stated."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_element_name(proto.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element_name(proto.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({type_string(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_string(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_name(proto.map_type.key_type)},{type_string(proto.map_type.value_type)})"
    return ""


def describe(
    model: ModelProto, graph: Graph, external_files: dict[str, int], fixed_dims: Mapping[str, int]
) -> Manifest:
    """The manifest of a model that has been validated."""
    inputs = {text(info.name): _port(info.name, info.type, fixed_dims) for info in model.graph.input}
    outputs = [_port(info.name, info.type, fixed_dims) for info in model.graph.output]
    manifest = Manifest(
        inputs=[inputs[value.name] for value in graph.inputs],
        overridable=[inputs[value.name] for value in graph.bound],
        outputs=outputs,
        producer_name=text(model.producer_name),
        graph_name=text(model.graph.name),
        graph_description=text(model.graph.doc_string),
        domain=text(model.domain),
        description=text(model.doc_string),
        version=model.model_version,
        custom_metadata={text(entry.key): text(entry.value) for entry in model.metadata_props},
        external_files=external_files,
        is_inferred=not any(map(_is_open, outputs)),
    )
    # Few programs ask for an output's shape, so that can wait. Its type cannot.
    return inferred(manifest, model, fixed_dims) if any(map(_is_untyped, outputs)) else manifest


def inferred(manifest: Manifest, model: ModelProto, fixed_dims: Mapping[str, int]) -> Manifest:
    from onnxjit.model import inference

    outputs = manifest.outputs
    if not manifest.is_inferred and (types := inference.output_types(model, fixed_dims)):
        outputs = [_merged(port, _port(port.name, x, fixed_dims)) for port, x in zip(outputs, types, strict=True)]
    return replace(manifest, outputs=outputs, is_inferred=True)


def _is_open(port: Port) -> bool:
    has_fixed_shape = port.shape is not None and all(isinstance(dim, int) for dim in port.shape)
    return _is_untyped(port) or (port.type.startswith("tensor") and not has_fixed_shape)


def _is_untyped(port: Port) -> bool:
    return not port.type or "undefined" in port.type


def _merged(stated: Port, implied: Port) -> Port:
    port = implied if _is_untyped(stated) and implied.type else stated
    if stated.shape is None or implied.shape is None:
        return replace(port, shape=implied.shape if stated.shape is None else stated.shape)
    if len(stated.shape) != len(implied.shape):
        return replace(port, shape=None)
    return replace(port, shape=list(map(_merged_dim, stated.shape, implied.shape)))


def _merged_dim(stated: int | str | None, implied: int | str | None) -> int | str | None:
    """A size is preferred to a name, and the stated name to another. Sizes that disagree say nothing."""
    if isinstance(implied, int):
        return None if isinstance(stated, int) and stated != implied else implied
    return implied if stated is None else stated


def _port(name: str, proto: TypeProto, fixed_dims: Mapping[str, int]) -> Port:
    return Port(text(name), type_string(proto), _shape(proto, fixed_dims), _numpy_name(proto))


def _element_name(code: int) -> str:
    return _ELEMENTS[code].onnx_name if code in _ELEMENTS else "undefined"


def _numpy_name(proto: TypeProto) -> str | None:
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _numpy_name(getattr(proto, kind).elem_type)
    element = _ELEMENTS.get(getattr(proto, kind).elem_type) if kind in _TENSORS else None
    return element.numpy_name if element else None


def _shape(proto: TypeProto, fixed_dims: Mapping[str, int]) -> list[int | str | None] | None:
    kind = proto.WhichOneof("value")
    if kind == "optional_type":
        return _shape(proto.optional_type.elem_type, fixed_dims)
    if kind not in _TENSORS or not getattr(proto, kind).HasField("shape"):
        return None
    return [_dim(dim, fixed_dims) for dim in getattr(proto, kind).shape.dim]


def _dim(dim: TensorShapeProto.Dimension, fixed_dims: Mapping[str, int]) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    name = text(dim.dim_param)
    return fixed_dims.get(name, name or None)
