"""On random graphs with control flow and sizes from data, runs agree with plain evaluation and keep to their memory.

`ONNXJIT_TEST_SEEDS=1000:3000` tries other graphs, and more of them.
"""

import contextlib
import os

import numpy as np
import onnx
import pytest
from ownership import assert_no_descriptor_is_lost, assert_outputs_are_apart
from random_control import ControlGraph, only_exact_results
from random_graphs import FEEDS, Unsuitable
from support import assert_same, plain, session

import onnxjit
from onnxjit.compiler import parts, pipeline

SEEDS = range(*map(int, os.environ.get("ONNXJIT_TEST_SEEDS", "0:20").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_runs_agree_with_plain_evaluation(seed, monkeypatch, compilations):
    monkeypatch.setenv("ONNXJIT_CHECKED", "1")
    if seed % 4 == 1:  # as if the graph were very long
        monkeypatch.setattr(pipeline, "_REGIONS_BEFORE_PARTS", 1)
        monkeypatch.setattr(parts, "_NODES_IN_PART", 3)
    graph = ControlGraph(seed)
    model, optimise = graph.model(), seed % 5 != 0
    print(onnx.printer.to_text(model.graph))
    cold = session(model, optimise=optimise, threads=1)
    first = run(cold, graph.feeds(0))
    # It finds the plans for the first feed in the cache, and must make those that the others need.
    warm = session(model, optimise=optimise, threads=3)
    compilations.clear()
    assert_identical(run(warm, graph.feeds(0)), first)
    assert not compilations
    for feeds in map(graph.feeds, range(FEEDS)):
        outputs = run(warm, feeds)
        assert_agree(graph, outputs, plain(model, feeds))
        assert_identical(run_over_inputs(cold, feeds, outputs), outputs)
    with contextlib.suppress(Unsuitable):
        runs_or_refuses_as_plain_evaluation_does(warm, model, graph.arbitrary_feeds())
    assert_identical(run(warm, graph.feeds(0)), first)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_runs_that_are_shared_with_a_device_agree_too(seed, mock):
    graph = ControlGraph(seed)
    model = graph.model()
    print(onnx.printer.to_text(model.graph))
    taken = "Add Concat Cast Less Mod Not Gather Slice Reshape Expand onnxjit.Dims"
    compiled = onnxjit.InferenceSession(model.SerializeToString(), providers=[(mock.MOCK, {"ops": taken})])
    compiled.disable_fallback()
    for feeds in map(graph.feeds, range(FEEDS)):
        outputs = run(compiled, feeds)
        assert_agree(graph, outputs, plain(model, feeds))
        assert_identical(run_over_inputs(compiled, feeds, outputs), outputs)


def assert_agree(graph, outputs, expected):
    for value, got, want in zip(graph.outputs, outputs, expected, strict=True):
        assert_same(got, want, rtol=0, atol=value.tolerance * graph.magnitude)


def run(compiled, feeds):
    print({name: array.shape if array.ndim else array for name, array in feeds.items()})
    fed = {name: array.copy() for name, array in feeds.items()}
    outputs = compiled.run(None, fed)
    assert_identical(fed.values(), feeds.values())
    assert_outputs_are_apart(outputs, fed.values())
    assert_no_descriptor_is_lost(compiled)
    copies = [output.copy() for output in outputs]
    for output in outputs:
        output.fill(1)  # a later run shows it if the session still uses this memory
    return copies


def run_over_inputs(compiled, feeds, like):
    """Each output is bound over an input of its type and shape, while there is one."""
    fed = {name: array.copy() for name, array in feeds.items()}
    binding, untouched, buffers = compiled.io_binding(), dict(fed), []
    for name, array in fed.items():
        binding.bind_cpu_input(name, array)
    for port, example in zip(compiled.get_outputs(), like, strict=True):
        fitting = [name for name, x in untouched.items() if (x.dtype, x.shape) == (example.dtype, example.shape)]
        buffers.append(untouched.pop(fitting[0]) if fitting else np.ones_like(example))
        binding.bind_ortvalue_output(port.name, onnxjit.OrtValue.ortvalue_from_numpy(buffers[-1]))
    compiled.run_with_iobinding(binding)
    assert_identical(untouched.values(), [feeds[name] for name in untouched])
    assert_no_descriptor_is_lost(compiled)
    return buffers


def runs_or_refuses_as_plain_evaluation_does(compiled, model, feeds):
    try:
        with only_exact_results():
            expected = plain(model, feeds)
    except onnxjit.Fail:
        # A bad index or divisor need not fail the run if no output depends on it.
        with contextlib.suppress(onnxjit.Fail):
            run(compiled, feeds)
    else:
        assert_same(run(compiled, feeds), expected, rtol=0, atol=0)


def assert_identical(got, want):
    assert [(x.dtype, x.shape, x.tobytes()) for x in got] == [(x.dtype, x.shape, x.tobytes()) for x in want]
