"""The steps for control flow. Each subgraph is a program of its own, which generated code calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxjit.compiler.plan import steps
from onnxjit.compiler.plan.evaluations import module_of
from onnxjit.compiler.plan.steps import Transfer
from onnxjit.providers.interface import NodeCall
from onnxjit.providers.registry import CPU
from onnxjit.runtime.layout import Site
from onnxjit.runtime.plan import Call, Check, Destination, Evaluation, Operation, Result, Slot

if TYPE_CHECKING:
    from onnxjit.compiler.plan.planner import Planner

# The first region of a branch of up to this many nodes is compiled with the other branch. Any other program is
# compiled when a run first reaches it.
_SMALL_BRANCH = 48


def _call(
    planner: Planner,
    program: int,
    arguments: range,
    results: range,
    outputs: Sequence[int] = (),
    other_branch: int | None = None,
) -> None:
    """`outputs` says which output of the caller's program each result is, so that it can be written in place."""
    outputs = outputs if any(output != Destination.NONE for output in outputs) else ()
    site, offers = planner.frame.area(Site.SIZE).start, planner.frame.area(len(outputs)).start
    operands = steps.Call(site, arguments.start, results.start, offers, offer_count=len(outputs))
    is_small = (
        other_branch is not None and sum(1 for _ in planner.writer.programs[other_branch].walk()) <= _SMALL_BRANCH
    )
    detail = Call(program, site, arguments, other_branch=other_branch, has_companion=is_small)
    planner.writer.add(steps.call, *operands, *outputs, detail=detail)


def _subroutine(planner: Planner, step: NodeCall) -> None:
    arguments, results = planner.hand_over(step.captures), planner.receive(step.outputs)
    program = planner.writer.program(step.node.attributes["body"])
    _call(planner, program, arguments, results, [*map(planner.output_of, step.outputs)])


def _branch(planner: Planner, step: NodeCall) -> None:
    writer, (condition,) = planner.writer, map(planner.slot, step.inputs)
    arguments, results = planner.hand_over(step.captures, keeping=step.inputs), planner.receive(step.outputs)
    programs = [writer.program(step.node.attributes[name]) for name in ("then_branch", "else_branch")]

    def call(taken: int, other: int) -> None:
        _call(planner, taken, arguments, results, [*map(planner.output_of, step.outputs)], other)

    check = Check(step.node.label, [condition], "the condition must have one element, and be boolean")
    land_at_else = writer.jump_ahead(steps.jump_unless, condition, detail=check)
    call(*programs)
    land_at_end = writer.jump_ahead(steps.jump)
    land_at_else()
    call(*reversed(programs))
    land_at_end()


class _LoopWriter:
    """The body is called with one row of slots, and leaves its results in another, where the loop keeps its state:

        arguments   number | condition | carried ... | captures ...
        results              condition | carried ... | items ...
                             `-------- state ------'

        state = the first condition and values;  rows = nothing
        while the condition holds and the counter is under the trip count:
            number = counter++;  move the state to the arguments;  share the captures
            call the body
            append each item to its rows
        if there was no iteration, have Python shape the rows

    The body is offered no buffers, since it would write its results over what it carries.
    """

    def __init__(self, planner: Planner, step: NodeCall) -> None:
        self._planner, self._writer, self._step, self._label = planner, planner.writer, step, step.node.label
        self._trip_count, self._condition = [*step.inputs, None, None][:2]
        self._initial, self._captures = step.inputs[2:], [*map(planner.slot, step.captures)]
        self._body = planner.writer.program(step.node.attributes["body"])

        frame, state_size = planner.frame, 1 + len(self._initial)
        self._arguments = frame.area(1 + state_size + len(self._captures))
        self._results = frame.area(1 + len(step.outputs))
        self._state, self._items = self._results[:state_size], self._results[state_size:]
        self._rows, self._counter = frame.area(len(self._items)), frame.new()

    def before(self) -> None:
        planner = self._planner
        planner.receive_in([*self._state[1:], *self._rows], self._step.outputs)
        first = [planner.constant(np.array(True)) if self._condition is None else self._condition, *self._initial]
        planner.hand_over(first, self._state, keeping=[self._trip_count, *self._step.captures])
        planner.hand_over([None] * len(self._rows), self._rows)

    def iteration(self) -> None:
        writer, condition, number = self._writer, self._state[0], self._arguments[0]
        trip_count = 0 if self._trip_count is None else self._planner.slot(self._trip_count)
        checked = [trip_count, condition] if trip_count else [condition]
        check = Check(self._label, checked, "the trip count and the condition must have one element each")

        top, operands = writer.target_here(), steps.Iterate(condition, trip_count, self._counter, number)
        land_after = writer.jump_ahead(steps.iterate, *operands, detail=check)
        moved = [(Transfer.MOVE, slot) for slot in self._state]
        shared = [(Transfer.SHARE, slot) for slot in self._captures]
        writer.transfer((*source, slot) for source, slot in zip(moved + shared, self._arguments[1:], strict=True))
        _call(self._planner, self._body, self._arguments, self._results)
        for rows, item in zip(self._rows, self._items, strict=True):
            _append_to(self._planner, self._label, rows, item, is_row=1)
        writer.release(self._items)
        writer.add(steps.jump, top)
        land_after()

    def after(self) -> None:
        attributes, reason = {"body": self._writer.subgraph(self._body)}, "it has no iterations"
        shaping = _fallback("onnxjit.NoRows", self._label, reason, attributes, self._state, self._rows, self._captures)
        self._writer.add(steps.end_loop, self._counter, bool(self._rows), detail=shaping)
        self._writer.release(self._state[:1])


def _loop(planner: Planner, step: NodeCall) -> None:
    loop = _LoopWriter(planner, step)
    loop.before()
    loop.iteration()
    loop.after()


def _append_to(planner: Planner, label: str, rows: Slot, item: Slot, **attributes: int) -> None:
    reason = "its items are not tensors of numbers with one shape"
    unusual = _fallback("onnxjit.Append", label, reason, attributes, [rows, item], [rows])
    planner.writer.add(steps.append, *steps.Append(rows, item, attributes["is_row"]), detail=unusual)


def _fallback(
    op: str,
    label: str,
    reason: str,
    attributes: dict[str, Any],
    inputs: Sequence[Slot],
    replaced: Sequence[Slot],
    captures: Sequence[Slot] = (),
) -> Evaluation:
    """What Python does for a step that meets an unusual case."""
    operands, positions = range(len(inputs)), range(len(inputs), len(inputs) + len(replaced))
    operation = Operation(op, module_of(op), label, reason, attributes, [*operands], len(replaced), [])
    results = [Result(slot, None, None) for slot in replaced]
    return Evaluation([operation], CPU, [*inputs], [*captures], results, [*positions], replaces=True)


def _append(planner: Planner, step: NodeCall) -> None:
    rows, item = step.inputs
    (result,) = planner.hand_over([rows], planner.receive(step.outputs), keeping=[item])
    _append_to(planner, step.node.label, result, planner.slot(item), **step.node.attributes)


def _nothing(planner: Planner, step: NodeCall) -> None:
    planner.hand_over([None], planner.receive(step.outputs))


# The operators that generated code runs without a kernel.
CONTROL: dict[str, Callable[[Planner, NodeCall], None]] = {
    "If": _branch,
    "Loop": _loop,
    "onnxjit.Call": _subroutine,
    "onnxjit.Append": _append,
    "onnxjit.Nothing": _nothing,
}
