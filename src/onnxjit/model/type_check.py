"""Following types through a graph as it is read, so that the constructor refuses an ill-typed model.

Types are ONNX's strings, as in "tensor(float)". Where a schema does not decide a result's type it stays unknown, and
the operator's own rule checks it at the first run.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxjit.graph import dtypes
from onnxjit.graph.ir import Value
from onnxjit.model.official import defs

_FLOATS = {"tensor(bfloat16)", "tensor(float16)", "tensor(float)", "tensor(double)"}


class Formal(NamedTuple):
    """An input or an output of a schema."""

    name: str
    variable: str | None  # operands that share one have one type
    allowed: frozenset[str]


class Constraints(NamedTuple):
    """The last of each list also stands for any further operands."""

    inputs: Sequence[Formal]
    outputs: Sequence[Formal]


def constraints(schema: defs.OpSchema) -> Constraints:
    """They are wider than the schema's, where the meaning is plain.

    An input takes every type of the operator's newest version, and any usual float if it takes one: converters to
    half precision overlook operators that have only float32.
    """
    newest = defs.get_schema(schema.name, schema.domain)
    added = {formal.name: formal.types for formal in newest.inputs}

    def formal(its: defs.OpSchema.FormalParameter, further: set[str]) -> Formal:
        is_shared = its.is_homogeneous and "(" not in its.type_str
        return Formal(its.name, its.type_str if is_shared else None, frozenset(its.types | further))

    def taken(its: defs.OpSchema.FormalParameter) -> set[str]:
        return added.get(its.name, set()) | (_FLOATS if "tensor(float)" in its.types else set())

    return Constraints([formal(x, taken(x)) for x in schema.inputs], [formal(x, set()) for x in schema.outputs])


class TypeChecker:
    """Its checks raise `ValueError`."""

    def __init__(self) -> None:
        self._types: dict[Value, str] = {}

    def declare(self, value: Value, stated: str) -> None:
        if stated and "undefined" not in stated and not stated.startswith("sparse"):
            self._types[value] = stated

    def _type_of(self, value: Value | None) -> str | None:
        if value is None:
            return None
        return _tensor_of(value.dtype) if value.is_constant else self._types.get(value)

    def check_node(
        self,
        op_type: str,
        rules: Constraints,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value],
        attributes: Mapping[str, object],
    ) -> None:
        bound: dict[str | None, str] = {}
        for position, found in enumerate(map(self._type_of, inputs)):
            if found is None:
                continue
            formal = rules.inputs[min(position, len(rules.inputs) - 1)]
            if found not in formal.allowed:
                raise ValueError(f"Type Error: its input {position} ({formal.name}) cannot be {found}")
            if formal.variable and (first := bound.setdefault(formal.variable, found)) != found:
                raise ValueError(f"Type Error: its input {position} ({formal.name}) is {found}, but another is {first}")
        for position, output in enumerate(outputs):
            formal = rules.outputs[min(position, len(rules.outputs) - 1)]
            if formal.variable in bound:
                self._types[output] = bound[formal.variable]
            elif op_type == "Cast" and isinstance(code := attributes["to"], int):
                self._types[output] = _tensor_of(dtypes.from_code(code))
            elif op_type == "ConstantOfShape":
                self._types[output] = _tensor_of(getattr(attributes.get("value"), "dtype", dtypes.FLOAT32))
            elif len(formal.allowed) == 1:
                (self._types[output],) = formal.allowed

    def check_output(self, value: Value, name: str, stated: str) -> None:
        """As in onnxruntime, an input or a constant keeps its own type, whatever the output declares."""
        found = self._types.get(value) if value.producer else None
        if found and found != stated and stated.startswith("tensor") and "undefined" not in stated:
            raise ValueError(f"Type Error: the output {name!r} is declared as {stated}, but is {found}")


def _tensor_of(dtype: dtypes.DType) -> str:
    return f"tensor({dtypes.element(dtype).onnx_name})"
