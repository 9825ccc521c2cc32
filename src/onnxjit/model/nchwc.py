"""Preparing a model that onnxruntime saved with its channels in blocks, for the operators of `ops.microsoft.nchwc`.

A block is as wide as the vectors of the processor that made the file, which does not record it.
"""

from collections import defaultdict
from collections.abc import Iterator

from onnxjit import errors, log
from onnxjit.codegen import processors
from onnxjit.model.official import AttributeProto, GraphProto, ModelProto, NodeProto

_DOMAIN = "com.microsoft.nchwc"
_NARROW, _WIDE = 8, 16
# onnxruntime lets these read blocked images too, since the order of the elements does not matter to them.
_INDIFFERENT = {"Add", "Concat", "Mul", "Sum"}
_INDIFFERENT |= {"Clip", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "QuickGelu", "Relu", "Sigmoid", "Tanh"}


def prepare(model: ModelProto, name: str) -> None:
    if all(opset.domain != _DOMAIN for opset in model.opset_import):
        return
    graphs = [(graph, blocked) for graph in _graphs(model.graph) if (blocked := blocked_values(graph))]
    if not graphs:
        return
    shown = {block for graph, blocked in graphs for block in _evidence(graph, blocked)}
    block = min(shown) if shown else _assumed_block(name)
    for graph, blocked in graphs:
        for node in graph.node:
            if node.domain == _DOMAIN and node.op_type in ("Conv", "ReorderInput"):
                node.attribute.add(name="block", type=AttributeProto.INT, i=block)
            elif node.domain != _DOMAIN and not blocked.isdisjoint(node.input):
                _adapt_reader(node)


def _adapt_reader(node: NodeProto) -> None:
    if node.op_type == "Reshape":
        # These stand around an operator that broadcasts, and give the blocks an axis of their own.
        node.op_type = "Identity"
        del node.input[1:], node.attribute[:]
    elif node.op_type not in _INDIFFERENT:
        raise errors.NotImplemented(f"it applies {node.op_type} to an image in onnxruntime's NCHWc layout")


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs(attribute.g)


def blocked_values(graph: GraphProto) -> set[str]:
    nodes = [node for node in graph.node if node.op_type != "ReorderOutput"]
    readers = defaultdict(list)
    for position, node in enumerate(nodes):
        for name in filter(None, node.input):
            readers[name].append(position)
    waiting = [position for position, node in enumerate(nodes) if node.domain == _DOMAIN]
    reached = set(waiting)
    while waiting:
        found = {position for name in nodes[waiting.pop()].output for position in readers.pop(name, ())} - reached
        reached |= found
        waiting += found
    return {name for position in reached for name in nodes[position].output if name}


def _evidence(graph: GraphProto, blocked: set[str]) -> Iterator[int]:
    """A block size for each sign that rules the other out."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    filters: dict[str, int] = {}
    for node in graph.node:
        if len(node.input) < 2 or (stored := weights.get(node.input[1])) is None:
            continue
        if (node.domain, node.op_type, len(stored.dims)) == (_DOMAIN, "Conv", 4):
            count, channels = stored.dims[:2]
            filters |= dict.fromkeys(node.output, count)
            if node.input[0] not in blocked and channels >= _NARROW:
                yield _WIDE  # only an image with fewer channels than a block is read as it is
            elif count % _WIDE or channels % _WIDE == _NARROW:
                yield _NARROW
        elif node.op_type == "Reshape" and node.input[0] in blocked and stored.dims == [5]:
            last = stored.int64_data[-1] if stored.int64_data else int.from_bytes(stored.raw_data[-8:], "little")
            yield from {last} & {_NARROW, _WIDE}
    for node in graph.node:
        if node.op_type == "ReorderOutput" and node.input:
            kept = next((attribute.i for attribute in node.attribute if attribute.name == "channels"), 0)
            if filters.get(node.input[0], 0) - kept >= _NARROW:
                yield _WIDE


def _assumed_block(name: str) -> int:
    """As onnxruntime does, whatever the file shows."""
    this = processors.this()
    block = _WIDE if this.architecture == processors.ARM or "avx512f" in this.features else _NARROW
    message = (
        f"{name} has weights in onnxruntime's NCHWc layout, and does not show for which processor. They are read in"
        f" blocks of {block}, as for this one, so results are wrong if it was made on another kind."
        " A file that is saved with ORT_ENABLE_EXTENDED suits every processor."
    )
    log.warn(message, severity=-1)
    return block
