"""Importing this module defines every operator. A warm start imports only the families that its steps need."""

import importlib
import pkgutil

from onnxjit import ops

for _module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_module.name)
