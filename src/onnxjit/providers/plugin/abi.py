"""Python functions as C function tables, and Python objects as the opaque pointers that they pass around.

Every argument in the part of onnxruntime's interface that is served here is an integer or a pointer.
"""

import ctypes
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from ctypes import c_char_p, c_size_t, c_void_p
from typing import Any, NewType, TypeVar

from onnxjit.errors import EPFail

Address = NewType("Address", int)
Enum = NewType("Enum", int)  # 32 bits, in a register whose other bits may hold anything
Function = TypeVar("Function", bound=Callable[..., Any])

FAIL, NOT_IMPLEMENTED = 1, 9  # of OrtErrorCode

_handles = itertools.count(1 << 12, 16)
_alive: weakref.WeakValueDictionary[int, "Object"] = weakref.WeakValueDictionary()
_given_away: dict[int, "Object"] = {}


class Object:
    """What a plugin holds a handle to. Handles are never reused, so a stale one is an error and not a crash."""

    def __init__(self) -> None:
        self.handle = next(_handles)
        _alive[self.handle] = self

    def given_away(self) -> int:
        """The handle, valid until the plugin releases it."""
        _given_away[self.handle] = self
        return self.handle


def find(handle: int) -> Any:
    return _alive[handle]


def release(handle: Address) -> None:
    _given_away.pop(handle, None)


class Status(Object):
    def __init__(self, code: int, message: bytes) -> None:
        super().__init__()
        self.code, self.message = code, message


class _Thread(threading.local):
    depth = 0  # how many calls into plugins are under way
    interruption: BaseException | None = None  # a Ctrl-C that arrived in a callback


_thread = _Thread()


def is_inside_plugin() -> bool:
    return _thread.depth > 0


def word(value: Any) -> int:
    """How C sees a result. The owner of a `bytes` must keep it alive."""
    if isinstance(value, Object):
        return value.handle
    if isinstance(value, bytes):
        return ctypes.cast(c_char_p(value), c_void_p).value or 0
    return int(value or 0)


def store(address: int, ctype: Any, values: Iterable[Any]) -> None:
    """Fill an output parameter, unless the plugin did not ask for it."""
    words = [word(value) for value in values]
    if address:
        (ctype * len(words)).from_address(address)[:] = words


def fetch(address: int, ctype: Any, count: int) -> list[int]:
    return list((ctype * count).from_address(address)) if count else []


def words(values: Sequence[Any]) -> Any:
    """A C array of pointers."""
    return (c_size_t * len(values))(*map(word, values))


def call(function: int, *arguments: Any) -> int:
    """Call into a plugin, without the GIL."""
    passed = [argument if isinstance(argument, ctypes.Array) else word(argument) for argument in arguments]
    _thread.depth += 1
    try:
        result = ctypes.CFUNCTYPE(c_size_t, *[c_void_p] * len(passed))(function)(*passed)
    finally:
        _thread.depth -= 1
    interruption, _thread.interruption = _thread.interruption, None
    if interruption:
        raise interruption
    return result


def check(handle: int, action: str) -> None:
    """Raise what a returned status says."""
    if handle:
        raise EPFail(f"{action}: {take_message(handle)}")


def take_message(status: int) -> str:
    message: str = find(status).message.decode(errors="replace")
    release(Address(status))
    return message


def method(struct: int, position: int) -> int:
    """A function pointer of one of the plugin's structs, each of which starts with its version."""
    return c_size_t.from_address(struct + position * ctypes.sizeof(c_void_p)).value


def _decoder(annotation: Any) -> Callable[[int], Any]:
    if annotation is bytes:
        return lambda address: ctypes.string_at(address) if address else b""
    if annotation is Enum:
        return lambda bits: ctypes.c_int32(bits).value
    return int if annotation in (int, Address) else find


def callback(function: Callable[..., Any], annotations: Sequence[Any], *, returns_status: bool) -> Any:
    """A C function that never lets an exception out: it gives an error status if it can, and else zero."""
    decoders = [_decoder(annotation) for annotation in annotations]

    def guarded(*arguments: int) -> int:
        try:
            return word(function(*(decode(bits) for decode, bits in zip(decoders, arguments, strict=True))))
        except BaseException as error:
            if not isinstance(error, Exception):
                _thread.interruption = error
            code = NOT_IMPLEMENTED if isinstance(error, NotImplementedError) else FAIL
            return Status(code, repr(error).encode()).given_away() if returns_status else 0

    return ctypes.CFUNCTYPE(c_size_t, *[c_size_t] * len(decoders))(guarded)


def _annotations(function: Callable[..., Any]) -> list[Any]:
    return [parameter.annotation for parameter in inspect.signature(function, eval_str=True).parameters.values()]


class Table:
    """A struct of function pointers. A slot that nothing fills reports that it is not implemented."""

    def __init__(self, name: str, size: int, without_status: Collection[int] = ()) -> None:
        self._slots = (c_void_p * size)()
        self._callbacks: dict[int, Any] = {}
        self.address = ctypes.addressof(self._slots)
        # A library's destructors may read it after Python has cleaned up.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._slots))
        for slot in range(size):
            self._fill(slot, _missing(f"{name} function {slot}"), [], returns_status=slot not in without_status)

    def _fill(self, slot: int, function: Callable[..., Any], annotations: list[Any], *, returns_status: bool) -> None:
        self._callbacks[slot] = callback(function, annotations, returns_status=returns_status)
        self._slots[slot] = ctypes.cast(self._callbacks[slot], c_void_p)

    def action(self, *slots: int, returns_status: bool = True) -> Callable[[Function], Function]:
        """Register a function whose annotations say how to read its arguments."""

        def register(function: Function) -> Function:
            for slot in slots:
                self._fill(slot, function, _annotations(function), returns_status=returns_status)
            return function

        return register

    def ignore(self, *slots: int) -> None:
        """Fill slots with a function that does nothing, and is safe even after Python has ended."""
        for slot in slots:
            self._slots[slot] = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, c_void_p)

    def plain(self, *slots: int) -> Callable[[Function], Function]:
        """Register one that returns its result, or nothing, in place of a status."""
        return self.action(*slots, returns_status=False)

    def query(self, slot: int, ctype: Any = c_void_p) -> Callable[[Function], Function]:
        """Register one whose result goes to a last, further argument."""

        def register(function: Function) -> Function:
            def answer(*arguments: Any) -> None:
                store(arguments[-1], ctype, [function(*arguments[:-1])])

            self._fill(slot, answer, [*_annotations(function), Address], returns_status=True)
            return function

        return register

    def getter(self, slot: int, ctype: Any, get: Callable[[Any], Any]) -> None:
        """A query of one object."""
        self._fill(slot, lambda this, out: store(out, ctype, [get(this)]), [Object, Address], returns_status=True)

    def field(self, slot: int, get: Callable[[Any], Any]) -> None:
        """A getter that returns its result."""
        self._fill(slot, get, [Object], returns_status=False)

    def listing(self, slot: int, get: Callable[[Any], Sequence[Any]], ctype: Any = c_void_p) -> None:
        """A function that counts an object's items and, in the next slot, one that copies them out."""

        def copy(this: Any, out: int, room: int) -> None:
            if room < len(get(this)):
                raise ValueError(f"there is room for {room} of {len(get(this))} items")
            store(out, ctype, get(this))

        self.getter(slot, c_size_t, lambda this: len(get(this)))
        self._fill(slot + 1, copy, [Object, Address, int], returns_status=True)


def _missing(name: str) -> Callable[[], None]:
    def refuse() -> None:
        raise NotImplementedError(f"onnxjit does not provide {name}")

    return refuse
