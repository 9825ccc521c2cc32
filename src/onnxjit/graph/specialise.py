"""Specialising a graph to its inputs: giving every value a symbolic type, under guards.

A node whose type depends on data that is still to be computed waits, with all that depends on it. What does not wait is
a *region*. What does is the *rest*: a graph of its own, whose inputs are the region's outputs, and in which the sizes
that the region computed are symbols like any other. The subgraphs of control flow are closed off in the same way.
"""

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxjit.errors import InvalidArgument, NodeFailure
from onnxjit.graph import dtypes, precision
from onnxjit.graph.builder import DIMS, Builder, holds_dims, refresh
from onnxjit.graph.dims import MAX_SIZE, Dim, Scope, bounds, depends_on_data, fix_structure, same
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Declared, Graph, NeedsData, Node, Origin, Origins, TensorType, Value, describe, failure
from onnxjit.graph.operator import OPERATORS, REJECTIONS, follows_from, require
from onnxjit.limits import MAX_SYMBOLIC_ELEMENTS

_MAX_INT64 = (1 << 63) - 1
# The subgraphs of these leave narrow floats unrounded. A loop's body rounds, or its error would differ without bound.
_HANDS_ON = ("If", "onnxjit.Call")


@dataclass
class InputSymbols:
    """Where one input's symbols come from."""

    type: TensorType | None  # as it came, before any equality was applied; None for what is not an array
    elements: Array | None = None  # dims, if they decide a shape


@dataclass
class Region:
    graph: Graph  # typed; its outputs are the inputs of `rest`, if there is one
    scope: Scope
    inputs: list[InputSymbols | None]  # None for one that is only passed on, and so may be anything
    rest: Graph | None
    output_types: list[TensorType | None]  # of the whole graph's outputs, where this region decides them


def specialise(graph: Graph, examples: Sequence[Any], *, fold: bool = True, fixed_axes: Sequence[int] = ()) -> Region:
    """`fixed_axes` has a bit for each axis of each example that is a constant. The graph's origins outrank it."""
    origins = [
        _fed_origins(value, example) if graph.is_fed else _handed_origins(graph.origins.get(value), example, mask)
        for value, example, mask in zip(graph.inputs, examples, fixed_axes or [0] * len(examples), strict=True)
    ]
    while True:
        tracer = _Tracer(graph, examples, origins, fold)
        tracer.trace()
        widened = _widened(graph, origins, examples, tracer.output_types())
        if widened == origins:
            return tracer.region()
        origins = widened


def _fed_origins(value: Value, example: Any) -> Origins:
    _check(value.name, example, value.declared)
    stated = value.declared.shape or (None,) * len(_shape_of(example))
    return Origins([Origin.SHAPES if size is None else Origin.FIXED for size in stated])


def _handed_origins(planned: Origins | None, example: Any, fixed_axes: int) -> Origins:
    rank = len(_shape_of(example))
    if planned is not None and len(planned.axes) == rank:
        return planned
    return Origins([Origin.FIXED if fixed_axes >> axis & 1 else Origin.DATA for axis in range(rank)])


def _shape_of(example: Any) -> tuple[int, ...]:
    return example.shape if isinstance(example, np.ndarray) else ()


def _widened(
    graph: Graph, origins: list[Origins], examples: Sequence[Any], results: Sequence[TensorType | None]
) -> list[Origins]:
    """A loop's body takes [number, condition, *carried, ...] and gives [condition, *carried, ...]."""
    count = graph.carried or 0
    taken, returned = slice(2, 2 + count), slice(1, 1 + count)
    widened = list(origins)
    widened[taken] = map(_carried_origins, origins[taken], examples[taken], results[returned])
    return widened


def _carried_origins(before: Origins, example: Any, result: TensorType | None) -> Origins:
    """A size stays fixed only if the body gives it back, so that one plan serves every iteration."""
    if result is None or len(result.shape) != len(before.axes):
        return Origins([Origin.DATA] * len(before.axes))
    sizes = zip(before.axes, _shape_of(example), result.shape, strict=True)
    repeats = (origin == Origin.FIXED and same(size, after) for origin, size, after in sizes)
    return Origins([Origin.FIXED if does else Origin.DATA for does in repeats])


