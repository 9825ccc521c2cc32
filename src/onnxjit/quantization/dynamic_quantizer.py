"""Dynamic quantisation: 8-bit weights, and activations whose range is measured on every run."""

from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxjit.errors import InvalidArgument
from onnxjit.graph.dtypes import Array
from onnxjit.quantization.grids import flat
from onnxjit.quantization.quant_utils import QuantType
from onnxjit.quantization.settings import Options, Settings
from onnxjit.quantization.tables import quantise_lookup, table_of
from onnxjit.tools.editing import Editor, Scope, Weight
from onnxjit.tools.model_file import FilePath, ONNXModel
from onnxjit.tools.protos import Names, attributes_of, input_of, operator_of

_OPSET = 11  # of DynamicQuantizeLinear
_WITHOUT_STANDARD_FORM = ("Attention", "EmbedLayerNormalization", "LSTM")


class DynamicQuantizer:
    def __init__(
        self,
        model: FilePath | ModelProto,
        per_channel: bool,
        reduce_range: bool,
        weight_qType: QuantType,
        nodes_to_quantize: Names,
        nodes_to_exclude: Names,
        op_types_to_quantize: Names,
        extra_options: Options,
    ) -> None:
        QuantType.require("weight_type", weight_qType, QuantType.QInt8, QuantType.QUInt8)
        selection = nodes_to_quantize, nodes_to_exclude, op_types_to_quantize
        self._settings = Settings(per_channel, reduce_range, weight_qType, *selection, extra_options)
        if not self._settings.options.get("MatMulConstBOnly", True):
            raise InvalidArgument("MatMulConstBOnly = False is supported only by static quantisation")
        if self._settings.overrides:
            raise InvalidArgument("TensorQuantOverrides is supported only by static quantisation")
        self.model = ONNXModel(model)

    def rewrite(self) -> None:
        self.model.require_opset(_OPSET)
        Editor(self.model).quantise(self._replace)

    def _replace(self, scope: Scope, node: NodeProto) -> bool:
        settings, op = self._settings, operator_of(node)
        if not settings.selects(node, "MatMul" if op == "Gemm" else op):
            return False
        if scope is not scope.editor.root and not settings.options.get("EnableSubgraph", True):
            return False
        if settings.op_types and node.op_type in _WITHOUT_STANDARD_FORM:
            raise InvalidArgument(f"{node.op_type} cannot be quantised dynamically; leave it out of the operator types")
        if table := table_of(scope, node):
            return quantise_lookup(scope, node, table)
        weight = scope.float_weight(input_of(node, 1)) if op in ("Conv", "Gemm", "MatMul") else None
        if weight is None or weight.rank < 2:
            return False
        if op == "Conv":
            self._conv(scope, node, weight)
        else:
            self._gemm(scope, node, weight)
        return scope.finish(node)

    def _gemm(self, scope: Scope, node: NodeProto, weight: Weight) -> None:
        """Also a MatMul, which is a Gemm with no attributes and no bias."""
        attributes, hint, x = attributes_of(node), node.output[0], node.input[0]

        def scaled(name: str, factor: str) -> str:
            if attributes.get(factor, 1) == 1:
                return name
            number = np.array(attributes[factor], helper.tensor_dtype_to_np_dtype(weight.element_type))
            return scope.emit("Mul", name, scope.editor.store(f"{hint}_{factor}", number), hint=f"{name}_scaled")

        if attributes.get("transA"):
            x = scope.emit("Transpose", x, perm=[1, 0], hint=f"{x}_transposed")
        if attributes.get("transB"):
            weight = weight.transposed()
        axis = 1 if self._settings.per_channel and weight.rank == 2 else None
        product = scaled(self._product(scope, "MatMulInteger", x, weight, axis, hint), "alpha")
        if (bias := input_of(node, 2)) and attributes.get("beta", 1):
            scope.emit("Add", product, scaled(bias, "beta"), hint=hint)

    def _conv(self, scope: Scope, node: NodeProto, weight: Weight) -> None:
        # onnxruntime's ConvInteger takes only one zero point, which channels share if they are symmetric.
        axis = 0 if self._settings.per_channel and self._settings.weights.symmetric else None
        hint = node.output[0]
        product = self._product(scope, "ConvInteger", node.input[0], weight, axis, hint, **attributes_of(node))
        if bias := input_of(node, 2):
            shape = scope.editor.store(f"{bias}_shape", np.array([-1, *[1] * (weight.rank - 2)], np.int64))
            scope.emit("Add", product, scope.emit("Reshape", bias, shape, hint=f"{bias}_by_channel"), hint=hint)

    def _product(
        self, scope: Scope, op: str, x: str, weight: Weight, axis: int | None, hint: str, **attributes: Any
    ) -> str:
        editor, is_half = scope.editor, weight.element_type != TensorProto.FLOAT

        def quantise_activations() -> list[str]:
            wide = scope.emit("Cast", x, to=TensorProto.FLOAT, hint=f"{x}_wide") if is_half else x
            hints = [f"{x}_quantized", f"{x}_scale", f"{x}_zero_point"]
            return scope.emit_many("DynamicQuantizeLinear", wide, hints=hints)

        def store_weight() -> list[str]:
            parts = self._quantised(weight, axis)
            return [editor.store(f"{weight.name}_{suffix}", array) for suffix, array in parts.items()]

        x_codes, x_scale, x_zero = editor.once(("activations", scope, x), quantise_activations)
        w_codes, w_scale, w_zero = editor.once(("weight", weight, axis), store_weight)
        sums = scope.emit(op, x_codes, w_codes, x_zero, w_zero, hint=f"{hint}_sums", **attributes)
        unscaled = scope.emit("Cast", sums, to=TensorProto.FLOAT, hint=f"{hint}_unscaled")
        scale = scope.emit("Mul", x_scale, w_scale, hint=f"{hint}_scale")
        product = scope.emit("Mul", unscaled, scale, hint=f"{hint}_product")
        return scope.emit("Cast", product, to=weight.element_type, hint=f"{hint}_narrow") if is_half else product

    def _quantised(self, weight: Weight, axis: int | None) -> dict[str, Array]:
        values, scheme = weight.read().astype(np.float32, copy=False), self._settings.weights
        grid = scheme.fitting(values, axis)
        if axis == 0:  # a convolution's channels, shaped to broadcast against its result
            scale, zero_point = grid.scale[..., 0], grid.zero_point.ravel()[0]
        else:
            scale, zero_point = flat(grid.scale), flat(grid.zero_point)
        return {"quantized": grid.codes(values), "scale": scale, "zero_point": zero_point}
