"""The lowerings that need the CPU's own kernels. Importing one of these modules registers those that it has."""

import importlib
import pkgutil
from collections.abc import Iterable

from onnxjit.compiler.cpu.lower import convolution  # noqa: F401 (with what it imports, it replaces shared lowerings)
from onnxjit.compiler.cpu.lowering import LOWERINGS

_COMMON = "integer_products", "scan", "recurrent", "nbits", "attention", "scatter", "find", "topk"


def register(ops: Iterable[str] | None = None) -> None:
    """Those for some operators, or else all. Importing the rest would be a fiftieth of a cold start."""
    missing = None if ops is None else {op for op in ops if op not in LOWERINGS}
    for name in _modules():
        if missing is not None and missing <= LOWERINGS.keys():
            return
        importlib.import_module(f"{__name__}.{name}")


def _modules() -> Iterable[str]:
    yield from _COMMON
    yield from (module.name for module in pkgutil.iter_modules(__path__))
