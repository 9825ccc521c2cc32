"""Running one com.microsoft node every way that it can run."""

import os

import numpy as np
import pytest
from onnx import helper
from support import assert_same, peer, plain, single_node, with_open_dims
from tracing import compiled, staged

from onnxjit.errors import Fail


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
    return staged(with_open_dims(model), feeds)


def evaluate(op, inputs, outputs=1, *, compiles=True, **attributes):
    """The outputs, on which plain evaluation, the specialised graph and compiled code must agree."""
    model = model_of(op, inputs, outputs, **attributes)
    results = plain(model, inputs)
    tolerance = 1e-2 if results[0].dtype == np.float16 else 1e-5
    for run in (specialised, compiled) if compiles else (specialised,):
        assert_same(run(model, inputs), results, tolerance, tolerance)
    return results


def check(op, inputs, outputs=1, *, rtol=1e-4, atol=1e-5, compiles=True, **attributes):
    """The same, and onnxruntime must agree too."""
    results = evaluate(op, inputs, outputs, compiles=compiles, **attributes)
    assert_same(results, peer(model_of(op, inputs, outputs, **attributes), inputs), rtol, atol)
    return results


def rejects(op, inputs, cause, **attributes):
    for run in (plain, specialised, compiled):
        with pytest.raises(Fail, match=cause):
            run(model_of(op, inputs, **attributes), inputs)


def rotary_tables(positions, width):
    angles = np.arange(positions, dtype=np.float32)[:, None] * 10000 ** -(np.arange(width, dtype=np.float32) / width)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}
