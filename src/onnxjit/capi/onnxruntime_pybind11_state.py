"""Where onnxruntime keeps its exceptions, options, module-level functions and the classes behind its own."""

from typing import NoReturn

from onnxjit import *  # noqa: F403
from onnxjit import errors as _errors
from onnxjit.api import handles as _handles
from onnxjit.api import memory as _memory
from onnxjit.api import options as _options
from onnxjit.api.devices import get_hardware_devices as get_hardware_devices
from onnxjit.api.handles import OrtValueVector as OrtValueVector
from onnxjit.api.memory import ArenaExtendStrategy as ArenaExtendStrategy
from onnxjit.api.misuse import missing_name as _missing_name
from onnxjit.api.sparse import SparseCooView as SparseCooView
from onnxjit.api.sparse import SparseCsrView as SparseCsrView
from onnxjit.errors import ModelLoadCanceled as ModelLoadCanceled
from onnxjit.errors import NotImplemented as NotImplemented  # noqa: A004

InferenceSession = _handles.SessionHandle  # type: ignore[assignment, misc]
get_default_session_options = _options.SessionOptions
kNextPowerOfTwo, kSameAsRequested = _memory.ArenaExtendStrategy


class _NeverRaised(_errors.Error):
    """Callers name these in their handlers."""


DeviceReset = EngineError = ModelLoaded = ModelRequiresCompilation = NoModel = NotFound = _NeverRaised


def __getattr__(name: str) -> NoReturn:
    raise _missing_name(__name__, name)
