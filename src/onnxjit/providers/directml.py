"""`DmlExecutionProvider`, for programs that were written for DirectML: it is the WebGPU provider over Direct3D 12."""

import sys
from collections.abc import Mapping

from onnxjit.providers import registry
from onnxjit.providers.interface import Device, Factory, Provider, Unusable


def is_available() -> bool:
    return _is_windows() and _webgpu().is_available()


def create(options: Mapping[str, str]) -> Provider:
    """Of DirectML's own options, only `device_id` means anything here."""
    return _webgpu().create({"backend": "D3D12", "device_id": options.get("device_id", "0")})


def device(index: int) -> Device | None:
    return create({"device_id": str(index)}).device


def _is_windows() -> bool:
    return sys.platform == "win32"


def _webgpu() -> Factory:
    if not _is_windows():
        raise Unusable(f"Direct3D 12 is part of Windows; {registry.WEBGPU} reaches GPUs elsewhere")
    return registry.factory(registry.WEBGPU)
