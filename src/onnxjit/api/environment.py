"""The functions that concern the whole process."""

import operator
import sys
from typing import Any

from onnxjit import log
from onnxjit.api.misuse import Misuse
from onnxjit.providers import registry

VERSION = "0.1.0"
# The release of onnxruntime whose Python API this package matches.
API_LEVEL = "1.32.0"

# For the sessions whose options have no `intra_op_num_threads`.
default_threads = 0


def get_available_providers() -> list[str]:
    """The providers that can run on this machine, best first. The list is the caller's to change."""
    return list(registry.available())


def get_all_providers() -> list[str]:
    return list(registry.known())


def get_device() -> str:
    return "GPU" if any(map(registry.is_available, (registry.CUDA, registry.WEBGPU))) else "CPU"


def get_version_string() -> str:
    return API_LEVEL


def get_build_info() -> str:
    return f"ORT Build Info: onnxjit={VERSION}, api={API_LEVEL}, build type=Release"


def print_debug_info() -> None:
    print(get_build_info(), f"Python {sys.version}", f"Providers: {', '.join(get_available_providers())}", sep="\n")


def has_collective_ops() -> bool:
    return False


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    global default_threads
    default_threads = max(operator.index(intra_op_num_threads), 0)


def set_seed(seed: int) -> None:
    """Seed the random operators that have no seed of their own."""
    from onnxjit.ops import sampling

    sampling.set_seed(seed)


def set_default_logger_severity(severity: int) -> None:
    """For the sessions whose options have no `log_severity_level`."""
    log.set_default_severity(_checked(severity))


def set_default_logger_callback(callback: log.Callback | None, severity: int = 2) -> None:
    """Send messages to `callback(severity, category, logid, code_location, message)`, until it is set to None."""
    _checked(severity)
    if callback is not None:
        if not callable(callback):
            raise Misuse(f"a logger callback must be callable or None, not {callback!r}")
        log.set_default_severity(severity)
    log.set_callback(callback)


def _checked(severity: int) -> int:
    if not 0 <= severity <= 4:
        raise Misuse(f"a severity is from 0 (verbose) to 4 (fatal), not {severity}")
    return severity


def set_default_logger_verbosity(verbosity: int) -> None:
    """No effect: the verbose level has no grades."""


def disable_telemetry_events() -> None:
    """No effect: onnxjit has no telemetry."""


def enable_telemetry_events() -> None:
    """No effect: onnxjit has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: Any = None) -> None:
    """No effect: onnxjit needs none of these libraries."""
