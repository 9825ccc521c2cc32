"""Tools that turn a float model into a quantised one, under onnxruntime's names."""

from onnxjit.quantization import matmul_nbits_quantizer
from onnxjit.quantization.calibrate import (
    CalibraterBase,
    CalibrationDataReader,
    CalibrationMethod,
    TensorData,
    TensorsData,
    create_calibrator,
)
from onnxjit.quantization.configs import DynamicQuantConfig, StaticQuantConfig, get_qdq_config
from onnxjit.quantization.qdq_quantizer import QDQQuantizer
from onnxjit.quantization.quant_utils import QuantFormat, QuantizationMode, QuantType
from onnxjit.quantization.quantize import quantize, quantize_dynamic, quantize_static, quantize_weights
from onnxjit.quantization.shape_inference import quant_pre_process

__all__ = [
    "CalibraterBase",
    "CalibrationDataReader",
    "CalibrationMethod",
    "DynamicQuantConfig",
    "QDQQuantizer",
    "QuantFormat",
    "QuantType",
    "QuantizationMode",
    "StaticQuantConfig",
    "TensorData",
    "TensorsData",
    "create_calibrator",
    "get_qdq_config",
    "matmul_nbits_quantizer",
    "quant_pre_process",
    "quantize",
    "quantize_dynamic",
    "quantize_static",
    "quantize_weights",
]
