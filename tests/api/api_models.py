"""The small models that the tests of the API share."""

import numpy as np
import onnx
from support import parse

X = np.arange(6, dtype=np.float32).reshape(2, 3)
TWO_OUTPUTS = "(float[n,3] x) => (float[n,3] negated, float[n,3] doubled) { negated = Neg(x) doubled = Add(x, x) }"


def start(runtime, text=TWO_OUTPUTS, options=None, **keywords):
    return runtime.InferenceSession(parse(text).SerializeToString(), options, **keywords)


def identity(runtime, onnx_type):
    return start(runtime, f"({onnx_type} x) => ({onnx_type} y) {{ y = Identity(x) }}")


def errors_of(runtime):
    return runtime.capi.onnxruntime_pybind11_state


def save_scaling(path, factor, external=False):
    """A model file that multiplies by `factor`."""
    path.parent.mkdir(exist_ok=True)
    path.with_name("weights.bin").unlink(missing_ok=True)
    model = parse("(float[n,3] x) => (float[n,3] y) { y = Mul(x, w) }", w=np.full(3, factor, np.float32))
    onnx.save(model, path, save_as_external_data=external, location="weights.bin", size_threshold=0)
    return path
