"""How many threads are worth running: one for each fast physical core that this process may use.

Two hyperthreads share one core's vector units, and every step waits for the tasks that an efficiency core has begun.
"""

import ctypes
import functools
import math
import os
import struct
import sys
from collections.abc import Callable
from pathlib import Path

# Of Windows' SYSTEM_CPU_SET_INFORMATION: its size, and the processor's group, number, core and efficiency class.
_CPU_SET = "<I8xHBB2xB"


def default_count() -> int:
    if sys.platform == "linux":
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = {_read(topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)}
        count = int(min(len(cores), quota(Path("/sys/fs/cgroup"), _read("/proc/self/cgroup"))))
    elif sys.platform == "darwin":
        count = fast_mac_cores(_sysctl)
    elif sys.platform == "win32":
        count = fast_windows_cores(*_cpu_sets_and_affinity())
    else:
        count = 0
    return count or os.cpu_count() or 1


def quota(root: Path, membership: str) -> float:
    """How many whole processors Linux's control groups allow. Each ancestor of a group limits it too."""
    limits = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:  # version 2
                limits.append(_read(root / folder / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                limits.append([_read(root / "cpu" / folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")])
    shares = [int(limit[0]) // int(limit[1]) for limit in limits if len(limit) == 2 and all(map(str.isdigit, limit))]
    return max(1, min(shares, default=math.inf))


def fast_mac_cores(sysctl: Callable[[str], bytes]) -> int:
    def number(name: str) -> int:
        return int.from_bytes(sysctl(name), "little")

    levels = (f"hw.perflevel{level}" for level in range(number("hw.nperflevels")))
    fast = (level for level in levels if not sysctl(f"{level}.name").startswith(b"Efficiency"))
    return sum(number(f"{level}.physicalcpu") for level in fast) or number("hw.physicalcpu")


def fast_windows_cores(cpu_sets: bytes, affinity: int | None) -> int:
    """`affinity` has a bit for each processor that may be used, and is None if all may."""
    classes, start = {}, 0
    while start < len(cpu_sets):
        size, group, processor, core, efficiency_class = struct.unpack_from(_CPU_SET, cpu_sets, start)
        if affinity is None or (group == 0 and affinity >> processor & 1):
            classes[group, core] = efficiency_class
        start += size
    slowest = min(classes.values(), default=0)
    return sum(kind > slowest for kind in classes.values()) or len(classes)


def _sysctl(name: str) -> bytes:
    """Empty if there is no such value."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    has_failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if has_failed else value.raw[: size.value]


if sys.platform == "win32":

    def _cpu_sets_and_affinity() -> tuple[bytes, int | None]:
        kernel, this_process = ctypes.WinDLL("kernel32"), ctypes.c_void_p(-1)
        size, allowed, present = ctypes.c_ulong(), ctypes.c_size_t(), ctypes.c_size_t()
        kernel.GetSystemCpuSetInformation(None, 0, ctypes.byref(size), this_process, 0)
        cpu_sets = ctypes.create_string_buffer(size.value)
        is_filled = kernel.GetSystemCpuSetInformation(cpu_sets, size, ctypes.byref(size), this_process, 0)
        kernel.GetProcessAffinityMask(this_process, ctypes.byref(allowed), ctypes.byref(present))
        return cpu_sets.raw if is_filled else b"", None if allowed.value == present.value else allowed.value


@functools.cache
def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
