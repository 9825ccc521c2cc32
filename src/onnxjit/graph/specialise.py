"""Specialising a graph to its inputs: giving every value a symbolic type, under guards.

Nodes whose types depend on data that is still to be computed are left over, with all that
depends on them. They form the rest of the graph, which is specialised in turn once that data exists.
"""

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxjit.errors import Fail, InvalidArgument
from onnxjit.graph import dtypes
from onnxjit.graph.builder import DIMS, MAX_SYMBOLIC_ELEMENTS, Builder, holds_dims, refresh
from onnxjit.graph.dims import Expr, Scope, Shape, fix
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import Declared, Graph, NeedsData, Node, TensorType, Value, describe, failure
from onnxjit.graph.operator import OPERATORS, REJECTIONS, require


@dataclass
class InputSymbols:
    """Where one input's symbols come from."""

    type: TensorType | None  # as first given, before any equality was applied
    elements: list[Expr] | None = None  # only if its contents decide a shape or a branch


@dataclass
class Region:
    graph: Graph  # typed; its outputs are the inputs of `rest`, if there is one
    scope: Scope
    inputs: list[InputSymbols]
    rest: Graph | None


def specialise(graph: Graph, examples: Sequence[Any], *, fold: bool = True) -> Region:
    return _Tracer(graph, examples, fold).trace()


