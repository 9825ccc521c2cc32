"""Vendors' provider libraries, and choosing providers by the hardware that they run on."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from onnxjit.api.enumeration import Enumeration
from onnxjit.api.misuse import SEE_MIGRATING, Misuse
from onnxjit.errors import InvalidArgument
from onnxjit.providers import registry
from onnxjit.providers.interface import Provider


class OrtHardwareDeviceType(Enumeration):
    CPU = 0
    GPU = 1
    NPU = 2


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType
    vendor: str
    vendor_id: int
    device_id: int
    metadata: dict[str, str]


@dataclass(frozen=True)
class OrtEpDevice:
    """One provider on one piece of hardware."""

    ep_name: str
    ep_vendor: str
    ep_metadata: dict[str, str]
    ep_options: dict[str, str]
    device: OrtHardwareDevice
    # The options that make the provider use this hardware.
    selection: dict[str, str] = field(default_factory=dict, repr=False)

    def memory_info(self, memory_type: int) -> None:
        """None, as for any provider that takes its inputs from the host's memory."""

    def create_sync_stream(self) -> NoReturn:
        raise Misuse(f"{self.ep_name} has no streams here; {SEE_MIGRATING}")


_DEVICE_OPTION = "onnxjit.device"


@dataclass(frozen=True)
class _Hosted:
    """The factory of a provider that registered libraries offer."""

    name: str

    def is_available(self) -> bool:
        return True

    def create(self, options: Mapping[str, str]) -> Provider:
        from onnxjit.providers.plugin import hosted, library

        remaining, offered = dict(options), library.devices()
        numbered = {str(n): device for n, device in enumerate(x for x in offered if x.ep_name == self.name)}
        if (number := remaining.pop(_DEVICE_OPTION, "0")) not in numbered:
            raise InvalidArgument(f"{self.name} has no device {number}")
        return hosted.provider(numbered[number], remaining)


def register_execution_provider_library(registration_name: str, library_path: str | os.PathLike[str]) -> None:
    """Load a plugin that was built for onnxruntime. Its providers can then be asked for by name or by device."""
    from onnxjit.providers.plugin import library

    library.register(registration_name, library_path)
    for name in _hosted_names():
        registry.register(name, _Hosted(name))


def unregister_execution_provider_library(registration_name: str) -> None:
    """Sessions that use the library keep working."""
    from onnxjit.providers.plugin import library

    before = _hosted_names()
    library.unregister(registration_name)
    for name in before - _hosted_names():
        registry.unregister(name)


def get_ep_devices() -> list[OrtEpDevice]:
    """The CPU, and then what the registered libraries offer."""
    from onnxjit.providers.plugin import hardware, library

    cpu = hardware.present()[0]
    processor = OrtHardwareDevice(OrtHardwareDeviceType.CPU, cpu.vendor.decode(), cpu.vendor_id, cpu.device_id, {})
    found = [OrtEpDevice(registry.CPU, "onnxjit", {}, {}, processor)]
    for x in library.devices():
        device = OrtHardwareDevice(OrtHardwareDeviceType[x.type], x.vendor, x.vendor_id, x.device_id, dict(x.metadata))
        selection = {_DEVICE_OPTION: str(sum(earlier.ep_name == x.ep_name for earlier in found))}
        found.append(OrtEpDevice(x.ep_name, x.ep_vendor, dict(x.ep_metadata), dict(x.ep_options), device, selection))
    return found


def get_hardware_devices() -> list[OrtHardwareDevice]:
    devices = (offer.device for offer in get_ep_devices())
    return list({(x.type, x.vendor_id, x.device_id): x for x in devices}.values())


def first_of_one_provider(ep_devices: Sequence[OrtEpDevice]) -> OrtEpDevice:
    if len(names := {device.ep_name for device in ep_devices}) != 1:
        raise InvalidArgument(f"the devices must all be those of one provider, not of {sorted(names)}")
    return ep_devices[0]


def _hosted_names() -> set[str]:
    from onnxjit.providers.plugin import library

    return {device.ep_name for device in library.devices()}
