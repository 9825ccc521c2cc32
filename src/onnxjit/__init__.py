"""An ONNX inference runtime that compiles each model to machine code.

import onnxjit as ort

session = ort.InferenceSession("model.onnx")
outputs = session.run(None, {"input": array})
"""

import importlib
from typing import Any

from onnxjit.api.binding import IOBinding
from onnxjit.api.custom import register_operator
from onnxjit.api.environment import (
    API_LEVEL,
    VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from onnxjit.api.metadata import ModelMetadata, NodeArg
from onnxjit.api.misuse import missing_name
from onnxjit.api.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from onnxjit.api.session import InferenceSession
from onnxjit.api.values import OrtValue, copy_tensors
from onnxjit.errors import (
    EPFail,
    Error,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    RuntimeException,
)

# Not in `__all__`, where a star import would hide Python's own constant.
from onnxjit.errors import NotImplemented as NotImplemented  # noqa: A004

__version__ = VERSION
# As onnxruntime describes its build.
package_name, version, cuda_version = "onnxruntime", API_LEVEL, ""

__all__ = [
    "EPFail",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "copy_tensors",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "preload_dlls",
    "print_debug_info",
    "register_operator",
    "replace_onnxruntime",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

# Few programs use these, so each is imported from its module of `api` on first use.
_RARE_NAMES = {
    "AdapterFormat": "adapters",
    "LoraAdapter": "adapters",
    "OrtAllocatorType": "memory",
    "OrtArenaCfg": "memory",
    "OrtDevice": "memory",
    "OrtDeviceMemoryType": "memory",
    "OrtDeviceVendorId": "memory",
    "OrtEpAssignedNode": "assignment",
    "OrtEpAssignedSubgraph": "assignment",
    "OrtEpDevice": "devices",
    "OrtExecutionProviderDevicePolicy": "adapting",
    "OrtHardwareDevice": "devices",
    "OrtHardwareDeviceType": "devices",
    "OrtMemType": "memory",
    "OrtMemoryInfo": "memory",
    "OrtMemoryInfoDeviceType": "memory",
    "OrtSparseFormat": "sparse",
    "SessionIOBinding": "handles",
    "SparseTensor": "sparse",
    "create_and_register_allocator": "memory",
    "create_and_register_allocator_v2": "memory",
    "get_ep_devices": "devices",
    "register_execution_provider_library": "devices",
    "unregister_execution_provider_library": "devices",
}
__all__ += _RARE_NAMES
# Likewise: some of them need `onnx`, which is slow to load.
_SUBMODULES = ("backend", "capi", "datasets", "genai", "quantization", "tools", "transformers")


def replace_onnxruntime() -> None:
    """Make `onnxruntime` and `onnxruntime_genai`, with their submodules and metadata, be onnxjit in this process."""
    from onnxjit.api import replace

    replace.install()


def __getattr__(name: str) -> Any:
    if name in _RARE_NAMES:
        return getattr(importlib.import_module(f"{__name__}.api.{_RARE_NAMES[name]}"), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise missing_name(__name__, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
