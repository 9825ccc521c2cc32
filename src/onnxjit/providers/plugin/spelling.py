"""Rewriting a graph of fixed shapes into the one that a backend is shown.

Besides using the backend's idioms, it has these properties:

- Each reader of dequantised data has a DequantizeLinear of its own, by which backends recognise a quantised operator.
- Indices are int32 and not negative. Those that come from data are converted before each run.
- If the backend wants it, convolutions and pools are channels last. So is what follows them, for as long
  as that needs no Transpose, and no value is transposed twice.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxjit.errors import Fail
from onnxjit.graph import dtypes
from onnxjit.graph.dims import concrete
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import Graph, Node, TensorType, Value, failure
from onnxjit.providers.plugin.idioms import Idiom, idiom, ints
from onnxjit.providers.plugin.vetting import DEQUANTISE, ELEMENTWISE, POOLS, QUANTISE, REDUCTIONS

OPSET, IR_VERSION = 21, 10
CHANNELS_LAST_DOMAIN = "com.ms.internal.nhwc"
_SPATIAL = ("Conv", "ConvTranspose", *POOLS)
_ANY_LAYOUT = (*ELEMENTWISE, "Relu", "Clip", "Gelu", "Concat")


class Feed(NamedTuple):
    """Where an input of the backend's graph comes from."""

    position: int
    gather: Node | None = None  # the first node to use it as indices

    def taken_from(self, inputs: Sequence[Array]) -> Array:
        return _indices(inputs[self.position], self.gather) if self.gather else inputs[self.position]


def _axis_size(gather: Node) -> int:
    return concrete(gather.input(0).shape[gather.attributes["axis"]])


def _indices(operand: Array, gather: Node) -> Array:
    size = _axis_size(gather)
    for index in (int(operand.min()), int(operand.max())):
        if not -size <= index < size:
            raise Fail(failure(gather.label, gather.inputs, f"the index {index} is out of range for a size of {size}"))
    return np.asarray(operand % size, np.int32)


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


