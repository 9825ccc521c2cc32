"""Checking one node three ways: against an oracle, against its own rule, and for guards on its sizes."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import assert_same, loaded, peer, plain, single_node, with_open_dims

from onnxjit.errors import Fail
from onnxjit.graph.builder import DIMS
from onnxjit.graph.dims import present
from onnxjit.graph.interpreter import run_node
from onnxjit.graph.specialise import specialise


def normal(rng, *shape, dtype=np.float32):
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def integers(rng, dtype, *shape):
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape), dtype)


def reference(model, feeds):
    return ReferenceEvaluator(model).run(None, {port.name: feeds[port.name] for port in model.graph.input})


def _specialised(model, feeds):
    graph = loaded(model).graph
    inputs = [np.asarray(feeds[value.name]) for value in graph.inputs]
    return specialise(graph, inputs), inputs


def typed(model, feeds):
    """The outputs of the specialised graph, each of whose nodes must give the type that was inferred for it."""
    region, inputs = _specialised(model, feeds)
    assert region.rest is None
    known = dict(zip(region.graph.inputs, inputs, strict=True))

    def read(value):
        return value and (value.contents if value.is_constant else known[value])

    for node in region.graph.nodes:
        if node.op == DIMS:
            results = [np.vectorize(present, [node.output.dtype])(node.attributes["values"])]
        else:
            results = run_node(node.op, node.label, list(map(read, node.inputs)), node.attributes, len(node.outputs))
        for value, result in zip(node.outputs, results, strict=True):
            assert (result.dtype, result.shape) == (value.dtype, tuple(map(present, value.shape))), node
            known[value] = result
    return list(map(read, region.graph.outputs))


def check(op, inputs, *, oracle=peer, tolerance=1e-5, **options):
    """`oracle` is a function of the model and the feeds, or the expected outputs themselves."""
    model = single_node(op, inputs, **options)
    want = oracle(model, inputs) if callable(oracle) else oracle
    assert_same(plain(model, inputs), want, tolerance, tolerance)
    assert_same(typed(with_open_dims(model), inputs), want, tolerance, tolerance)


def check_rejected(cause, op, inputs, **options):
    model = with_open_dims(single_node(op, inputs, **options))
    for run in (plain, typed):
        with pytest.raises(Fail, match=cause):
            run(model, inputs)


def specialised_form(op, inputs, **options):
    """The guards and nodes for these inputs. Sizes that give equal forms share one plan."""
    region, _ = _specialised(with_open_dims(single_node(op, inputs, **options)), inputs)
    guards = sorted(f"{expression} {relation} 0" for expression, relation in region.scope.guards)
    return guards, [(node.op, repr(node.output.shape)) for node in region.graph.nodes]


def check_one_plan(op, make_inputs, sizes, **options):
    first, *others = (specialised_form(op, make_inputs(*size), **options) for size in sizes)
    assert others == [first] * len(others)


def primitives(op, inputs, **options):
    return [name for name, _ in specialised_form(op, inputs, **options)[1] if name != DIMS]
