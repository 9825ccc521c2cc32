"""The functions that concern the whole process."""

from typing import Any

from onnxjit.api.misuse import Misuse
from onnxjit.providers import registry

# The release of onnxruntime whose Python API this package matches.
API_LEVEL = "1.32.0"


def get_available_providers() -> list[str]:
    """The providers that can run on this machine, best first. The list is the caller's to change."""
    return list(registry.available())


def get_all_providers() -> list[str]:
    return list(registry.known())


def get_device() -> str:
    return "GPU" if any(map(registry.is_available, (registry.CUDA, registry.WEBGPU))) else "CPU"


def get_version_string() -> str:
    return API_LEVEL


def set_seed(seed: int) -> None:
    """Seed the random operators that have no seed of their own."""
    from onnxjit.ops import sampling

    sampling.set_seed(seed)


def set_default_logger_severity(severity: int) -> None:
    """No effect: onnxjit keeps no log, and speaks through exceptions and `warnings`."""
    if not 0 <= severity <= 4:
        raise Misuse(f"a severity is from 0 (verbose) to 4 (fatal), not {severity}")


def set_default_logger_verbosity(verbosity: int) -> None:
    """No effect: onnxjit keeps no log."""


def disable_telemetry_events() -> None:
    """No effect: onnxjit has no telemetry."""


def enable_telemetry_events() -> None:
    """No effect: onnxjit has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: Any = None) -> None:
    """No effect: onnxjit needs none of these libraries."""
