"""Optimised, unoptimised and plain evaluation agree on random graphs, at several shapes each.

`ONNXJIT_TEST_SEEDS=1000:3000` tries other graphs, and more of them.
"""

import contextlib
import os

import onnx
import pytest
from random_graphs import FEEDS, RandomGraph
from support import assert_same, plain, session

from onnxjit.codegen.targets import TARGETS
from onnxjit.errors import Fail

SEEDS = range(*map(int, os.environ.get("ONNXJIT_TEST_SEEDS", "0:50").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_runs_agree_with_plain_evaluation(seed, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CHECKED", "1")
    graph = RandomGraph(seed)
    model = graph.model()
    print(onnx.printer.to_text(model.graph))
    target = TARGETS[seed % len(TARGETS)].name
    sessions = [session(model, target=target), session(model, optimise=False)]
    for number in range(FEEDS):
        feeds = graph.feeds(number)
        print({name: array.shape for name, array in feeds.items()})
        expected = plain(model, feeds)
        for compiled in sessions:
            for value, got, want in zip(graph.outputs, compiled.run(None, feeds), expected, strict=True):
                assert_same(got, want, rtol=0, atol=value.tolerance * graph.magnitude)
    for _ in range(2):
        runs_or_refuses_as_plain_evaluation_does(sessions[0], model, graph.arbitrary_feeds())


def runs_or_refuses_as_plain_evaluation_does(compiled, model, feeds):
    print({name: array.shape for name, array in feeds.items()})
    try:
        expected = plain(model, feeds)
    except Fail:
        # A bad index or divisor need not fail the run if no output depends on it.
        with contextlib.suppress(Fail):
            compiled.run(None, feeds)
    else:
        assert [output.shape for output in compiled.run(None, feeds)] == [output.shape for output in expected]
