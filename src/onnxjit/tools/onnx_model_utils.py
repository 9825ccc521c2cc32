"""Small changes to a model."""

from collections.abc import Sequence
from typing import Any

from onnx import GraphProto, ModelProto, ValueInfoProto

from onnxjit.tools.annotation import annotate
from onnxjit.tools.model_file import FilePath, ONNXModel
from onnxjit.tools.protos import all_graphs
from onnxjit.tools.simplify import simplify


def make_dim_param_fixed(graph: GraphProto, param_name: str, value: int) -> None:
    for each in all_graphs(graph):
        for info in (*each.input, *each.output, *each.value_info):
            for dim in info.type.tensor_type.shape.dim:
                if dim.HasField("dim_param") and dim.dim_param == param_name:
                    dim.dim_value = value


def make_input_shape_fixed(graph: GraphProto, input_name: str, fixed_shape: Sequence[int]) -> None:
    """A named size is fixed wherever else it occurs too."""
    inputs = {info.name: info.type.tensor_type for info in graph.input}
    if input_name not in inputs:
        raise ValueError(f"{input_name!r} is not among the inputs {list(inputs)}")
    dims = inputs[input_name].shape.dim
    if not inputs[input_name].HasField("shape"):
        for _ in fixed_shape:
            dims.add()
    if len(dims) != len(fixed_shape):
        raise ValueError(f"the input {input_name!r} has rank {len(dims)}, not {len(fixed_shape)}")
    for axis, (dim, size) in enumerate(zip(dims, fixed_shape, strict=True)):
        if dim.dim_value > 0 and dim.dim_value != size:
            raise ValueError(f"axis {axis} of the input {input_name!r} is already fixed at {dim.dim_value}, not {size}")
        if dim.dim_param not in ("", "?"):
            make_dim_param_fixed(graph, dim.dim_param, size)
        dim.dim_value = size


def fix_output_shapes(model: ModelProto) -> None:
    """Bring the shapes of outputs and inner values into line with those of the inputs."""
    annotate(model)


def is_fixed_size_tensor(value: ValueInfoProto) -> bool:
    tensor = value.type.tensor_type
    return tensor.HasField("shape") and all(dim.dim_value > 0 for dim in tensor.shape.dim)


def get_opsets_imported(model: ModelProto) -> dict[str, int]:
    return {entry.domain or "ai.onnx": entry.version for entry in model.opset_import}


def update_onnx_opset(
    model_path: FilePath, opset: int, out_path: FilePath | None = None, logger: Any = None
) -> ModelProto:
    """A model of a later opset stays as it is."""
    model = ONNXModel(model_path)
    model.require_opset(opset)
    if out_path:
        model.save(out_path, model.has_external_files)
    return model.model


def optimize_model(
    model_path: FilePath,
    output_path: FilePath,
    level: Any = None,
    log_level: int = 3,
    use_external_initializers: bool = False,
) -> None:
    model = ONNXModel(model_path)
    simplify(model)
    model.save(output_path, use_external_initializers)
