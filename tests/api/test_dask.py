"""The Dask example, on a real cluster of two processes."""

import importlib
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
from dask.system import CPU_COUNT
from distributed import Client
from support import parse

WORKERS = 2


def test_workers_share_one_compilation_and_the_cores(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("dask_batch")
    random = np.random.default_rng(0)
    weights, rows = random.standard_normal((64, 256), np.float32), random.standard_normal((1000, 64), np.float32)
    model = parse("(float[n,64] x) => (float[n,256] y) { p = MatMul(x, w) y = Relu(p) }", w=weights)
    onnx.save(model, tmp_path / "model.onnx")
    session = example.open_session(str(tmp_path / "model.onnx"), WORKERS)

    def history():
        has_compiled = "onnxjit.compiler.pipeline" in sys.modules
        return has_compiled, 1 + sum(thread.name == "onnxjit" for thread in threading.enumerate())

    with example.local_cluster(WORKERS) as cluster, Client(cluster) as client:
        results = example.predict_all(client, session, np.split(rows, range(96, 1000, 96)))
        # Every worker must have run the model, wherever the scheduler sent the batches.
        samples = client.run(example.predict, rows[:50], session)
        compiled, threads = zip(*client.run(history).values(), strict=True)

    np.testing.assert_allclose(results, np.maximum(rows @ weights, 0), atol=1e-4)
    assert [np.allclose(sample, results[:50], atol=1e-4) for sample in samples.values()] == [True] * WORKERS
    assert sorted(compiled) == [False, True]
    assert sum(threads) <= max(CPU_COUNT, WORKERS)
