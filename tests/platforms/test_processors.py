"""Other processors under qemu, which stops at an instruction that the chosen one lacks.

Emulating the compiler is slow, so most code is compiled here and served from a precompiled folder.
"""

import pytest

from platforms import machines, samples

MACH_O_FOR_ARM = bytes.fromhex("cffaedfe 0c000001")
# What `--for` calls each.
PROCESSORS = {
    "armv8-a": machines.on_arm("cortex-a53"),
    "armv8.4-a": machines.on_arm("neoverse-n1"),
    "armv8.6-a": machines.on_arm("max,pauth=off"),
    "x86-64-v2": machines.on_x86("Nehalem"),
    "x86-64-v2+avx": machines.on_x86("SandyBridge"),
}


@pytest.mark.parametrize("processor", PROCESSORS)
def test_precompiled_code(processor, tmp_path):
    folder = samples.Folder(tmp_path)
    assert folder.check(PROCESSORS[processor], **folder.precompile(processor))["processor"] == processor


@pytest.mark.parametrize("processor", ["armv8.4-a", "x86-64-v2"])
def test_it_compiles_for_itself_beside_the_cache_of_another_processor(processor, tmp_path):
    folder = samples.Folder(tmp_path, [samples.quantised])
    folder.check(machines.THIS_PYTHON)
    assert folder.check(PROCESSORS[processor], PYTHONWARNINGS="ignore:the cache")["processor"] == processor


def test_code_for_a_mac(tmp_path):
    folder = samples.Folder(tmp_path)
    environment = folder.precompile("armv8.4-a", machines.THIS_PYTHON.as_a_mac())
    plans = [path.read_bytes() for path in tmp_path.glob("compiled/*/plan-*")]
    assert plans and all(MACH_O_FOR_ARM in plan and b"\x7fELF" not in plan for plan in plans)
    # An M1 has more of Armv8.4 than qemu's Neoverse N1, and code for a Mac uses it.
    folder.check(PROCESSORS["armv8.6-a"].as_a_mac(), **environment)
