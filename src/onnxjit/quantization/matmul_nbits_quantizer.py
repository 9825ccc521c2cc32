"""Weight-only quantisation to 2, 4 or 8 bits, in blocks. Activations stay float, so no data is needed."""

from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto

from onnxjit.errors import InvalidArgument
from onnxjit.graph import dtypes
from onnxjit.quantization.blocks import Blocks, packed, quantise_rows
from onnxjit.quantization.quant_utils import QuantFormat
from onnxjit.quantization.tables import table_of
from onnxjit.tools.editing import Editor, Scope, Weight
from onnxjit.tools.model_file import FilePath, ONNXModel
from onnxjit.tools.protos import Names, attributes_of, input_of, name_set, operator_of

_BLOCK_SIZES = (16, 32, 64, 128, 256)  # those that onnxruntime's kernels take
_DEPTH_AXES = {"MatMul": 0, "Gemm": 0, "Gather": 1}


@dataclass
class DefaultWeightOnlyQuantConfig:
    block_size: int = 128
    is_symmetric: bool = False
    accuracy_level: int | None = None
    quant_format: QuantFormat = QuantFormat.QOperator
    op_types_to_quantize: Names = None
    quant_axes: tuple[tuple[str, int], ...] | None = None
    bits: int = 4
    channel_wised_quantize: bool = False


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
        algo_config: DefaultWeightOnlyQuantConfig | None = None,
    ) -> None:
        self.algo_config = algo_config or DefaultWeightOnlyQuantConfig(
            block_size, is_symmetric, accuracy_level, quant_format, op_types_to_quantize, quant_axes, bits,
            channel_wised_quantize,
        )  # fmt: skip
        _check(self.algo_config)
        self._op_types = name_set("op_types_to_quantize", self.algo_config.op_types_to_quantize) or {"MatMul"}
        self._included = name_set("nodes_to_include", nodes_to_include)
        self._excluded = name_set("nodes_to_exclude", nodes_to_exclude)
        self.model = ONNXModel(model)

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
        config, hint = self.algo_config, f"{node.output[0]}_product"
        if config.quant_format is QuantFormat.QDQ:
            return scope.emit("MatMul", node.input[0], self._dequantised(scope, rows), hint=hint)
        columns, depth = rows.shape
        layout = {"K": depth, "N": columns, "bits": config.bits, "block_size": config.block_size}
        if config.accuracy_level:
            layout["accuracy_level"] = config.accuracy_level
        operands = self._packed(scope.editor, rows)
        return scope.emit("com.microsoft.MatMulNBits", node.input[0], *operands, hint=hint, **layout)

    def _look_up(self, scope: Scope, node: NodeProto, table: Weight) -> bool:
        """A table that is also the weight of a product, as in tied embeddings, is stored once."""
        config, editor, hint = self.algo_config, scope.editor, node.output[0]
        if config.quant_format is QuantFormat.QDQ:
            scope.emit("Gather", self._dequantised(scope, table, transposed=False), node.input[1], hint=hint)
            return scope.finish(node)
        codes, *parameters = self._packed(editor, table)
        count, width = table.shape
        shape = editor.store(f"{codes}_shape", np.array([count, -1], np.int64))
        rows = scope.emit("Reshape", codes, shape, hint=f"{codes}_rows")
        layout = {"bits": config.bits, "block_size": config.block_size, "gather_axis": 0, "quantize_axis": 1}
        padded = scope.emit("com.microsoft.GatherBlockQuantized", rows, node.input[1], *parameters, hint=hint, **layout)
        if width % config.block_size:
            limits = {"start": 0, "end": width, "axis": -1}
            operands = [editor.store(f"{hint}_{name}", np.array([limit], np.int64)) for name, limit in limits.items()]
            scope.emit("Slice", padded, *operands, hint=hint)
        return scope.finish(node)

    def _blocks(self, rows: Weight) -> Blocks:
        config = self.algo_config
        return quantise_rows(rows.read(), config.bits, config.block_size, config.is_symmetric)

    def _packed(self, editor: Editor, rows: Weight) -> list[str]:
        def store() -> list[str]:
            bits, (codes, scales, zero_points) = self.algo_config.bits, self._blocks(rows)
            parts = {f"Q{bits}": packed(codes, bits), "scales": scales}
            if not self.algo_config.is_symmetric:
                parts["zero_points"] = packed(zero_points, bits)
            return [editor.store(f"{rows.name}_{suffix}", array) for suffix, array in parts.items()]

        return editor.once(("packed", rows), store)

    def _dequantised(self, scope: Scope, rows: Weight, transposed: bool = True) -> str:
        config, editor = self.algo_config, scope.editor

        def store() -> list[str]:
            codes, scales, zero_points = self._blocks(rows)
            dtype = dtypes.from_name(f"uint{config.bits}")
            codes = codes.reshape(len(codes), -1)[:, : rows.shape[1]]
            parts = {"quantized": codes.astype(dtype), "scales": scales, "zero_points": zero_points.astype(dtype)}
            return [editor.store(f"{rows.name}_{name}", part.T if transposed else part) for name, part in parts.items()]

        operands = editor.once(("blocked", rows, transposed), store)
        axis, hint = 0 if transposed else 1, f"{rows.name}_dequantized"
        return scope.emit("DequantizeLinear", *operands, axis=axis, block_size=config.block_size, hint=hint)


def _check(config: DefaultWeightOnlyQuantConfig) -> None:
    if not isinstance(config, DefaultWeightOnlyQuantConfig):
        raise InvalidArgument(f"{type(config).__name__} is not supported; use DefaultWeightOnlyQuantConfig")
    QuantFormat.require("quant_format", config.quant_format, *QuantFormat)
    choices = {
        "bits": (4, 8) if config.quant_format is QuantFormat.QDQ else (2, 4, 8),
        "block_size": _BLOCK_SIZES,
        "accuracy_level": (None, 0, 1, 2, 3, 4),
        "channel_wised_quantize": (False,),
    }
    for name, supported in choices.items():
        if getattr(config, name) not in supported:
            raise InvalidArgument(f"{name} = {getattr(config, name)!r} is not supported; choose from {list(supported)}")
    if others := name_set("op_types_to_quantize", config.op_types_to_quantize) - _DEPTH_AXES.keys():
        raise InvalidArgument(f"only {', '.join(_DEPTH_AXES)} can be quantised in blocks, not {', '.join(others)}")
    for op, axis in config.quant_axes or ():
        if axis != _DEPTH_AXES.get(op):
            raise InvalidArgument(f"quant_axes = ({op!r}, {axis}) is not supported; the axes are {_DEPTH_AXES}")