class _Tracer:
    def __init__(self, source: Graph, examples: Sequence[Any], origins: Sequence[Origins], fold: bool) -> None:
        self.source = source
        self.scope = Scope()
        self.builder = Builder(fold=fold, scope=self.scope)
        self.symbols: dict[Value, InputSymbols] = {}
        self.traced: dict[Value, Value] = dict(source.bound)
        # The inputs from another region whose types nothing has asked for yet, with what that region planned of them.
        self.opaque: dict[Value, Origins | None] = {}
        for value, example, origin in zip(source.inputs, examples, origins, strict=True):
            self.traced[value] = self._input(value.name, example, origin)
            if not source.is_fed:
                self.opaque[self.traced[value]] = origin if value in source.origins else None
        self.queue = deque(source.nodes)
        self.deferred: list[Node] = []
        # The nodes that constants alone decide. Whatever graph needs their results repeats them.
        self.repeatable: dict[Value, Node] = {}

    def _input(self, name: str, example: Any, origins: Origins) -> Value:
        value, symbols = Value(name), InputSymbols(None)
        if isinstance(example, np.ndarray):
            shape = tuple(
                size if origin & Origin.FIXED else self.scope.symbol(size, is_data=bool(origin & Origin.DATA))
                for size, origin in zip(example.shape, origins.axes, strict=True)
            )
            symbols.type = TensorType(example.dtype, shape)
            value.type = None if example.dtype == dtypes.STRING else symbols.type
            if holds_dims(example.dtype) and example.size <= MAX_SYMBOLIC_ELEMENTS:
                value.derive = functools.partial(_read_elements, self.scope, symbols, example.copy(), origins.elements)
        self.symbols[value] = symbols
        return value

    def trace(self) -> None:
        while self.queue:
            node = self.queue.popleft()
            if not all(v.is_constant or v in self.traced for v in node.reads()) or not self._trace_node(node):
                self.deferred.append(node)

    def output_types(self) -> list[TensorType | None]:
        results = (value if value.is_constant else self.traced.get(value) for value in self.source.outputs)
        return [result.type if result else None for result in results]

    def region(self) -> Region:
        if self.source.carried is not None:
            # A loop that never runs still needs the shapes of its rows.
            for row in filter(self.traced.__contains__, self.source.outputs[1 + self.source.carried :]):
                self.opaque.pop(self.traced[row], None)
        rest = self._close([], self.source.outputs, self.deferred) if self.deferred else None
        if rest:
            rest.unrounded = self.source.unrounded
        outputs = [self._read(value) for value in (rest.inputs if rest else self.source.outputs)]
        if rest is None:
            for position, output in enumerate(outputs):
                if position not in self.source.unrounded:
                    self._have_rounded(output)
        graph = Graph(list(self.symbols), outputs, self.builder.nodes)
        self.scope.frozen = True
        for value in (*graph.inputs, *(output for node in graph.nodes for output in node.outputs)):
            refresh(value)
        for value in self.opaque:
            value.type = None
        symbols = [None if value in self.opaque else known for value, known in self.symbols.items()]
        return Region(graph, self.scope, symbols, rest, self.output_types())

    def _have_rounded(self, value: Value) -> None:
        """See to it that a value which this region only passes on is not float32 in place of narrow floats."""
        node = value.producer
        if node and node.op in _HANDS_ON:
            for subgraph in node.subgraphs().values():
                subgraph.unrounded -= {node.outputs.index(value)}
        elif value.type and precision.is_narrow(value.dtype):
            self.opaque.pop(value, None)

    def _read(self, value: Value) -> Value:
        return value if value.is_constant else self.traced[value]

    def _trace_node(self, node: Node) -> bool:
        """Add a node to this region, unless it has to wait for the next."""
        inputs = [value and self._read(value) for value in node.inputs]
        operator, emitted = OPERATORS[node.op], len(self.builder.nodes)
        self.builder.label = node.label
        try:
            if node.op == "If":
                self._inline_branch(node)
                return True
            outputs = self._emit(node, inputs)
        except NeedsData:
            del self.builder.nodes[emitted:]
            has_rule = (operator.rule or operator.expansion) and not node.subgraphs()
            if has_rule and any(_may_be_known_later(self._read(v)) for v in node.reads() if v not in self.repeatable):
                return False
            outputs = self._leave_to_run_time(node, inputs)
        except REJECTIONS as error:
            raise NodeFailure(failure(node.label, inputs, error)) from error
        is_repeatable = follows_from(node, self._needs_no_input)
        for source, output in zip(node.outputs, outputs, strict=True):
            output.name = output.name or source.name
            self.traced[source] = output
            if is_repeatable and output.type:
                self.repeatable[source] = node
        return True

    def _emit(self, node: Node, inputs: list[Value | None]) -> list[Value]:
        operator, operands = OPERATORS[node.op], [value for value in inputs if value is not None]
        if node.op == "Identity":
            return operands
        if node.subgraphs() or not (operator.rule or operator.expansion):
            raise NeedsData
        for value in operands:
            self.opaque.pop(value, None)
        if any(value.type is None or value.dtype == dtypes.STRING for value in operands):
            raise NeedsData
        return self.builder.emit(node.op, inputs, node.attributes, len(node.outputs))

    def _inline_branch(self, node: Node) -> None:
        """Take the branch now, if constants and the shapes that were fed decide which it is."""
        condition = self._read(node.input(0))
        self.opaque.pop(condition, None)
        with self.scope.without_guards_on_data():
            is_taken = [element != 0 for element in condition.ints()]
        require(len(is_taken) == 1, "the condition must have one element")
        branch = node.attributes["then_branch" if is_taken[0] else "else_branch"]
        require(len(branch.outputs) == len(node.outputs), "the branch has another number of outputs")
        results = [forwarder(*pair, node.label) for pair in zip(branch.outputs, node.outputs, strict=True)]
        self.queue.extendleft(reversed([*branch.nodes, *results]))

    def _leave_to_run_time(self, node: Node, inputs: list[Value | None]) -> list[Value]:
        attributes = OPERATORS[node.op].complete(node.attributes, len(node.outputs))
        captures = [value for value in node.captures if not self._needs_no_input(value)]
        for name, subgraph in node.subgraphs().items():
            attributes[name] = self._close([*subgraph.inputs, *captures], subgraph.outputs, subgraph.nodes)
            if node.op in _HANDS_ON:
                attributes[name].unrounded = frozenset(range(len(subgraph.outputs)))
        if node.op == "Loop":
            body, initial = attributes["body"], inputs[2:]
            body.carried = len(initial)
            body.origins[body.inputs[0]] = Origins([], [Origin.DATA | Origin.SIZE])
            for carried, first in zip(body.inputs[2:], initial, strict=False):
                if first is not None:
                    self._have_rounded(first)
                    if origins := self._origins(first):
                        body.origins[carried] = Origins(origins.axes)
        outputs = [Value(output.name) for output in node.outputs]
        self.builder.nodes.append(Node(node.op, inputs, outputs, attributes, node.label, [*map(self._read, captures)]))
        return outputs

    def _needs_no_input(self, source: Value) -> bool:
        """Whether another graph can have this value without being handed it."""
        is_constant = source.is_constant or source in self.source.bound
        return is_constant or source in self.repeatable or _is_small_and_known(self.traced[source])

    def _close(self, inputs: list[Value], outputs: list[Value], nodes: list[Node]) -> Graph:
        """A graph that stands alone: what it reads from this region is a constant there, or a further input."""
        graph, own_inputs, repeated = Graph(list(inputs), outputs, [], is_fed=False), set(inputs), set[Node]()
        needed, seen = [*outputs, *(value for node in nodes for value in node.reads()), *inputs][::-1], set[Value]()
        while needed:
            source = needed.pop()
            if source in seen or source not in self.traced:
                continue
            seen.add(source)
            refresh(self.traced[source])
            if node := self._provide(graph, source, is_input=source in own_inputs):
                repeated.add(node)
                needed.extend(node.reads())
        in_order = dict.fromkeys(node for node in self.repeatable.values() if node in repeated)
        return replace(graph, nodes=[*in_order, *nodes])

    def _provide(self, graph: Graph, source: Value, *, is_input: bool) -> Node | None:
        """Let a graph have one of this region's values, or return the node with which it must rematerialise it."""
        value = self.traced[source]
        if is_input or not self._needs_no_input(source):
            if not is_input:
                graph.inputs.append(source)
            if origins := self._origins(value):
                graph.origins[source] = origins
            return None
        if source in self.source.bound:  # an inherited constant
            graph.bound[source] = value
            return None
        if _is_small_and_known(value):
            graph.bound[source] = Value.of(value.known(), source.name)
            return None
        return self.repeatable[source]

    def _origins(self, value: Value) -> Origins | None:
        if value in self.opaque:
            return self.opaque[value]
        if value.type is None:
            return None
        refresh(value)
        has_dims = (
            value.contents is not None and holds_dims(value.dtype) and value.contents.size <= MAX_SYMBOLIC_ELEMENTS
        )
        elements = [*map(_origin, value.known().ravel().tolist())] if has_dims else None
        return Origins([_origin(size) & ~Origin.SIZE for size in value.shape], elements)


