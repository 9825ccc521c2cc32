"""The functions that a plugin calls for statuses, options, devices, logging and tensors.

Each number is a function's position in `OrtApi` or `OrtEpApi`, as in onnxruntime_c_api.h and
onnxruntime_ep_c_api.h of onnxruntime 1.24. Positions never change between releases.
"""

import ctypes
import logging
import math
from collections import deque
from collections.abc import Mapping, Sequence
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.providers.plugin import abi
from onnxjit.providers.plugin.abi import Address, Enum, Object, Status, Table

API_VERSION = 24
VERSION_TEXT = b"1.24.2"  # a plugin picks the functions that it calls by this
_TENSOR = 1  # of ONNXType
_WARNING = 2  # of OrtLoggingLevel

log = logging.getLogger("onnxjit.plugin")

BASE = Table("OrtApiBase", 2)
# Later releases add functions at the end, so there is room for theirs too.
API = Table("OrtApi", 600, without_status=(219, 254, 312, 313, 321, 322, *range(370, 375), 384, 395))
EP_API = Table("OrtEpApi", 50, without_status=(6, 7, *range(8, 16), 34, 35, 37))
# Plugins insist that these exist, but need none of their functions to run a graph.
_MODEL_EDITOR_API, _COMPILE_API = Table("OrtModelEditorApi", 20), Table("OrtCompileApi", 14)


@BASE.plain(0)
def _get_api(version: Enum) -> int:
    return API.address if version <= API_VERSION else 0


BASE.plain(1)(lambda: VERSION_TEXT)
API.plain(291)(lambda: _MODEL_EDITOR_API.address)
API.plain(294)(lambda: _COMPILE_API.address)
API.plain(317)(lambda: EP_API.address)
# Statuses, values, type infos, shape infos, session options, graphs and key-value pairs.
API.plain(93, 96, 98, 99, 100, 287, 300)(abi.release)
API.ignore(94)  # there is only one memory info
EP_API.plain(1, 17)(abi.release)  # both kinds of device


@API.plain(0)
def _create_status(code: Enum, message: bytes) -> int:
    return Status(code, message).given_away()


API.field(1, lambda status: status.code)
API.field(2, lambda status: status.message)


class Pairs(Object):
    """Key-value pairs, and session options, of which a plugin reads only the config entries."""

    def __init__(self, entries: Mapping[bytes, bytes]) -> None:
        super().__init__()
        self.entries = dict(entries)
        self.listed = abi.words([]), abi.words([])

    @classmethod
    def of(cls, entries: Mapping[str, str]) -> "Pairs":
        return cls({key.encode(): value.encode() for key, value in entries.items()})

    @classmethod
    def copied(cls, handle: int) -> "Pairs":
        return cls(abi.find(handle).entries if handle else {})

    def texts(self) -> dict[str, str]:
        return {key.decode(errors="replace"): value.decode(errors="replace") for key, value in self.entries.items()}


API.query(295)(lambda: Pairs({}).given_away())
EP_API.query(49)(lambda: Pairs({}).given_away())  # the config entries of the environment
API.getter(12, c_void_p, lambda options: Pairs(options.entries).given_away())
API.getter(379, c_void_p, lambda options: Pairs(options.entries).given_away())


@API.action(130, 296)
def _add_pair(pairs: Pairs, key: bytes, value: bytes) -> None:
    pairs.entries[key] = value


@API.plain(297)
def _get_value(pairs: Pairs, key: bytes) -> bytes | None:
    return pairs.entries.get(key)


@API.plain(298)
def _get_pairs(pairs: Pairs, keys: Address, values: Address, count: Address) -> None:
    pairs.listed = abi.words(list(pairs.entries)), abi.words(list(pairs.entries.values()))
    abi.store(keys, c_void_p, [ctypes.addressof(pairs.listed[0])])
    abi.store(values, c_void_p, [ctypes.addressof(pairs.listed[1])])
    abi.store(count, c_size_t, [len(pairs.entries)])


@API.query(237, c_int)
def _has_config_entry(options: Pairs, key: bytes) -> bool:
    return key in options.entries


@API.action(238)
def _get_config_entry(options: Pairs, key: bytes, out: Address, size: Address) -> None:
    text = options.entries[key] + b"\0"
    (room,) = abi.fetch(size, c_size_t, 1)
    abi.store(size, c_size_t, [len(text)])
    if out:
        copy_out(text, out, room)


def copy_out(contents: bytes, out: int, room: int) -> None:
    if room < len(contents):
        raise ValueError(f"there is room for {room} of {len(contents)} bytes")
    ctypes.memmove(out, contents, len(contents))


class Hardware(Object):
    KINDS = ("CPU", "GPU", "NPU")

    def __init__(self, kind: int, vendor_id: int, device_id: int, vendor: bytes, metadata: Pairs) -> None:
        super().__init__()
        self.kind, self.vendor_id, self.device_id = kind, vendor_id, device_id
        self.vendor, self.metadata = vendor, metadata


