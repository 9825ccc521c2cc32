"""Standing in for the `onnxruntime` package, for libraries that import it themselves."""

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
from typing import Any

from onnxjit.api.environment import API_LEVEL
from onnxjit.errors import Fail

_THEIRS, _OURS = "onnxruntime", "onnxjit"


def install() -> None:
    if any(isinstance(finder, _Importer) for finder in sys.meta_path):
        return
    if sys.modules.get(_THEIRS) is not None:
        raise Fail("onnxruntime is already imported; call replace_onnxruntime() before anything that imports it")
    sys.modules.pop(_THEIRS, None)
    sys.meta_path.insert(0, _Importer())


class _Package(ModuleType):
    """onnxjit under the other name. It is a module of its own because its version differs."""

    __version__ = API_LEVEL

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules[_OURS], name)

    def __dir__(self) -> list[str]:
        return dir(sys.modules[_OURS])


class _Importer(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != _THEIRS:
            return None
        ours = importlib.util.find_spec(_our_name(fullname))
        if ours is None:
            return None
        spec = ModuleSpec(fullname, self, origin=ours.origin)
        spec.submodule_search_locations = ours.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return _Package(spec.name) if spec.name == _THEIRS else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ != _THEIRS:
            # The import system hands out whatever is in `sys.modules` afterwards, and leaves its attributes alone.
            sys.modules[module.__name__] = importlib.import_module(_our_name(module.__name__))

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterator[importlib.metadata.Distribution]:
        if context is None or context.name is None or context.name.lower() == _THEIRS:
            yield _Distribution()


def _our_name(name: str) -> str:
    return _OURS + name.removeprefix(_THEIRS)


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return {
            "METADATA": f"Metadata-Version: 2.1\nName: {_THEIRS}\nVersion: {API_LEVEL}\nSummary: Provided by onnxjit\n",
            "top_level.txt": f"{_THEIRS}\n",
        }.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parents[2] / path
