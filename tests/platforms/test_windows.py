"""Windows' own build of Python, and the wheels for it, under Wine."""

import json

import numpy as np
import onnx
import pytest
from runtime.serving import Dense
from support import parse

from onnxjit.codegen import processors
from platforms import machines, samples

# So that the tests share one worker, and with it one Wine.
pytestmark = pytest.mark.xdist_group("wine")


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    with machines.under_wine(tmp_path_factory.mktemp("wine")) as python:
        yield python


def test_the_cache_cold_and_then_warm_without_llvm(windows, tmp_path):
    folder = samples.Folder(tmp_path)
    assert folder.check(windows)["processor"] == processors.this().name
    assert not folder.check(windows, ONNXJIT_COMPILE="never")["has_loaded_llvm"]


def test_a_precompiled_folder(windows, tmp_path):
    """For the least processor, whose code calls the C runtime most."""
    folder = samples.Folder(tmp_path, [samples.quantised, samples.layers, samples.functions])
    folder.check(windows, **folder.precompile("x86-64", windows))


def test_the_command_line(windows, tmp_path):
    dense = Dense()
    onnx.save(dense.model, tmp_path / "modèle 模型.onnx")
    np.savez(tmp_path / "inputs.npz", **dense.feed())
    arguments = "-m", "onnxjit", "run", "modèle 模型.onnx", "-i", "inputs.npz", "-o", "outputs.npz", "--json"
    assert json.loads(windows.run(*arguments, folder=tmp_path, ONNXJIT_CACHE_DIR="cache"))
    with np.load(tmp_path / "outputs.npz") as outputs:
        np.testing.assert_allclose(outputs["y"], dense.check(), atol=1e-4)


def test_output_types_and_shapes_are_inferred(windows, tmp_path):
    onnx.save(parse("(float[n,3] x) => (y) { t = Transpose(x) y = IsNaN(t) }"), tmp_path / "model.onnx")
    code = "import onnxjit; (y,) = onnxjit.InferenceSession('model.onnx').get_outputs(); print(y.type, y.shape)"
    assert windows.run("-c", code, folder=tmp_path, ONNXJIT_CACHE="0") == "tensor(bool) [3, 'n']\n"


def test_threads_files_the_cache_and_the_stack(windows):
    files = [f"tests/runtime/test_{name}.py" for name in ("threads", "pool", "files_in_use", "cache")]
    windows.test(*files, "tests/codegen/test_loading.py::test_a_large_stack_frame")
