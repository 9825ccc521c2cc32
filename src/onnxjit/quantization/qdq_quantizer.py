"""Static quantisation, written as QuantizeLinear and DequantizeLinear nodes around the float operators."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from onnxjit.errors import InvalidArgument
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.quantization.calibrate import TensorData
from onnxjit.quantization.grids import Grid, Scheme, flat, integer_dtype
from onnxjit.quantization.placement import Placement, role_of
from onnxjit.quantization.quant_utils import QuantType
from onnxjit.quantization.registry import Kind
from onnxjit.quantization.settings import Options, Settings
from onnxjit.quantization.tables import quantise_lookup, table_of
from onnxjit.tools.editing import Editor, Scope, Weight
from onnxjit.tools.model_file import FilePath, ONNXModel
from onnxjit.tools.protos import Names, attributes_of, input_of

_BYTES = (QuantType.QInt8, QuantType.QUInt8)
_ACTIVATION_TYPES = (*_BYTES, QuantType.QInt16, QuantType.QUInt16)
_WEIGHT_TYPES = (*_ACTIVATION_TYPES, QuantType.QInt4, QuantType.QUInt4)
_MAX_BIAS_CODE = 2**30  # half of int32, which leaves room for the sum that it is added to


class QDQQuantizer:
    """`tensors_range` gives each activation a `TensorData` or a pair of bounds. One without a range stays float."""

    def __init__(
        self,
        model: FilePath | ModelProto,
        per_channel: bool,
        reduce_range: bool,
        weight_qType: QuantType,
        activation_qType: QuantType,
        tensors_range: Mapping[str, Any] | None,
        nodes_to_quantize: Names,
        nodes_to_exclude: Names,
        op_types_to_quantize: Names,
        extra_options: Options = None,
    ) -> None:
        QuantType.require("weight_type", weight_qType, *_WEIGHT_TYPES)
        QuantType.require("activation_type", activation_qType, *_ACTIVATION_TYPES)
        selection = nodes_to_quantize, nodes_to_exclude, op_types_to_quantize
        self._settings = settings = Settings(per_channel, reduce_range, weight_qType, *selection, extra_options)
        symmetric = bool(settings.options.get("ActivationSymmetric"))
        self._activations = Scheme(integer_dtype(activation_qType), symmetric, least_range=settings.least_range)
        self.tensors_range = tensors_range or {}
        self.model = ONNXModel(model)
        are_bytes = weight_qType in _BYTES and activation_qType in _BYTES
        # Runtimes' own rewrites of these graphs assume the per-axis form of opset 13.
        self.model.require_opset(13 if are_bytes else 21)

    def tensors_to_calibrate(self) -> list[str]:
        """Those whose ranges placement asks about when it is told that they all have one."""
        asked: dict[str, bool] = {}
        Placement(Editor(self.model).root, self._settings, has_range=lambda name: asked.setdefault(name, True))
        return list(asked)

    def quantize_model(self) -> ModelProto:
        self.rewrite()
        return self.model.model

    def rewrite(self) -> None:
        """As `quantize_model`, but the weights that stay float are not read."""
        ranges = {name: TensorData.of(given).range_value for name, given in self.tensors_range.items()}
        self._grids = {name: self._activations.covering(*ends) for name, ends in ranges.items()}
        if any(grid.scale.dtype == dtypes.FLOAT16 for grid in self._grids.values()):
            self.model.require_opset(19)
        editor = Editor(self.model)
        self._placement = Placement(editor.root, self._settings, has_range=self._grids.__contains__)
        editor.quantise(self._replace)

    def _replace(self, scope: Scope, node: NodeProto) -> bool:
        if self._settings.selects(node) and (table := table_of(scope, node)):
            return quantise_lookup(scope, node, table)
        if scope is not scope.editor.root:  # calibration cannot see inside a subgraph
            return False
        placement, role, inputs = self._placement, role_of(node), list(node.input)
        data = range(len(inputs))[role.data] if node.output[0] in placement.nodes else ()
        for index, name in enumerate(node.input):
            if name in placement.results or (index in data and name in placement.grids):
                inputs[index] = self._rounded(scope, name)
            elif index in data and (weight := scope.float_weight(name)):
                if role.kind is Kind.PRODUCT and index == 1:
                    inputs[1:] = self._weight_and_bias(scope, node, weight)
                else:
                    inputs[index] = self._weight(scope, weight, self._activations, None)[0]
        if inputs == list(node.input):
            return False
        node.input[:] = inputs
        scope.emitted.append(node)
        return True

    def _rounded(self, scope: Scope, name: str) -> str:
        editor, source = scope.editor, self._placement.grids[name]
        grid = self._grids[source]
        parameters = editor.once(
            ("grid", source), lambda: _store_parameters(editor, source, grid.scale, grid.zero_point)
        )

        def pair() -> str:
            codes = scope.emit("QuantizeLinear", name, *parameters, hint=f"{name}_quantized")
            return scope.emit("DequantizeLinear", codes, *parameters, hint=f"{name}_dequantized")

        return pair() if self._settings.options.get("DedicatedQDQPair") else editor.once(("pair", name), pair)

    def _weight_and_bias(self, scope: Scope, node: NodeProto, weight: Weight) -> list[str]:
        axis, scheme = self._channel_axis(node, weight), self._settings.weights
        bias = self._integer_bias(scope, node, weight, axis)
        if bias is None:
            return [self._weight(scope, weight, scheme, axis)[0], *node.input[2:]]
        x_scale = self._grids[self._placement.grids[node.input[0]]].scale
        # A channel of tiny weights gets a coarser grid, so that its bias does not overflow.
        name, grid = self._weight(scope, weight, scheme, axis, np.abs(bias) / (np.float64(x_scale) * _MAX_BIAS_CODE))
        scale, hint = flat(x_scale * grid.scale), node.input[2]
        codes = scope.editor.store(f"{hint}_quantized", np.rint(bias / scale.astype(np.float64)).astype(np.int32))
        parameters = _store_parameters(scope.editor, hint, scale, np.zeros(scale.shape, np.int32))
        return [name, scope.emit("DequantizeLinear", codes, *parameters, axis=0, hint=f"{hint}_dequantized")]

    def _channel_axis(self, node: NodeProto, weight: Weight) -> int | None:
        if not self._settings.per_channel or weight.rank < 2 or (node.op_type == "MatMul" and weight.rank > 2):
            return None
        chosen = self._settings.options.get("QDQOpTypePerChannelSupportToAxis") or {}
        axis = chosen.get(node.op_type, _output_axis(node))
        if not -weight.rank <= axis < weight.rank:
            raise InvalidArgument(f"the weight {weight.name!r} of {node.op_type} {node.name!r} has no axis {axis}")
        return axis % weight.rank

    def _integer_bias(self, scope: Scope, node: NodeProto, weight: Weight, axis: int | None) -> Array | None:
        """The bias, if it can be added to the integer sums."""
        bias = scope.float_weight(input_of(node, 2))
        if bias is None or bias.element_type != TensorProto.FLOAT or node.input[0] not in self._placement.grids:
            return None
        # Widening the grid of 16-bit operands to suit an int32 bias would throw their precision away.
        has_bytes = self._activations.dtype.itemsize == self._settings.weights.dtype.itemsize == 1
        fits = bias.rank == 1 if axis is None else axis == _output_axis(node) and bias.shape == (weight.shape[axis],)
        return bias.read() if fits and has_bytes and self._settings.options.get("QuantizeBias", True) else None

    def _weight(
        self, scope: Scope, weight: Weight, scheme: Scheme, axis: int | None, least_scale: Array | float = 0
    ) -> tuple[str, Grid]:
        """The name of the weight once it is dequantised, and its grid."""
        editor, values = scope.editor, weight.read()
        grid = scheme.fitting(values, axis, least_scale)
        along: dict[str, Any] = {} if axis is None else {"axis": axis}

        def dequantise() -> str:
            parameters = _store_parameters(editor, weight.name, grid.scale, grid.zero_point)
            hint = f"{weight.name}_quantized"
            if self._settings.options.get("AddQDQPairToWeight"):
                floats = editor.store(f"{weight.name}_float", values)
                codes = scope.emit("QuantizeLinear", floats, *parameters, hint=hint, **along)
            else:
                codes = editor.store(hint, grid.codes(values))
            return scope.emit("DequantizeLinear", codes, *parameters, hint=f"{weight.name}_dequantized", **along)

        return editor.once((weight, scheme, axis, grid.scale.tobytes()), dequantise), grid


def _output_axis(node: NodeProto) -> int:
    """The axis of a product's weights that runs along the channels of its result."""
    return 0 if node.op_type == "Conv" or attributes_of(node).get("transB") else 1


def _store_parameters(editor: Editor, name: str, scale: Array, zero_point: Array) -> tuple[str, str]:
    return editor.store(f"{name}_scale", flat(scale)), editor.store(f"{name}_zero_point", flat(zero_point))
