"""The hardware that plugins are invited to run on."""

import functools
from pathlib import Path

from onnxjit.providers.plugin.host import Hardware, Pairs

_VENDORS = {0x8086: b"Intel", 0x1022: b"AMD", 0x1002: b"AMD", 0x10DE: b"NVIDIA"}
_CPU_VENDOR_IDS = {"GenuineIntel": 0x8086, "AuthenticAMD": 0x1022}
_PCI_DEVICES = {"GPU": "drm/renderD*/device", "NPU": "accel/accel*/device"}


@functools.cache
def present() -> list[Hardware]:
    """The processor and, on Linux, the GPUs and NPUs on the PCI bus."""
    found = [_hardware("CPU", _cpu_vendor_id(), 0)]
    for kind, pattern in _PCI_DEVICES.items():
        for folder in sorted(Path("/sys/class").glob(pattern)):
            try:
                vendor_id, device_id = (int((folder / name).read_text(), 16) for name in ("vendor", "device"))
            except (OSError, ValueError):
                continue
            found.append(_hardware(kind, vendor_id, device_id))
    return found


def _hardware(kind: str, vendor_id: int, device_id: int) -> Hardware:
    return Hardware(Hardware.KINDS.index(kind), vendor_id, device_id, _VENDORS.get(vendor_id, b""), Pairs({}))


def _cpu_vendor_id() -> int:
    try:
        description = Path("/proc/cpuinfo").read_text()
    except OSError:
        return 0
    return next((vendor_id for name, vendor_id in _CPU_VENDOR_IDS.items() if name in description), 0)