class _Tracer:
    def __init__(self, source: Graph, examples: Sequence[Any], fold: bool) -> None:
        self.source = source
        self.scope = Scope()
        self.builder = Builder(fold=fold)
        self.symbols: list[InputSymbols] = []
        self.inputs = [self._input(value, example) for value, example in zip(source.inputs, examples, strict=True)]
        self.traced: dict[Value, Value] = source.bound | dict(zip(source.inputs, self.inputs, strict=True))
        self.queue = deque(source.nodes)
        self.deferred: list[Node] = []
        # Nodes that read constants alone and were not folded. Whatever graph needs their results repeats them.
        self.unfolded: dict[Value, Node] = {}

    def _input(self, source: Value, example: Any) -> Value:
        declared = self.source.promised.get(source, source.declared)
        _check(source.name, example, declared)
        if not isinstance(example, np.ndarray):
            self.symbols.append(InputSymbols(None))
            return Value(source.name)
        fixed = declared.shape or (None,) * example.ndim
        shape: Shape = tuple(
            self.scope.symbol(n) if dim is None else n for n, dim in zip(example.shape, fixed, strict=True)
        )
        self.symbols.append(InputSymbols(TensorType(example.dtype, shape)))
        value = Value(source.name, None if example.dtype == dtypes.STRING else self.symbols[-1].type)
        if holds_dims(example.dtype) and example.size <= MAX_SYMBOLIC_ELEMENTS:
            value.derive = functools.partial(_read_elements, self.scope, self.symbols[-1], example)
        return value

    def trace(self) -> Region:
        while self.queue:
            node = self.queue.popleft()
            if not all(v.is_constant or v in self.traced for v in node.reads()) or not self._trace_node(node):
                self.deferred.append(node)
        rest = self._close([], self.source.outputs, self.deferred) if self.deferred else None
        outputs = [self._read(value) for value in (rest.inputs if rest else self.source.outputs)]
        graph = Graph(self.inputs, outputs, self.builder.nodes)
        self.scope.frozen = True
        for value in (*graph.inputs, *(output for node in graph.nodes for output in node.outputs)):
            refresh(value)
        return Region(graph, self.scope, self.symbols, rest)

    def _read(self, value: Value) -> Value:
        return value if value.is_constant else self.traced[value]

    def _trace_node(self, node: Node) -> bool:
        """Add a node to this region, unless it has to wait for the next."""
        inputs = [value and self._read(value) for value in node.inputs]
        given = [value for value in inputs if value is not None]
        operator, emitted = OPERATORS[node.op], len(self.builder.nodes)
        self.builder.label = node.label
        try:
            if node.op == "If":
                self._inline_branch(node, given[0])
                return True
            if node.subgraphs() or any(v.type is None or v.dtype == dtypes.STRING for v in given):
                raise NeedsData
            outputs = self.builder.emit(node.op, inputs, node.attributes, len(node.outputs))
        except NeedsData:
            del self.builder.nodes[emitted:]
            has_rule = (operator.rule or operator.expansion) and not node.subgraphs()
            if has_rule and any(_may_be_known_later(self._read(v)) for v in node.reads() if v not in self.unfolded):
                return False
            outputs = self._evaluate_at_run_time(node, inputs)
        except REJECTIONS as error:
            raise Fail(failure(node.label, inputs, error)) from error
        is_unfolded = operator.pure and all(self._read(v).is_constant or v in self.unfolded for v in node.reads())
        for source, output in zip(node.outputs, outputs, strict=True):
            output.name = output.name or source.name
            self.traced[source] = output
            if is_unfolded and output.type and not output.is_constant:
                self.unfolded[source] = node
        return True

    def _inline_branch(self, node: Node, condition: Value) -> None:
        require(condition.size == 1, "the condition must have one element")
        branch = node.attributes["then_branch" if condition.ints()[0] != 0 else "else_branch"]
        require(len(branch.outputs) == len(node.outputs), "the branch has another number of outputs")
        results = []
        for result, output in zip(branch.outputs, node.outputs, strict=True):
            forward = Node("Identity", [result], [], label=node.label)
            forward.outputs = [output]  # set afterwards, so that the source graph's producers stay as they are
            results.append(forward)
        self.queue.extendleft(reversed([*branch.nodes, *results]))

    def _evaluate_at_run_time(self, node: Node, inputs: list[Value | None]) -> list[Value]:
        attributes = OPERATORS[node.op].complete(node.attributes, len(node.outputs))
        captures = [v for v in node.captures if not self._read(v).is_constant and v not in self.unfolded]
        for name, subgraph in node.subgraphs().items():
            attributes[name] = self._close([*subgraph.inputs, *captures], subgraph.outputs, subgraph.nodes)
        outputs = [Value(output.name) for output in node.outputs]
        self.builder.nodes.append(Node(node.op, inputs, outputs, attributes, node.label, [*map(self._read, captures)]))
        return outputs

    def _close(self, inputs: list[Value], outputs: list[Value], nodes: list[Node]) -> Graph:
        """A graph that stands alone: what it reads from this region becomes a constant or a further input."""
        graph = Graph(list(inputs), outputs, [])
        seen, listed = set[Value](), set(inputs)
        needed = [*outputs, *(value for node in nodes for value in node.reads()), *inputs][::-1]
        while needed:
            source = needed.pop()
            if source in seen or source not in self.traced:
                continue
            seen.add(source)
            value = self.traced[source]
            refresh(value)
            if source in self.unfolded:
                needed.extend(self.unfolded[source].reads())
            elif source not in listed and value.contents is not None and value.contents.dtype == value.dtype:
                graph.bound[source] = Value.of(value.contents, source.name)
            else:
                graph.inputs += [source] * (source not in listed)
                graph.promised[source] = _promise(value)
        repeated = dict.fromkeys(node for source, node in self.unfolded.items() if source in seen)
        return replace(graph, nodes=[*repeated, *nodes])


def _may_be_known_later(value: Value) -> bool:
    """Whether the next region, to which this value is an input, could know more about it."""
    if value.producer is None or value.producer.op == DIMS:
        return False
    return value.type is None or (holds_dims(value.dtype) and value.contents is None and value.derive is None)


def _promise(value: Value) -> Declared:
    if value.type is None:
        return Declared()
    return Declared(value.dtype, tuple(None if isinstance(dim, Expr) else dim for dim in value.shape))


def _read_elements(scope: Scope, symbols: InputSymbols, example: Array) -> Array:
    assert symbols.type is not None
    shape = tuple(map(fix, symbols.type.shape))
    symbols.elements = [scope.symbol(int(n), *dtypes.integer_range(example.dtype)) for n in example.flat]
    return np.array(symbols.elements, object).reshape(shape)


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