API.field(307, lambda hardware: hardware.kind)
API.field(308, lambda hardware: hardware.vendor_id)
API.field(309, lambda hardware: hardware.vendor)
API.field(310, lambda hardware: hardware.device_id)
API.field(311, lambda hardware: hardware.metadata)


@EP_API.query(16)
def _create_hardware(kind: Enum, vendor_id: Enum, device_id: Enum, vendor: bytes, metadata: Address) -> int:
    return Hardware(kind, vendor_id, device_id, vendor, Pairs.copied(metadata)).given_away()


class Offer(Object):
    """A plugin's offer to run on some hardware."""

    def __init__(self, hardware: Hardware, metadata: Pairs, options: Pairs) -> None:
        super().__init__()
        self.hardware, self.metadata, self.options = hardware, metadata, options


API.field(314, lambda offer: offer.metadata)
API.field(315, lambda offer: offer.options)
API.field(316, lambda offer: offer.hardware)
EP_API.action(5)(lambda: None)  # a device's own allocator is not used: tensors stay in host memory


@EP_API.query(0)
def _create_offer(_factory: Address, hardware: Hardware, metadata: Address, options: Address) -> int:
    return Offer(hardware, Pairs.copied(metadata), Pairs.copied(options)).given_away()


class Logger(Object):
    """Keeps a plugin's complaints, since they are its only account of why it declined a node."""

    def __init__(self) -> None:
        super().__init__()
        self.complaints: deque[str] = deque(maxlen=1000)


API.getter(248, c_int, lambda _: 0 if log.isEnabledFor(logging.DEBUG) else _WARNING)


@API.action(247)
def _log(logger: Logger, severity: Enum, message: bytes) -> None:
    text = message.decode(errors="replace")
    log.debug("%s", text)
    if severity >= _WARNING:
        logger.complaints.append(text)


HOST_MEMORY = Object()
_HOST_MEMORY_NAME = b"Cpu"


@API.query(69)
def _create_cpu_memory_info(_allocator: Enum, _memory: Enum) -> Object:
    return HOST_MEMORY


@API.query(320)
def _create_memory_info(
    _name: Address, _kind: Enum, _vendor: Enum, _device: Enum, _memory: Enum, _alignment: int, _allocator: Enum
) -> Object:
    return HOST_MEMORY


API.getter(71, c_void_p, lambda _: _HOST_MEMORY_NAME)
API.getter(194, c_void_p, lambda _: HOST_MEMORY)
for _slot in (72, 73, 74, 225):  # its id, memory type, allocator type and device type
    API.getter(_slot, c_int, lambda _: 0)


class Typed(Object):
    """Anything with a tensor type. It stands for its own type info and shape info too."""

    def __init__(self, dtype: DType, shape: Sequence[int]) -> None:
        super().__init__()
        self.dtype, self.shape = dtype, tuple(shape)


class Tensor(Typed):
    def __init__(self, array: Array) -> None:
        super().__init__(array.dtype, array.shape)
        self.array = np.require(array, requirements=["C", "A"])
        self.address = self.array.ctypes.data


def _type_of(typed: Typed) -> int:
    return Typed(typed.dtype, typed.shape).given_away()


API.getter(50, c_int, lambda _: True)
API.getter(51, c_void_p, lambda tensor: tensor.address)
API.getter(55, c_void_p, lambda typed: typed)
API.getter(56, c_int, lambda _: _TENSOR)
API.getter(60, c_int, lambda typed: dtypes.element(typed.dtype).code)
API.listing(61, lambda typed: typed.shape, c_int64)
API.getter(64, c_size_t, lambda typed: math.prod(typed.shape))
API.getter(65, c_void_p, _type_of)
API.getter(66, c_void_p, _type_of)
API.getter(67, c_int, lambda _: _TENSOR)
API.getter(318, c_size_t, lambda tensor: tensor.array.nbytes)
API.getter(378, c_void_p, lambda tensor: tensor.address)
API.field(390, lambda _: True)


@API.action(63)
def _get_symbolic_dims(typed: Typed, out: Address, room: int) -> None:
    abi.store(out, c_void_p, [b""] * min(room, len(typed.shape)))


class Call(Object):
    """The tensors of one run of a compiled graph."""

    def __init__(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        super().__init__()
        self.inputs: list[Any] = [*map(Tensor, inputs)]
        self.outputs: list[Any] = [*map(Tensor, outputs)]

    def input(self, index: int) -> Typed | None:
        return self.inputs[index]

    def output(self, index: int, shape: list[int]) -> Typed | None:
        output = self.outputs[index]
        # Some backends have no scalars, so only the sizes have to agree.
        if math.prod(shape) != math.prod(output.shape):
            raise ValueError(f"output {index} has the shape {list(output.shape)}, not {shape}")
        return output


API.getter(88, c_size_t, lambda call: len(call.inputs))
API.getter(89, c_size_t, lambda call: len(call.outputs))


@API.query(90)
def _get_input(call: Call, index: int) -> Typed | None:
    return call.input(index)


@API.query(91)
def _get_output(call: Call, index: int, dims: Address, rank: int) -> Typed | None:
    return call.output(index, abi.fetch(dims, c_int64, rank))
