"""Descriptions of devices and their memory. onnxjit plans its own memory, so of these only a device has any effect."""

import enum
from collections.abc import Mapping
from typing import Any, Self

from onnxjit.api.enumeration import Enumeration
from onnxjit.api.misuse import Misuse


class OrtAllocatorType(Enumeration):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(Enumeration):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(Enumeration):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemoryInfoDeviceType(Enumeration):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceVendorId(enum.IntEnum):
    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


class ArenaExtendStrategy(Enumeration):
    kNextPowerOfTwo = 0
    kSameAsRequested = 1


_CPU, _GPU, _FPGA, _NPU, _DML = range(5)
# The type and the vendor that each name stands for.
_DEVICES = {
    "cpu": (_CPU, OrtDeviceVendorId.NONE),
    "cuda": (_GPU, OrtDeviceVendorId.NVIDIA),
    "webgpu": (_GPU, OrtDeviceVendorId.NONE),
    "gpu": (_GPU, OrtDeviceVendorId.NONE),
    "dml": (_GPU, OrtDeviceVendorId.MICROSOFT),
    "npu": (_NPU, OrtDeviceVendorId.NONE),
    "cann": (_NPU, OrtDeviceVendorId.HUAWEI),
}
_ALLOCATORS = {"Cpu": "cpu", "Cuda": "cuda", "CudaPinned": "cuda", "DML": "dml", "WebGPU_Buffer": "webgpu"}


class OrtDevice:
    """Made by `make`, or from a type, a memory type, perhaps a vendor, and an index."""

    _type: int
    _vendor: int

    cpu = default_memory = staticmethod(lambda: _CPU)
    cuda = gpu = webgpu = staticmethod(lambda: _GPU)
    npu = cann = staticmethod(lambda: _NPU)
    fpga = staticmethod(lambda: _FPGA)
    dml = staticmethod(lambda: _DML)

    def __init__(self, *fields: Any) -> None:
        match fields:
            case [OrtDevice() as other]:
                vars(self).update(vars(other))
            case [kind, memory, index]:
                self._type, self._vendor = _DEVICES.get({_GPU: "cuda", _DML: "dml"}.get(kind, ""), (kind, 0))
                self._memory, self._index = memory, index
            case [_, _, _, _]:
                self._type, self._memory, self._vendor, self._index = fields
            case _:
                raise TypeError("use OrtDevice.make(name, device_id)")

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> Self:
        kind, vendor = _named(ort_device_name)
        return cls(kind, OrtDeviceMemoryType.DEFAULT, vendor if vendor_id < 0 else vendor_id, device_id)

    def device_id(self) -> int:
        return int(self._index)

    def device_type(self) -> int:
        return int(self._type)

    def device_vendor_id(self) -> int:
        return int(self._vendor)

    def device_mem_type(self) -> int:
        return int(self._memory)

    vendor_id, mem_type = device_vendor_id, device_mem_type

    @property
    def name(self) -> str:
        """As `OrtValue` takes it."""
        if self._type == _CPU or self._memory == OrtDeviceMemoryType.HOST_ACCESSIBLE:
            return "cpu"
        names = (name for name, device in _DEVICES.items() if device == (self._type, self._vendor))
        return next(names, f"type {self._type} of vendor {self._vendor:#x}")

    def _get_c_device(self) -> Self:
        return self

    _ort_device = property(_get_c_device)


def _named(device_type: str) -> tuple[int, int]:
    if device_type not in _DEVICES:
        raise Misuse(f"Unsupported device type: {device_type}. The types are {list(_DEVICES)}")
    return _DEVICES[device_type]


def get_ort_device_type(device_type: str) -> int:
    return _DML if device_type == "dml" else _named(device_type)[0]


def get_vendor_id_for_device_type(device_type: str) -> OrtDeviceVendorId | None:
    return _DEVICES[device_type][1] if device_type in ("cuda", "dml", "cann", "webgpu") else None


class OrtMemoryInfo:
    def __init__(self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType, /) -> None:
        if name not in _ALLOCATORS:
            raise Misuse(f"there is no allocator {name!r}, only {list(_ALLOCATORS)}; use create_v2 for another")
        kind, vendor = _DEVICES[_ALLOCATORS[name]]
        memory = OrtDeviceMemoryType.HOST_ACCESSIBLE if name == "CudaPinned" else OrtDeviceMemoryType.DEFAULT
        self.name, self.allocator_type, self.mem_type = name, allocator_type, mem_type
        self.device = OrtDevice(kind, memory, vendor, device_id)

    @classmethod
    def create_v2(
        cls,
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
        /,
    ) -> Self:
        info = cls("Cpu", allocator_type, device_id, OrtMemType.DEFAULT)
        info.name, info.device = name, OrtDevice(device_type, device_mem_type, vendor_id, device_id)
        return info

    @property
    def device_id(self) -> int:
        return self.device.device_id()

    @property
    def device_vendor_id(self) -> int:
        return self.device.device_vendor_id()

    @property
    def device_mem_type(self) -> OrtDeviceMemoryType:
        return OrtDeviceMemoryType(self.device.device_mem_type())


def host_memory() -> OrtMemoryInfo:
    return OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


class OrtArenaCfg:
    """Made from a dict of these options, or from the first four."""

    max_mem = 0
    arena_extend_strategy = -1
    initial_chunk_size_bytes = -1
    max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = -1
    max_power_of_two_extend_bytes = -1

    def __init__(self, *options: Any) -> None:
        names = [name for name in vars(OrtArenaCfg) if not name.startswith("_")]
        match options:
            case [Mapping() as given]:
                if unknown := given.keys() - set(names):
                    raise Misuse(f"Invalid OrtArenaCfg option: {', '.join(unknown)}")
                vars(self).update(given)
            case [_, _, _, _]:
                vars(self).update(zip(names, options, strict=False))
            case _:
                raise TypeError(f"OrtArenaCfg takes a dict, or {', '.join(names[:4])}")


def create_and_register_allocator(mem_info: OrtMemoryInfo, arena_cfg: OrtArenaCfg | None) -> None:
    """No effect."""


def create_and_register_allocator_v2(
    provider_type: str, mem_info: OrtMemoryInfo, options: Mapping[str, str], arena_cfg: OrtArenaCfg | None
) -> None:
    """No effect."""
