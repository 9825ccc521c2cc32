"""Running plans that have delegate steps, whose values may be in a device's memory."""

import time
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from onnxjit import limits
from onnxjit.engine.program import Program
from onnxjit.engine.settings import Control, StepEvent
from onnxjit.engine.workspace import Binding, Workspace, terminated
from onnxjit.errors import EPFail
from onnxjit.graph.dtypes import Array
from onnxjit.providers.interface import Device, DeviceArray, failures_of
from onnxjit.runtime.plan import Delegation, Slot

# The elements of an integer input up to this size may decide a shape, so guards have to see them.
_MAX_GUARDED_ELEMENTS = 2 * limits.MAX_RANK


class DelegatingWorkspace(Workspace):
    """A value moves to the host only if a step there reads it, and moves each way at most once in a region."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        # The device's copies of the present region's values, until the last delegate has read them.
        self._resident: dict[tuple[Slot, Device | None], DeviceArray] = {}

    def run(
        self, program: Program, bindings: dict[Program, Binding], inputs: Sequence[Any], control: Control
    ) -> tuple[list[Any], list[bool]]:
        try:
            outputs, fresh = super().run(program, bindings, inputs, control)
        finally:
            kept, self.kept = self.kept, ()
            self._resident.clear()
        fresh = list(fresh)
        for position, output in enumerate(outputs):
            if isinstance(output, DeviceArray):
                outputs[position] = _owned(output, fresh[position]) if position in kept else _downloaded(output)
                fresh[position] = True
        return outputs, fresh

    def _bind(self, program: Program, bindings: dict[Program, Binding], inputs: Sequence[Any]) -> Binding:
        return super()._bind(program, bindings, [_stand_in(x) if isinstance(x, DeviceArray) else x for x in inputs])

    def _run_region(self, binding: Binding, inputs: Sequence[Any], control: Control) -> list[Any]:
        self._resident.clear()
        inputs = list(inputs)
        for slot in binding.variant.executable.plan.read_on_host:
            if isinstance(array := inputs[slot], DeviceArray):
                self._resident[slot, array.device], inputs[slot] = array, _downloaded(array)
        return super()._run_region(binding, inputs, control)

    def _delegate(self, binding: Binding, index: int, step: Delegation, objects: list[Any], control: Control) -> None:
        delegate, device, turn = binding.variant.delegates[index]
        words, start = binding.frame.words, time.perf_counter()
        keep = [slot in step.read_again or self._stays(binding, step, slot) for slot in step.outputs]
        with failures_of(step.provider):
            operands = [self._operand(objects, slot, device, slot in step.read_again) for slot in step.inputs]
            with turn:
                results = delegate(operands, [words[word] for word in step.dims], keep)
        _check(step, results, binding.promised[index])
        for slot in step.inputs:
            if slot not in step.read_again:
                self._resident.pop((slot, device), None)
        for slot, result in zip(step.outputs, results, strict=True):
            if not isinstance(result, DeviceArray):
                objects[slot] = np.asarray(result, order="C")
                continue
            if slot in step.read_again:
                self._resident[slot, device] = result
            objects[slot] = _downloaded(result) if slot in step.read_on_host else result
        if control.observe:
            seconds = time.perf_counter() - start
            control.observe(
                StepEvent(step.kernel, step.provider, step.labels, start, seconds, words[step.multiply_adds])
            )
        if control.terminate:
            raise terminated()

    def _stays(self, binding: Binding, step: Delegation, slot: Slot) -> bool:
        """Whether an output of the region is better left on the device."""
        plan = binding.variant.executable.plan
        if slot in step.read_on_host:
            return False
        return plan.has_rest or any(plan.outputs[position] == slot for position in self.kept)

    def _operand(self, objects: list[Any], slot: Slot, device: Device | None, is_read_again: bool) -> Any:
        if (slot, device) in self._resident:
            return self._resident[slot, device]
        if isinstance(array := objects[slot], DeviceArray):
            if array.device is device:
                return array
            self._resident[slot, array.device], objects[slot] = array, _downloaded(array)
        if device and is_read_again:
            return self._resident.setdefault((slot, device), device.upload(objects[slot]))
        return objects[slot]


def _check(step: Delegation, results: Sequence[Any], promised: Collection[tuple[Slot, Any, Any]]) -> None:
    """Kernels read the results on trust."""
    planned = [f"{dtype}{list(shape)}" for _, shape, dtype in promised]
    given = [f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray | DeviceArray) else repr(type(x)) for x in results]
    if given != planned:
        raise EPFail(f"{step.provider} gave ({', '.join(given)}) where ({', '.join(planned)}) was planned")


def _downloaded(array: DeviceArray) -> Array:
    with failures_of(array.device.kind):
        result = np.asarray(array.numpy(), order="C")
    if (result.dtype, result.shape) != (array.dtype, tuple(array.shape)):
        raise EPFail(f"a {array.device.kind} array changed its type on the way to the host")
    return result


def _owned(array: DeviceArray, is_fresh: bool) -> DeviceArray:
    if is_fresh:
        return array
    with failures_of(array.device.kind):
        copy = array.device.zeros(array.shape, array.dtype)
        copy.update(array)
    return copy


def _stand_in(array: DeviceArray) -> Array:
    """What guards are tested on."""
    stand_in = np.broadcast_to(np.zeros((), array.dtype), array.shape)
    is_guarded = array.dtype.kind in "iub" and stand_in.size <= _MAX_GUARDED_ELEMENTS
    return _downloaded(array) if is_guarded else stand_in
