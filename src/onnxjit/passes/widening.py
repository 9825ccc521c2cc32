"""Computing narrow floats in float32. `graph/precision.py` says where they are still rounded.

Each narrow value gets two forms, of which only those that are read survive:

    wide      float32, which arithmetic reads
    narrow    its own type, for outputs and for whatever needs that type

Inputs, weights, the model's own Casts and moves of these are *stored*: the narrow form is the original, and the wide
form is a Cast of it. An embedding table is thus widened after the Gather, and a cache is appended to as it is.
"""

from collections.abc import Collection
from dataclasses import replace

from onnxjit.graph import dtypes, precision
from onnxjit.graph.builder import DIMS
from onnxjit.graph.dtypes import FLOAT32, DType
from onnxjit.graph.ir import Graph, Node, TensorType, Value
from onnxjit.graph.operator import OPERATORS
from onnxjit.passes.rule import Rewriter

# Its kernel widens only the part of this operand that a run needs.
_READ_AS_STORED = {("GroupedMatMul", 1)}


def widen_narrow_floats(
    graph: Graph, *, fold: bool = True, wide_inputs: Collection[Value] | None = None, wide_outputs: Collection[int] = ()
) -> Graph:
    """A graph with the same inputs and types of output. `graph` is left as it is.

    With `wide_inputs`, which come as float32, nothing is rounded between regions either: subgraphs capture what the
    graph computes as float32, and the outputs at `wide_outputs` leave so. Those values say what they stand for.
    """
    values = (*graph.inputs, *(value for node in graph.nodes for value in (*node.reads(), *node.outputs)))
    if not any(map(_is_narrow, values)):
        return graph
    widener = _Widener(precision.caches(graph), fold)
    widener.hands_on = wide_inputs is not None
    inputs = [widener.wide_input(x) if x in (wide_inputs or ()) and _is_narrow(x) else x for x in graph.inputs]
    for node in graph.nodes:
        widener.add(node)
    outputs = [widener.handed_on(x) if n in wide_outputs else widener.narrow(x) for n, x in enumerate(graph.outputs)]
    return replace(graph, inputs=inputs, nodes=_needed(widener.b.nodes, outputs), outputs=outputs)


def _is_narrow(value: Value) -> bool:
    return value.type is not None and precision.is_narrow(value.dtype)


def _retyped(value: Value, dtype: DType) -> Value:
    if dtype == value.dtype:
        return replace(value)
    # Known contents have lost nothing to rounding, and the lowering of a Range wants them.
    contents = precision.widened(value.contents) if dtype == FLOAT32 else None
    return Value(value.name, TensorType(dtype, value.shape), contents=contents)


