"""Static quantisation, written as QuantizeLinear and DequantizeLinear nodes around the float operators."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from onnxjit.errors import InvalidArgument
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.quantization.calibrate import TensorData
from onnxjit.quantization.grids import Grid, Scheme, extremes, flat, integer_dtype
from onnxjit.quantization.overrides import NO_OVERRIDE, Override
from onnxjit.quantization.placement import Placement, role_of
from onnxjit.quantization.quant_utils import BYTE_TYPES, INTEGER_TYPES, QuantType
from onnxjit.quantization.registry import Kind
from onnxjit.quantization.settings import Options, Settings
from onnxjit.quantization.tables import quantise_lookup, table_of
from onnxjit.tools.editing import Editor, Scope, Weight
from onnxjit.tools.model_file import FilePath, ONNXModel
from onnxjit.tools.protos import Names, attributes_of, input_of

_ACTIVATION_TYPES = (*BYTE_TYPES, QuantType.QInt16, QuantType.QUInt16)
_MAX_BIAS_CODE = 2**30  # half of int32, which leaves room for the sum that it is added to


@dataclass(frozen=True, eq=False)
class StoredGrid:
    numbers: Grid
    names: tuple[str, str]  # of the scale and the zero point
    axis: int | None

    @classmethod
    def store(cls, editor: Editor, hint: str, grid: Grid, axis: int | None = None) -> Self:
        scale = editor.store(f"{hint}_scale", flat(grid.scale))
        return cls(grid, (scale, editor.store(f"{hint}_zero_point", flat(grid.zero_point))), axis)

    @property
    def dtype(self) -> DType:
        return self.numbers.zero_point.dtype

    def apply(self, scope: Scope, op: str, operand: str, hint: str) -> str:
        along: dict[str, Any] = {} if self.axis is None else {"axis": self.axis}
        return scope.emit(op, operand, *self.names, hint=hint, **along)


class Codes(NamedTuple):
    integers: str
    grid: StoredGrid

    @property
    def names(self) -> tuple[str, str, str]:
        return self.integers, *self.grid.names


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
        QuantType.require("weight_type", weight_qType, *INTEGER_TYPES)
        QuantType.require("activation_type", activation_qType, *_ACTIVATION_TYPES)
        selection = nodes_to_quantize, nodes_to_exclude, op_types_to_quantize
        self._settings = settings = Settings(per_channel, reduce_range, weight_qType, *selection, extra_options)
        settings.has_byte_activations = activation_qType in BYTE_TYPES
        symmetric = bool(settings.options.get("ActivationSymmetric"))
        self._activations = Scheme(integer_dtype(activation_qType), symmetric, least_range=settings.least_range)
        self.tensors_range = tensors_range or {}
        self.model = ONNXModel(model)
        self._check_overrides()
        overrides = [each for first in settings.overrides.values() for each in (first, first.convert) if each]
        self._types = {weight_qType, activation_qType, *filter(None, (each.quant_type for each in overrides))}
        # Runtimes' own rewrites of these graphs assume the per-axis form of opset 13.
        self.model.require_opset(13 if self._types.issubset(BYTE_TYPES) else 21)

    def _check_overrides(self) -> None:
        scope = Editor(self.model).root
        results = {name for node in scope.graph.node for name in (*node.input, *node.output)}
        for name, override in self._settings.overrides.items():
            if name not in results:
                raise InvalidArgument(f"TensorQuantOverrides names {name!r}, which is not a tensor of the main graph")
            if scope.weight(name) and override.convert:
                raise InvalidArgument(f"{name!r} is a weight, and only activations can be converted")
            if not scope.weight(name) and override.axis is not None:
                raise InvalidArgument(f"{name!r} is an activation, and only weights can have a scale for each channel")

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
        self._ranges = {name: TensorData.of(given).range_value for name, given in self.tensors_range.items()}
        if any(low.dtype == dtypes.FLOAT16 for low, _ in self._ranges.values()):
            self.model.require_opset(19)
        editor = Editor(self.model)
        self._placement = Placement(editor.root, self._settings, has_range=self._ranges.__contains__)
        self._unused_overrides = set(self._settings.overrides)
        self._codes: dict[str, Codes] = {}
        self._given: set[str] = set()  # the tensors that now come from a DequantizeLinear
        editor.quantise(self._replace)
        if self._unused_overrides:
            names = sorted(self._unused_overrides)
            warnings.warn(f"no node that reads {names} is quantised, so their overrides have no effect", stacklevel=3)

    def _replace(self, scope: Scope, node: NodeProto) -> bool:
        is_overridden = input_of(node, 0) in self._settings.overrides
        if self._settings.selects(node) and not is_overridden and (table := table_of(scope, node)):
            return quantise_lookup(scope, node, table)
        # Calibration cannot see inside a subgraph.
        return scope is scope.editor.root and self._replace_in_main_graph(scope, node)

    def _replace_in_main_graph(self, scope: Scope, node: NodeProto) -> bool:
        placement, inputs = self._placement, list(node.input)
        data = self._data(node)
        for index, name in enumerate(node.input):
            if name in placement.results or (index in data and name in placement.grids):
                inputs[index] = self._rounded(scope, name, node)
        for index, codes in self._weights(scope, node).items():
            inputs[index] = _dequantised(scope, codes, inputs[index])
        outputs = [name for name in node.output if name in placement.rounded_outputs]
        if inputs == list(node.input) and not outputs:
            return False
        node.input[:] = inputs
        scope.emitted.append(node)
        for name in outputs:
            # The model's output keeps its name, so the unrounded value gets another.
            node.output[list(node.output).index(name)] = unrounded = scope.editor.fresh(f"{name}_unrounded")
            self._give_result(scope, name, _quantised(scope, unrounded, self._grid_of(scope, name)))
        return True

    def _data(self, node: NodeProto) -> range:
        """The positions of the inputs that a node takes as integers."""
        return range(len(node.input) if node.output[0] in self._placement.nodes else 0)[role_of(node).data]

    def _override(self, name: str) -> Override:
        self._unused_overrides.discard(name)
        return self._settings.overrides.get(name, NO_OVERRIDE)

    def _grid_of(self, scope: Scope, name: str, reader: NodeProto | None = None) -> StoredGrid:
        """An activation's grid, as it is produced or as one node reads it."""
        source = self._placement.grids[name]
        override = self._override(source)
        convert = override.convert
        if convert and reader is not None and (not convert.recv_nodes or reader.name in convert.recv_nodes):
            override = convert

        def store() -> StoredGrid:
            grid = override.grid(override.scheme(self._activations), *self._ranges[source])
            return StoredGrid.store(scope.editor, source, grid)

        return scope.editor.once(("grid", source, override), store)

    def _give_result(self, scope: Scope, name: str, codes: Codes) -> None:
        """Let a tensor of the original model be these integers, dequantised."""
        _dequantised(scope, codes, name)
        scope.emitted[-1].output[0] = name
        self._codes[name] = codes
        self._given.add(name)

    def _codes_of(self, scope: Scope, name: str) -> Codes:
        if name not in self._codes or self._settings.options.get("DedicatedQDQPair"):
            self._codes[name] = _quantised(scope, name, self._grid_of(scope, name))
        return self._codes[name]

    def _rounded(self, scope: Scope, name: str, reader: NodeProto) -> str:
        rounded = name if name in self._given else _dequantised(scope, self._codes_of(scope, name), name)
        grid = self._grid_of(scope, name, reader)
        if grid is self._grid_of(scope, name):
            return rounded
        return _dequantised(scope, scope.editor.once((rounded, grid), lambda: _quantised(scope, rounded, grid)), name)

    def _weights(self, scope: Scope, node: NodeProto) -> dict[int, Codes]:
        """The weights that a node takes as integers, by position."""
        found: dict[int, Codes] = {}
        data = self._data(node)
        for index, name in enumerate(node.input):
            is_asked_for = index in data or (name in self._settings.overrides and self._settings.selects(node))
            if is_asked_for and (weight := scope.float_weight(name)):
                if role_of(node).kind is Kind.PRODUCT and index == 1:
                    found |= self._weight_and_bias(scope, node, weight)
                else:
                    override = self._override(name)
                    scheme, axis = override.scheme(self._activations), _checked_axis(node, weight, override.axis)
                    found[index] = self._weight(scope, weight, override, scheme, axis)
        return found

    def _weight_and_bias(self, scope: Scope, node: NodeProto, weight: Weight) -> dict[int, Codes]:
        override = self._override(node.input[1])
        scheme = override.scheme(self._settings.weights, self._settings.options.get("WeightSymmetric") is None)
        axis = _checked_axis(node, weight, override.axis if override.name else self._channel_axis(node, weight))
        bias = self._integer_bias(scope, node, weight, axis)
        x_grid = None if bias is None else self._grid_of(scope, node.input[0], node).numbers
        # Widening the grid of 16-bit operands to suit an int32 bias would throw their precision away.
        if bias is None or x_grid is None or max(x_grid.zero_point.itemsize, scheme.dtype.itemsize) > 1:
            return {1: self._weight(scope, weight, override, scheme, axis)}
        # A channel of tiny weights gets a coarser grid, so that its bias does not overflow.
        least_scale = np.abs(bias) / (np.float64(x_grid.scale) * _MAX_BIAS_CODE)
        codes = self._weight(scope, weight, override, scheme, axis, least_scale)
        scale, hint = flat(x_grid.scale * codes.grid.numbers.scale), node.input[2]
        grid = Grid(scale, np.zeros(scale.shape, np.int32), *dtypes.integer_range(dtypes.INT32))
        steps = np.rint(bias / scale.astype(np.float64))
        if np.abs(steps).max() > grid.highest:  # an override has fixed the weight's scale
            return {1: codes}
        integers = scope.editor.store(f"{hint}_quantized", steps.astype(np.int32))
        return {1: codes, 2: Codes(integers, StoredGrid.store(scope.editor, hint, grid, axis=0))}

    def _channel_axis(self, node: NodeProto, weight: Weight) -> int | None:
        if not self._settings.per_channel or weight.rank < 2 or (node.op_type == "MatMul" and weight.rank > 2):
            return None
        chosen = self._settings.options.get("QDQOpTypePerChannelSupportToAxis") or {}
        return chosen.get(node.op_type, output_axis(node))

    def _integer_bias(self, scope: Scope, node: NodeProto, weight: Weight, axis: int | None) -> Array | None:
        """The bias, if it can be added to the integer sums."""
        bias = scope.float_weight(input_of(node, 2))
        if bias is None or bias.element_type != TensorProto.FLOAT or node.input[0] not in self._placement.grids:
            return None
        fits = bias.rank == 1 if axis is None else axis == output_axis(node) and bias.shape == (weight.shape[axis],)
        is_wanted = self._settings.options.get("QuantizeBias", True) and node.input[2] not in self._settings.overrides
        return bias.read() if fits and is_wanted else None

    def _weight(
        self,
        scope: Scope,
        weight: Weight,
        override: Override,
        scheme: Scheme,
        axis: int | None,
        least_scale: Array | float = 0,
    ) -> Codes:
        editor, values = scope.editor, weight.read()
        low, high = extremes(values, axis)
        least = float(np.max(least_scale)) if axis is None else np.resize(least_scale, low.shape)
        grid = override.grid(scheme, low, high, least)

        def store() -> Codes:
            stored, hint = StoredGrid.store(editor, weight.name, grid, axis), f"{weight.name}_quantized"
            if self._settings.options.get("AddQDQPairToWeight"):
                floats = editor.store(f"{weight.name}_float", values)
                return Codes(stored.apply(scope, "QuantizeLinear", floats, hint), stored)
            return Codes(editor.store(hint, grid.codes(values)), stored)

        return editor.once((weight, scheme, axis, grid.scale.tobytes(), grid.zero_point.tobytes()), store)


def output_axis(node: NodeProto) -> int:
    """The axis of a product's weights that runs along the channels of its result."""
    return 0 if node.op_type == "Conv" or attributes_of(node).get("transB") else 1


def _checked_axis(node: NodeProto, weight: Weight, axis: int | None) -> int | None:
    if axis is not None and not -weight.rank <= axis < weight.rank:
        raise InvalidArgument(f"the weight {weight.name!r} of {node.op_type} {node.name!r} has no axis {axis}")
    return axis and axis % weight.rank


def _quantised(scope: Scope, name: str, grid: StoredGrid) -> Codes:
    return Codes(grid.apply(scope, "QuantizeLinear", name, f"{name}_quantized"), grid)


def _dequantised(scope: Scope, codes: Codes, hint: str) -> str:
    return scope.editor.once(
        codes, lambda: codes.grid.apply(scope, "DequantizeLinear", codes.integers, f"{hint}_dequantized")
    )
