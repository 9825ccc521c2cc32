"""Reading operands that hold one number."""

from typing import Any

from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import require


def item(operand: Array, name: str) -> Any:
    """The only element, as a Python number. Exporters write both scalars and vectors of one."""
    require(operand.size == 1, f"the {name} must have one element")
    return operand.item()


def integer(operand: Array | Value, name: str) -> Dim:
    """The only element of an integer operand, for logic that a rule and an evaluation share."""
    require(operand.size == 1 and dtypes.is_integer(operand.dtype), f"the {name} must be one integer")
    return operand.ints()[0] if isinstance(operand, Value) else operand.item()
