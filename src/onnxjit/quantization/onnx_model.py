"""Where onnxruntime keeps the class of a quantiser's `model`."""

from onnxjit.tools.model_file import ONNXModel

__all__ = ["ONNXModel"]
