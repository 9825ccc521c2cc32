"""Weight-only quantisation to 2, 4 or 8 bits, in blocks. Activations stay float, so no data is needed."""

import numpy as np
from onnx import ModelProto, NodeProto

from onnxjit.errors import InvalidArgument
from onnxjit.graph import dtypes
from onnxjit.quantization.blocks import Rounding, packed, quantise_rows
from onnxjit.quantization.quant_utils import QuantFormat
from onnxjit.quantization.tables import table_of
from onnxjit.quantization.weight_configs import (
    DefaultWeightOnlyQuantConfig,
    HQQWeightOnlyQuantConfig,
    KQuantWeightOnlyQuantConfig,
    RTNWeightOnlyQuantConfig,
    WeightOnlyQuantConfig,
    require_choice,
)
from onnxjit.tools.editing import Editor, Scope, Weight
from onnxjit.tools.model_file import FilePath, ONNXModel
from onnxjit.tools.protos import Names, attributes_of, input_of, name_set, operator_of

__all__ = [
    "DefaultWeightOnlyQuantConfig",
    "HQQWeightOnlyQuantConfig",
    "KQuantWeightOnlyQuantConfig",
    "MatMulNBitsQuantizer",
    "QuantFormat",
    "RTNWeightOnlyQuantConfig",
    "WeightOnlyQuantConfig",
]

_DEPTH_AXES = {"MatMul": 0, "Gemm": 0, "Gather": 1}


class MatMulNBitsQuantizer:
    """Call `process()`, then `model.save_model_to_file(path)`. An `algo_config` replaces the arguments that it has."""

    def __init__(
        self,
        model: FilePath | ModelProto,
        bits: int = 4,
        block_size: int = 128,
        is_symmetric: bool = False,
        accuracy_level: int | None = None,
        nodes_to_exclude: Names = None,
        nodes_to_include: Names = None,
        quant_format: QuantFormat = QuantFormat.QOperator,
        op_types_to_quantize: Names = None,
        quant_axes: tuple[tuple[str, int], ...] | None = None,
        channel_wised_quantize: bool = False,
        algo_config: WeightOnlyQuantConfig | None = None,
    ) -> None:
        plain = DefaultWeightOnlyQuantConfig(
            block_size, is_symmetric, accuracy_level, quant_format, op_types_to_quantize, quant_axes, bits,
            channel_wised_quantize,
        )  # fmt: skip
        self.algo_config = config = algo_config or plain
        if not isinstance(config, WeightOnlyQuantConfig):
            raise InvalidArgument(f"{config!r} is not supported; use a default, RTN or HQQ configuration")
        self._rounding = Rounding(bits, block_size, is_symmetric)
        self._accuracy_level = getattr(config, "accuracy_level", accuracy_level)
        self._op_types = name_set("op_types_to_quantize", config.op_types_to_quantize) or frozenset({"MatMul"})
        self._included = name_set("nodes_to_include", nodes_to_include)
        self._excluded = name_set("nodes_to_exclude", nodes_to_exclude)
        self._check()
        self.model = ONNXModel(model)

    def _check(self) -> None:
        config = self.algo_config
        QuantFormat.require("quant_format", config.quant_format, *QuantFormat)
        require_choice("accuracy_level", self._accuracy_level, (None, 0, 1, 2, 3, 4))
        config.rounding(self._rounding, "", "")
        if others := self._op_types - _DEPTH_AXES.keys():
            raise InvalidArgument(f"only {', '.join(_DEPTH_AXES)} can be quantised in blocks, not {', '.join(others)}")
        for op, axis in dict(config.quant_axes or ()).items():
            if axis != _DEPTH_AXES.get(op):
                raise InvalidArgument(f"quant_axes = ({op!r}, {axis}) is not supported; the axes are {_DEPTH_AXES}")

    def process(self) -> None:
        self.model.require_opset(21 if self.algo_config.quant_format is QuantFormat.QDQ else 10)
        Editor(self.model).quantise(self._replace)

    def _replace(self, scope: Scope, node: NodeProto) -> bool:
        op = operator_of(node)
        if node.name in self._excluded or not (op in self._op_types or node.name in self._included):
            return False
        if table := table_of(scope, node):
            return self._look_up(scope, node, table)
        weight = scope.float_weight(input_of(node, 1)) if op in ("Gemm", "MatMul") else None
        attributes = attributes_of(node)
        is_plain = not attributes.get("transA") and attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
        if weight is None or weight.rank != 2 or not is_plain:
            return False
        product = self._multiply(scope, node, weight if attributes.get("transB") else weight.transposed())
        if bias := input_of(node, 2):
            scope.emit("Add", product, bias, hint=node.output[0])
        return scope.finish(node)

    def _multiply(self, scope: Scope, node: NodeProto, rows: Weight) -> str:
        rounding, hint = self.algo_config.rounding(self._rounding, node.name, rows.name), f"{node.output[0]}_product"
        if self.algo_config.quant_format is QuantFormat.QDQ:
            return scope.emit("MatMul", node.input[0], _dequantised(scope, rows, rounding), hint=hint)
        columns, depth = rows.shape
        layout = {"K": depth, "N": columns, "bits": rounding.bits, "block_size": rounding.block_size}
        if self._accuracy_level:
            layout["accuracy_level"] = self._accuracy_level
        operands = _packed(scope.editor, rows, rounding)
        return scope.emit("com.microsoft.MatMulNBits", node.input[0], *operands, hint=hint, **layout)

    def _look_up(self, scope: Scope, node: NodeProto, table: Weight) -> bool:
        """A table that is also the weight of a product, as in tied embeddings, is stored once."""
        editor, hint = scope.editor, node.output[0]
        # GatherBlockQuantized takes only whole zero points.
        rounding = self.algo_config.rounding(self._rounding, node.name, table.name)._replace(half_quadratic=False)
        if self.algo_config.quant_format is QuantFormat.QDQ:
            scope.emit("Gather", _dequantised(scope, table, rounding, transposed=False), node.input[1], hint=hint)
            return scope.finish(node)
        codes, *parameters = _packed(editor, table, rounding)
        count, width = table.shape
        shape = editor.store(f"{codes}_shape", np.array([count, -1], np.int64))
        rows = scope.emit("Reshape", codes, shape, hint=f"{codes}_rows")
        layout = {"bits": rounding.bits, "block_size": rounding.block_size, "gather_axis": 0, "quantize_axis": 1}
        padded = scope.emit("com.microsoft.GatherBlockQuantized", rows, node.input[1], *parameters, hint=hint, **layout)
        if width % rounding.block_size:
            limits = {"start": 0, "end": width, "axis": -1}
            operands = [editor.store(f"{hint}_{name}", np.array([limit], np.int64)) for name, limit in limits.items()]
            scope.emit("Slice", padded, *operands, hint=hint)
        return scope.finish(node)


