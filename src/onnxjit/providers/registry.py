"""Finding execution providers by name. Nothing of a provider is imported until it is asked about."""

import functools
import pkgutil
import sys
from collections.abc import Mapping

from onnxjit import forking
from onnxjit.errors import Error
from onnxjit.providers.interface import Device, Factory, Provider, Unusable

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"
DIRECTML = "DmlExecutionProvider"
ENTRY_POINT_GROUP = "onnxjit.providers"

# Best first. Each is a `Factory`, as "module" or "module:attribute".
_BUILT_IN = {
    CUDA: "onnxjit.providers.gpu.cuda",
    "QNNExecutionProvider": "onnxjit.providers.plugin.qnn",
    "OpenVINOExecutionProvider": "onnxjit.providers.plugin.openvino",
    DIRECTML: "onnxjit.providers.directml",
    WEBGPU: "onnxjit.providers.gpu.webgpu",
}
_registered: dict[str, Factory] = {}


def register(name: str, factory: Factory) -> None:
    """Add a provider to this process. It hides any other of that name."""
    _registered[name] = factory


def unregister(name: str) -> None:
    del _registered[name]


def known() -> list[str]:
    return [*dict.fromkeys([*_registered, *_BUILT_IN, *_installed()]), CPU]


def available() -> list[str]:
    """Those that a program may be steered onto, best first."""
    return [name for name in known() if name == CPU or is_available(name)]


@forking.postponed()
def factory(name: str) -> Factory:
    if name in _registered:
        return _registered[name]
    path = _BUILT_IN.get(name) or _installed().get(name)
    if path is None:
        raise Unusable("there is no such provider")
    try:
        return pkgutil.resolve_name(path if ":" in path else f"{path}:")
    except Exception as error:  # a broken package must not take the other providers with it
        raise Unusable(f"{path} cannot be imported: {error}") from error


def create(name: str, options: Mapping[str, str]) -> Provider:
    """Any provider but the CPU's. Raises `Unusable` with the reason."""
    try:
        provider = factory(name).create(options)
    except Error:
        raise
    except Exception as error:
        raise Unusable(f"{type(error).__name__}: {error}") from error
    provider.name = name
    return provider


def short_name(name: str) -> str:
    return name.lower().removesuffix("executionprovider")


def device(kind: str, index: int) -> Device:
    """The memory that `OrtValue` calls, for instance, "cuda"."""
    for name in known()[:-1]:
        if short_name(name) == kind and (find := getattr(factory(name), "device", None)):
            return find(index)
    raise Unusable("no provider has such a device")


def is_available(name: str) -> bool:
    try:
        return factory(name).is_available()
    except Exception:  # asking for it by name gives the reason
        return False


def _installed() -> dict[str, str]:
    return _entry_points(tuple(sys.path))


@functools.lru_cache(1)
def _entry_points(search_path: tuple[str, ...]) -> dict[str, str]:
    from importlib import metadata

    return {entry.name: entry.value for entry in metadata.entry_points(group=ENTRY_POINT_GROUP) if entry.name != CPU}
