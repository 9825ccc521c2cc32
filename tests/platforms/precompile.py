"""Compiles what `serve.py` runs into compiled/, for the processor that the argument names."""

import sys
from pathlib import Path

from onnxjit.cli.main import main

if __name__ == "__main__":
    for model in sorted(Path().glob("*.onnx")):
        examples = [f"--example={path}" for path in sorted(Path().glob(f"{model.stem}.*.npz"))]
        if status := main(["compile", str(model), *examples, "--into=compiled", f"--for={sys.argv[1]}"]):
            sys.exit(status)
