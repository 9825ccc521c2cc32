"""AVX-512 and VNNI code, whatever this machine's own processor has."""

import itertools

import pytest

from platforms import bochs, samples

SKYLAKE, ICE_LAKE = "corei7_skylake_x", "corei7_icelake_u"


@pytest.mark.parametrize(
    ("make", "processor", "cpu"),
    [
        *((make, "x86-64-v4", SKYLAKE) for make in samples.ALL),
        (samples.quantised, "x86-64-v4+avx512vnni", ICE_LAKE),
    ],
)
def test_exported_code(make, processor, cpu, tmp_path):
    sample = make()
    bochs.build(sample, processor, tmp_path)
    status, printed = bochs.boot(cpu, tmp_path)
    assert status == 0, printed
    outputs = bochs.tensors(printed)
    for feed in sample.feeds:
        sample.check(feed, itertools.islice(outputs, len(sample.model.graph.output)))
    if cpu == ICE_LAKE:
        status, printed = bochs.boot(SKYLAKE, tmp_path)
        assert status == 1 and processor.encode() in printed
