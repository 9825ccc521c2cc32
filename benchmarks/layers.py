"""Checking a quantised model one layer at a time.

In a whole model, a rounding that falls the other way changes the roundings after it, until two right runtimes are as
far apart as a wrong one would be. So the graph is cut wherever activations are rounded. Each piece is fed the oracle's
values, and must give the oracle's values at the next cut. The pieces are still one model, and each is fused as before.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, helper

from benchmarks.contestant import OURS, REFERENCE, Run, open_model, perform, relative_error
from benchmarks.workloads import Calls, Feed

TOLERANCE = 1e-3
# These round their first input themselves, and QuantizeLinear is the end of the layer before it.
ROUND_THEIR_INPUT = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulNBits"}
Opener = Callable[[bytes], Run]


def worst_error(path: Path, calls: Calls, threads: int) -> float:
    """Of any layer, in a workload's first and last calls."""
    oracle, feeds = open_model(REFERENCE, str(path), threads), []
    perform(calls, lambda feed: feeds.append(feed) or oracle(feed))
    model, found = onnx.load(path), []
    for call in sorted({0, len(feeds) - 1}):
        found += errors(model, feeds[call], lambda pieces: open_model(OURS, pieces, threads), threads).values()
    return float(np.max(found))


def errors(original: ModelProto, feed: Feed, open_tested: Opener, threads: int = 1) -> dict[str, float]:
    """The tested runtime's relative error at each cut and each output, by the value's name."""
    model = ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    _inline_fed_branches(graph, feed)
    cuts = _cuts(graph, feed)
    names = list(dict.fromkeys([*cuts, *(output.name for output in graph.output)]))
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    expected = dict(zip(names, open_model(REFERENCE, model.SerializeToString(), threads)(feed), strict=True))

    fed_as = {name: f"{name}, from the oracle" for name in cuts}
    for node in graph.node:
        node.input[:] = [fed_as.get(name, name) for name in node.input]
    oracle_values = {fed_as[name]: expected[name] for name in cuts}
    for name, value in oracle_values.items():
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(helper.make_tensor_value_info(name, element, value.shape))
    results = open_tested(model.SerializeToString())(feed | oracle_values)
    return {name: relative_error(result, expected[name]) for name, result in zip(names, results, strict=True)}


def _cuts(graph: GraphProto, feed: Feed) -> list[str]:
    cuts = []
    for node in graph.node:
        if node.op_type in ROUND_THEIR_INPUT:
            cuts.append(node.input[0])
        elif node.op_type == "QuantizeLinear":
            cuts.append(node.output[0])
    if not cuts:
        raise ValueError("the model rounds no activations outside its subgraphs, so it has no layers to check")
    return [name for name in dict.fromkeys(cuts) if name not in feed]


def _inline_fed_branches(graph: GraphProto, feed: Feed) -> None:
    """A decoder that is merged from two has all its layers in the branches of one If."""
    nodes = []
    for node in graph.node:
        if node.op_type != "If" or node.input[0] not in feed:
            nodes.append(node)
            continue
        branch = helper.get_node_attr_value(node, "then_branch" if feed[node.input[0]].item() else "else_branch")
        graph.initializer.extend(branch.initializer)
        nodes += branch.node
        for inner, outer in zip(branch.output, node.output, strict=True):
            if inner.name != outer:
                nodes.append(helper.make_node("Identity", [inner.name], [outer]))
    del graph.node[:]
    graph.node.extend(nodes)
