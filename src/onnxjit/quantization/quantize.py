"""The tools, each one call from a model to a file."""

from collections.abc import Iterable
from typing import Any

from onnx import ModelProto

from onnxjit.errors import InvalidArgument
from onnxjit.quantization.calibrate import CalibraterBase, CalibrationDataReader, CalibrationMethod, Feed
from onnxjit.quantization.configs import DynamicQuantConfig, QuantConfig, StaticQuantConfig, get_qdq_config
from onnxjit.quantization.dynamic_quantizer import DynamicQuantizer
from onnxjit.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxjit.quantization.operator_quantizer import OperatorQuantizer
from onnxjit.quantization.qdq_quantizer import QDQQuantizer
from onnxjit.quantization.quant_utils import QuantFormat, QuantizationMode, QuantType
from onnxjit.quantization.settings import CALIBRATION_OPTIONS, Options
from onnxjit.quantization.weight_configs import WeightOnlyQuantConfig
from onnxjit.tools.model_file import FilePath
from onnxjit.tools.protos import Names

__all__ = [
    "DynamicQuantConfig",
    "QuantConfig",
    "QuantFormat",
    "QuantType",
    "QuantizationMode",
    "StaticQuantConfig",
    "get_qdq_config",
    "quantize",
    "quantize_dynamic",
    "quantize_static",
    "quantize_weights",
]


def quantize(
    model_input: FilePath | ModelProto, model_output: FilePath, quant_config: QuantConfig | WeightOnlyQuantConfig
) -> None:
    """Run the tool that a configuration is for."""
    if isinstance(quant_config, StaticQuantConfig):
        quantize_static(model_input, model_output, **quant_config.arguments())
    elif isinstance(quant_config, DynamicQuantConfig):
        quantize_dynamic(model_input, model_output, **quant_config.arguments())
    elif isinstance(quant_config, WeightOnlyQuantConfig):
        quantiser = MatMulNBitsQuantizer(model_input, algo_config=quant_config)
        quantiser.model.check_destination(model_output)
        quantiser.process()
        quantiser.model.save_model_to_file(model_output, quantiser.model.has_external_files)
    else:
        raise InvalidArgument(f"quantize takes a static, dynamic or weight-only configuration, not {quant_config!r}")


def quantize_dynamic(
    model_input: FilePath | ModelProto,
    model_output: FilePath,
    op_types_to_quantize: Names = None,
    per_channel: bool = False,
    reduce_range: bool = False,
    weight_type: QuantType = QuantType.QInt8,
    nodes_to_quantize: Names = None,
    nodes_to_exclude: Names = None,
    use_external_data_format: bool = False,
    extra_options: Options = None,
) -> None:
    """Store weights in 8 bits. Activations are quantised on each run, so no data is needed."""
    selection = nodes_to_quantize, nodes_to_exclude, op_types_to_quantize
    quantiser = DynamicQuantizer(model_input, per_channel, reduce_range, weight_type, *selection, extra_options)
    quantiser.model.check_destination(model_output)
    quantiser.rewrite()
    quantiser.model.save_model_to_file(model_output, use_external_data_format)


def quantize_static(
    model_input: FilePath | ModelProto,
    model_output: FilePath,
    calibration_data_reader: CalibrationDataReader | Iterable[Feed] | None = None,
    quant_format: QuantFormat = QuantFormat.QDQ,
    op_types_to_quantize: Names = None,
    per_channel: bool = False,
    reduce_range: bool = False,
    activation_type: QuantType = QuantType.QInt8,
    weight_type: QuantType = QuantType.QInt8,
    nodes_to_quantize: Names = None,
    nodes_to_exclude: Names = None,
    use_external_data_format: bool = False,
    calibrate_method: CalibrationMethod = CalibrationMethod.MinMax,
    calibration_providers: Any = None,
    extra_options: Options = None,
    calibration_cache_path: FilePath | None = None,
) -> None:
    """Quantise weights and activations, the latter to the ranges that they take on the reader's data."""
    QuantFormat.require("quant_format", quant_format, *QuantFormat)
    if calibration_cache_path is not None:
        raise InvalidArgument("calibration_cache_path is not supported; keep the ranges from `create_calibrator`")
    if calibration_data_reader is None:
        raise InvalidArgument("static quantisation needs a calibration_data_reader")
    quantiser = (QDQQuantizer if quant_format is QuantFormat.QDQ else OperatorQuantizer)(
        model_input,
        per_channel,
        reduce_range,
        weight_qType=weight_type,
        activation_qType=activation_type,
        tensors_range=None,
        nodes_to_quantize=nodes_to_quantize,
        nodes_to_exclude=nodes_to_exclude,
        op_types_to_quantize=op_types_to_quantize,
        extra_options=extra_options,
    )
    model, tensors = quantiser.model, quantiser.tensors_to_calibrate()
    model.check_destination(model_output)
    options = {short: (extra_options or {}).get(name) for name, short in CALIBRATION_OPTIONS.items()}
    calibrater = CalibraterBase(model, tensors, calibrate_method, calibration_providers, options)
    calibrater.collect_data(calibration_data_reader)
    quantiser.tensors_range = calibrater.compute_data()
    quantiser.rewrite()
    model.save_model_to_file(model_output, use_external_data_format)


def quantize_weights(
    model_input: FilePath | ModelProto,
    model_output: FilePath,
    *,
    bits: int = 4,
    block_size: int = 32,
    is_symmetric: bool = False,
    accuracy_level: int | None = None,
    op_types_to_quantize: Names = ("MatMul", "Gemm"),
    nodes_to_exclude: Names = None,
    quant_format: QuantFormat = QuantFormat.QOperator,
    use_external_data_format: bool = False,
) -> None:
    """Store weights in 2, 4 or 8 bits, with a scale for each block. Add "Gather" to the types for embedding tables."""
    quantiser = MatMulNBitsQuantizer(
        model_input,
        bits,
        block_size,
        is_symmetric,
        accuracy_level,
        nodes_to_exclude,
        quant_format=quant_format,
        op_types_to_quantize=op_types_to_quantize,
    )
    quantiser.model.check_destination(model_output)
    quantiser.process()
    quantiser.model.save_model_to_file(model_output, use_external_data_format)
