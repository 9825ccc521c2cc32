"""The newest Python, a free-threaded one, and the oldest release of each dependency that pyproject.toml allows."""

import pytest

from platforms import machines, samples

on_each = pytest.mark.parametrize("name", ["newest", "free-threaded", "floors"])


@on_each
def test_the_samples(name, tmp_path):
    report = samples.Folder(tmp_path).check(machines.native(name))
    assert report["has_gil"] == (name != "free-threaded")


@on_each
def test_the_runtime_and_the_command_line(name):
    files = "tests/runtime", "tests/cli/test_cli_run.py", "tests/cli/test_cli_tools.py"
    machines.native(name).test(*files, "-k", "not both_runtimes")  # which needs onnxruntime
