"""Runs each NAME.onnx of the current folder on each NAME.N.npz, and saves the results under outputs/."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np

import onnxjit
from onnxjit.codegen import processors


def session(model, threads):
    options = onnxjit.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxjit.InferenceSession(model, options)


def main():
    warnings.simplefilter("error", append=True)
    Path("outputs").mkdir()
    for model in sorted(Path().glob("*.onnx")):
        alone, shared = session(model, threads=1), session(model, threads=3)
        for example in sorted(Path().glob(f"{model.stem}.*.npz")):
            with np.load(example) as file:
                feed = dict(file)
            outputs = shared.run(None, feed)
            for output, again in zip(outputs, alone.run(None, feed), strict=True):
                assert output.tobytes() == again.tobytes(), f"{example} gives other results on one thread"
            np.savez("outputs" / example, *outputs)
    has_gil = sys.version_info < (3, 13) or sys._is_gil_enabled()
    has_loaded_llvm = "llvmlite.binding" in sys.modules
    print(json.dumps({"processor": processors.this().name, "has_gil": has_gil, "has_loaded_llvm": has_loaded_llvm}))


if __name__ == "__main__":
    main()
