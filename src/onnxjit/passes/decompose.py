"""Spelling loaded nodes in the few forms of control flow and of sizes from data that plans run natively.

    Scan                          a Loop that gathers each position
    NonZero, Compress, ...        a node that writes a count, and a Slice to that count
    Resize by computed scales     integers that a step works out, and a Resize by those
    appending to a sequence       rows that grow in place, if the sequence is only ever joined

This comes before specialisation, so it knows no types.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from onnxjit.graph.ir import Graph, Node, Value, free_values
from onnxjit.ops.control import walks
from onnxjit.passes.sequences import Joining, joined_sequences
from onnxjit.passes.strings import encode_strings

_MIN_INT64 = -(1 << 63)


class Spelling:
    """The nodes that take the place of one."""

    def __init__(self, label: str) -> None:
        self.nodes: list[Node] = []
        self._label = label

    def __call__(self, op: str, *operands: Any, outputs: list[Value] | None = None, **attributes: Any) -> Value:
        """An operand is a value, None, or the contents of an int64 constant."""
        inputs = [x if isinstance(x, Value | None) else Value.of(np.array(x, np.int64)) for x in operands]
        node = Node(op, inputs, outputs or [Value()], attributes, self._label)
        node.captures = free_values(node.subgraphs().values())
        self.nodes.append(node)
        return node.output

    def counted(self, op: str, *operands: Any, **attributes: Any) -> Value:
        """The first output of an operator, cut to as many rows as its second output counts."""
        padded, count = Value(), Value()
        self(op, *operands, outputs=[padded, count], **attributes)
        return self("Slice", padded, [0], count)


# Each writes what replaces a node, or writes nothing to keep it.
DECOMPOSITIONS: dict[str, Callable[[Spelling, Node], None]] = {}


def decomposes(op: str) -> Callable[[Callable[[Spelling, Node], None]], Callable[[Spelling, Node], None]]:
    return lambda function: DECOMPOSITIONS.setdefault(op, function)


def decompose(graph: Graph) -> Graph:
    """`graph` keeps its meaning, and shares its values with the result."""
    graph = encode_strings(graph)
    return _decomposed(graph, joined_sequences(graph))


def _decomposed(graph: Graph, joined: dict[Value, Joining]) -> Graph:
    return replace(graph, nodes=[new for node in graph.nodes for new in _respelt(node, joined)])


def _respelt(node: Node, joined: dict[Value, Joining]) -> Iterator[Node]:
    if subgraphs := node.subgraphs():
        node = replace(node, attributes=node.attributes | {k: _decomposed(g, joined) for k, g in subgraphs.items()})
    spell = Spelling(node.label)
    if joining := next((joined[v] for v in (*node.inputs[:1], *node.outputs[:1]) if v in joined), None):
        _as_rows(spell, node, joining)
    if not spell.nodes and node.op in DECOMPOSITIONS:
        DECOMPOSITIONS[node.op](spell, node)
    return iter(spell.nodes or [node])


def _as_rows(spell: Spelling, node: Node, joining: Joining) -> None:
    """The rows have the joined axis first."""

    def append(rows: Value, item: Value, output: Value) -> Value:
        if joining.axis and not joining.is_new_axis:
            item = spell("onnxjit.MoveAxis", item, source=joining.axis, destination=0)
        return spell("onnxjit.Append", rows, item, outputs=[output], is_row=int(joining.is_new_axis), is_sequence=1)

    match node.op:
        case "SequenceEmpty":
            spell("onnxjit.Nothing", outputs=node.outputs)
        case "SequenceConstruct":
            rows = spell("onnxjit.Nothing")
            for item in node.reads():
                rows = append(rows, item, Value())
            spell("Identity", rows, outputs=node.outputs)
        case "SequenceInsert":
            append(node.input(0), node.input(1), node.output)
        case "ConcatFromSequence":
            spell("onnxjit.MoveAxis", node.input(0), outputs=node.outputs, source=0, destination=joining.axis)


@decomposes("Scan")
def _scan(spell: Spelling, node: Node) -> None:
    body, attributes, count = node.attributes["body"], node.attributes, node.attributes["num_scan_inputs"]
    carried = len(node.inputs) - count
    if not 0 <= carried <= min(len(node.inputs) - 1, len(node.outputs)) or None in node.inputs:
        return
    try:
        reads = walks(attributes.get("scan_input_axes"), attributes.get("scan_input_directions"), count)
        writes = walks(
            attributes.get("scan_output_axes"), attributes.get("scan_output_directions"), len(node.outputs) - carried
        )
    except ValueError:
        return  # its evaluation says what is wrong
    scanned = node.inputs[carried:]
    length = spell("onnxjit.AxisLength", *scanned, axes=[axis for axis, _ in reads])

    number, condition, inside = Value(), Value(), Spelling(node.label)
    for source, item, (axis, step) in zip(scanned, body.inputs[carried:], reads, strict=True):
        inside("Gather", source, number if step > 0 else inside("Sub", -1, number), outputs=[item], axis=axis)
    loop_body = Graph(
        [number, condition, *body.inputs[:carried]], [condition, *body.outputs], inside.nodes + body.nodes
    )
    rows = [output if walk == (0, 1) else Value() for output, walk in zip(node.outputs[carried:], writes, strict=True)]
    spell("Loop", length, None, *node.inputs[:carried], outputs=[*node.outputs[:carried], *rows], body=loop_body)

    for stacked, output, (axis, step) in zip(rows, node.outputs[carried:], writes, strict=True):
        if stacked is not output:
            ordered = stacked if step > 0 else spell("Slice", stacked, [-1], [_MIN_INT64], [0], [-1])
            spell("onnxjit.MoveAxis", ordered, outputs=[output], source=0, destination=axis)


@decomposes("NonZero")
def _non_zero(spell: Spelling, node: Node) -> None:
    positions = spell.counted("onnxjit.FindNonZero", node.input(0))
    spell("onnxjit.Unravel", positions, spell("Shape", node.input(0)), outputs=node.outputs)


@decomposes("NonMaxSuppression")
def _non_max_suppression(spell: Spelling, node: Node) -> None:
    positions = spell.counted("onnxjit.FindSurvivors", *node.inputs, **node.attributes)
    coordinates = spell("onnxjit.Unravel", positions, spell("Shape", node.input(1)))
    spell("Transpose", coordinates, outputs=node.outputs)


@decomposes("Compress")
def _compress(spell: Spelling, node: Node) -> None:
    """As in onnxruntime, the condition is flattened, and what lies beyond the axis is unread."""
    x, axis = node.input(0), node.attributes.get("axis")
    if axis is None:
        x, axis = _flat(spell, x), 0
    length = spell("Unsqueeze", spell("onnxjit.AxisLength", x, axes=[axis]), [0])
    condition = spell("Slice", _flat(spell, node.input(1)), [0], length)
    positions = spell.counted("onnxjit.FindNonZero", condition, is_condition=1)
    spell("Gather", x, positions, outputs=node.outputs, axis=axis)


@decomposes("Unique")
def _unique(spell: Spelling, node: Node) -> None:
    if node.attributes.get("axis") is None:
        results = _distinct(spell, _flat(spell, node.input(0)), is_sorted=node.attributes.get("sorted", 1))
        for result, output in zip(results, node.outputs, strict=False):
            spell("Identity", result, outputs=[output])


@decomposes("com.microsoft.Unique")
def _microsoft_unique(spell: Spelling, node: Node) -> None:
    vector = spell("Transpose", node.input(0), perm=[0])  # which refuses any other rank
    values, _, inverse, occurrences = _distinct(spell, vector, is_sorted=False)
    for result, output in zip((values, inverse, occurrences), node.outputs, strict=False):
        spell("Identity", result, outputs=[output])


def _distinct(spell: Spelling, vector: Value, *, is_sorted: bool) -> list[Value]:
    firsts, count, inverse, occurrences = outputs = [Value() for _ in range(4)]
    spell("onnxjit.FindDistinct", vector, outputs=outputs)
    firsts, occurrences = (spell("Slice", padded, [0], count) for padded in (firsts, occurrences))
    if is_sorted:
        order = spell("onnxjit.ArgSort", spell("Gather", vector, firsts))
        firsts, occurrences = spell("Gather", firsts, order), spell("Gather", occurrences, order)
        inverse = spell("Gather", spell("onnxjit.ArgSort", order), inverse)
    return [spell("Gather", vector, firsts), firsts, inverse, occurrences]


@decomposes("Resize")
def _resize(spell: Spelling, node: Node) -> None:
    scales = node.optional(2)
    if scales is not None and not scales.is_constant and node.optional(3) is None:
        exact = spell("onnxjit.ExactScales", node.input(0), scales, axes=node.attributes.get("axes"))
        spell("Resize", *node.inputs[:2], exact, outputs=node.outputs, **node.attributes)


def _flat(spell: Spelling, x: Value) -> Value:
    return spell("Squeeze", spell("Flatten", x, axis=0), [0])
