"""What the 8-bit quantisers are asked to do: which nodes, which integer types, and the extra options."""

from collections.abc import Mapping
from typing import Any

from onnx import NodeProto

from onnxjit.errors import InvalidArgument
from onnxjit.graph import dtypes
from onnxjit.quantization.grids import Scheme, integer_dtype
from onnxjit.quantization.overrides import read_overrides
from onnxjit.quantization.quant_utils import QuantType
from onnxjit.tools.protos import Names, name_set

Options = Mapping[str, Any] | None

# The names that `quantize_static` takes, and those that `create_calibrator` takes for the same.
CALIBRATION_OPTIONS = {
    "CalibTensorRangeSymmetric": "symmetric",
    "CalibMovingAverage": "moving_average",
    "CalibMovingAverageConstant": "averaging_constant",
    "CalibPercentile": "percentile",
    "CalibNumBins": "num_bins",
    "CalibNumQuantizedBins": "num_quantized_bins",
}
_HONOURED = (
    "ActivationSymmetric",
    "AddQDQPairToWeight",
    "DedicatedQDQPair",
    "EnableSubgraph",
    "ForceQuantizeNoInputCheck",
    "MatMulConstBOnly",
    "MinimumRealRange",
    "OpTypesToExcludeOutputQuantization",
    "QDQOpTypePerChannelSupportToAxis",
    "QuantizeBias",
    "QuantizeOutputs",
    "TensorQuantOverrides",
    "WeightSymmetric",
    *CALIBRATION_OPTIONS,
)
# These ask for what always happens here, or work round limits that do not exist here.
_NEEDLESS = (
    "CalibMaxIntermediateOutputs",
    "CalibStridedMinMax",
    "DefaultTensorType",
    "DisableShapeInference",
    "ForceSymmetric",
    "QDQKeepRemovableActivations",
    "UseQDQContribOps",
)


class Settings:
    def __init__(
        self,
        per_channel: bool,
        reduce_range: bool,
        weight_type: QuantType,
        nodes_to_quantize: Names,
        nodes_to_exclude: Names,
        op_types_to_quantize: Names,
        extra_options: Options,
    ) -> None:
        self.options = dict(extra_options or {})
        for name, value in self.options.items():
            # An option that is switched off asks for nothing.
            if value and name not in _HONOURED + _NEEDLESS:
                raise InvalidArgument(f"the extra option {name!r} is not supported; these are: {', '.join(_HONOURED)}")
        self.overrides = read_overrides(self.options.get("TensorQuantOverrides"))
        self.rounds_all_products = False
        self.has_byte_activations = True
        self.per_channel = per_channel
        self.op_types = name_set("op_types_to_quantize", op_types_to_quantize)
        self._only = name_set("nodes_to_quantize", nodes_to_quantize)
        self._excluded = name_set("nodes_to_exclude", nodes_to_exclude)
        dtype = integer_dtype(weight_type)
        symmetric = self.options.get("WeightSymmetric")
        if symmetric is None:
            symmetric = dtypes.integer_range(dtype)[0] < 0
        self.least_range = float(self.options.get("MinimumRealRange") or 0)
        self.weights = Scheme(dtype, symmetric, reduce_range, self.least_range)

    def selects(self, node: NodeProto, *aliases: str) -> bool:
        """`aliases` are other operator types that stand for the node's own."""
        has_type = not self.op_types or not self.op_types.isdisjoint([node.op_type, *aliases])
        return has_type and node.name not in self._excluded and (not self._only or node.name in self._only)
