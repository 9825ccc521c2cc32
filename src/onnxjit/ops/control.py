"""Operators that run subgraphs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import Subgraph, composite, operator, require
from onnxjit.ops.common import as_value, axis_index, item
from onnxjit.ops.shapes import concat, transpose


@operator("If")
def if_(condition: Array, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    branch = then_branch if item(condition, "condition") else else_branch
    return tuple(branch())


@operator("onnxjit.Call")
def call(*, body: Subgraph) -> tuple[Any, ...]:
    return tuple(body())


@operator("Loop")
def loop(
    trip_count: Array | None = None, condition: Array | None = None, *initial: Any, body: Subgraph
) -> tuple[Any, ...]:
    require(len(body.declared_outputs) > len(initial), "the body must return a condition and every carried value")
    collected: list[list[Array]] = [[] for _ in body.declared_outputs[1 + len(initial) :]]
    carried = list(initial)
    goes_on = np.array(True) if condition is None else condition
    for iteration in itertools.count() if trip_count is None else range(item(trip_count, "trip count")):
        if not item(goes_on, "condition"):
            break
        goes_on, *results = body(np.array(iteration, np.int64), goes_on, *carried)
        carried = _collect(results, collected)
    if collected and not collected[0]:
        return *carried, *no_rows(goes_on, *carried, body=body)
    return *carried, *map(_stack, collected)


@operator("onnxjit.NoRows")
def no_rows(condition: Array, *carried: Any, body: Subgraph) -> tuple[Array, ...]:
    """The scan outputs of a Loop that has no iterations."""
    return tuple(_no_rows(body, np.array(0, np.int64), condition, *carried)[1 + len(carried) :])


@operator("onnxjit.Nothing")
def nothing() -> None:
    """Rows, of which there is none yet."""


@dataclass
class Misfit:
    """Stands for a sequence whose items cannot be joined. That is an error only if the join comes to run."""

    cause: str


@operator("onnxjit.Append")
def append(rows: Array | Misfit | None, item: Array, *, is_row: int, is_sequence: int = 0) -> Array | Misfit:
    if isinstance(rows, Misfit):
        return rows
    try:
        return _appended(rows, item, is_row)
    except ValueError as error:
        if is_sequence:
            return Misfit(str(error))
        raise


def _appended(rows: Array | None, item: Array, is_row: int) -> Array:
    added = as_value(item).known()[np.newaxis] if is_row else item
    if rows is None:
        return added
    require(not is_row or rows.shape[1:] == item.shape, "the items must have one shape")
    return concat(rows, added, axis=0)


@composite("onnxjit.AxisLength")
def axis_length(b: Builder, *scanned: Value, axes: list[int]) -> Value:
    """The size that an axis of each operand has."""
    first, *others = (x.shape[axis_index(axis, x.rank)] for x, axis in zip(scanned, axes, strict=True))
    require(all(length == first for length in others), "the scanned axes must have one length")
    return b.dims(first)


@operator("onnxjit.MoveAxis")
def move_axis(x: Array | Misfit | None, *, source: int, destination: int) -> Array:
    if x is None:
        raise ValueError("the sequence is empty")
    if isinstance(x, Misfit):
        raise ValueError(x.cause)
    return transpose(x, perm=_moved(as_value(x).rank, source, destination))


@move_axis.expand
def _as_transpose(b: Builder, x: Value, *, source: int, destination: int) -> Value:
    return b.Transpose(x, perm=_moved(x.rank, source, destination))


def _moved(rank: int, source: int, destination: int) -> list[int]:
    order = list(range(rank))
    order.insert(axis_index(destination, rank), order.pop(axis_index(source, rank)))
    return order


@operator("Scan")
def scan(
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Any, ...]:
    require(1 <= num_scan_inputs <= len(inputs), f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    states, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    require(len(body.declared_outputs) >= len(states), "the body must return every state")
    declared = body.declared_outputs[len(states) :]
    input_walks = walks(scan_input_axes, scan_input_directions, len(scanned))
    output_walks = walks(scan_output_axes, scan_output_directions, len(declared))
    sources = [
        np.moveaxis(x, axis_index(axis, x.ndim), 0)[::step]
        for x, (axis, step) in zip(scanned, input_walks, strict=True)
    ]
    require(len(set(map(len, sources))) == 1, "the scanned axes must have one length")
    collected: list[list[Array]] = [[] for _ in declared]
    for position in range(len(sources[0])):
        states = _collect(body(*states, *(source[position, ...] for source in sources)), collected)
    if len(sources[0]):
        stacked = [*map(_stack, collected)]
    else:
        stacked = _no_rows(body, *states, *(np.zeros(x.shape[1:], x.dtype) for x in sources))[len(states) :]
    placed = zip(stacked, output_walks, strict=True)
    return *states, *(move_axis(rows[::step], source=0, destination=axis) for rows, (axis, step) in placed)


@operator("SequenceMap")
def sequence_map(sequence: list[Array], *others: Array | list[Array], body: Subgraph) -> tuple[list[Array], ...]:
    require(isinstance(sequence, list), "the first input must be a sequence")
    columns = [other if isinstance(other, list) else [other] * len(sequence) for other in others]
    require(all(len(column) == len(sequence) for column in columns), "the sequences must have one length")
    collected: list[list[Array]] = [[] for _ in body.declared_outputs]
    for arguments in zip(sequence, *columns, strict=True):
        _collect(body(*arguments), collected)
    return tuple(collected)


def walks(axes: list[int] | None, directions: list[int] | None, count: int) -> list[tuple[int, int]]:
    """The axis of each scanned tensor, and the step along it."""
    axes, directions = axes or [0] * count, directions or [0] * count
    require(len(axes) == len(directions) == count, f"expected {count} scan axes and directions")
    require(set(directions) <= {0, 1}, "a scan direction must be 0 or 1")
    return [(axis, -1 if backwards else 1) for axis, backwards in zip(axes, directions, strict=True)]


def _collect(results: list[Any], collected: list[list[Array]]) -> list[Any]:
    """Append the last results to their lists, and return those before them, which are carried on."""
    carried = len(results) - len(collected)
    for items, result in zip(collected, results[carried:], strict=True):
        items.append(result)
    return results[:carried]


def _stack(items: Sequence[Array]) -> Array:
    require(len({entry.shape for entry in items}) == 1, "the items must have one shape in every iteration")
    return np.stack(items)


def _no_rows(body: Subgraph, *inputs: Any) -> list[Array]:
    """For each output of a body that never ran, an empty stack of what it would give, or else of what it declares."""
    types = (
        known or declared for known, declared in zip(body.output_types(*inputs), body.declared_outputs, strict=True)
    )
    return [np.empty([0, *(size or 0 for size in x.shape or ())], x.dtype or dtypes.FLOAT32) for x in types]
