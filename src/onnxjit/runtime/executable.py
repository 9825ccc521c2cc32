"""A plan made ready to run in this process, and the frames that bind it to particular shapes."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxjit.codegen import OUT_OF_BOUNDS, host
from onnxjit.errors import Fail
from onnxjit.runtime import threads
from onnxjit.runtime.memory import Arena, Bytes
from onnxjit.runtime.plan import Header, Kernel, Plan

_STATUS, _NEXT_TASK = int(Header.STATUS), int(Header.NEXT_TASK)
# Plans with the same kernels share their code, for as long as any of them lives.
_loaded_code: weakref.WeakValueDictionary[tuple[bytes, ...], host.Code] = weakref.WeakValueDictionary()


def _scaled(size: int, numerator: int, denominator: int) -> int:
    return int(np.float32(size) * np.float32(numerator / denominator))


class Binder:
    """Tests inputs against a plan's guards."""

    def __init__(self, plan: Plan, dtype_named: Callable[[str], np.dtype[Any]]) -> None:
        self._kinds = [entry and (dtype_named(entry.dtype), len(entry.shape)) for entry in plan.inputs]
        self.read = [i for i, entry in enumerate(plan.inputs) if entry and entry.elements is not None]
        self._read_sizes = [len(entry.elements) for entry in plan.inputs if entry and entry.elements is not None]
        namespace: dict[str, Any] = {"scale": _scaled}
        exec(plan.binder, namespace)  # only numbers and arithmetic; no text from the model
        self._bind = namespace["bind"]

    def __call__(self, inputs: Sequence[Any]) -> tuple[int, ...] | None:
        """The numbers that vary, or None if the plan does not serve these inputs."""
        if [(x.dtype, x.ndim) if type(x) is np.ndarray else None for x in inputs] != self._kinds:
            return None
        if [inputs[i].size for i in self.read] != self._read_sizes:
            return None
        shapes = [x.shape if type(x) is np.ndarray else () for x in inputs]
        return self._bind(shapes, {i: inputs[i].ravel().tolist() for i in self.read})


class Executable:
    def __init__(self, plan: Plan, weights: list[Bytes]) -> None:
        self.plan, self.weights = plan, weights
        self.kernels = [kernel for segment in plan.segments for kernel in segment.kernels]
        self.pool = threads.pool(plan.runner, plan.objects[: len(plan.runner)])
        self._arguments = np.array([word for kernel in self.kernels for word in kernel.arguments], np.int32)
        self._table = np.empty((len(self.kernels), threads.STEP_WORDS), np.int64)
        if self.kernels:
            objects = tuple(plan.objects[len(plan.runner) :])
            self._code = _loaded_code.get(objects) or _loaded_code.setdefault(objects, host.load(objects))
            address = functools.cache(self._code.address)
            sizes = [self._arguments.itemsize * len(kernel.arguments) for kernel in self.kernels]
            starts = itertools.accumulate(sizes, initial=self._arguments.ctypes.data)
            self._table[:] = [
                (address(kernel.name), start, kernel.tasks, kernel.work)
                for kernel, start in zip(self.kernels, starts, strict=False)
            ]

        addresses = [weight.ctypes.data for weight in weights]
        self.template = np.array(
            [0] * (Header.SIZE + plan.slots) + addresses + [0] * plan.varying + plan.fixed, np.int64
        )
        self.template[[Header.POOL, Header.STEPS, Header.SLOTS]] = (
            self.pool.address,
            self._table.ctypes.data,
            plan.slots,
        )
        first_varying = Header.SIZE + plan.slots + len(weights)
        self.varying = slice(first_varying, first_varying + plan.varying)


class Frame:
    """The words that one run at a time passes to an executable's kernels."""

    def __init__(self, executable: Executable, thread_count: int) -> None:
        self.executable, self._threads = executable, thread_count
        self._array = executable.template.copy()
        self._address = self._array.ctypes.data
        self.words = self._array.data  # indexing a memoryview is several times quicker than indexing an array
        self.words[Header.THREADS] = thread_count

    def bind(self, numbers: tuple[int, ...]) -> None:
        plan = self.executable.plan
        self._array[self.executable.varying] = numbers
        self.words[Header.SCRATCH_BYTES] = self.words[plan.scratch_bytes]
        self._bytes = self.words[plan.arena_bytes] + self._threads * self.words[plan.scratch_bytes]
        self._arena_address = -1

    def prepare(self, arena: Arena) -> None:
        address = arena.reserve(self._bytes)
        if address != self._arena_address:
            self.words[Header.ARENA] = address
            self.words[Header.SCRATCH] = address + self.words[self.executable.plan.arena_bytes]
            self._arena_address = address
        self.words[_NEXT_TASK] = 0  # the last run may have been stopped
        if self.executable.pool.size < self._threads:
            self.executable.pool.grow(self._threads)

    def run(self, objects: list[Any], first: int, stop: int) -> int:
        """Run kernels without the GIL, up to `stop` or for a while, and return the first unfinished one."""
        reached: int = self.executable.pool.run_steps(self._address, id(objects), first, stop)
        if status := self.words[_STATUS]:
            raise Fail(self._explain(self.executable.kernels[reached], status))
        return reached

    def _explain(self, kernel: Kernel, status: int) -> str:
        if status == OUT_OF_BOUNDS:
            raise SystemError(f"the kernel {kernel.name} for {', '.join(kernel.labels)} reached outside a buffer")
        label, operands, cause = kernel.failures[status - 1]
        types = (f"{dtype}[{','.join(str(self.words[word]) for word in shape)}]" for dtype, shape in operands)
        return f"{label} cannot run on ({', '.join(types)}): {cause.format(self.words[Header.CULPRIT])}"
