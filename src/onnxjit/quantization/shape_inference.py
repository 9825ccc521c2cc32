"""The step that onnxruntime asks for before quantising. The tools here do not need it."""

from typing import Any

import onnx
from onnx import ModelProto

from onnxjit.errors import InvalidArgument
from onnxjit.quantization.onnx_model import FilePath, ONNXModel


def quant_pre_process(
    input_model: FilePath | ModelProto | None = None,
    output_model_path: FilePath | None = None,
    skip_optimization: bool = False,
    skip_onnx_shape: bool = False,
    skip_symbolic_shape: bool = False,
    auto_merge: bool = False,
    int_max: int = 2**31 - 1,
    guess_output_rank: bool = False,
    verbose: int = 0,
    save_as_external_data: bool = False,
    all_tensors_to_one_file: bool = False,
    external_data_location: str | None = None,
    external_data_size_threshold: int = 1024,
    **deprecated_kwargs: Any,
) -> None:
    """Save the model with the shapes that ONNX can infer. No node changes, so the other arguments have no effect."""
    source = deprecated_kwargs.get("input_model_path") if input_model is None else input_model
    if source is None or output_model_path is None:
        raise InvalidArgument("quant_pre_process needs input_model and output_model_path")
    model = ONNXModel(source)
    if not (skip_onnx_shape and skip_symbolic_shape):
        model.proto = onnx.shape_inference.infer_shapes(model.proto, data_prop=not skip_symbolic_shape)
    model.save_model_to_file(output_model_path, save_as_external_data)
