"""Embedding tables with a scale for each row. Only the rows that are looked up become floats again."""

from onnx import NodeProto

from onnxjit.graph import dtypes
from onnxjit.quantization.grids import Scheme
from onnxjit.tools.editing import Scope, Weight
from onnxjit.tools.protos import attributes_of, input_of, operator_of

_LEAST_WIDTH = 8  # a narrower row saves nothing once it has its own scale


def table_of(scope: Scope, node: NodeProto) -> Weight | None:
    """The matrix whose rows a node gathers."""
    if operator_of(node) != "Gather" or attributes_of(node).get("axis", 0) not in (0, -2):
        return None
    table = scope.weight(input_of(node, 0))
    if table is None or table.rank != 2 or table.shape[1] < _LEAST_WIDTH:
        return None
    return table if scope.editor.is_quantisable(table) else None


def quantise_lookup(scope: Scope, node: NodeProto, table: Weight) -> bool:
    editor, result = scope.editor, node.output[0]

    def store() -> tuple[str, str]:
        values = table.read()
        grid = Scheme(dtypes.INT8, symmetric=True).fitting(values, axis=0)
        codes = editor.store(f"{table.name}_quantized", grid.codes(values))
        return codes, editor.store(f"{table.name}_scale", grid.scale)

    codes, scales = editor.once(("table", table), store)
    rows = scope.emit("Gather", codes, input_of(node, 1), hint=f"{result}_quantized")
    floats = scope.emit("Cast", rows, to=table.element_type, hint=f"{result}_unscaled")
    scope.emit("Mul", floats, scope.emit("Gather", scales, input_of(node, 1), hint=f"{result}_scale"), hint=result)
    return scope.finish(node)