def forwarder(value: Value, output: Value, label: str) -> Node:
    node = Node("Identity", [value], [], label=label)
    node.outputs = [output]  # set afterwards, so that the source graph's producers stay as they are
    return node


def _origin(dim: Dim) -> Origin:
    if isinstance(dim, int):
        return Origin.FIXED
    low, high = bounds(dim)
    origin = Origin.DATA if depends_on_data(dim) else Origin.SHAPES
    return origin | Origin.SIZE if low >= 0 and high <= MAX_SIZE else origin


def _is_small_and_known(value: Value) -> bool:
    contents = value.contents
    is_known = contents is not None and contents.dtype == value.dtype != dtypes.STRING
    return is_known and value.known().size <= MAX_SYMBOLIC_ELEMENTS


def _may_be_known_later(value: Value) -> bool:
    """Whether the next region, to which this value is an input, could know more about it."""
    if value.producer is None or value.producer.op == DIMS:
        return False
    return value.type is None or (holds_dims(value.dtype) and value.contents is None)


def _read_elements(scope: Scope, symbols: InputSymbols, example: Array, origins: Sequence[Origin] | None) -> Array:
    assert symbols.type is not None
    numbers = [int(number) for number in example.flat]
    if origins is None or len(origins) != len(numbers):
        origins = [Origin.DATA] * len(numbers)
    # No comparison of fed integers could be answered, so reading them would only add guards.
    if (scope.refuses_data and Origin.DATA in origins) or max(numbers, default=0) > _MAX_INT64:
        raise NeedsData
    shape = tuple(map(fix_structure, symbols.type.shape))  # the length of a shape is a rank

    def element(number: int, origin: Origin) -> Dim:
        low, high = dtypes.integer_range(example.dtype)
        if origin & Origin.SIZE:
            low, high = 0, min(high, MAX_SIZE)
        return number if origin & Origin.FIXED else scope.symbol(number, low, high, is_data=bool(origin & Origin.DATA))

    symbols.elements = np.array([*map(element, numbers, origins)], object).reshape(shape)
    return symbols.elements


def _check(name: str, example: Any, declared: Declared) -> None:
    if declared == Declared():
        return
    fits = isinstance(example, np.ndarray) and (declared.dtype is None or declared.dtype == example.dtype)
    if fits and declared.shape is not None:
        sizes = zip(declared.shape, example.shape, strict=False)
        fits = len(declared.shape) == example.ndim and all(dim in (None, size) for dim, size in sizes)
    if not fits:
        shape = "" if declared.shape is None else str(["?" if d is None else d for d in declared.shape])
        expected = f"{declared.dtype or 'a tensor'}{shape.replace(chr(39), '').replace(' ', '')}"
        raise InvalidArgument(f"the input {name!r} must be {expected}, not {describe(example)}")
