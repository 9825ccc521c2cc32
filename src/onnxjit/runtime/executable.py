"""A plan linked into this process."""

import ctypes
import functools
import weakref
from collections.abc import Iterable, Mapping

import numpy as np
import numpy.typing as npt

from onnxjit.codegen import host
from onnxjit.runtime import threads
from onnxjit.runtime.layout import Frame, Row
from onnxjit.runtime.memory import Bytes, address_of
from onnxjit.runtime.plan import KernelLaunch, Plan

_Bind = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
_Entry = ctypes.CFUNCTYPE(ctypes.c_int)  # takes a reference to a run; declaring that would slow every call
# Plans with the same routines share their code, for as long as any of them lives.
_loaded_code: weakref.WeakValueDictionary[tuple[bytes, ...], host.Code] = weakref.WeakValueDictionary()


def _load(objects: Iterable[bytes]) -> host.Code:
    key = tuple(objects)
    return _loaded_code.get(key) or _loaded_code.setdefault(key, host.load(key))


class Binder:
    """A plan's binder alone, which is all that it takes to tell whether the plan serves some arguments."""

    def __init__(self, plan: Plan) -> None:
        self._code = _load([plan.code[plan.binder]])
        self.address = self._code.address(plan.binder)
        self._words = np.array(plan.words, np.int64)

    def __call__(self, arguments: int) -> npt.NDArray[np.int64] | None:
        """The frame's words for an array of descriptors, or None if a guard fails."""
        frame = self._words.copy()
        return None if _Bind(self.address)(address_of(frame), arguments) else frame


class Executable:
    def __init__(self, plan: Plan, binder: Binder, weights: Mapping[str, Bytes]) -> None:
        self.plan, self.binder, self.weights = plan, binder, weights
        self.pool = threads.pool(plan)
        self._code = _load(code for name, code in plan.code.items() if name not in (plan.binder, plan.worker))
        address = functools.cache(self._code.address)
        self.entry = _Entry(address(plan.entry))

        self._operands = np.array([operand for step in plan.steps for operand in step.operands], np.int32)
        rows, operands = [], address_of(self._operands)
        for step in plan.steps:
            kernel = address(step.detail.name) if isinstance(step.detail, KernelLaunch) else 0
            rows.append((address(step.routine), operands, kernel))
            operands += self._operands.itemsize * len(step.operands)
        self._steps = np.array(rows, np.int64).reshape(-1, Row.SIZE)

        self._template = np.array(plan.words, np.int64)
        self._template[[Frame.STEPS, Frame.BINDER]] = address_of(self._steps), binder.address
        for word, key in plan.addresses:
            self._template[word] = address_of(weights[key])

    def new_frame(self, thread_count: int, arena_owner: int) -> npt.NDArray[np.int64]:
        frame = self._template.copy()
        frame[[Frame.THREADS, Frame.ARENA_OWNER]] = thread_count, arena_owner
        return frame
