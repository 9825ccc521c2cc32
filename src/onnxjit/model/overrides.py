"""What a session's options change in a model before it is read."""

from collections.abc import Iterator, Mapping, Sequence

from onnxjit.errors import InvalidGraph
from onnxjit.graph import dtypes
from onnxjit.model.official import GraphProto, TensorProto
from onnxjit.model.protobuf import text
from onnxjit.settings import GivenWeight

_NAMES = {element.code: element.numpy_name for element in dtypes.ELEMENTS}


def fix_denoted_dims(graph: GraphProto, sizes: Mapping[str, int]) -> None:
    """`sizes` are by denotation, in lower case."""
    for info in graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if (size := sizes.get(text(dim.denotation).lower())) is None:
                continue
            if dim.HasField("dim_value") and 0 <= dim.dim_value != size:
                where = f"the dim {text(dim.denotation)!r} of the input {text(info.name)!r}"
                raise InvalidGraph(f"{where} is fixed at {dim.dim_value}, and cannot be overridden with {size}")
            dim.dim_value = size


def replace_weights(graph: GraphProto, weights: Sequence[GivenWeight]) -> None:
    """Each becomes an external weight, and so enters the cache's key as any other does."""
    if not weights:
        return
    given, found = {weight.name: weight for weight in weights}, set()
    for tensor in _initializers(graph):
        if weight := given.get(text(tensor.name)):
            _replace(tensor, weight)
            found.add(weight.name)
    if unknown := [weight.name for weight in weights if weight.is_required and weight.name not in found]:
        raise InvalidGraph(f"it has none of the initializers {unknown}, which the options give")


def _replace(tensor: TensorProto, weight: GivenWeight) -> None:
    stored, given = f"{_NAMES.get(tensor.data_type)}{list(tensor.dims)}", f"{weight.dtype}{list(weight.shape)}"
    if stored != given:
        raise InvalidGraph(f"the initializer {weight.name!r} is {stored}, but the options give {given}")
    for field, _ in tensor.ListFields():
        if field.name.endswith("_data"):
            tensor.ClearField(field.name)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=weight.location)


def _initializers(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _initializers(attribute.g)
