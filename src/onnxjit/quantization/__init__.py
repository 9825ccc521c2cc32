"""Tools that turn a float model into a quantised one, under onnxruntime's names."""

from onnxjit.quantization import matmul_nbits_quantizer
from onnxjit.quantization.calibrate import (
    CalibraterBase,
    CalibrationDataReader,
    CalibrationMethod,
    MinMaxCalibrater,
    TensorData,
    TensorsData,
    create_calibrator,
)
from onnxjit.quantization.configs import DynamicQuantConfig, StaticQuantConfig, get_qdq_config
from onnxjit.quantization.qdq_quantizer import QDQQuantizer
from onnxjit.quantization.quant_utils import QuantFormat, QuantizationMode, QuantType
from onnxjit.quantization.quantize import quantize, quantize_dynamic, quantize_static, quantize_weights
from onnxjit.quantization.range_files import load_tensors_data, save_tensors_data, write_calibration_table
from onnxjit.quantization.shape_inference import quant_pre_process

__all__ = [
    "CalibraterBase",
    "CalibrationDataReader",
    "CalibrationMethod",
    "DynamicQuantConfig",
    "MinMaxCalibrater",
    "QDQQuantizer",
    "QuantFormat",
    "QuantType",
    "QuantizationMode",
    "StaticQuantConfig",
    "TensorData",
    "TensorsData",
    "create_calibrator",
    "get_qdq_config",
    "load_tensors_data",
    "matmul_nbits_quantizer",
    "quant_pre_process",
    "quantize",
    "quantize_dynamic",
    "quantize_static",
    "quantize_weights",
    "save_tensors_data",
    "write_calibration_table",
]
