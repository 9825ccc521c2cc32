"""What reading a model needs of the `onnx` package: its message classes, and its extension, which has the schemas.

Importing the package would also import ml_dtypes, which takes longer than compiling most models. So these two
modules are loaded by themselves. Neither may be loaded twice, so a later `import onnx` is handed the same ones.
"""

import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any


class _EarlyModule:
    """A package's module that may be wanted before the package. It is the import system's finder and loader for it."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._lock = spec, threading.Lock()
        self._module: ModuleType | None = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, origin=self._spec.origin) if name == self._spec.name else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        with self._lock:
            if self._module is None:
                assert self._spec.loader is not None
                module = importlib.util.module_from_spec(self._spec)
                self._spec.loader.exec_module(module)
                self._module = module
            return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec


def _load(name: str) -> ModuleType:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    if package and (spec := PathFinder.find_spec(name, package.submodule_search_locations)) and spec.loader:
        # The package's __init__ would have told Windows where the libraries that its wheel brings are.
        if sys.platform == "win32" and os.path.isdir(libraries := f"{os.path.dirname(package.origin or '')}.libs"):
            os.add_dll_directory(libraries)
        early = _EarlyModule(spec)
        sys.meta_path.insert(0, early)
        # Otherwise another thread has begun to import the package, perhaps before it could see this finder.
        if "onnx" not in sys.modules:
            return early.create_module(spec)
    return importlib.import_module(name)


if TYPE_CHECKING:
    from onnx import onnx_cpp2py_export as _extension
    from onnx import onnx_ml_pb2 as _messages
    from onnx.onnx_cpp2py_export import defs as defs
else:
    _extension, _messages = _load("onnx.onnx_cpp2py_export"), _load("onnx.onnx_ml_pb2")
    defs = _extension.defs

EXTENSION_FILE = str(_extension.__file__)

AttributeProto = _messages.AttributeProto
FunctionProto = _messages.FunctionProto
GraphProto = _messages.GraphProto
ModelProto = _messages.ModelProto
NodeProto = _messages.NodeProto
OperatorSetIdProto = _messages.OperatorSetIdProto
SparseTensorProto = _messages.SparseTensorProto
StringStringEntryProto = _messages.StringStringEntryProto
TensorProto = _messages.TensorProto
TensorShapeProto = _messages.TensorShapeProto
TypeProto = _messages.TypeProto
ValueInfoProto = _messages.ValueInfoProto
