"""What a process that was started under `onnxjit exec` finds by this name. It puts onnxjit in its own place."""

import importlib
import sys

import onnxjit

del sys.modules[__name__]
onnxjit.replace_onnxruntime()
# For a thread that was handed this module while it ran.
__getattr__ = importlib.import_module(__name__).__getattr__
