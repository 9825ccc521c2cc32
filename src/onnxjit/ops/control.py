"""Operators that run subgraphs."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Declared
from onnxjit.graph.operator import Subgraph, operator, require
from onnxjit.ops.common import axis_index, item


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
    declared = body.declared_outputs[1 + len(initial) :]
    collected: list[list[Array]] = [[] for _ in declared]
    carried = list(initial)
    goes_on = np.array(True) if condition is None else condition
    for iteration in itertools.count() if trip_count is None else range(item(trip_count, "trip count")):
        if not item(goes_on, "condition"):
            break
        goes_on, *results = body(np.array(iteration, np.int64), goes_on, *carried)
        carried = _collect(results, collected)
    return *carried, *map(_stack, collected, declared)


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
    input_walks = _walks(scan_input_axes, scan_input_directions, len(scanned))
    output_walks = _walks(scan_output_axes, scan_output_directions, len(declared))
    sources = [
        np.moveaxis(x, axis_index(axis, x.ndim), 0)[::step]
        for x, (axis, step) in zip(scanned, input_walks, strict=True)
    ]
    require(len(set(map(len, sources))) == 1, "the scanned axes must have one length")
    collected: list[list[Array]] = [[] for _ in declared]
    for position in range(len(sources[0])):
        states = _collect(body(*states, *(source[position, ...] for source in sources)), collected)
    stacked = [
        _stack(items[::step], promise, axis)
        for items, promise, (axis, step) in zip(collected, declared, output_walks, strict=True)
    ]
    return *states, *stacked


@operator("SequenceMap")
def sequence_map(sequence: list[Array], *others: Array | list[Array], body: Subgraph) -> tuple[list[Array], ...]:
    require(isinstance(sequence, list), "the first input must be a sequence")
    columns = [other if isinstance(other, list) else [other] * len(sequence) for other in others]
    require(all(len(column) == len(sequence) for column in columns), "the sequences must have one length")
    collected: list[list[Array]] = [[] for _ in body.declared_outputs]
    for arguments in zip(sequence, *columns, strict=True):
        _collect(body(*arguments), collected)
    return tuple(collected)


def _walks(axes: list[int] | None, directions: list[int] | None, count: int) -> list[tuple[int, int]]:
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


def _stack(items: Sequence[Array], declared: Declared, axis: int = 0) -> Array:
    if items:
        require(len({entry.shape for entry in items}) == 1, "a scan output must have one shape in every iteration")
        return np.stack(items, axis_index(axis, items[0].ndim + 1))
    # The body never ran, so its declaration is all that is known.
    shape = [dim or 0 for dim in declared.shape or ()]
    shape.insert(0 if declared.shape is None else axis_index(axis, len(shape) + 1), 0)
    return np.empty(shape, dtypes.FLOAT32 if declared.dtype is None else declared.dtype)
