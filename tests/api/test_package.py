import importlib.metadata
import sys
import types

import numpy as np
import pytest
from api_models import errors_of, save_scaling, start
from support import assert_same, parse

import onnxjit
from onnxjit.transformers.io_binding_helper import TypeHelper


def test_importing_loads_nothing_slow(new_process):
    new_process("""
        import sys, numpy
        before = set(sys.modules)
        import onnxjit
        slow = {"onnx", "ml_dtypes", "llvmlite", "onnxjit.ops", "logging", "importlib.metadata", "concurrent.futures"}
        assert not slow & (set(sys.modules) - before), slow & set(sys.modules)
        assert onnxjit.capi.onnxruntime_pybind11_state.Fail is onnxjit.Fail
        assert onnxjit.backend.supports_device("CPU")
    """)


def test_a_warm_start_imports_only_the_operators_that_python_runs(new_process, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", str(tmp_path / "cache"))
    model = parse("""(string[1] x) => (seq(map(int64, float)) y) {
        n = ai.onnx.ml.OneHotEncoder<cats_strings = ["a", "b"]>(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(n)
    }""")
    (tmp_path / "classes.onnx").write_bytes(model.SerializeToString())
    assert onnxjit.InferenceSession(tmp_path / "classes.onnx").run(None, {"x": ["a"]}) == [[{0: 1, 1: 0}]]
    new_process("""
        import sys, onnxjit
        assert onnxjit.InferenceSession("classes.onnx").run(None, {"x": ["b"]}) == [[{0: 0, 1: 1}]]
        slow = {"onnx", "ml_dtypes", "onnxjit.compiler", "onnxjit.ops.catalogue", "onnxjit.graph.builder"}
        assert not slow & set(sys.modules), slow & set(sys.modules)
    """)


def test_the_version_is_the_distributions():
    assert onnxjit.__version__ == importlib.metadata.version("onnxjit")


def test_module_functions(runtime):
    runtime.get_available_providers().clear()
    assert runtime.get_available_providers()[-1] == runtime.get_all_providers()[-1] == "CPUExecutionProvider"
    assert runtime.get_device() in ("CPU", "GPU")
    runtime.disable_telemetry_events()
    with pytest.raises(RuntimeError):
        runtime.set_default_logger_severity(9)
    names = "Fail InvalidArgument NoSuchFile InvalidProtobuf InvalidGraph NotImplemented RuntimeException EPFail"
    assert all(issubclass(getattr(errors_of(runtime), name), Exception) for name in names.split())


def test_a_seed_repeats_random_numbers(runtime):
    def draw(seed):
        runtime.set_seed(seed)
        return start(runtime, "() => (float[8] y) { y = RandomNormal<shape=[8]>() }").run(None, {})[0]

    assert_same(draw(1), draw(1))
    assert not np.array_equal(draw(1), draw(2))


@pytest.mark.parametrize("installed", [True, False])
def test_replacing_onnxruntime(new_process, tmp_path, installed):
    save_scaling(tmp_path / "model.onnx", 3)
    new_process(f"""
        import importlib.metadata as metadata, importlib.util, pickle, sys
        import onnxjit
        if not {installed}:
            sys.modules["onnxruntime"] = None
        onnxjit.replace_onnxruntime()
        assert importlib.util.find_spec("onnxruntime").origin == onnxjit.__file__

        import onnxruntime.capi.onnxruntime_pybind11_state as state
        import onnxruntime
        from onnxruntime import *
        from onnxruntime.capi._pybind_state import get_available_providers
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        onnxjit.replace_onnxruntime()

        assert state is onnxjit.capi.onnxruntime_pybind11_state and state.__spec__.name.startswith("onnxjit.")
        assert onnxruntime.capi is onnxjit.capi and InferenceSession is onnxjit.InferenceSession
        assert TypeHelper is onnxjit.transformers.io_binding_helper.TypeHelper
        assert NotImplemented is not onnxruntime.NotImplemented
        assert onnxruntime.__version__ == metadata.version("onnxruntime") == "1.32.0" != onnxjit.__version__
        assert onnxruntime.get_version_string() == onnxruntime.__version__
        assert "onnxjit" in metadata.distribution("onnxruntime").metadata["Summary"]
        assert "onnxruntime" in metadata.packages_distributions()["onnxruntime"]
        assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.training")
        assert metadata.version("numpy") != "1.32.0" and metadata.entry_points()

        session = pickle.loads(pickle.dumps(onnxruntime.InferenceSession("model.onnx")))
        assert session.run(None, dict(x=[[1, 2, 3]]))[0].tolist() == [[3, 6, 9]]
    """)


def test_replacing_onnxruntime_genai(new_process):
    new_process("""
        import importlib.metadata as metadata, sys
        import onnxjit
        sys.modules["tokenizers"] = sys.modules["jinja2"] = None  # the extra is needed only for a tokenizer
        onnxjit.replace_onnxruntime()
        import onnxruntime_genai as og
        from onnxruntime_genai import *

        assert og.Model is Model is onnxjit.genai.Model and Images is onnxjit.genai.Images
        assert og.__version__ == metadata.version("onnxruntime-genai") == metadata.version("onnxruntime_genai")
        assert "onnxjit" in metadata.distribution("onnxruntime-genai").metadata["Summary"]
    """)


def test_replacing_is_refused_once_onnxruntime_is_imported():
    assert "onnxruntime" in sys.modules
    with pytest.raises(onnxjit.Fail, match="already imported"):
        onnxjit.replace_onnxruntime()


def test_type_helper(monkeypatch):
    session = start(onnxjit, "(int64[n] x) => (bool[n] y) { y = Equal(x, x) }")
    assert TypeHelper.get_input_type(session, "x") == "tensor(int64)"
    assert TypeHelper.get_output_type(session, "y") == "tensor(bool)"
    assert TypeHelper.get_io_numpy_type_map(session) == {"x": np.int64, "y": bool}
    assert TypeHelper.get_io_onnx_type_map(session) == {"x": 7, "y": 9}
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(int64="torch.int64", bool="torch.bool"))
    assert TypeHelper.get_io_torch_type_map(session) == {"x": "torch.int64", "y": "torch.bool"}
    assert TypeHelper.numpy_type_to_torch_type(np.int64) == "torch.int64"
    assert TypeHelper.torch_type_to_numpy_type("torch.float16") is np.float16
    for unknown in ("seq(tensor(float))", "tensor(string)"):
        with pytest.raises(ValueError, match="type"):
            TypeHelper.ort_type_to_torch_type(unknown)
