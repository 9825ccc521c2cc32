"""Optimising a small model, and checking the result against plain evaluation."""

from dataclasses import dataclass

import numpy as np
from support import assert_same, loaded, parse, plain, with_open_dims

from onnxjit import limits
from onnxjit.graph.builder import DIMS
from onnxjit.graph.dims import present
from onnxjit.graph.interpreter import interpret, run_node
from onnxjit.graph.ir import Graph
from onnxjit.graph.specialise import specialise
from onnxjit.passes.optimise import optimise

_TYPE_NAMES = {"float32": "float", "float64": "double"}


def normal(*shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(shape).standard_normal(shape), dtype)


def integers(*shape, dtype, bits=None):
    """Random integers over the whole range of a type."""
    bits = bits or np.dtype(dtype).itemsize * 8
    low = 0 if np.dtype(dtype).name.startswith("u") else -(1 << bits - 1)
    return np.asarray(np.random.default_rng(shape).integers(low, low + (1 << bits), shape)).astype(dtype)


def model_of(body, feeds, outputs="y", opset=23, **weights):
    """A model from the text of its nodes. Lists of numbers among the weights are int64 or float32."""
    inputs = ", ".join(f"{_type_of(feed)} {name}" for name, feed in feeds.items())
    arrays = {name: _as_array(weight) for name, weight in weights.items()}
    return parse(f"({inputs}) => ({outputs}) {{ {body.replace(';', ' ')} }}", opset, **arrays)


def _type_of(feed):
    return _TYPE_NAMES.get(feed.dtype.name, feed.dtype.name) + (str(list(feed.shape)) if feed.ndim else "")


def _as_array(weight):
    is_python_float = not isinstance(weight, np.ndarray | np.generic) and np.asarray(weight).dtype == float
    return np.asarray(weight, np.float32 if is_python_float else None)


@dataclass
class _Body:
    graph: Graph
    captured: list

    @property
    def declared_outputs(self):
        return [value.declared for value in self.graph.outputs]

    def __call__(self, *inputs):
        return interpret(self.graph, [*inputs, *self.captured])


def run_typed(graph, inputs):
    """Evaluate a typed graph on the inputs that it was specialised to, checking each type on the way."""
    known = dict(zip(graph.inputs, inputs, strict=True))

    def read(value):
        return value and (value.contents if value.is_constant else known[value])

    for node in graph.nodes:
        if node.op == DIMS:
            results = [np.vectorize(present, [node.output.dtype])(node.attributes["values"])]
        else:
            bodies = {name: _Body(body, [*map(read, node.captures)]) for name, body in node.subgraphs().items()}
            results = run_node(
                node.op, node.label, [*map(read, node.inputs)], node.attributes | bodies, len(node.outputs)
            )
        for value, result in zip(node.outputs, results, strict=True):
            assert value.type is None or (result.dtype, result.shape) == (value.dtype, (*map(present, value.shape),))
            known[value] = result
    return [*map(read, graph.outputs)]


def optimised(model, feeds, disabled=(), fold=True):
    """The optimised graph of a model that has one region."""
    source = loaded(model).graph
    region = specialise(source, [feeds[value.name] for value in source.inputs], fold=fold)
    assert region.rest is None
    guards = _guards(region)
    graph = optimise(region.graph, disabled)
    assert _guards(region) == guards
    return graph


def _guards(region):
    """All but the limit on a tensor's bytes, which each new node is held to."""
    most_elements = limits.MAX_TENSOR_BYTES // 8
    return [(repr(expr), relation) for expr, relation in region.scope.guards if expr.terms.get((), 0) < most_elements]


def operators(graph):
    return " ".join(node.op.rpartition(".")[2] for node in graph.nodes if node.op != DIMS)


def check(body, feeds, expected, *, when_open=None, disabled=(), tolerance=1e-5, **model_options):
    """The operators that are left are `expected` and the results hold, with fixed and with open dims.

    Returns the graph with fixed dims.
    """
    model = model_of(body, feeds, **model_options)
    want = plain(model, feeds)
    for variant, left in ((with_open_dims(model), expected if when_open is None else when_open), (model, expected)):
        graph = optimised(variant, feeds, disabled)
        assert operators(graph) == left
        assert_same(run_typed(graph, list(feeds.values())), want, tolerance, tolerance)
    return graph
