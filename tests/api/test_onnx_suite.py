"""The operator tests that ship in the `onnx` package, run through `onnxjit.backend` with fixed and with open dims."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from support import assert_same, with_open_dims

from onnxjit import backend

EXCLUDED = [
    # The expected values come from one particular random generator.
    r"test_bernoulli",
    r"test_training_dropout(?!_zero_ratio)",
    # These spell LogSoftmax out as Log(ReduceSum(Exp(...))), whose own rounding cannot give the expected values.
    r"test_logsoftmax_small_log_probability.*_expanded",
]
# ONNX's own runner allows two units in the last place of a bfloat16.
BFLOAT16_RTOL = 2**-6


def load_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose while they compute what to expect
        cases = load_model_tests(kind="node")
    return [case for case in cases if not any(re.match(pattern, case.name) for pattern in EXCLUDED)]


def as_arrays(value):
    if isinstance(value, list):
        return [as_arrays(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


@pytest.mark.parametrize("case", load_cases(), ids=lambda case: case.name.removeprefix("test_"))
@pytest.mark.parametrize("dims", ["fixed", "open"])
def test_node(case, dims, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", "0")  # each model runs once, so writing its plans would only take time
    prepared = backend.prepare(with_open_dims(case.model) if dims == "open" else case.model)
    names = [port.name for port in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        results = prepared.run(dict(zip(names, map(as_arrays, inputs), strict=False)))
        for result, expected in zip(results, map(as_arrays, outputs), strict=True):
            is_bfloat16 = isinstance(expected, np.ndarray) and expected.dtype.name == "bfloat16"
            assert_same(result, expected, max(case.rtol, BFLOAT16_RTOL) if is_bfloat16 else case.rtol, case.atol)
