"""Windows refuses to remove a file that is open or mapped, so a session must hold none of its model's."""

import shutil

import onnx
import pytest
from runtime.serving import Dense

import onnxjit


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("cache", ["1", "0"])
def test_a_large_model_can_be_removed_under_its_session(tmp_path, monkeypatch, cache, is_external):
    monkeypatch.setenv("ONNXJIT_CACHE", cache)
    dense, path = Dense(1100), tmp_path / "folder" / "model.onnx"
    assert dense.weight.nbytes > 4 << 20
    path.parent.mkdir()
    onnx.save(dense.model, path, save_as_external_data=is_external, location="weights")
    session = onnxjit.InferenceSession(path)
    dense.check(session, rows=5)
    shutil.rmtree(path.parent)
    dense.check(session, rows=1)
