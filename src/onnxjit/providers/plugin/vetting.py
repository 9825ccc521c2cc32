"""What must not reach a backend, which would take it and then crash or compute something else.

Backends are trusted with floats and quantised floats alone. They compute integers in 32 bits or even as floats.
"""

from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dims import product
from onnxjit.graph.ir import Graph, NeedsData, Node, Value
from onnxjit.graph.operator import OPERATORS
from onnxjit.ops.common import axis_index
from onnxjit.passes.rule import producer
from onnxjit.providers.plugin.piece import is_settled

QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
PRODUCTS = ("MatMul", "Conv", "ConvTranspose")
POOLS = ("MaxPool", "AveragePool")
REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Min", "Max", "Where", "Cast", "Neg", "Abs"),
    *("Sqrt", "Reciprocal", "Exp", "Log", "Tanh", "Sigmoid", "Erf", "Sin", "Cos"),
)
# A backend needs to know all their operands but the first when it compiles.
_PARAMETRISED = ("Reshape", "Expand", "Slice", "Pad", *REDUCTIONS, QUANTISE, DEQUANTISE)
_OFFERED = {*PRODUCTS, *POOLS, *ELEMENTWISE, *_PARAMETRISED, "Transpose", "Concat", "Gather", "Softmax"}

_STEPS = {"Floor", "Ceil", "Round", "Sign", "Mod", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
# A model can count on exact results from these, unlike those of `Exp` or `MatMul`.
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Where", "Cast", "ReduceMax", "ReduceMin"}

_FLOATS = (dtypes.FLOAT32, dtypes.FLOAT16)
_QUANTISED = (dtypes.INT8, dtypes.UINT8, dtypes.INT16, dtypes.UINT16)
_MAX_BYTES = 2**31 - 1
_HALF_MAX = float(np.finfo(np.float16).max)


class Limits(NamedTuple):
    half_precision: bool
    max_rank: int = 5
    fault: Callable[[Node], str | None] = lambda _: None  # what else this backend is known to get wrong


def unsafe(graph: Graph, limits: Limits) -> dict[Node, str]:
    """The nodes to keep from a backend. Whatever this finds out about a symbolic size is guarded."""
    reasons = {}
    for node in graph.nodes:
        if not all(value.type for value in (*node.reads(), *node.outputs)):
            reasons[node] = "its types are not known before it runs"
        elif not is_settled(node) and (reason := _objection(node, limits)):
            reasons[node] = reason
    for node in _without_data(graph):
        reasons.setdefault(node, "it reads no data")
    for node in _deciding_integers(graph):
        reasons.setdefault(node, "its rounding would decide an integer or a comparison")
    for node in _normalising_fresh_data(graph, reasons) if limits.half_precision else ():
        reasons.setdefault(node, "float16 would lose the spread of data that has a large mean")
    return reasons


def _objection(node: Node, limits: Limits) -> str | None:
    if node.op not in _OFFERED or len(node.outputs) > 1:
        return f"{node.op} is not offered to this provider" + (" with several outputs" if node.op in _OFFERED else "")
    data = [node.input(0)] if node.op in _PARAMETRISED else list(node.reads())
    for value in (*data, node.output):
        if reason := _wrong_type(node, value) or _wrong_size(value, limits):
            return reason
    if not settle_parameters(node):
        return "its parameters come from data"
    if limits.half_precision and any(map(_overflows_half, node.reads())):
        return "a constant is beyond the range of float16"
    if limits.half_precision and node.op == "Log":
        return "logarithms are mostly taken of numbers too small or large for float16"
    return _wrong_form(node) or limits.fault(node)


def _wrong_type(node: Node, value: Value) -> str | None:
    if value.dtype in _FLOATS or (node.op == "Where" and value is node.input(0) and node.output.dtype in _FLOATS):
        return None
    if node.op == "Gather" and value is node.input(1):
        return None
    is_bias = node.op == DEQUANTISE and value.dtype == dtypes.INT32 and value.is_constant
    if node.op in (QUANTISE, DEQUANTISE) and (value.dtype in _QUANTISED or is_bias):
        return None
    return f"{value.dtype} would not be computed exactly"


def _wrong_size(value: Value, limits: Limits) -> str | None:
    if value.rank > limits.max_rank:
        return f"a tensor has more than {limits.max_rank} axes"
    if any(dim == 0 for dim in value.shape):
        return "a tensor is empty"
    return "a tensor takes 2 GiB or more" if product(value.shape) * value.dtype.itemsize > _MAX_BYTES else None


def settle_parameters(node: Node) -> bool:
    """Work out the operands that a backend must know. Tells whether that was possible."""
    try:
        for value in filter(None, node.inputs[1:] if node.op in _PARAMETRISED else ()):
            value.known()
    except NeedsData:
        return False
    return True


def _overflows_half(value: Value) -> bool:
    contents = value.constant
    if contents is None or contents.dtype != dtypes.FLOAT32:
        return False
    return max(contents.max(initial=0), -contents.min(initial=0)) > _HALF_MAX


def _wrong_form(node: Node) -> str | None:
    attributes = node.attributes
    if node.op in (QUANTISE, DEQUANTISE):
        if attributes["block_size"] or node.input(1).dtype != dtypes.FLOAT32 or attributes.get("precision"):
            return "it quantises in blocks, or not in float32"
        if (node.input(0) if node.op == QUANTISE else node.output).dtype != dtypes.FLOAT32:
            return "it does not quantise float32"
    if node.op == "Gather" and (indices := node.input(1).constant) is not None:
        size = node.input(0).shape[axis_index(attributes["axis"], node.input(0).rank)]
        if int(indices.max()) >= size or int(indices.min()) < -size:
            return "an index is out of range"
    if node.op == "AveragePool" and attributes["ceil_mode"]:
        return "backends count an overhanging window in their own ways"
    if node.op in POOLS and any(dilation != 1 for dilation in attributes["dilations"] or ()):
        return "its window is dilated"
    if node.op == "ConvTranspose" and (attributes["output_shape"] or attributes["auto_pad"] != "NOTSET"):
        return "its padding is implicit"
    if node.op == "Pad" and attributes["mode"] != "constant":
        return "it does not pad with a constant"
    return None


def _without_data(graph: Graph) -> Iterator[Node]:
    """A graph without inputs cannot be run. Only quantised weights are left to the backend."""
    weights: set[Value] = set()
    for node in graph.nodes:
        if not is_settled(node) and all(value.contents is not None or value in weights for value in node.reads()):
            if node.op in (DEQUANTISE, "Transpose") and node.output not in graph.outputs:
                weights.add(node.output)
            else:
                yield node


def _before_steps(graph: Graph) -> set[Value]:
    """The values that reach a step function through plain arithmetic and copies alone."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        is_step = node.output.type is None or node.op in _STEPS
        is_step = is_step or (node.op == "Cast" and not dtypes.is_float(node.output.dtype))
        is_plain = node.op in _ARITHMETIC or (node.op in OPERATORS and OPERATORS[node.op].moves is not None)
        if is_step or (is_plain and node.output in found):
            found.update(node.reads())
    return found


def _deciding_integers(graph: Graph) -> Iterator[Node]:
    """The plain arithmetic before a step function, and the whole last layer before quantised integers that are read."""
    exact, uses = _before_steps(graph), graph.uses()
    last_layer: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op not in _OFFERED or node.output.type is None or is_settled(node):
            continue
        is_plain = OPERATORS[node.op].elementwise or OPERATORS[node.op].moves is not None
        readers = uses.get(node.output, [])
        is_read = node.op == QUANTISE and not all(reader and reader.op == DEQUANTISE for reader in readers)
        if is_read or node.output in last_layer:
            yield node
            is_inside = is_read or (is_plain and node.op != DEQUANTISE)
            last_layer.update(v for v in node.reads() if is_inside or (v.producer and v.producer.op == DEQUANTISE))
        elif node.output in exact and (is_plain or node.op in ("ReduceMax", "ReduceMin")):
            yield node


def _normalising_fresh_data(graph: Graph, declined: Container[Node]) -> set[Node]:
    """The normalisations of values that no backend has rounded yet. They lie at an edge, so no piece is cut."""
    found: set[Node] = set()
    for node in graph.nodes:
        mean = producer(node.input(1), "ReduceMean") if node.op == "Sub" else None
        if mean and mean.input(0) is (x := node.input(0)) and (x.producer is None or x.producer in declined):
            found |= {mean, node}
        elif node.op in (*ELEMENTWISE, *REDUCTIONS):
            sources = {value.producer for value in node.reads() if not value.is_constant}
            if sources and sources <= found:
                found.add(node)
    return found
