import pytest

from onnxjit.codegen import llvm, processors, targets


@pytest.mark.skipif(processors.this().architecture != processors.X86, reason="LLVM misses some of Arm's features")
def test_the_features_are_those_that_llvm_finds():
    assert processors.this().features == processors.FEATURES[processors.X86] & llvm.detected_features()


def test_code_is_made_from_the_features_that_it_is_filed_under():
    assert llvm.host().features == processors.this().features


@pytest.mark.parametrize(
    ("name", "tiling"),
    [
        ("x86-64", "baseline"),
        ("x86-64-v2+avx", "avx"),
        ("x86-64-v3", "avx2"),
        ("x86-64-v3+avxvnni", "avx2-vnni"),
        ("x86-64-v4", "avx512"),
        ("x86-64-v4+avx512vnni", "avx512-vnni"),
        ("armv8-a", "neon"),
        ("armv8-a+dotprod", "neon-dot"),
        ("armv8.6-a", "neon-i8mm"),
    ],
)
def test_each_processor_has_its_name_and_tiling(name, tiling):
    processor = processors.parse(name)
    target = targets.select(processor=processor)
    assert (processor.name, target.name) == (name, tiling)
    assert target.machine.triple.startswith(processor.architecture) or "apple" in target.machine.triple
