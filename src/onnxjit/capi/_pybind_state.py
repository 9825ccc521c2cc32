"""onnxruntime's other name for `onnxruntime_pybind11_state`."""

from onnxjit.capi.onnxruntime_pybind11_state import *  # noqa: F403
from onnxjit.capi.onnxruntime_pybind11_state import __getattr__  # noqa: F401
