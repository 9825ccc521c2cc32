import math
import os
import struct

import pytest

from onnxjit.runtime import cores


@pytest.mark.linux
def test_the_default_count_follows_affinity():
    allowed = os.sched_getaffinity(0)
    assert 1 <= cores.default_count() <= len(allowed)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert cores.default_count() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def version_1(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "membership", "expected"),
    [
        ({}, "", math.inf),
        ({"cpu.max": "max 100000"}, "0::/", math.inf),
        ({"cpu.max": "250000 100000"}, "0::/", 2),
        ({"cpu.max": "20000 100000"}, "0::/", 1),
        ({"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, "0::/a/b", 3),
        (version_1("cpu", 400000), "3:cpu,cpuacct:/x", 4),
        (version_1("cpu", -1), "3:cpu:/", math.inf),
        (version_1("cpu", -1) | version_1("cpu/a/b", 200000), "4:memory:/\n3:cpuacct,cpu:/a/b\n0::/", 2),
        (version_1("cpu/a", 300000) | version_1("cpu/a/b", -1), "3:cpu:/a/b", 3),
        (version_1("cpu/a", 300000), "4:cpuset:/a\n3:cpu:/", math.inf),
    ],
)
def test_container_quotas(tmp_path, files, membership, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert cores.quota(tmp_path, membership) == expected


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([("Performance", 8), ("Efficiency", 2)], 8),
        ([("Super", 2), ("Performance", 4), ("Efficiency", 4)], 6),
        ([], 10),
    ],
)
def test_a_mac_leaves_out_its_efficiency_cores(levels, expected):
    values = {"hw.physicalcpu": struct.pack("<i", 10), "hw.nperflevels": struct.pack("<i", len(levels))}
    for level, (name, count) in enumerate(levels):
        values[f"hw.perflevel{level}.name"] = f"{name}\0".encode()
        values[f"hw.perflevel{level}.physicalcpu"] = struct.pack("<i", count)
    assert cores.fast_mac_cores(values.__getitem__) == expected


def cpu_sets(kinds, group=0):
    """Each core is a pair: how many threads it has, and its efficiency class."""
    records = []
    for threads, kind in kinds:
        first = len(records)
        records += [struct.pack("<3IH5B13x", 32, 0, 256, group, first + n, first, 0, 0, kind) for n in range(threads)]
    return b"".join(records)


HYBRID = cpu_sets([(2, 1)] * 6 + [(1, 0)] * 8)


@pytest.mark.parametrize(
    ("described", "affinity", "expected"),
    [
        (cpu_sets([(2, 0)] * 8), None, 8),
        (cpu_sets([(2, 0)] * 32) + cpu_sets([(2, 0)] * 32, group=1), None, 64),
        (HYBRID, None, 6),
        (HYBRID, 0b1111, 2),
        (HYBRID, 0b111 << 12, 3),
    ],
    ids=["hyperthreads", "two groups", "hybrid", "held to two cores", "held to efficiency cores"],
)
def test_windows_leaves_out_hyperthreads_and_efficiency_cores(described, affinity, expected):
    assert cores.fast_windows_cores(described, affinity) == expected
