"""How fast this processor can multiply and add: the yardstick for a kernel's speed."""

import ctypes
import functools
import timeit

import numpy as np

from onnxjit.codegen import host, llvm
from onnxjit.codegen.function import Function, Routine
from onnxjit.codegen.targets import Target
from onnxjit.codegen.vectors import F32, fma

# About a millisecond, so that some of the trials are not interrupted.
_ROUNDS = 500_000
_TRIALS = 40


def multiply_adds_per_second(target: Target) -> float:
    """In float32, on one core, with every operand in a register."""
    sums = target.tile_rows * target.tile_columns // target.lanes
    routine = _multiply_in_place(target, sums)
    code = host.load([llvm.compile_object(routine.source, target.machine)])
    loop = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(code.address(routine.name))
    numbers = np.zeros(sums * target.lanes, F32)
    seconds = min(timeit.repeat(functools.partial(loop, numbers.ctypes.data), number=1, repeat=_TRIALS))
    return _ROUNDS * numbers.size / seconds


def _multiply_in_place(target: Target, count: int) -> Routine:
    """The sums are independent, which hides each one's latency, and start from memory, so LLVM cannot merge them."""
    f, lanes = Function("peak", target), target.lanes
    numbers = f.pointer_parameter(F32, bounded=False)
    sums = [f.variable(numbers.load(index * lanes, lanes)) for index in range(count)]
    half = f.constant(0.5, F32, lanes)
    for _ in f.range(_ROUNDS):
        for total in sums:
            total.value = fma(total.value, half, half)
    for index, total in enumerate(sums):
        numbers[index * lanes] = total.value
    return f.finish()
