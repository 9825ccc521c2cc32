"""Static quantisation in the QOperator format, whose operators take and give integers themselves.

Each result is also dequantised under its old name, and those that nothing reads are dropped at the end.
A node that has no such operator is written as in the QDQ format.
"""

from typing import Any

import numpy as np
from onnx import NodeProto

from onnxjit.errors import InvalidArgument
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import DType
from onnxjit.quantization.grids import Grid
from onnxjit.quantization.placement import role_of
from onnxjit.quantization.qdq_quantizer import Codes, QDQQuantizer, output_axis
from onnxjit.quantization.quant_utils import BYTE_TYPES
from onnxjit.quantization.registry import INTEGER_FORMS, Kind
from onnxjit.tools.editing import Scope
from onnxjit.tools.protos import attributes_of, input_of, operator_of, opset_of


class OperatorQuantizer(QDQQuantizer):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if not self._types.issubset(BYTE_TYPES) or any(each.convert for each in self._settings.overrides.values()):
            raise InvalidArgument("the QOperator format has only 8-bit types, and converts none; use QuantFormat.QDQ")
        # The first two shape only pairs, and integer operators need the others.
        needed = {"AddQDQPairToWeight": False, "DedicatedQDQPair": False, "QuantizeBias": True, "QuantizeOutputs": True}
        self._settings.options |= needed
        self._settings.rounds_all_products = True

    def _replace_in_main_graph(self, scope: Scope, node: NodeProto) -> bool:
        if node.output[0] in self._given:  # a clamp that the grid before it has done
            return True
        is_integer = node.output[0] in self._placement.nodes and self._has_float32_ranges(node)
        if is_integer and (self._move(scope, node) or self._compute(scope, node)):
            return True
        return super()._replace_in_main_graph(scope, node)

    def _has_float32_ranges(self, node: NodeProto) -> bool:
        sources = (self._placement.grids[name] for name in node.input if name in self._placement.grids)
        return all(self._ranges[source][0].dtype == dtypes.FLOAT32 for source in sources)

    def _move(self, scope: Scope, node: NodeProto) -> bool:
        grids, source = self._placement.grids, node.input[0]
        results = list(node.output if node.op_type == "Split" else node.output[:1])
        is_on_one_grid = source in grids and all(grids.get(name) == grids[source] for name in results)
        if role_of(node).kind is not Kind.MOVE or not is_on_one_grid:
            return False
        codes = self._codes_of(scope, source)
        moved = [scope.editor.fresh(f"{name}_quantized") for name in results]
        node.input[0], node.output[: len(results)] = codes.integers, moved
        scope.emitted.append(node)
        for name, integers in zip(results, moved, strict=True):
            self._give_result(scope, name, codes._replace(integers=integers))
        return True

    def _compute(self, scope: Scope, node: NodeProto) -> bool:
        op, name, placement = operator_of(node), node.output[0], self._placement
        clamp = placement.clamps.get(name)
        result, attributes = clamp.output[0] if clamp else name, self._integer_attributes(node)
        if op not in INTEGER_FORMS or attributes is None or result not in placement.results:
            return False
        weights, data = self._weights(scope, node), self._data(node)
        if not all(index in weights or node.input[index] in placement.grids for index in data):
            return False
        operands = [weights.get(index) or self._codes_of(scope, node.input[index]) for index in data]
        bias = [codes for index, codes in weights.items() if index not in data]
        grid = self._grid_of(scope, result)
        if not _has_kernel(node, operands, bias, grid.dtype):
            return False
        triples = [name for codes in operands for name in codes.names]
        match op:
            case "Concat":
                inputs = [*grid.names, *triples]
            case "Gemm":
                inputs = [*triples, bias[0].integers if bias else "", *grid.names]
            case _:
                inputs = [*triples, *grid.names, *(codes.integers for codes in bias)]
        integers = scope.emit(INTEGER_FORMS[op], *inputs, hint=f"{result}_quantized", **attributes)
        is_clamped = clamp is not None and _saturates_within(scope, grid.numbers, clamp)
        self._give_result(scope, result if is_clamped else name, Codes(integers, grid))
        return True

    def _integer_attributes(self, node: NodeProto) -> dict[str, Any] | None:
        """None if the integer operator cannot do the same."""
        attributes = attributes_of(node)
        match node.op_type:
            case "Gemm":
                is_unscaled = attributes.pop("alpha", 1) == attributes.pop("beta", 1) == 1
                return attributes if is_unscaled else None
            case "AveragePool":
                return attributes if set(attributes.pop("dilations", ())) <= {1} else None
            case "GlobalAveragePool":
                return {"channels_last": 0}
            case "Softmax":
                return attributes | {"opset": opset_of(self.model.proto)}
        return attributes


def _has_kernel(node: NodeProto, operands: list[Codes], bias: list[Codes], dtype: DType) -> bool:
    """Whether onnxruntime takes these types and axes. `dtype` is that of the result."""
    if role_of(node).kind is not Kind.PRODUCT:
        return all(codes.grid.dtype == dtype and codes.grid.axis is None for codes in operands)
    left, right = (codes.grid for codes in operands)
    has_types = left.dtype == dtype and (dtype == dtypes.UINT8 or right.dtype == dtypes.INT8)
    has_bias = not input_of(node, 2) or (bool(bias) and bias[0].grid.dtype == dtypes.INT32)
    has_zero_points = node.op_type != "Conv" or len(np.unique(right.numbers.zero_point)) == 1
    return has_types and has_bias and has_zero_points and left.axis is None and right.axis in (None, output_axis(node))


def _saturates_within(scope: Scope, grid: Grid, clamp: NodeProto) -> bool:
    """Whether rounding to the grid leaves nothing for a Relu or Clip to do."""
    limits = [np.array(0.0 if clamp.op_type == "Relu" else -np.inf), np.array(np.inf)]
    for index, name in enumerate(clamp.input[1:]):
        if weight := scope.weight(name):
            limits[index] = weight.read().reshape(())
        elif name:
            return False
    return grid.codes(np.array(limits)).tolist() == [grid.lowest, grid.highest]
