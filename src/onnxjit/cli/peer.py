"""onnxruntime, as the runtime to compare with. It is imported only in a child, where this module is the program."""

import importlib
import importlib.util
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import TypeVar

import click

NAME = "onnxruntime"
Result = TypeVar("Result")


def require(option: str) -> None:
    if importlib.util.find_spec(NAME) is None:
        raise click.ClickException(f"{option} needs the {NAME} package, which is not installed")


def call(work: Callable[[ModuleType], Result]) -> Result:
    """Give the package to a function that can be pickled. Its threads and crashes stay out of this process."""
    with TemporaryDirectory() as folder:
        result = Path(folder, "result")
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, result],
            input=pickle.dumps(work),
            capture_output=True,
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        )
        if child.returncode:
            # A traceback ends with its exception, which is the first line after the last indented one of a frame.
            last = child.stderr.decode(errors="replace").rpartition('\n  File "')[2].splitlines()[1:]
            complaint = " ".join(line for line in last if not line.startswith("  "))
            raise click.ClickException(f"{NAME} failed: {complaint or f'exit status {child.returncode}'}")
        return pickle.loads(result.read_bytes())


if __name__ == "__main__":
    runtime = importlib.import_module(NAME)
    if runtime.InferenceSession.__module__.startswith("onnxjit"):
        raise ImportError(f"onnxjit stands in for {NAME} here, so it would be compared with itself")
    Path(sys.argv[1]).write_bytes(pickle.dumps(pickle.load(sys.stdin.buffer)(runtime)))
