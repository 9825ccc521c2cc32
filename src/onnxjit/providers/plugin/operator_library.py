"""Libraries of operators that were built for onnxruntime, and what each of their operators takes and gives."""

import ctypes
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from onnxjit.errors import Fail
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import DType
from onnxjit.graph.operator import require
from onnxjit.providers.plugin import abi, catching, isolation, operator_host
from onnxjit.providers.plugin.library import pin_cxx_runtime

_NEWEST_VERSION = 32
_CPU = "CPUExecutionProvider"
_REQUIRED, _OPTIONAL, _VARIADIC = range(3)  # of OrtCustomOpInputOutputCharacteristic


class _Method(NamedTuple):
    """A member of OrtCustomOp, and the version that added it."""

    position: int
    since: int = 0


CREATE, COMPUTE, DESTROY = _Method(1), _Method(8), _Method(9)
CREATE_WITH_STATUS, COMPUTE_WITH_STATUS = _Method(17, 16), _Method(18, 16)
_NAME, _PROVIDER, _FIRST_OPSET, _LAST_OPSET = _Method(2), _Method(3), _Method(20, 17), _Method(21, 17)
# Their number, each one's type, whether each is required, and the least length of a variadic one.
_INPUTS = _Method(5), _Method(4), _Method(10, 8), _Method(13, 14)
_OUTPUTS = _Method(7), _Method(6), _Method(11, 8), _Method(15, 14)


class Ports(NamedTuple):
    """An operator's inputs or its outputs."""

    codes: list[int]  # ONNX's element types, or 0 for any
    kinds: list[int]
    least_variadic: int

    def code(self, index: int) -> int:
        return self.codes[min(index, len(self.codes) - 1)]

    def check(self, given: Sequence[bool], noun: str) -> None:
        """`given` says which of them a node has."""
        is_variadic = self.kinds[-1:] == [_VARIADIC]
        most = len(self.kinds)
        require(is_variadic or len(given) <= most, f"it has {len(given)} {noun}s, but may have at most {most}")
        required = [index for index, kind in enumerate(self.kinds) if kind == _REQUIRED]
        required += range(most - 1, max(len(given), most - 1 + self.least_variadic)) if is_variadic else ()
        for index in required:
            require(index < len(given) and given[index], f"it lacks {noun} {index}")


class Definition:
    """One OrtCustomOp. A library may have several of one name, for different types or opsets."""

    def __init__(self, address: int) -> None:
        self.address, self.version = address, ctypes.c_uint32.from_address(address).value
        self.name, self.provider = self._text(_NAME), self._text(_PROVIDER) or _CPU
        self.opsets = range(self._number(_FIRST_OPSET, 1), self._number(_LAST_OPSET, 1 << 31) + 1)
        self.inputs, self.outputs = self._ports(*_INPUTS), self._ports(*_OUTPUTS)

    def function(self, method: _Method) -> int:
        return abi.method(self.address, method.position) if self.version >= method.since else 0

    def _text(self, method: _Method) -> str:
        address = self.function(method) and catching.call(self.function(method), self.address)
        return ctypes.string_at(address).decode() if address else ""

    def _number(self, method: _Method, default: int, index: int = 0) -> int:
        function = self.function(method)
        return ctypes.c_int32(catching.call(function, self.address, index)).value if function else default

    def _ports(self, count: _Method, code: _Method, kind: _Method, least: _Method) -> Ports:
        indices = range(self._number(count, 0))
        kinds = [self._number(kind, _REQUIRED, index) for index in indices]
        least_variadic = self._number(least, 1) if _VARIADIC in kinds else 0
        return Ports([self._number(code, 0, index) for index in indices], kinds, least_variadic)

    def accepts(self, given: Sequence[DType | None]) -> bool:
        codes = (0 if dtype is None else dtypes.element(dtype).code for dtype in given)
        return all(not code or self.inputs.code(index) in (0, code) for index, code in enumerate(codes))

    def output_dtypes(self, given: Sequence[DType | None], count: int) -> list[DType]:
        """As in onnxruntime, an output of any type has that of the input of any type."""
        free = [dtype for index, dtype in enumerate(given) if dtype is not None and not self.inputs.code(index)]
        codes = [self.outputs.code(index) for index in range(count)]
        require(free or all(codes), "its library does not say which types its outputs have")
        return [dtypes.from_code(code) if code else free[0] for code in codes]


class Library:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.operators: dict[str, list[Definition]] = {}
        try:
            self.digest = blake3(path.read_bytes()).hexdigest(16)
            pin_cxx_runtime()
            self._entry = ctypes.cast(isolation.load(path).RegisterCustomOps, ctypes.c_void_p).value or 0
        except (OSError, AttributeError) as error:
            raise Fail(f"{path} cannot be loaded as an operator library: {error}") from error

    def list_operators(self) -> None:
        registration, found = operator_host.Registration(), dict[str, list[Definition]]()
        try:
            catching.check(catching.call(self._entry, registration, operator_host.BASE.address))
            for domain in registration.domains:
                prefix = "" if domain.name in ("", "ai.onnx") else f"{domain.name}."
                for definition in map(Definition, domain.operators):
                    require(definition.version <= _NEWEST_VERSION, f"it needs onnxruntime 1.{definition.version}")
                    if definition.provider == _CPU:
                        found.setdefault(prefix + definition.name, []).append(definition)
        except ValueError as error:
            raise Fail(f"{self.path} did not register its operators: {error}") from error
        self.operators = found


_lock = threading.RLock()
# A library is never unloaded, since sessions may still run its code.
_by_path: dict[str, Library] = {}
_by_digest: dict[str, Library] = {}


def load(path: str | os.PathLike[str], *, again: bool = False) -> Library:
    """`again` asks a library that is loaded for its operators anew: some can be given more while they run."""
    path = os.path.realpath(path)
    with _lock:
        if path not in _by_path:
            library = Library(Path(path))
            library.list_operators()
            _by_path[path] = _by_digest.setdefault(library.digest, library)
        elif again:
            _by_path[path].list_operators()
        return _by_path[path]


def loaded(digest: str) -> Library:
    """Plans name a library by its contents, so they can neither load one nor outlive a change to one."""
    return _by_digest[digest]
