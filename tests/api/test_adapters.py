import contextlib

import numpy as np
import onnxruntime
import pytest
from api_models import X
from support import assert_same, parse

import onnxjit

PARAMETERS = {"down": X.T.copy(), "up": X + 1}
MODEL = parse(
    """(float[n,3] x, float[3,r] down, float[r,3] up) => (float[n,3] y) {
        narrow = MatMul(x, down)
        change = MatMul(narrow, up)
        y = Add(x, change)
    }""",
    down=np.zeros((3, 0), np.float32),
    up=np.zeros((0, 3), np.float32),
)


def export(runtime, path, parameters=PARAMETERS):
    adapter = runtime.AdapterFormat()
    adapter.set_adapter_version(3)
    adapter.set_model_version(4)
    adapter.set_parameters({name: runtime.OrtValue.ortvalue_from_numpy(array) for name, array in parameters.items()})
    adapter.export_adapter(str(path))
    return str(path)


@pytest.mark.parametrize("writer", [onnxjit, onnxruntime], ids=["ours", "theirs"])
def test_each_reads_what_either_writes(runtime, writer, tmp_path):
    parameters = {"odd": np.arange(3, dtype=np.int8), "größe": np.arange(2, dtype=np.int64), **PARAMETERS}
    adapter = runtime.AdapterFormat.read_adapter(export(writer, tmp_path / "a.onnx_adapter", parameters))
    assert (adapter.get_format_version(), adapter.get_adapter_version(), adapter.get_model_version()) == (1, 3, 4)
    found = adapter.get_parameters()
    assert found.keys() == parameters.keys()
    assert_same([found[name].numpy() for name in parameters], list(parameters.values()))


def test_an_adapter_changes_only_the_runs_that_are_given_it(runtime, tmp_path):
    adapter, options = runtime.LoraAdapter(), runtime.RunOptions()
    adapter.Load(export(runtime, tmp_path / "a.onnx_adapter"))
    options.add_active_adapter(adapter)
    session = runtime.InferenceSession(MODEL.SerializeToString())
    assert_same(session.run(None, {"x": X}, options), [X + X @ X.T @ (X + 1)])
    assert_same(session.run(None, {"x": X}), [X])


def test_a_damaged_adapter_is_read_or_refused_by_name(tmp_path):
    path = tmp_path / "a.onnx_adapter"
    export(onnxjit, path)
    whole = path.read_bytes()
    for position in range(len(whole)):
        path.write_bytes(whole[:position])
        with pytest.raises(onnxjit.InvalidArgument, match=path.name):
            onnxjit.LoraAdapter().Load(path)
        path.write_bytes(whole[:position] + b"\xff" + whole[position + 1 :])
        with contextlib.suppress(onnxjit.InvalidArgument):
            onnxjit.LoraAdapter().Load(path)
