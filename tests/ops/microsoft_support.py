"""Running one com.microsoft node every way that it can run."""

import os

import numpy as np
import pytest
from onnx import helper
from support import assert_same, loaded, peer, plain, single_node, with_open_dims

from onnxjit.errors import Fail
from onnxjit.graph.builder import DIMS
from onnxjit.graph.dims import present
from onnxjit.graph.interpreter import run_node
from onnxjit.graph.specialise import specialise


def floats(*shape):

    return np.asarray(_generator().standard_normal(shape, np.float32))


def integers(dtype, low, high, *shape):
    return np.asarray(_generator().integers(low, high, shape)).astype(dtype)


_generators = {}


def _generator():
    """One for each test, so that no test depends on those before it."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    return _generators.setdefault(test, np.random.default_rng(list(test.encode())))


def model_of(op, inputs, outputs=1, opset=None, **attributes):
    model = single_node(f"com.microsoft.{op}", inputs, outputs, **attributes)
    if opset:  # an attribute of QLinearSoftmax
        model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    return model


def specialised(model, feeds):
    """The outputs of the graph as it is specialised with open dims. Each result must have its inferred type."""
    graph = loaded(with_open_dims(model)).graph
    arrays = [np.asarray(feeds[value.name]) for value in graph.inputs]
    while graph:
        region = specialise(graph, arrays)
        graph, arrays = region.rest, _run_typed(region.graph, arrays)
    return arrays


def _run_typed(graph, arrays):
    known = dict(zip(graph.inputs, arrays, strict=True))

    def read(value):
        return value and (value.contents if value.is_constant else known[value])

    for node in graph.nodes:
        if node.op == DIMS:
            results = [np.vectorize(present, [node.output.dtype])(node.attributes["values"])]
        else:
            results = run_node(node.op, node.label, [*map(read, node.inputs)], node.attributes, len(node.outputs))
        for value, result in zip(node.outputs, results, strict=True):
            assert value.type is None or (result.dtype, result.shape) == (value.dtype, (*map(present, value.shape),))
            known[value] = result
    return [read(value) for value in graph.outputs]


def evaluate(op, inputs, outputs=1, **attributes):
    """The outputs, on which plain evaluation and the specialised graph must agree."""
    model = model_of(op, inputs, outputs, **attributes)
    results = plain(model, inputs)
    tolerance = 1e-2 if results[0].dtype == np.float16 else 1e-5
    assert_same(specialised(model, inputs), results, tolerance, tolerance)
    return results


def check(op, inputs, outputs=1, *, rtol=1e-4, atol=1e-5, **attributes):
    """The same, and onnxruntime must agree too."""
    results = evaluate(op, inputs, outputs, **attributes)
    assert_same(results, peer(model_of(op, inputs, outputs, **attributes), inputs), rtol, atol)
    return results


def rejects(op, inputs, cause, **attributes):
    for run in (plain, specialised):
        with pytest.raises(Fail, match=cause):
            run(model_of(op, inputs, **attributes), inputs)


def rotary_tables(positions, width):
    angles = np.arange(positions, dtype=np.float32)[:, None] * 10000 ** -(np.arange(width, dtype=np.float32) / width)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}
