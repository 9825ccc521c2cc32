"""Where onnxruntime keeps its exceptions, options and module-level functions."""

from onnxjit import *  # noqa: F403
from onnxjit import NotImplemented as NotImplemented  # noqa: A004
