"""ONNX's backend interface (`onnx.backend.base`), which its test suite and some converters drive."""

from onnxjit.backend.backend import Backend, is_compatible, prepare, run, run_model, run_node, supports_device
from onnxjit.backend.backend_rep import BackendRep

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]