class Spelling:
    def __init__(self, source: Graph, *, channels_last: bool) -> None:
        self.graph = Graph([], [], [])
        self.feeds: list[Feed] = []  # one for each input of `graph`
        self.origins: dict[Node, Sequence[Node]] = {}  # the source's nodes that each node is there for
        self._wants_last = channels_last
        self._positions = {value: position for position, value in enumerate(source.inputs)}
        self._idioms = _idioms(source)
        self._spelt: dict[tuple[Value, bool], Value] = {}  # by whether it is channels last
        self._made_last: set[Value] = set()
        self._index_inputs: dict[tuple[Value, int], Value] = {}
        self._serving: Sequence[Node] = ()
        for node, found in self._idioms.items():
            self._serving = (node, *found.absorbed)
            self._add(node, found)
        for value in source.outputs:
            self._serving = [value.producer] if value.producer else []
            self.graph.outputs.append(self._read(value, last=False))
        if [node.op for node in self.graph.nodes] in ([QUANTISE], [DEQUANTISE]):
            self._accompany(self.graph.nodes.pop())

    def _accompany(self, node: Node) -> None:
        """QNN refuses a graph that is one quantisation node, so the floats get a Reshape that does nothing."""

        def reshaped(value: Value) -> Value:
            return self._emit("Reshape", [value, ints(value.shape)], {}, _type(value, last=False))

        if node.op == QUANTISE:
            node.inputs[0] = reshaped(node.input(0))
        self.graph.nodes.append(node)
        if node.op == DEQUANTISE:
            self.graph.outputs = [reshaped(value) if value is node.output else value for value in self.graph.outputs]

    def _add(self, node: Node, found: Idiom) -> None:
        op, operands, attributes, _ = found
        last = self._goes_last(node, found)
        if last:
            self._made_last.add(node.output)
        if op == DEQUANTISE:
            return  # each reader adds its own
        if op == "Gather":
            read = [self._read(operands[0], last=False), self._read_indices(node)]
        else:
            count = len(operands) if op in _ANY_LAYOUT and op != "Clip" else 1
            rank = node.output.rank
            read = [self._read(value, last=last and place < count, rank=rank) for place, value in enumerate(operands)]
        if last and op in _SPATIAL:
            op = f"{CHANNELS_LAST_DOMAIN}.{op}"
        elif last and op == "Concat":
            attributes = {"axis": _to_last(node.output.rank).index(attributes["axis"])}
        elif last and op in REDUCTIONS:
            read[1] = ints(sorted(map(_to_last(node.output.rank).index, operands[1].known())))
        self._spelt[node.output, last] = self._emit(op, read, attributes, _type(node.output, last))

    def _goes_last(self, node: Node, found: Idiom) -> bool:
        if found.op in _SPATIAL:
            return self._wants_last
        if found.op in (QUANTISE, DEQUANTISE):
            return found.operands[0] in self._made_last and "axis" not in found.attributes
        if found.op in REDUCTIONS:
            return found.operands[0] in self._made_last and bool(found.attributes["keepdims"])
        return (
            found.op in _ANY_LAYOUT
            and any(value in self._made_last for value in found.operands)
            and all(value.rank == node.output.rank or value.size == 1 or value.is_constant for value in found.operands)
        )

    def _emit(self, op: str, operands: Sequence[Value], attributes: dict[str, Any], result: TensorType) -> Value:
        node = Node(op, list(operands), [Value(type=result)], attributes, self._serving[0].label)
        self.graph.nodes.append(node)
        self.origins[node] = self._serving
        return node.output

    def _read(self, value: Value, *, last: bool, rank: int = 0, parameters: Sequence[Value] = ()) -> Value:
        """`rank` is what a constant is broadcast to. `parameters` are those of quantised integers."""
        if value.size == 1 and value not in self._made_last:
            last = last and value.rank == rank and not value.is_constant
        if value.is_constant:
            contents = value.known()
            return Value.of(np.moveaxis(np.array(contents, ndmin=rank), 1, -1)) if last else value
        if value.producer and value.producer.op == DEQUANTISE:
            return self._dequantised(value.producer, last)
        made_last = value in self._made_last
        if (value, made_last) not in self._spelt:
            self._spelt[value, made_last] = self._input(Feed(self._positions[value]), value.dtype, value)
        if (value, last) not in self._spelt:
            if value.producer and value.producer.op == QUANTISE:
                parameters = self._idioms[value.producer].operands[1:]
            self._spelt[value, last] = self._transposed(self._spelt[value, made_last], last, parameters)
        return self._spelt[value, last]

    def _dequantised(self, node: Node, last: bool) -> Value:
        _, (data, *parameters), attributes, _ = self._idioms[node]
        is_per_axis = "axis" in attributes or (data.producer and "axis" in self._idioms[data.producer].attributes)
        inner_last = last and not is_per_axis
        integers = self._read(data, last=inner_last, rank=data.rank, parameters=parameters)
        result = self._emit(DEQUANTISE, [integers, *parameters], attributes, _type(node.output, inner_last))
        self.origins[self.graph.nodes[-1]] = (node,)
        return result if inner_last == last else self._transposed(result, last)

    def _transposed(self, value: Value, last: bool, parameters: Sequence[Value] = ()) -> Value:
        """To channels last, or back. Quantised data moves between a pair of its own, as any quantised operator does."""
        if parameters:
            floats = self._emit(DEQUANTISE, [value, *parameters], {}, TensorType(dtypes.FLOAT32, value.shape))
            moved = self._transposed(floats, last)
            return self._emit(QUANTISE, [moved, *parameters], {}, TensorType(value.dtype, moved.shape))
        perm = _to_last(value.rank) if last else np.argsort(_to_last(value.rank)).tolist()
        shape = tuple(value.shape[axis] for axis in perm)
        return self._emit("Transpose", [value], {"perm": perm}, TensorType(value.dtype, shape))

    def _read_indices(self, gather: Node) -> Value:
        operand = gather.input(1)
        if operand.is_constant:
            return Value.of(_indices(operand.known(), gather))
        key = operand, _axis_size(gather)
        if key not in self._index_inputs:
            self._index_inputs[key] = self._input(Feed(self._positions[operand], gather), dtypes.INT32, operand)
        return self._index_inputs[key]

    def _input(self, feed: Feed, dtype: DType, like: Value) -> Value:
        self.feeds.append(feed)
        self.graph.inputs.append(Value(type=TensorType(dtype, like.shape)))
        return self.graph.inputs[-1]


def _type(value: Value, last: bool) -> TensorType:
    return TensorType(value.dtype, tuple(value.shape[axis] for axis in _to_last(value.rank)) if last else value.shape)


def _idioms(graph: Graph) -> dict[Node, Idiom]:
    """In the graph's order, without the nodes that later ones absorb or that nothing reads."""
    uses, needed, found = graph.uses(), set(graph.outputs), {}
    for node in reversed(graph.nodes):
        if node.output in needed:
            found[node] = idiom(node, uses)
            needed.update(found[node].operands)
    return dict(reversed(found.items()))
