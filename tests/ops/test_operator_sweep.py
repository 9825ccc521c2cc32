"""The benchmark of single operators covers the table, and would notice a wrong result."""

import numpy as np
import pytest

import onnxjit.ops.catalogue  # noqa: F401 (defines the operators)
from benchmarks.operator_cases import CASES, UNTIMED
from benchmarks.operators import disagreement, race
from onnxjit.graph.operator import CUSTOM, OPERATORS


def test_every_operator_has_a_case_or_a_reason_for_none():
    timed = set().union(*(case.operators() for case in CASES.values()))
    untimed = set(" ".join(UNTIMED.values()).split())
    public = {op for op in OPERATORS.keys() - CUSTOM if not op.startswith(("onnxjit.", "example."))}
    assert public - timed == untimed


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
def test_a_few_wrong_elements_are_noticed(dtype):
    want = np.arange(1000).astype(dtype) % 100
    assert disagreement(want.copy(), want) is None
    assert disagreement(np.where(np.arange(1000) == 7, 9, want).astype(dtype), want)
    assert disagreement(want[1:], want)


def test_a_case_runs_on_both_runtimes():
    result = race("Clip", CASES["Clip/fed"], threads=1, turns=1, is_open=True)
    assert result.speed > 0 and not result.leaves_native_code
