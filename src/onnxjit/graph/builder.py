"""Building typed graphs. Specialisation, expansions and rewrites all add their nodes here."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit import limits
from onnxjit.graph import dtypes, precision
from onnxjit.graph.dims import (
    MAX_SIZE,
    Dim,
    Expr,
    Scope,
    concrete,
    depends_on_data,
    product,
    provably_at_most,
    simplify,
    wrap,
)
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import NeedsData, Node, TensorType, Value
from onnxjit.graph.operator import OPERATORS, Operator, require
from onnxjit.mapped import forget_pages

# A node without inputs that gives a small integer tensor of symbolic dims: its attribute `values`.
DIMS = "onnxjit.Dims"
# Deriving contents on demand recurses, so longer chains are left to the run.
_MAX_DERIVATION_DEPTH = 100


class Builder:
    """Adds nodes by name, as in `b.Mul(x, b.Sigmoid(x))`, inferring their types and folding what is known.

    An operand may be a value, a NumPy array or scalar, a list of dims (an int64 vector), a symbolic
    dim (an int64 scalar) or a Python number, which takes the type of the first operand that is not boolean.
    """

    def __init__(self, *, fold: bool = True, scope: Scope | None = None) -> None:
        self.scope = scope or Scope()
        self.nodes: list[Node] = []
        self.label = ""
        self.fold = fold
        self._derivation_depths: dict[Value, int] = {}

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if op not in OPERATORS:
            raise AttributeError(f"there is no operator {op}")
        return functools.partial(self.call, op)

    def call(self, op: str, *operands: Any, **attributes: Any) -> Value:
        return self.emit(op, operands, attributes)[0]

    def constant(self, contents: Any, dtype: DType | None = None) -> Value:
        return Value.of(np.asarray(contents, dtype))

    def cast(self, value: Value, dtype: DType) -> Value:
        """A change of type that the model did not ask for. The CPU does not round to a narrow float here."""
        if value.dtype == dtype:
            return value
        return self.Cast(value, to=dtypes.element(dtype).code, implicit=int(precision.is_narrow(dtype)))

    def dims(self, contents: Dim | Sequence[Dim] | Array, dtype: DType = dtypes.INT64) -> Value:
        """An integer tensor whose elements may be symbolic."""
        array = _simplified(np.array(contents, object), dtype)
        if array.dtype == dtype:
            return Value.of(array)
        value = Value(type=TensorType(dtype, array.shape), contents=array)
        self.nodes.append(Node(DIMS, [], [value], {"values": array}, self.label))
        return value

    def emit(self, op: str, operands: Sequence[Any], attributes: Mapping[str, Any], outputs: int = 1) -> list[Value]:
        """Add a node with any number of outputs, or what it expands or folds to."""
        operator = OPERATORS[op]
        return self._apply(operator, self._values(operands), operator.complete(attributes, outputs), outputs)

    def _values(self, operands: Sequence[Any]) -> list[Value | None]:
        values: list[Value | None] = []
        for operand in operands:
            if isinstance(operand, np.ndarray | np.generic):
                operand = self.constant(operand)
            elif isinstance(operand, list | tuple | Expr):
                operand = self.dims(operand)
            elif isinstance(operand, int | float):
                types = [other.dtype for other in operands if isinstance(other, Value)]
                operand = self._number(operand, next((t for t in types if t != dtypes.BOOL), None))
            values.append(operand)
        while values and values[-1] is None:
            values.pop()
        return values

    def _number(self, number: float, dtype: DType | None) -> Value:
        """An attribute such as a scale keeps its precision beside narrow floats."""
        if dtype is None or not precision.is_narrow(dtype):
            return self.constant(number, dtype)
        wide = self.constant(number, dtypes.FLOAT32)
        with np.errstate(over="ignore"):
            narrow = wide.known().astype(dtype)
        return self.constant(narrow) if precision.widened(narrow) == wide.known() else self.cast(wide, dtype)

    def _apply(
        self, operator: Operator, inputs: list[Value | None], attributes: dict[str, Any], count: int
    ) -> list[Value]:
        for value in filter(None, inputs):
            refresh(value)
        if operator.expansion and (expanded := operator.expansion(self, *inputs, **attributes)) is not None:
            return take(expanded, count)
        if operator.rule is None:
            raise NeedsData
        types = [_checked(result) for result in take(operator.rule(*inputs, **attributes), count)]
        node = Node(operator.name, inputs, [Value(type=result) for result in types], attributes, self.label)
        if operator.pure and (known := self._propagate(operator, node)) is not None:
            return known
        self.nodes.append(node)
        return node.outputs

    def _propagate(self, operator: Operator, node: Node) -> list[Value] | None:
        """Work out the node's contents where they are known, and return what replaces it, if anything does."""
        operands = list(node.reads())
        sizes = [math.prod(map(concrete, output.shape)) for output in node.outputs]
        is_small = max(sizes) <= limits.MAX_SYMBOLIC_ELEMENTS
        is_static = all(map(_has_fixed_shape, node.outputs))
        if is_static and all(map(_is_concrete, operands)):
            if not operator.foldable or not (is_small or (self.fold and _is_worth_folding(node, operands, sizes))):
                return None
            results = evaluate(operator, [v and v.contents for v in node.inputs], node.attributes, len(sizes))
            if _rounded_too_soon(operator, node, results):
                return None
            for output, result in zip(node.outputs, results, strict=True):
                assert (result.dtype, result.shape) == output.type, f"{node}: evaluated to {result.shape}"
                output.contents = result
            for value in operands:
                forget_pages(value.known())
            return [Value.of(result) for result in results] if self.fold else None
        works_on_dims = operator.moves or operator.dim_evaluation
        if not (is_small and works_on_dims and all(holds_dims(v.dtype) for v in (*operands, *node.outputs))):
            return None
        would_guard = operator.compares_dims or (operator.moves == "first" and not all(map(_is_concrete, operands[1:])))
        if is_static and not would_guard and all(value.contents is not None for value in operands):
            with contextlib.suppress(NeedsData):
                return [self.dims(_derive(operator, node, i), v.dtype) for i, v in enumerate(node.outputs)]
            return None
        # Reading an operand fixes its length. That is right only if the length is part of the result's.
        if not all(_has_fixed_shape(value) or provably_at_most(value.size, node.output.size) for value in operands):
            return None
        derive = functools.partial(_derive_from_shapes, self.scope) if would_guard else _derive
        depth = 1 + max((self._derivation_depths.get(value, 0) for value in operands), default=0)
        if depth < _MAX_DERIVATION_DEPTH and all(v.contents is not None or v.derive for v in operands):
            for index, output in enumerate(node.outputs):
                output.derive = functools.partial(derive, operator, node, index)
                self._derivation_depths[output] = depth
        return None


