"""Optimising a small model, and checking the result against plain evaluation."""

import numpy as np
from support import assert_same, loaded, parse, plain, with_open_dims
from tracing import run_typed, shape_guards

from onnxjit.graph.builder import DIMS
from onnxjit.graph.specialise import specialise
from onnxjit.passes.optimise import optimise
from onnxjit.passes.widening import widen_narrow_floats

_TYPE_NAMES = {"float32": "float", "float64": "double"}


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


def optimised(model, feeds, disabled=(), fold=True):
    """The optimised graph of a model that has one region."""
    source = loaded(model).graph
    region = specialise(source, [feeds[value.name] for value in source.inputs], fold=fold)
    assert region.rest is None
    guards = shape_guards(region)
    graph = optimise(region.graph, disabled)
    assert shape_guards(region) == guards
    return graph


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
        assert_same(run_typed(widen_narrow_floats(graph), list(feeds.values())), want, tolerance, tolerance)
    return graph
