"""Checking one node against an oracle and its own rule, as compiled code, and for guards on its sizes."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import assert_same, loaded, peer, plain, single_node, with_open_dims
from tracing import compiled, run_typed

from onnxjit.errors import Fail
from onnxjit.graph.builder import DIMS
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
    return run_typed(region.graph, inputs)


def check(op, inputs, *, oracle=peer, tolerance=1e-5, compiles=True, **options):
    """`oracle` is a function of the model and the feeds, or the expected outputs themselves."""
    model = single_node(op, inputs, **options)
    want = oracle(model, inputs) if callable(oracle) else oracle
    assert_same(plain(model, inputs), want, tolerance, tolerance)
    for run in (typed, compiled) if compiles else (typed,):
        assert_same(run(with_open_dims(model), inputs), want, tolerance, tolerance)


def check_rejected(cause, op, inputs, **options):
    model = with_open_dims(single_node(op, inputs, **options))
    for run in (plain, typed, compiled):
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