class _Eager(Builder):
    """Evaluates each node at once, which gives every expansion an evaluation."""

    def _apply(
        self, operator: Operator, inputs: list[Value | None], attributes: dict[str, Any], count: int
    ) -> list[Value]:
        return [
            Value.of(result) for result in evaluate(operator, [v and v.contents for v in inputs], attributes, count)
        ]


def evaluate(operator: Operator, inputs: Sequence[Any], attributes: Mapping[str, Any], count: int) -> list[Any]:
    """Run one operator in NumPy. The attributes must be complete."""
    if operator.evaluation is None:
        assert operator.expansion is not None
        values = [None if array is None else Value.of(array) for array in inputs]
        return [value.contents for value in take(operator.expansion(_Eager(), *values, **attributes), count)]
    with np.errstate(all="ignore"):
        results = take(operator.evaluation(*inputs, **attributes), count)
    return [np.asarray(result) if isinstance(result, np.generic) else result for result in results]


def take(results: Any, count: int) -> list[Any]:
    """The first `count` results of a function that returns one result or a tuple of them."""
    several = list(results) if type(results) is tuple else [results]
    require(len(several) >= count, f"it has {len(several)} outputs, not {count}")
    return several[:count]


def holds_dims(dtype: DType) -> bool:
    return dtypes.element(dtype).kind in ("int", "uint", "bool") and dtypes.element(dtype).bits >= 8


