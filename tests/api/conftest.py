import subprocess
import sys
import textwrap

import onnxruntime
import pytest

import onnxjit


@pytest.fixture(params=[onnxjit, onnxruntime], ids=lambda module: module.__name__)
def runtime(request):
    """A test that takes this runs on both packages, so what it asserts is what onnxruntime does."""
    return request.param


@pytest.fixture
def new_process(tmp_path):
    def run(code):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr

    return run