class _Widener:
    def __init__(self, caches: set[Value], fold: bool) -> None:
        self.b, self._caches = Rewriter(fold=fold), caches
        self.hands_on = False
        self._handed_on: dict[Value, Value] = {}
        self._narrow: dict[Value, Value] = {}  # also the copies of values of any other type
        self._wide: dict[Value, Value] = {}
        self._computed: set[Value] = set()  # the narrow values that are not stored

    def narrow(self, value: Value) -> Value:
        return self._narrow.get(value, value)

    def wide(self, value: Value) -> Value:
        if not _is_narrow(value):
            return self.narrow(value)
        if value not in self._wide:
            self._wide[value] = self._cast(self.narrow(value), FLOAT32)
        return self._wide[value]

    def wide_input(self, value: Value) -> Value:
        handed = self._handed_on[value] = Value(value.name, TensorType(FLOAT32, value.shape), stands_for=value.dtype)
        self._wide[value] = self._renamed(handed, None)
        self._narrow[value] = self._cast(self._wide[value], value.dtype)
        if value in self._caches:
            del self._wide[value]
        else:
            self._computed.add(value)
        return handed

    def handed_on(self, value: Value) -> Value:
        """The form in which another region gets it."""
        if value not in self._computed:
            return self.narrow(value)
        if value not in self._handed_on:
            self._handed_on[value] = self._renamed(self._wide[value], value.dtype)
        return self._handed_on[value]

    def _renamed(self, wide: Value, stands_for: DType | None) -> Value:
        result = Value(wide.name, wide.type, stands_for=stands_for)
        attributes = OPERATORS["Cast"].complete({"to": dtypes.element(FLOAT32).code}, 1)
        self.b.nodes.append(Node("Cast", [wide], [result], attributes, self.b.label))
        return result

    def add(self, node: Node) -> None:
        self.b.label = node.label
        is_typed = all(value.type for value in (*node.reads(), *node.outputs))
        if not is_typed or node.subgraphs() or not precision.takes_unrounded(node.op):
            self._add_as_it_is(node)
        elif precision.only_moves(node.op, node.attributes):
            self._add_as_it_is(node)
            if not self._computed.isdisjoint(node.reads()):
                self._add_wide(node)
        else:
            for old, new in zip(node.outputs, self._add_wide(node), strict=True):
                self._narrow[old] = self._cast(new, old.dtype)
        for value in self._caches.intersection(node.outputs):
            self._wide.pop(value, None)
            self._computed.discard(value)

    def _add_as_it_is(self, node: Node) -> None:
        outputs = [replace(value) for value in node.outputs]
        form = self.handed_on if node.subgraphs() and self.hands_on else self.narrow
        inputs, captures = [value and self.narrow(value) for value in node.inputs], [*map(form, node.captures)]
        self.b.nodes.append(replace(node, inputs=inputs, outputs=outputs, captures=captures))
        self._narrow.update(zip(node.outputs, outputs, strict=True))

    def _add_wide(self, node: Node) -> list[Value]:
        """The node on wide operands. Its narrow results become float32, unless the model asks for their type."""
        inputs = [value and self._operand(node, value, position) for position, value in enumerate(node.inputs)]
        follows_operands = node.op == "Cast" or any(map(_is_narrow, node.reads()))
        widens = follows_operands and not precision.rounds(node.op, node.attributes)
        types = [FLOAT32 if widens and _is_narrow(value) else value.dtype for value in node.outputs]
        if node.op == "Cast" and types[0] == self.wide(node.input(0)).dtype:
            outputs = [self.wide(node.input(0))]
        else:
            outputs = self._emit(node, inputs, types)
        for old, new in zip(node.outputs, outputs, strict=True):
            if new.dtype != old.dtype:
                self._wide[old] = new
                self._computed.add(old)
        return outputs

    def _operand(self, node: Node, value: Value, position: int) -> Value:
        is_read_as_stored = (node.op, position) in _READ_AS_STORED and value not in self._computed
        return self.narrow(value) if is_read_as_stored else self.wide(value)

    def _emit(self, node: Node, inputs: list[Value | None], types: list[DType]) -> list[Value]:
        """Shapes are kept, not inferred again, which could add guards."""
        outputs = [*map(_retyped, node.outputs, types)]
        copy = replace(node, inputs=inputs, outputs=outputs)
        # Constants that would have been rounded were left unfolded.
        if self.b.fold and any(map(_is_narrow, node.reads())) and all(value.is_constant for value in copy.reads()):
            return self.b.emit(node.op, inputs, node.attributes, len(outputs))
        self.b.nodes.append(copy)
        return outputs

    def _cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype == dtype:
            return value
        attributes = OPERATORS["Cast"].complete({"to": dtypes.element(dtype).code}, 1)
        if value.is_constant:
            return self.b.Cast(value, **attributes)
        result = _retyped(value, dtype)
        self.b.nodes.append(Node("Cast", [value], [result], attributes, self.b.label))
        return result


def _needed(nodes: list[Node], outputs: list[Value]) -> list[Node]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or not (node.op == DIMS or OPERATORS[node.op].pure):
            needed.update(node.reads())
            kept.append(node)
    return kept[::-1]
