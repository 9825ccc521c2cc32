"""Where onnxruntime says which of its packages is installed."""

from onnxjit import package_name
from onnxjit import version as __version__

__all__ = ["__version__", "package_name"]
