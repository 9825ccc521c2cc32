"""`OpenVINOExecutionProvider`, through the `openvino` package.

Intel's onnxruntime plugin is not used, since it offers no device on an AMD processor.
"""

import importlib.util
from collections.abc import Mapping

from onnxjit.providers.interface import Provider, Unusable


def is_available() -> bool:
    """Programs take the first provider listed, and the package may be installed for other reasons."""
    return False


def create(options: Mapping[str, str]) -> Provider:
    if importlib.util.find_spec("openvino") is None:
        raise Unusable("it is not installed: pip install 'onnxjit[openvino]'")
    from onnxjit.providers.plugin.openvino_backend import OpenVinoBackend
    from onnxjit.providers.plugin.provider import BackendProvider

    return BackendProvider(OpenVinoBackend, options)
