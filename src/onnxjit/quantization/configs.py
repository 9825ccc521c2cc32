"""The arguments of the 8-bit tools as objects, which `quantize` takes."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from onnx import ModelProto, NodeProto

from onnxjit.errors import InvalidArgument
from onnxjit.quantization.calibrate import CalibrationDataReader, CalibrationMethod, Feed
from onnxjit.quantization.quant_utils import QuantFormat, QuantType
from onnxjit.quantization.settings import CALIBRATION_OPTIONS, Options
from onnxjit.tools.model_file import FilePath, ONNXModel
from onnxjit.tools.protos import Names, name_set

# These change types, or take numbers that count or that a subgraph works on in floats.
_NEVER_QUANTISED = {"Cast", "Constant", "DequantizeLinear", "If", "Loop", "QuantizeLinear", "Range", "Scan"}
_CALIBRATION_KEYS = {short: name for name, short in CALIBRATION_OPTIONS.items()} | {
    "max_intermediate_outputs": "CalibMaxIntermediateOutputs"
}


@dataclass
class QuantConfig:
    def __post_init__(self) -> None:
        # Callers add to these in place.
        for name in ("op_types_to_quantize", "nodes_to_quantize", "nodes_to_exclude"):
            setattr(self, name, getattr(self, name) or [])
        self.extra_options: Options = self.extra_options or {}

    def arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass
class DynamicQuantConfig(QuantConfig):
    weight_type: QuantType = QuantType.QInt8
    op_types_to_quantize: Names = None
    nodes_to_quantize: Names = None
    nodes_to_exclude: Names = None
    per_channel: bool = False
    reduce_range: bool = False
    use_external_data_format: bool = False
    extra_options: Options = None


@dataclass
class StaticQuantConfig(QuantConfig):
    calibration_data_reader: CalibrationDataReader | Iterable[Feed] | None
    calibrate_method: CalibrationMethod = CalibrationMethod.MinMax
    quant_format: QuantFormat = QuantFormat.QDQ
    activation_type: QuantType = QuantType.QInt8
    weight_type: QuantType = QuantType.QInt8
    op_types_to_quantize: Names = None
    nodes_to_quantize: Names = None
    nodes_to_exclude: Names = None
    per_channel: bool = False
    reduce_range: bool = False
    use_external_data_format: bool = False
    calibration_providers: Any = None
    extra_options: Options = None


def get_qdq_config(
    model_input: FilePath | ModelProto,
    calibration_data_reader: CalibrationDataReader | Iterable[Feed],
    calibrate_method: CalibrationMethod = CalibrationMethod.MinMax,
    calibrate_args: Options = None,
    activation_type: QuantType = QuantType.QUInt8,
    weight_type: QuantType = QuantType.QInt8,
    activation_symmetric: bool = False,
    weight_symmetric: bool | None = None,
    per_channel: bool = False,
    reduce_range: bool = False,
    keep_removable_activations: bool = False,
    min_real_range: float | None = None,
    tensor_quant_overrides: Mapping[str, Any] | None = None,
    calibration_providers: Any = None,
    op_types_to_quantize: Names = None,
    nodes_to_exclude: Names | Callable[[ModelProto, NodeProto], bool] = None,
    extra_options: Options = None,
) -> StaticQuantConfig:
    """A configuration that rounds every operator's inputs and results, as an accelerator without floats needs."""
    model = ONNXModel(model_input)
    nodes = model.proto.graph.node
    if callable(nodes_to_exclude):
        nodes_to_exclude = [node.name for node in nodes if nodes_to_exclude(model.model, node)]
        if "" in nodes_to_exclude:
            raise InvalidArgument("nodes_to_exclude chose a node that has no name; give the model's nodes names")
    if unknown := set(calibrate_args or ()) - _CALIBRATION_KEYS.keys():
        raise InvalidArgument(f"calibrate_args has no {min(unknown)!r}; it takes {', '.join(_CALIBRATION_KEYS)}")
    present = {node.op_type for node in nodes if node.domain != "ai.onnx.ml"} - _NEVER_QUANTISED
    options = {
        "ActivationSymmetric": activation_symmetric,
        "ForceQuantizeNoInputCheck": True,
        "MinimumRealRange": min_real_range,
        "QDQKeepRemovableActivations": keep_removable_activations,
        "QuantizeOutputs": True,
        "TensorQuantOverrides": copy.deepcopy(tensor_quant_overrides or {}),
        "WeightSymmetric": weight_symmetric,
        **{_CALIBRATION_KEYS[key]: value for key, value in (calibrate_args or {}).items()},
        **(extra_options or {}),
    }
    return StaticQuantConfig(
        calibration_data_reader,
        calibrate_method,
        QuantFormat.QDQ,
        activation_type,
        weight_type,
        op_types_to_quantize=sorted(name_set("op_types_to_quantize", op_types_to_quantize) or present),
        nodes_to_exclude=sorted(name_set("nodes_to_exclude", nodes_to_exclude)),
        per_channel=per_channel,
        reduce_range=reduce_range,
        use_external_data_format=model.has_external_files,
        calibration_providers=calibration_providers,
        extra_options=options,
    )
