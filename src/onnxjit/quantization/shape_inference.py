"""Preparing a model for quantisation."""

from typing import Any

from onnx import ModelProto

from onnxjit.errors import InvalidArgument
from onnxjit.tools.annotation import annotate
from onnxjit.tools.model_file import FilePath, ONNXModel
from onnxjit.tools.simplify import simplify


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
    """Fold constants and batch normalisations into weights, and add shapes. One inference serves for both kinds."""
    source = deprecated_kwargs.get("input_model_path") if input_model is None else input_model
    if source is None or output_model_path is None:
        raise InvalidArgument("quant_pre_process needs input_model and output_model_path")
    model = ONNXModel(source)
    if not skip_optimization:
        simplify(model)
    if not (skip_onnx_shape and skip_symbolic_shape):
        annotate(model.proto, model.tensors, int_max, auto_merge, guess_output_rank)
    model.save(output_model_path, save_as_external_data, external_data_location, external_data_size_threshold)
