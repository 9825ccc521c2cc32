"""The paths under which programs import onnxruntime's classes. Nothing is defined here."""

from onnxjit.capi import _pybind_state, onnxruntime_inference_collection, onnxruntime_pybind11_state

__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
