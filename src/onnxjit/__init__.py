"""An ONNX inference runtime that compiles each model to machine code.

import onnxjit as ort

session = ort.InferenceSession("model.onnx")
outputs = session.run(None, {"input": array})
"""

import importlib
from types import ModuleType

from onnxjit.api.assignment import OrtEpAssignedNode, OrtEpAssignedSubgraph
from onnxjit.api.binding import IOBinding
from onnxjit.api.custom import register_operator
from onnxjit.api.devices import (
    OrtEpDevice,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    get_ep_devices,
    register_execution_provider_library,
    unregister_execution_provider_library,
)
from onnxjit.api.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from onnxjit.api.metadata import ModelMetadata, NodeArg
from onnxjit.api.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from onnxjit.api.session import InferenceSession
from onnxjit.api.values import OrtValue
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

__version__ = "0.1.0"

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
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtEpDevice",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "preload_dlls",
    "register_execution_provider_library",
    "register_operator",
    "replace_onnxruntime",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
    "unregister_execution_provider_library",
]

# Imported on first use: some of them need `onnx`, which is slow to load.
_SUBMODULES = ("backend", "capi", "genai", "quantization", "transformers")


def replace_onnxruntime() -> None:
    """Make `onnxruntime` and `onnxruntime_genai`, with their submodules and metadata, be onnxjit in this process."""
    from onnxjit.api import replace

    replace.install()


def __getattr__(name: str) -> ModuleType:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
