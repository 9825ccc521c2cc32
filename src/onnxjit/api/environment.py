"""The functions that concern the whole process."""

from typing import Any

from onnxjit import log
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
    """For the sessions whose options have no `log_severity_level`."""
    if not 0 <= severity <= 4:
        raise Misuse(f"a severity is from 0 (verbose) to 4 (fatal), not {severity}")
    log.set_default_severity(severity)


def set_default_logger_verbosity(verbosity: int) -> None:
    """No effect: nothing is logged at the verbose level."""


def disable_telemetry_events() -> None:
    """No effect: onnxjit has no telemetry."""


def enable_telemetry_events() -> None:
    """No effect: onnxjit has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: Any = None) -> None:
    """No effect: onnxjit needs none of these libraries."""