def _packed(editor: Editor, rows: Weight, rounding: Rounding) -> list[str]:
    def store() -> list[str]:
        codes, scales, zero_points = quantise_rows(rows.read(), *rounding)
        parts = {f"Q{rounding.bits}": packed(codes, rounding.bits), "scales": scales}
        if not rounding.symmetric:
            parts["zero_points"] = zero_points if rounding.half_quadratic else packed(zero_points, rounding.bits)
        return [editor.store(f"{rows.name}_{suffix}", array) for suffix, array in parts.items()]

    return editor.once(("packed", rows, rounding), store)


def _dequantised(scope: Scope, rows: Weight, rounding: Rounding, transposed: bool = True) -> str:
    editor = scope.editor

    def store() -> list[str]:
        codes, scales, zero_points = quantise_rows(rows.read(), *rounding)
        dtype = dtypes.from_name(f"uint{rounding.bits}")
        codes = codes.reshape(len(codes), -1)[:, : rows.shape[1]]
        parts = {"quantized": codes.astype(dtype), "scales": scales, "zero_points": zero_points.astype(dtype)}
        return [editor.store(f"{rows.name}_{name}", part.T if transposed else part) for name, part in parts.items()]

    operands = editor.once(("blocked", rows, rounding, transposed), store)
    axis, hint = 0 if transposed else 1, f"{rows.name}_dequantized"
    return scope.emit("DequantizeLinear", *operands, axis=axis, block_size=rounding.block_size, hint=hint)
