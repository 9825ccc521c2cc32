"""Standing in for `onnxruntime` and `onnxruntime_genai`, for libraries that import them themselves."""

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from onnxjit.api.environment import API_LEVEL
from onnxjit.errors import Fail


class _StandIn(NamedTuple):
    module: str
    version: str  # of the package whose API it has


_STAND_INS = {"onnxruntime": _StandIn("onnxjit", API_LEVEL), "onnxruntime_genai": _StandIn("onnxjit.genai", "0.18.0")}


def install() -> None:
    if any(isinstance(finder, _Importer) for finder in sys.meta_path):
        return
    for name in _STAND_INS:
        if sys.modules.get(name) is not None:
            raise Fail(f"{name} is already imported; call replace_onnxruntime() before anything that imports it")
    for name in _STAND_INS:
        sys.modules.pop(name, None)
    sys.meta_path.insert(0, _Importer())


class _Package(ModuleType):
    """One of ours under the other name. It is a module of its own because its version differs."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._ours, self.__version__ = importlib.import_module(_our_name(name)), _STAND_INS[name].version

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ours, name)

    def __dir__(self) -> list[str]:
        return dir(self._ours)


class _Importer(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] not in _STAND_INS:
            return None
        ours = importlib.util.find_spec(_our_name(fullname))
        if ours is None:
            return None
        spec = ModuleSpec(fullname, self, origin=ours.origin)
        spec.submodule_search_locations = ours.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return _Package(spec.name) if spec.name in _STAND_INS else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ not in _STAND_INS:
            # The import system hands out whatever is in `sys.modules` afterwards, and leaves its attributes alone.
            sys.modules[module.__name__] = importlib.import_module(_our_name(module.__name__))

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterator[importlib.metadata.Distribution]:
        for name in _STAND_INS:
            if context is None or context.name is None or context.name.lower().replace("-", "_") == name:
                yield _Distribution(name)


def _our_name(name: str) -> str:
    package, dot, rest = name.partition(".")
    return _STAND_INS[package].module + dot + rest


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, package: str) -> None:
        self._package = package

    def read_text(self, filename: str) -> str | None:
        name, version = self._package.replace("_", "-"), _STAND_INS[self._package].version
        return {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: Provided by onnxjit\n",
            "top_level.txt": f"{self._package}\n",
        }.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parents[2] / path
