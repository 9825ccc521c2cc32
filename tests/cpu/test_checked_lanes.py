"""Checked mode tests every lane of a strided, gathered or masked load."""

import ctypes

import numpy as np
import pytest

from onnxjit.codegen import host, llvm, targets
from onnxjit.codegen.function import Function
from onnxjit.codegen.memory import OUT_OF_BOUNDS
from onnxjit.codegen.vectors import F32, I64

# Each reads from `first` to `first + 6`.
LOADS = {
    "strided": lambda data, first, lanes: (data + first).strided(2, 4),
    "backwards": lambda data, first, lanes: (data + (first + 6)).strided(-2, 4),
    "gathered": lambda data, first, lanes: data.gather(lanes + first, lanes < 7),
    "masked": lambda data, first, lanes: data.load(first, 8, lanes < 7),
}


@pytest.mark.parametrize("kind", LOADS)
def test_a_load_that_leaves_its_buffer_fails(kind):
    f = Function("probe", targets.select(checked=True))
    data, first = f.pointer_parameter(F32, bounded=False), f.parameter()
    LOADS[kind]((data + 4).limited(10), first, f.constants(range(8), I64))
    routine = f.finish()
    code = host.load([llvm.compile_object(routine.source, f.target.machine)])
    probe = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)(code.address(routine.name))
    memory = np.zeros(32, np.float32)
    assert [probe(memory.ctypes.data, start) for start in (-1, 0, 3, 4)] == [OUT_OF_BOUNDS, 0, 0, OUT_OF_BOUNDS]
