"""Running a program. While the dims stay the same, a run only copies its inputs in and submits."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from onnxjit.errors import Fail
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array, DType
from onnxjit.graph.ir import TensorType, Value, failure
from onnxjit.providers.gpu.device import (
    PARAMETER_ALIGNMENT,
    Copy,
    Dispatch,
    Gpu,
    GpuArray,
    Handle,
    Memory,
    Span,
    as_bytes,
    round_up,
)
from onnxjit.providers.gpu.program import STATUS, Program, Type
from onnxjit.providers.interface import DeviceArray

_STATUS_BYTES = 4


class Execution:
    def __init__(self, gpu: Gpu, program: Program, kernels: Sequence[Handle], weights: Sequence[GpuArray]) -> None:
        self._gpu, self._program, self._kernels, self._weights = gpu, program, kernels, weights
        sizes = [round_up(4 * len(launch["parameters"]), PARAMETER_ALIGNMENT) for launch in program["launches"]]
        *starts, self._parameter_bytes = itertools.accumulate(sizes, initial=0)
        self._parameters = gpu.allocate(self._parameter_bytes, for_parameters=True)
        self._spans = [Span(self._parameters, start, size) for start, size in zip(starts, sizes, strict=True)]
        self._slots: list[Memory] = [gpu.allocate(_STATUS_BYTES), *(weight.memory for weight in weights)]
        self._first_shared = len(self._slots)
        self._slots += [None] * len(program["sizes"])
        self._capacities = [-1] * len(program["sizes"])
        self._bound: list[Handle] | None = None
        self._dims: list[int] | None = None
        self._work: Handle = None

    def __call__(
        self, inputs: Sequence[Array | DeviceArray], dims: Sequence[int], keep: Sequence[bool]
    ) -> list[Array | DeviceArray]:
        gpu, program = self._gpu, self._program
        with gpu.using():
            if list(dims) != self._dims:
                self._prepare(list(dims))
            before = []
            for x, slot in zip(inputs, program["inputs"], strict=True):
                if isinstance(x, np.ndarray):
                    gpu.write(self._slots[slot], as_bytes(x))
                else:
                    assert isinstance(x, GpuArray)
                    before.append(Copy(x.memory, self._slots[slot], x.nbytes))

            outputs = [gpu.array(self._slots[slot], *_resolved(type_, dims)) for slot, type_ in program["outputs"]]
            kept = {x: gpu.zeros(x.shape, x.dtype) for x in itertools.compress(outputs, keep)}
            after = [Copy(x.memory, copy.memory, x.nbytes) for x, copy in kept.items()]
            reads = [(x.memory, x.nbytes) for x in outputs if x not in kept]
            if program["failures"]:
                reads.append((self._slots[STATUS], _STATUS_BYTES))
            fetched = gpu.submit(before, self._work, after, reads)
            if program["failures"]:
                self._check(int(fetched.pop().view(np.int32)[0]), dims)
        return [kept[x] if x in kept else fetched.pop(0).view(x.dtype).reshape(x.shape) for x in outputs]

    def _prepare(self, dims: list[int]) -> None:
        gpu, launches = self._gpu, self._program["launches"]
        self._dims = self._work = None
        self._grow(dims)
        if self._bound is None:
            self._bound = [
                gpu.bind(
                    None if launch["shader"] is None else self._kernels[launch["shader"]],
                    span,
                    [self._slots[slot] for slot in launch["slots"]],
                )
                for launch, span in zip(launches, self._spans, strict=True)
            ]
        words, dispatches = np.zeros(self._parameter_bytes // 4, np.int64), []
        for launch, span, bound in zip(launches, self._spans, self._bound, strict=True):
            parameters = [dims[number] for number in launch["parameters"]]
            words[span.start // 4 :][: len(parameters)] = parameters
            if (groups := dims[launch["groups"]]) > 0:
                dispatches.append(Dispatch(bound, groups, parameters))
        gpu.write(self._parameters, as_bytes(words.astype(np.int32)))
        self._work, self._dims = gpu.record(dispatches), dims

    def _grow(self, dims: list[int]) -> None:
        for index, number in enumerate(self._program["sizes"]):
            needed, capacity = dims[number], self._capacities[index]
            if needed > capacity:
                # Room to spare keeps a length that grows with every run from binding everything anew each time.
                size = max(needed, min(math.ceil(capacity * 1.5), self._gpu.traits.max_bytes))
                slot = self._first_shared + index
                self._bound, self._slots[slot], self._capacities[index] = None, None, -1
                self._slots[slot], self._capacities[index] = self._gpu.allocate(size), size

    def _check(self, status: int, dims: Sequence[int]) -> None:
        if status:
            self._gpu.write(self._slots[STATUS], np.zeros(_STATUS_BYTES, np.uint8))
            label, types, cause = self._program["failures"][~status]
            operands = [Value(type=TensorType(dtype, shape)) for shape, dtype in (_resolved(x, dims) for x in types)]
            raise Fail(failure(label, operands, cause.replace("{} ", "")))


def _resolved(type_: Type, dims: Sequence[int]) -> tuple[tuple[int, ...], DType]:
    name, shape = type_
    return tuple(dims[number] for number in shape), dtypes.from_name(name)
