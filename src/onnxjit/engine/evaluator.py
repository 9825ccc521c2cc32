"""Running the operations of one of Python's steps, each of which is prepared once."""

import contextlib
import functools
import importlib
import time
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from onnxjit import forking
from onnxjit.graph import dtypes
from onnxjit.graph.operator import CUSTOM, OPERATORS, REJECTIONS, blame
from onnxjit.runtime.plan import Evaluation, Operation, ProgramReference
from onnxjit.settings import StepEvent


class _Prepared(NamedTuple):
    function: Callable[..., Any]  # gives several results as a tuple
    operands: list[int]
    outputs: int
    spent: list[int]
    label: str
    is_fresh: bool  # whether its results share no memory


class Evaluator:
    def __init__(self, step: Evaluation, attributes: Sequence[Mapping[str, Any]]) -> None:
        """`attributes` are each operation's, with their arrays."""
        self.step, self._attributes = step, attributes
        self.subgraphs = {name: value for name, value in attributes[0].items() if type(value) is ProgramReference}
        self._prepared: list[_Prepared] = []
        # The positions of the values that share no memory, once it has run.
        self.fresh: frozenset[int] = frozenset()
        # Known once it has run too: whether its results are all fresh, and no kernel of this plan reads them.
        self.is_simple = False
        self.inputs, self.results = step.inputs, list(zip(step.results, step.positions, strict=True))
        makers = (operation for operation in step.operations for _ in range(operation.outputs))
        self.makers = dict(enumerate(makers, len(step.inputs)))  # by the position of each value
        # If the step can end its program: each output's slot, with its position if the step computes it.
        computed = {result.slot: position for result, position in self.results}
        self.ending = [(slot, computed.get(slot)) for slot in step.ending or ()]
        self.last_reads = [(slot, slot in (step.ending or ())) for slot in step.inputs]

    def run(self, values: list[Any], prepared: Sequence[_Prepared] = ()) -> None:
        """Extend the step's inputs by what it computes."""
        for function, operands, outputs, spent, label, _ in prepared or self._prepared or self._prepare():
            try:
                if len(operands) == 1:
                    result = function(values[operands[0]])
                else:
                    result = function(*map(values.__getitem__, operands))
            except Exception as error:
                blame(label, [*map(values.__getitem__, operands)], error)
            if type(result) is tuple:
                values += result[:outputs]
            else:
                values.append(result)
            for position in spent:
                values[position] = None

    def run_with(self, values: list[Any], bodies: Mapping[str, Any]) -> None:
        """The same for an operation that drives subgraphs."""
        (operation,), (attributes,) = self.step.operations, self._attributes
        self.run(values, [_prepared(operation, {**attributes, **bodies})])

    def watch(self, values: list[Any], observe: Callable[[StepEvent], Any]) -> None:
        """The same, reporting each operation."""
        for operation, prepared in zip(self.step.operations, self._prepared or self._prepare(), strict=True):
            operands, known, start = [values[n] for n in operation.operands], len(values), time.perf_counter()
            self.run(values, [prepared._replace(spent=[])])
            seconds = time.perf_counter() - start
            reason = reason_for(operation, operands, values[known:])
            observe(StepEvent("numpy", self.step.provider, [operation.label], start, seconds, 0, reason))
            for position in operation.spent:
                values[position] = None

    def _prepare(self) -> list[_Prepared]:
        pairs = zip(self.step.operations, self._attributes, strict=True)
        prepared = [_prepared(operation, attributes) for operation, attributes in pairs]
        fresh = {id(x) for x, of in zip(self.step.operations, prepared, strict=True) if of.is_fresh}
        self.fresh = frozenset(position for position, maker in self.makers.items() if id(maker) in fresh)
        self.is_simple = all(at in self.fresh and not x.type for x, at in self.results) and not self.step.replaces
        self._prepared = prepared
        return prepared


def _prepared(operation: Operation, attributes: Mapping[str, Any]) -> _Prepared:
    op, count = operation.op, operation.outputs
    _import(operation.module)
    operator = OPERATORS[op]
    complete = operator.complete(attributes, count)
    prepared = functools.partial(
        _Prepared, operands=operation.operands, outputs=count, spent=operation.spent, label=operation.label
    )
    if operator.preparation:
        # Attributes that do not fit are refused by the plain evaluation, which can name the operands.
        with contextlib.suppress(*REJECTIONS):
            return prepared(operator.preparation(**complete).run, is_fresh=True)
    evaluate = _import("onnxjit.graph.builder").evaluate

    def plainly(*operands: Any) -> tuple[Any, ...]:
        if op in CUSTOM:  # its function may be replaced at any time
            return tuple(evaluate(OPERATORS[op], operands, OPERATORS[op].complete(attributes, count), count))
        return tuple(evaluate(operator, operands, complete, count))

    return prepared(plainly, is_fresh=False)


@functools.cache
@forking.postponed()
def _import(module: str) -> ModuleType:
    """Operators are slow to import, so a plan brings only those that Python runs."""
    return importlib.import_module(module)


def reason_for(operation: Operation, operands: Sequence[Any], results: Sequence[Any]) -> str:
    """Why an operation that has just run is not generated code."""
    if operation.op in CUSTOM:
        return "it is a Python function that was registered"
    stated = OPERATORS[operation.op].reason
    return stated or _objects("reads", operands) or _objects("gives", results) or operation.reason


def _objects(verb: str, values: Sequence[Any]) -> str | None:
    """As a reason to leave generated code, the first of these values that it cannot hold. Only a run can tell."""
    for value in values:
        if isinstance(value, list):
            return f"it {verb} a sequence of maps" if value and isinstance(value[0], dict) else f"it {verb} a sequence"
        if isinstance(value, dict):
            return f"it {verb} a map"
        if isinstance(value, np.ndarray) and value.dtype == dtypes.STRING:
            return f"it {verb} strings"
    return None