def refresh(value: Value) -> None:
    """Apply the equalities that were guarded since the value was made."""
    if value.type is None or value.is_constant:
        return
    value.type = TensorType(value.dtype, tuple(map(simplify, value.shape)))
    if value.contents is not None and not _is_concrete(value):
        value.contents = _simplified(value.contents, value.dtype)


def _is_concrete(value: Value) -> bool:
    return value.contents is not None and value.contents.dtype == value.dtype


def _has_fixed_shape(value: Value) -> bool:
    return not any(isinstance(dim, Expr) for dim in value.shape)


def _rounded_too_soon(operator: Operator, node: Node, results: list[Array]) -> bool:
    """Whether these narrow results have lost anything that a run would keep in float32."""
    if precision.rounds(node.op, node.attributes) or precision.only_moves(node.op, node.attributes):
        return False
    if not any(precision.is_narrow(result.dtype) for result in results):
        return False
    operands = [value and precision.widened(value.contents) for value in node.inputs]
    attributes = node.attributes | {"to": dtypes.element(dtypes.FLOAT32).code} if node.op == "Cast" else node.attributes
    unrounded = evaluate(operator, operands, attributes, len(results))
    pairs = zip(map(precision.widened, results), map(precision.widened, unrounded), strict=True)
    return not all(np.array_equal(narrow, wide, equal_nan=True) for narrow, wide in pairs)


def _is_worth_folding(node: Node, operands: list[Value], sizes: list[int]) -> bool:
    is_widening = node.op == "Cast" and precision.is_narrow(operands[0].dtype) and node.output.dtype == dtypes.FLOAT32
    if is_widening and sizes[0] > max(map(concrete, node.output.shape), default=1):
        return False  # kernels widen matrices and tables as they read them
    produced = sum(size * output.dtype.itemsize for size, output in zip(sizes, node.outputs, strict=True))
    return produced <= max(limits.MAX_FOLDED_BYTES, 2 * sum(value.known().nbytes for value in operands))


def _checked(result: TensorType) -> TensorType:
    shape = tuple(map(simplify, result.shape))
    sizes = [concrete(dim) for dim in shape]
    require(len(shape) <= limits.MAX_RANK, f"the result has rank {len(shape)}, above the limit of {limits.MAX_RANK}")
    if not all(dim >= 0 for dim in shape):
        raise ValueError(f"the result would have the shape {sizes}")
    most = limits.MAX_TENSOR_BYTES // result.dtype.itemsize
    # The first test also catches huge sizes beside a zero. The others guard, and mark fed integers as sizes.
    is_huge = math.prod(filter(None, sizes)) > most or product(shape) > most
    if is_huge or any(dim > MAX_SIZE for dim in filter(depends_on_data, shape)):
        raise ValueError(f"a result of shape {sizes} is above the limit of {limits.MAX_TENSOR_BYTES >> 30} GiB")
    if result.dtype == dtypes.STRING:
        raise NeedsData
    return TensorType(result.dtype, shape)


def _simplified(contents: Array, dtype: DType) -> Array:
    """An object array of dims, simplified, and as plain numbers if none is symbolic any more."""
    elements = [simplify(dim) for dim in contents.flat]
    is_symbolic = any(isinstance(dim, Expr) for dim in elements)
    return np.array(elements, object if is_symbolic else dtype).reshape(contents.shape)


def _derive_from_shapes(scope: Scope, operator: Operator, node: Node, index: int) -> Array:
    """Comparing fed values here would take a plan for each outcome, so that is left to a kernel."""
    with scope.without_guards_on_data():
        return _derive(operator, node, index)


def _derive(operator: Operator, node: Node, index: int) -> Array:
    """One output of a node, evaluated on dims."""
    operands = [
        value and (value.array() if position and operator.moves == "first" else value.known().astype(object))
        for position, value in enumerate(node.inputs)
    ]
    evaluation = operator.dim_evaluation or operator.evaluation
    assert evaluation is not None
    result = np.array(take(evaluation(*operands, **node.attributes), len(node.outputs))[index], object)
    dtype = node.outputs[index].dtype
    low, high = dtypes.integer_range(dtype)
    wrapped = [wrap(dim, low, high) for dim in result.flat]
    return _simplified(np.array(wrapped, object).reshape(result.shape), dtype)
