"""The commands that measure, check, cache and convert."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import parse


def test_bench_times_both_runtimes(cli, layer):
    report = cli.report("bench layer.onnx -i x.npy --runs 4 --compare")
    assert [(result["runtime"], result["runs"]) for result in report["results"]] == [("onnxjit", 4), ("onnxruntime", 4)]
    ours, theirs = (result["latency_seconds"]["median"] for result in report["results"])
    assert report["speedup"] == theirs / ours


def test_explain_shows_fusion_and_writes_a_trace(cli, layer):
    report = cli.report("explain layer.onnx -i x.npy --runs 2 --trace trace.json")
    (step,) = report["steps"]
    assert step["nodes"] == ["MatMul node 'p'", "Relu node 'y'"]
    assert (step["provider"], step["multiply_adds"]) == ("CPUExecutionProvider", 5 * 64 * 32)
    assert step["share_of_peak"] > 0
    assert [event["cat"] for event in json.loads(Path("trace.json").read_text())] == ["Session"] * 2 + ["Node"] * 2
    assert len(cli.report("explain layer.onnx -i x.npy --disable fuse")["steps"]) == 2


def test_explain_names_what_numpy_runs(cli):
    onnx.save(parse("(string[2] x) => (string[2] y) { y = StringConcat(x, x) }"), "text.onnx")
    assert "Through NumPy: 1 StringConcat." in cli("explain text.onnx").out


def test_explain_gives_each_step_that_leaves_native_code_its_reason(cli):
    text = """(string[1] x) => (seq(map(int64, float)) y, seq(float) z) {
        n = ai.onnx.ml.OneHotEncoder<cats_strings = ["a", "b"]>(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(n)
        items = SequenceConstruct(n, n)
        z = SequenceMap<body = g (float[1, 2] item) => (float[1, 2] out) { out = Exp(item) }>(items)
    }"""
    onnx.save(parse(text), "classes.onnx")
    steps = cli.report("explain classes.onnx")["steps"]
    assert all((step["kernel"] == "numpy") == bool(step["reason"]) for step in steps)
    leaving = cli.report("explain classes.onnx --top 1")["leaves_native_code"]
    assert {node: entry["reason"] for entry in leaving for node in entry["nodes"]} == {
        "OneHotEncoder node 'n'": "it looks strings up, so that generated code can work on their codes",
        "ZipMap node 'y'": "it gives a sequence of maps",
        "SequenceConstruct node 'items'": "it gives a sequence",
        "SequenceMap node 'z'": "it reads a sequence",
    }
    shown = cli("explain classes.onnx").out
    assert "numpy *" in shown
    assert "it gives a sequence of maps" in shown


def test_explain_totals_kernels_by_kind(cli, layer):
    assert [entry["kernel"] for entry in cli.report("explain layer.onnx -i x.npy")["kinds"]] == ["product"]


def test_a_compiled_model_starts_warm_under_exec(cli, layer):
    assert len(cli.report("compile layer.onnx --dim n=1,8")["runs"]) == 2
    Path("sibling.py").write_text("STATUS = 7")
    Path("script.py").write_text(
        "import sys, numpy, onnxruntime, sibling\n"
        "for rows in (1, 5):\n"
        "    onnxruntime.InferenceSession('layer.onnx').run(None, {'x': numpy.load('x.npy')[:rows]})\n"
        "print(onnxruntime.InferenceSession.__module__, 'onnxjit.compiler.pipeline' in sys.modules, *sys.argv)\n"
        "sys.exit(sibling.STATUS)\n"
    )
    command = [sys.executable, "-m", "onnxjit", "exec", "script.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "onnxjit.api.session False script.py --help\n"), done.stderr


def test_compile_refuses_a_cache_that_it_cannot_write(cli, layer):
    Path("cache").touch()
    assert "cannot write to the cache" in cli.error("compile layer.onnx")


def test_clearing_the_cache_removes_only_models(cli, layer):
    size = cli.report("compile layer.onnx -i x.npy")["bytes"]
    Path("cache/notes.txt").touch()
    assert cli.report("cache clear --keep 100")["bytes"] == size > 0
    assert cli.report("cache clear")["models"] == []
    assert [path.name for path in Path("cache").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("choices", "op", "error"),
    [
        ("", "MatMulInteger", 0.02),
        ("--mode static --calibration x.npy --per-channel", "QuantizeLinear", 0.02),
        ("--mode nbits", "com.microsoft.MatMulNBits", 0.15),
    ],
)
def test_quantize_writes_a_smaller_model_that_is_close(cli, layer, choices, op, error):
    report = cli.report(f"quantize layer.onnx small.onnx {choices}")
    assert report["bytes_after"] < report["bytes_before"] / 2
    assert op in cli.report("inspect small.onnx")["operators"]
    cli.report("run small.onnx -i x.npy -o y.npz")
    assert np.linalg.norm(np.load("y.npz")["y"] - layer) < error * np.linalg.norm(layer)
