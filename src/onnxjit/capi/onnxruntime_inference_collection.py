"""Where onnxruntime defines its sessions and values."""

from onnxjit import InferenceSession, IOBinding, OrtValue

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
