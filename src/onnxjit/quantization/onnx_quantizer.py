"""The class through which libraries ask for integer operators, whether dynamic or static."""

from typing import Any

from onnx import ModelProto

from onnxjit.quantization.dynamic_quantizer import DynamicQuantizer
from onnxjit.quantization.operator_quantizer import OperatorQuantizer
from onnxjit.quantization.quant_utils import QuantizationMode, QuantType
from onnxjit.quantization.settings import Options
from onnxjit.tools.model_file import FilePath
from onnxjit.tools.protos import Names


class ONNXQuantizer:
    def __init__(
        self,
        model: FilePath | ModelProto,
        per_channel: bool,
        reduce_range: bool,
        mode: QuantizationMode,
        static: bool,
        weight_qType: QuantType,
        activation_qType: QuantType,
        tensors_range: Any,
        nodes_to_quantize: Names,
        nodes_to_exclude: Names,
        op_types_to_quantize: Names,
        extra_options: Options = None,
    ) -> None:
        selection = nodes_to_quantize, nodes_to_exclude, op_types_to_quantize
        self._quantiser: DynamicQuantizer | OperatorQuantizer
        if static:
            QuantizationMode.require("the static mode", mode, QuantizationMode.QLinearOps)
            types = weight_qType, activation_qType
            self._quantiser = OperatorQuantizer(
                model, per_channel, reduce_range, *types, tensors_range, *selection, extra_options
            )
        else:
            QuantizationMode.require("the dynamic mode", mode, QuantizationMode.IntegerOps)
            QuantType.require("the type of dynamic activations", activation_qType, QuantType.QUInt8)
            self._quantiser = DynamicQuantizer(
                model, per_channel, reduce_range, weight_qType, *selection, extra_options
            )
        self.model = self._quantiser.model

    def quantize_model(self) -> ModelProto:
        self._quantiser.rewrite()
        return self.model.model
