"""Fitting a loaded decoder to text generation, which reads the logits of one position and keeps its caches in place.

This comes before specialisation, so it knows no types.
"""

from dataclasses import replace

from onnxjit.errors import InvalidGraph
from onnxjit.graph import dtypes
from onnxjit.graph.ir import Declared, Graph, Node, Value
from onnxjit.settings import POSITIONS

_ATTENTION = "com.microsoft.GroupQueryAttention"
_PAST_OPERANDS = (3, 4)
_PRODUCTS = {"MatMul", "com.microsoft.MatMulNBits"}
_CONVERSIONS = {"Cast", "DequantizeLinear", "Identity", "QuantizeLinear"}
_ELEMENTWISE = {"Add", "Clip", "Div", "Mul", "Sub", "Tanh", "Where", *_CONVERSIONS}


def for_generation(graph: Graph, logits: str) -> Graph:
    """Adds a last input, [batch, count, 1], for the positions whose logits are wanted. The original is used up."""
    result = next((output for output in graph.outputs if output.name == logits), None)
    if result is None:
        raise InvalidGraph(f"the model has no output {logits!r}, only {[output.name for output in graph.outputs]}")
    for node in graph.nodes:
        if node.op == _ATTENTION and node.attributes.get("sliding_window_cache"):
            # A cache that drops what leaves the window could not be rewound. The results are the same.
            node.attributes = node.attributes | {"sliding_window_cache": 0}

    positions, picked = Value(POSITIONS, declared=Declared(dtypes.INT64, (None, None, 1))), Value(logits)
    tail, source = _positionwise_tail(graph, result)
    gather = Node(
        "GatherND", [source, positions], [picked], {"batch_dims": 1}, f"the choice of positions of {logits!r}"
    )
    nodes = [*(node for node in graph.nodes if node not in tail), gather]
    for node in tail:
        inputs = [picked if x is source else x for x in node.inputs]
        source, picked = node.output, Value(node.output.name)
        nodes.append(replace(node, inputs=inputs, outputs=[picked]))
    outputs = [picked if output is result else output for output in graph.outputs]
    return replace(graph, inputs=[*graph.inputs, positions], outputs=outputs, nodes=nodes)


def buffered_inputs(graph: Graph) -> list[str]:
    """The caches that may have spare rows, since only attention that is told their lengths reads them."""
    uses = graph.uses()
    return [x.name for x in graph.inputs if x in uses and all(_is_past_of(reader, x) for reader in uses[x])]


def _is_past_of(reader: Node | None, value: Value) -> bool:
    return reader is not None and reader.op == _ATTENTION and value in map(reader.optional, _PAST_OPERANDS)


def _positionwise_tail(graph: Graph, value: Value) -> tuple[list[Node], Value]:
    """The nodes that lead only to this value and take each position by itself, in order, and what the first reads."""
    uses = graph.uses()
    tail: list[Node] = []
    while (node := value.producer) and len(uses[value]) == 1 and len(node.outputs) == 1:
        if (source := _positionwise_operand(graph, node)) is None:
            break
        tail.insert(0, node)
        value = source
    return tail, value


def _positionwise_operand(graph: Graph, node: Node) -> Value | None:
    ranks = {x: _weight_rank(graph, x) for x in node.reads()}
    varying = [x for x, rank in ranks.items() if rank is None]
    if len(varying) != 1:
        return None
    if node.op in _PRODUCTS:
        is_positionwise = varying[0] is node.inputs[0] and (node.op != "MatMul" or ranks[node.input(1)] == 2)
    else:
        is_positionwise = node.op in _ELEMENTWISE and all(rank is None or rank <= 1 for rank in ranks.values())
    return varying[0] if is_positionwise else None


def _weight_rank(graph: Graph, value: Value) -> int | None:
    """None unless it is a weight, which may have been converted or, as tied embeddings are, transposed."""
    while (node := value.producer) and (node.op in _CONVERSIONS or node.op == "Transpose"):
        value = node.input(0)
    if node and node.op == "Constant" and (tensor := node.attributes.get("value")) is not None:
        return len(tensor.shape)
    value = graph.bound.get(value, value)
    return value.rank if value.is_constant else None
