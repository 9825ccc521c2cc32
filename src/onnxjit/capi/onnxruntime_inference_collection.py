"""Where onnxruntime defines its sessions and values."""

from onnxjit.api.adapters import AdapterFormat
from onnxjit.api.binding import IOBinding
from onnxjit.api.memory import OrtDevice, OrtDeviceVendorId, get_ort_device_type, get_vendor_id_for_device_type
from onnxjit.api.providers import check_and_normalize_provider_args
from onnxjit.api.session import InferenceSession
from onnxjit.api.sparse import SparseTensor
from onnxjit.api.values import OrtValue, copy_tensors

Session = InferenceSession

__all__ = [
    "AdapterFormat",
    "IOBinding",
    "InferenceSession",
    "OrtDevice",
    "OrtDeviceVendorId",
    "OrtValue",
    "Session",
    "SparseTensor",
    "check_and_normalize_provider_args",
    "copy_tensors",
    "get_ort_device_type",
    "get_vendor_id_for_device_type",
]
