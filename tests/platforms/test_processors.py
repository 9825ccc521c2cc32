"""Other processors under qemu, which stops at an instruction that the chosen one lacks.

Emulating the compiler is slow, so most code is compiled here and served from a precompiled folder.
"""

import pytest

from platforms import machines, samples

# What `--for` calls each.
PROCESSORS = {
    "armv8-a": machines.on_arm("cortex-a53"),
    "armv8.4-a": machines.on_arm("neoverse-n1"),
    "armv8.6-a": machines.on_arm("max,pauth=off"),
    "x86-64-v2": machines.on_x86("Nehalem"),
    "x86-64-v2+avx": machines.on_x86("SandyBridge"),
}


@pytest.mark.parametrize("processor", PROCESSORS)
def test_precompiled_code_runs(processor, tmp_path):
    folder = samples.Folder(tmp_path)
    assert folder.check(PROCESSORS[processor], **folder.precompile(processor)) == processor


@pytest.mark.parametrize("processor", ["armv8.4-a", "x86-64-v2"])
def test_it_compiles_for_itself_beside_the_cache_of_another_processor(processor, tmp_path):
    folder = samples.Folder(tmp_path, [samples.quantised])
    assert folder.check(PROCESSORS[processor]) == processor
