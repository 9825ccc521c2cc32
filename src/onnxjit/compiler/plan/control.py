"""The steps for control flow. Each subgraph is a program of its own, which generated code calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxjit.compiler.plan import steps
from onnxjit.compiler.plan.hosted import module_of
from onnxjit.compiler.plan.steps import Transfer
from onnxjit.providers.interface import NodeCall
from onnxjit.providers.registry import CPU
from onnxjit.runtime.layout import Site
from onnxjit.runtime.plan import Call, Check, Evaluation, Operation, Result, Slot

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
    companion: int | None = None,
) -> None:
    """`outputs` says which output of the caller's program each result is, so that it can be written in place."""
    outputs = outputs if max(outputs, default=-1) >= 0 else ()
    site, offers = planner.frame.area(Site.SIZE).start, planner.frame.area(len(outputs)).start
    detail = Call(program, site, arguments, companion=companion)
    planner.sequence.add(
        steps.call, site, arguments.start, results.start, offers, len(outputs), *outputs, detail=detail
    )


def _subroutine(planner: Planner, step: NodeCall) -> None:
    arguments, results = planner.hand_over(step.captures), planner.receive(step.outputs)
    program = planner.sequence.program(step.node.attributes["body"])
    _call(planner, program, arguments, results, [*map(planner.output_of, step.outputs)])


def _branch(planner: Planner, step: NodeCall) -> None:
    sequence, (condition,) = planner.sequence, map(planner.slot, step.inputs)
    arguments, results = planner.hand_over(step.captures, keeping=step.inputs), planner.receive(step.outputs)
    programs = [sequence.program(step.node.attributes[name]) for name in ("then_branch", "else_branch")]

    def call(taken: int, other: int) -> None:
        is_small = sum(1 for _ in sequence.programs[other].walk()) <= _SMALL_BRANCH
        _call(planner, taken, arguments, results, [*map(planner.output_of, step.outputs)], other if is_small else None)

    check = Check(step.node.label, [condition], "the condition must have one element, and be boolean")
    land_at_else = sequence.jump_ahead(steps.jump_unless, condition, detail=check)
    call(*programs)
    land_at_end = sequence.jump_ahead(steps.jump)
    land_at_else()
    call(*reversed(programs))
    land_at_end()


def _loop(planner: Planner, step: NodeCall) -> None:
    """The body takes [number, condition, *carried, *captures] and gives [condition, *carried, *a row of each]."""
    frame, sequence, label = planner.frame, planner.sequence, step.node.label
    (trip_count, condition), initial = [*step.inputs, None, None][:2], step.inputs[2:]
    body, captures = sequence.program(step.node.attributes["body"]), [*map(planner.slot, step.captures)]
    arguments, results = frame.area(2 + len(initial) + len(captures)), frame.area(1 + len(step.outputs))
    state, items = results[: 1 + len(initial)], results[1 + len(initial) :]
    rows, counter = frame.area(len(items)), frame.new()
    planner.receive(step.outputs, [*state[1:], *rows])

    first = [planner.constant(np.array(True)) if condition is None else condition, *initial]
    planner.hand_over(first, state, keeping=[trip_count, *step.captures])
    planner.hand_over([None] * len(rows), rows)
    top = sequence.target_here()
    limit = [] if trip_count is None else [planner.slot(trip_count)]
    check = Check(label, [*limit, state[0]], "the trip count and the condition must have one element each")
    land_after = sequence.jump_ahead(steps.iterate, state[0], *limit or [0], counter, arguments[0], detail=check)
    sequence.transfer(zip([Transfer.MOVE] * len(state), state, arguments[1:], strict=False))
    sequence.transfer(zip([Transfer.SHARE] * len(captures), captures, arguments[1 + len(state) :], strict=True))
    _call(planner, body, arguments, results)
    for collected, item in zip(rows, items, strict=True):
        _append_to(planner, label, collected, item, is_row=True)
    sequence.release(items)
    sequence.add(steps.jump, top)
    land_after()

    attributes = {"body": sequence.subgraph(body)}
    shaping = _fallback("onnxjit.NoRows", label, "it has no iterations", attributes, state, rows, captures)
    sequence.add(steps.end_loop, counter, bool(rows), detail=shaping)
    sequence.release(state[:1])


def _append_to(planner: Planner, label: str, rows: Slot, item: Slot, **attributes: int) -> None:
    reason = "its items are not tensors of numbers with one shape"
    unusual = _fallback("onnxjit.Append", label, reason, attributes, [rows, item], [rows])
    planner.sequence.add(steps.append, rows, item, attributes["is_row"], detail=unusual)


def _fallback(
    op: str,
    label: str,
    reason: str,
    attributes: dict[str, Any],
    inputs: Sequence[Slot],
    replaced: Sequence[Slot],
    captures: Sequence[Slot] = (),
) -> Evaluation:
    """What the host does for a step that meets an unusual case."""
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
