"""Gathering the nodes that Python evaluates into few steps, since each step leaves generated code and comes back."""

import inspect
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onnxjit.graph.dtypes import STRING
from onnxjit.graph.operator import OPERATORS
from onnxjit.providers.interface import Buffer, NodeCall, Step

_CATALOGUE = "onnxjit.ops.catalogue"


@dataclass(eq=False)
class PythonCall:
    """Nodes that hand their values straight to one another."""

    calls: list[NodeCall]
    inputs: list[Buffer | None]  # None stands for the operands that are left out
    outputs: list[Buffer]  # those that anything else reads

    def buffers(self) -> list[Buffer]:
        return [buffer for buffer in (*self.inputs, *self.calls[0].captures, *self.outputs) if buffer is not None]


def gathered(
    calls: Sequence[Step], inputs: Sequence[Buffer], outputs: Sequence[Buffer], native: Collection[str]
) -> list[Step | PythonCall]:
    """`native` names the operators that generated code runs without a kernel."""

    def run_of(call: Step) -> object:
        """The same for neighbours that are one step, and None for what Python does not evaluate."""
        if not isinstance(call, NodeCall) or call.node.op in native:
            return None
        return call if call.node.subgraphs() else call.provider

    calls = _reordered(calls, inputs, {x for x in calls if isinstance(x, NodeCall) and run_of(x) and _is_movable(x)})
    last_use = {buffer: index for index, call in enumerate(calls) for buffer in call.buffers()}
    last_use |= dict.fromkeys(outputs, len(calls))
    steps: list[Step | PythonCall] = []
    end = 0
    for kind, neighbours in itertools.groupby(calls, run_of):
        run = list(neighbours)
        end += len(run)
        if kind is None:
            steps += run
            continue
        nodes = [call for call in run if isinstance(call, NodeCall)]
        made = dict.fromkeys(buffer for call in nodes for buffer in call.outputs)
        read = dict.fromkeys(buffer for call in nodes for buffer in call.inputs if buffer not in made)
        steps.append(PythonCall(nodes, list(read), [buffer for buffer in made if last_use[buffer] >= end]))
    return steps


def _is_movable(call: NodeCall) -> bool:
    """Other nodes may have large tensors, whose lives should not be lengthened."""
    operator = OPERATORS[call.node.op]
    is_on_objects = any(buffer.dtype == STRING for buffer in call.inputs if buffer)
    return operator.pure and not call.node.subgraphs() and (is_on_objects or operator.preparation is not None)


def _reordered(calls: Sequence[Step], inputs: Sequence[Buffer], movable: Collection[NodeCall]) -> list[Step]:
    """Of the movable calls, those that no other call waits for go last, and those that wait for none go first."""
    last: list[Step] = []
    others: list[Step] = []
    awaited: set[Buffer] = set()
    for call in reversed(calls):
        if isinstance(call, NodeCall) and call in movable and awaited.isdisjoint(call.outputs):
            last.append(call)
        else:
            others.append(call)
            awaited.update(call.buffers())

    first: list[Step] = []
    middle: list[Step] = []
    ready = set(inputs)
    for call in reversed(others):
        if (
            isinstance(call, NodeCall)
            and call in movable
            and all(b in ready or b.is_constant for b in call.inputs if b)
        ):
            first.append(call)
            ready.update(call.outputs)
        else:
            middle.append(call)
    return [*first, *middle, *reversed(last)]


def module_of(op: str) -> str:
    """What to import so that an operator can be evaluated. An expansion may name any other operator."""
    operator = OPERATORS[op]
    if operator.preparation:
        return operator.preparation.__module__
    family = inspect.getmodule(operator.evaluation) if operator.evaluation else None
    # A definition that a helper made, as an elementwise operator's is, does not lead to its own family.
    if family and any(item is operator for item in vars(family).values()):
        return family.__name__
    return _CATALOGUE
