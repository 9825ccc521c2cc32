"""The functions of onnxruntime-genai that concern the whole process."""

from collections.abc import Callable

from onnxjit.api.environment import get_available_providers
from onnxjit.genai.unsupported import refuse


def is_cuda_available() -> bool:
    return "CUDAExecutionProvider" in get_available_providers()


def is_dml_available() -> bool:
    return "DmlExecutionProvider" in get_available_providers()


def is_openvino_available() -> bool:
    return "OpenVINOExecutionProvider" in get_available_providers()


def is_qnn_available() -> bool:
    return "QNNExecutionProvider" in get_available_providers()


def is_webgpu_available() -> bool:
    return "WebGpuExecutionProvider" in get_available_providers()


def get_current_gpu_device_id() -> int:
    return 0


def set_current_gpu_device_id(device_id: int) -> None:
    if device_id:
        refuse("set_current_gpu_device_id", "a current GPU in place of the provider option 'device_id'")


def set_log_options(**options: bool | str) -> None:
    """Nothing is logged, so this means nothing here."""


def set_log_callback(callback: Callable[[str], object] | None) -> None:
    """Nothing is logged, so this means nothing here."""
