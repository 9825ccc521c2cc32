"""Plugin libraries, and the devices that they offer.

`register(name, path)` loads one, `unregister(name)` forgets it, and `devices()` lists what all of them offer.
`hosted.provider(device, options)` makes a provider of one.
"""

import contextlib
import ctypes
import os
import sys
import threading
from dataclasses import dataclass, field

from onnxjit.errors import EPFail, InvalidArgument, NoSuchFile
from onnxjit.providers.plugin import abi, hardware, host

_MAX_FACTORIES, _MAX_DEVICES = 4, 8
_GET_NAME, _GET_VENDOR, _GET_SUPPORTED_DEVICES = 1, 2, 3  # in OrtEpFactory


@dataclass(frozen=True, eq=False)
class Device:
    """One provider on one piece of hardware. The public fields are those of onnxruntime's `OrtEpDevice`."""

    ep_name: str
    ep_vendor: str
    ep_metadata: dict[str, str]
    ep_options: dict[str, str]
    type: str  # "CPU", "GPU" or "NPU"
    vendor: str
    vendor_id: int
    device_id: int
    metadata: dict[str, str]
    library_path: str
    factory: int = field(repr=False)
    offer: host.Offer = field(repr=False)


_lock = threading.RLock()
_registered: dict[str, list[Device]] = {}
# A library is never unloaded: sessions may still run its code, and vendors' runtimes keep threads of their own.
_loaded: dict[str, list[Device]] = {}
_LOGGER = host.Logger()


def register(name: str, path: str | os.PathLike[str]) -> None:
    with _lock:
        if name in _registered:
            raise InvalidArgument(f"a library is already registered under {name!r}")
        _registered[name] = load(path, name)


def unregister(name: str) -> None:
    """Sessions that use the library keep working."""
    with _lock:
        if _registered.pop(name, None) is None:
            raise InvalidArgument(f"no library is registered under {name!r}")


def devices() -> list[Device]:
    with _lock:
        return list(dict.fromkeys(device for offered in _registered.values() for device in offered))


def load(path: str | os.PathLike[str], name: str) -> list[Device]:
    """A library's devices, without registering it. Some plugins call their provider by the first `name` they get."""
    path = os.path.realpath(path)
    with _lock:
        if path not in _loaded:
            _loaded[path] = [device for factory in _factories(path, name) for device in _devices(factory, path)]
        return _loaded[path]


def _factories(path: str, name: str) -> list[int]:
    if not os.path.isfile(path):
        raise NoSuchFile(f"there is no provider library at {path}")
    try:
        pin_cxx_runtime()
        create = ctypes.cast(ctypes.CDLL(path).CreateEpFactories, ctypes.c_void_p).value
    except (OSError, AttributeError) as error:
        raise EPFail(f"{path} cannot be loaded as a provider library: {error}") from error
    assert create is not None
    factories, count = abi.words([0] * _MAX_FACTORIES), abi.words([0])
    status = abi.call(create, name.encode(), host.BASE.address, _LOGGER, factories, _MAX_FACTORIES, count)
    abi.check(status, f"{path} did not start")
    return factories[: count[0]]


def pin_cxx_runtime() -> None:
    """Put GCC's runtime first among the global symbols, as it is in a C++ program.

    Qualcomm's plugin makes LLVM's runtime global. Libraries loaded afterwards would mix the two, and crash on a throw.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)


def _devices(factory: int, path: str) -> list[Device]:
    name, vendor = (
        ctypes.string_at(abi.call(abi.method(factory, position), factory)).decode()
        for position in (_GET_NAME, _GET_VENDOR)
    )
    present = hardware.present()
    handles, count = abi.words([0] * _MAX_DEVICES), abi.words([0])
    ask = abi.method(factory, _GET_SUPPORTED_DEVICES)
    status = abi.call(ask, factory, abi.words(present), len(present), handles, _MAX_DEVICES, count)
    abi.check(status, f"{name} did not list its devices")
    return [
        Device(
            ep_name=name,
            ep_vendor=vendor,
            ep_metadata=offer.metadata.texts(),
            ep_options=offer.options.texts(),
            type=host.Hardware.KINDS[offer.hardware.kind],
            vendor=offer.hardware.vendor.decode(),
            vendor_id=offer.hardware.vendor_id,
            device_id=offer.hardware.device_id,
            metadata=offer.hardware.metadata.texts(),
            library_path=path,
            factory=factory,
            offer=offer,
        )
        for offer in map(abi.find, handles[: count[0]])
    ]
