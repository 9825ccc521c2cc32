"""The examples of docs/extending.md. They add operators and a target for good, so they get their own process."""

import importlib
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from support import parse

TESTS = Path(__file__).parent
X = np.arange(-300, 300, dtype=np.float32).reshape(4, 150) / 64


def install():
    """Run each example with the names of the file that it belongs in, or of the files in its folder."""
    page, earlier = (TESTS.parent / "docs" / "extending.md").read_text(), {}
    examples = re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL)
    assert len(examples) == page.count("```python")
    for place, code in examples:
        module = importlib.import_module("onnxjit." + place.removesuffix(".py").strip("/").replace("/", "."))
        names = vars(module)
        if place.endswith("/"):
            names = {}
            for found in pkgutil.iter_modules(module.__path__, f"{module.__name__}."):
                names |= vars(importlib.import_module(found.name))
        names |= earlier
        exec(code, names)
        earlier |= {name: names[name] for name in re.findall(r"^class (\w+)", code, re.MULTILINE)}


def model(body, **weights):
    result = parse(f"(float[n,150] x) => (y) {{ {body} }}", **weights)
    result.opset_import.add(domain="example", version=1)
    return result


def in_new_process(file, function):
    folders = [str(TESTS), str(Path(file).parent), *sys.path]
    code = f"import extending, {Path(file).stem} as tests; extending.install(); tests.{function.__name__}()"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)})
