"""Standing in for `onnxruntime` and `onnxruntime_genai`, for libraries that import them themselves."""

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import os
import runpy
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from onnxjit.api.misuse import SEE_MIGRATING, missing_name
from onnxjit.errors import Fail

_STAND_INS = {"onnxruntime": "onnxjit", "onnxruntime_genai": "onnxjit.genai"}
# It has their metadata, and under each name a module that calls `install`.
_FOLDER = str(Path(__file__).with_name("stand-ins"))


def install() -> None:
    if any(isinstance(finder, _Importer) for finder in sys.meta_path):
        return
    for name in _STAND_INS:
        if sys.modules.get(name) is not None:
            raise Fail(f"{name} is already imported; call replace_onnxruntime() before anything that imports it")
    for name in _STAND_INS:
        sys.modules.pop(name, None)
    sys.meta_path.insert(0, _Importer())


def pass_on_to_new_processes() -> None:
    """They pay nothing unless they import one of the packages."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_FOLDER, os.environ.get("PYTHONPATH")]))
    sys.path.insert(1, _FOLDER)  # multiprocessing gives a worker this list in place of its own


class _Package(ModuleType):
    """One of ours under the other name. It is a module of its own because its version differs."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._ours, self.__version__ = importlib.import_module(_our_name(name)), importlib.metadata.version(name)

    def __getattr__(self, name: str) -> Any:
        try:
            value = getattr(self._ours, name)
        except AttributeError:
            raise missing_name(self.__name__, name) from None
        if isinstance(value, ModuleType) and value.__name__ == f"{self._ours.__name__}.{name}":
            _share(f"{self.__name__}.{name}")
            setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return dir(self._ours)


class _Submodule(ModuleType):
    """One of ours that goes by both names."""

    def __getattr__(self, name: str) -> Any:
        raise missing_name(self.__name__, name)


def _share(name: str) -> None:
    """Its submodules come too: importing one anew would bind it over a function that has its name."""
    package = importlib.import_module(_our_name(name)).__name__
    for ours, module in list(sys.modules.items()):
        if f"{ours}.".startswith(f"{package}."):
            module.__class__ = _Submodule
            sys.modules[name + ours.removeprefix(package)] = module


class _Importer(DistributionFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] not in _STAND_INS:
            return None
        ours = importlib.util.find_spec(_our_name(fullname))
        if ours is not None:
            spec = ModuleSpec(fullname, self, origin=ours.origin)
            spec.submodule_search_locations = ours.submodule_search_locations
            return spec
        # An import or `runpy` is told why. A library that probes with `importlib.util.find_spec` expects None.
        asking = sys._getframe(2)
        if asking.f_code.co_name != "find_spec" or (asking.f_back and asking.f_back.f_globals is vars(runpy)):
            message = f"No module named {fullname!r}: onnxjit does not have it; {SEE_MIGRATING}"
            raise ModuleNotFoundError(message, name=fullname)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return _Package(spec.name) if spec.name in _STAND_INS else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ not in _STAND_INS:
            # The import system hands out whatever is in `sys.modules` afterwards, and leaves its attributes alone.
            _share(module.__name__)

    def get_code(self, fullname: str) -> CodeType:
        """For `runpy`, which runs a module as a program."""
        ours: Any = importlib.util.find_spec(_our_name(fullname))
        return ours.loader.get_code(ours.name)

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterable[Distribution]:
        wanted = DistributionFinder.Context(name=context.name if context else None, path=[_FOLDER])
        return importlib.metadata.MetadataPathFinder().find_distributions(wanted)


def _our_name(name: str) -> str:
    package, dot, rest = name.partition(".")
    return _STAND_INS[package] + dot + rest
