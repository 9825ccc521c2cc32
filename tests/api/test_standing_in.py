"""What programs that import `onnxruntime` meet, beyond the names that both packages have."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import onnxruntime.backend.backend
import onnxruntime.datasets
import pytest
from api_models import X, start
from support import assert_same

import onnxjit


def test_whatever_is_missing_names_onnxjit_and_the_page(new_process):
    new_process("""
        import importlib.util, onnxjit, pytest, runpy
        onnxjit.replace_onnxruntime()
        import onnxruntime
        for statement, kind in [
            ("onnxruntime.Nothing", AttributeError),
            ("onnxruntime.quantization.Nothing", AttributeError),
            ("onnxruntime.capi._pybind_state.Nothing", AttributeError),
            ("onnxjit.Nothing", AttributeError),
            ("import onnxruntime.nothing.inside", ModuleNotFoundError),
            ("importlib.import_module('onnxruntime.transformers.nothing')", ModuleNotFoundError),
            ("runpy.run_module('onnxruntime.nothing')", ImportError),
            ("from onnxjit import Nothing", ImportError),
            ("from onnxruntime import Nothing", ImportError),
            ("from onnxruntime.transformers import Nothing", ImportError),
            ("from onnxruntime.transformers.io_binding_helper import Nothing", ImportError),
            ("from onnxruntime_genai import Nothing", ImportError),
        ]:
            with pytest.raises(kind, match="(?i)nothing.*onnxjit.*migrating.md"):
                exec(statement)
        assert not hasattr(onnxruntime, "training") and not hasattr(onnxruntime.quantization, "Nothing")
        assert importlib.util.find_spec("onnxruntime.training") is None
    """)


def test_importing_a_submodule_leaves_the_function_of_its_name(new_process, tmp_path):
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/__init__.py").write_text("from onnxjit.kit.work import work")
    (tmp_path / "kit/work.py").write_text("def work(): return 3")
    (tmp_path / "kit/program.py").write_text("NAME = __name__")
    new_process("""
        import onnxjit, runpy
        onnxjit.__path__.append(".")
        onnxjit.replace_onnxruntime()
        from onnxruntime.kit.work import work
        import onnxruntime
        assert onnxruntime.kit.work is work
        assert runpy.run_module("onnxruntime.kit.program", run_name="__main__")["NAME"] == "__main__"
    """)


def test_exec_reaches_the_processes_that_a_program_starts(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/work.py").write_text(
        textwrap.dedent("""
            def found():
                from importlib.metadata import metadata
                summary = metadata("onnxruntime")["Summary"]
                from onnxruntime.capi._pybind_state import Fail
                import onnxruntime_genai
                return f"{summary} {Fail.__module__} {onnxruntime_genai.__version__}"
        """)
    )
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""
            import multiprocessing, subprocess, sys, work
            if __name__ == "__main__":
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(pool.apply(work.found), flush=True)
                code = "import sys, work; assert 'onnxjit' not in sys.modules; print(work.found())"
                subprocess.run([sys.executable, "-c", code], check=True)
        """)
    )
    path = os.pathsep.join(filter(None, [str(tmp_path / "mine"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "onnxjit", "exec", tmp_path / "script.py"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == ["Provided by onnxjit onnxjit.errors 0.18.0"] * 2, done.stderr


@pytest.mark.parametrize("name", ["sigmoid.onnx", "mul_1.onnx", "logreg_iris.onnx"])
def test_the_examples_are_onnxruntimes(name):
    def described(runtime):
        session = runtime.InferenceSession(runtime.datasets.get_example(name))
        (port,) = session.get_inputs()
        outputs = session.run(None, {port.name: np.random.default_rng(0).random(port.shape, np.float32)})
        return [(x.name, x.type, x.shape) for x in (port, *session.get_outputs())], outputs

    (our_ports, ours), (their_ports, theirs) = described(onnxjit), described(onnxruntime)
    assert our_ports == their_ports
    assert_same(ours, theirs)


def test_the_backend_takes_a_session(runtime):
    backend = runtime.backend.backend.OnnxRuntimeBackend
    prepared = backend.prepare(start(runtime), None)
    assert isinstance(prepared, runtime.backend.backend_rep.OnnxRuntimeBackendRep)
    assert_same(list(backend.run_model(prepared, X)), [-X, 2 * X])
