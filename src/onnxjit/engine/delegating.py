"""Running plans that have delegate steps, whose values may be in a device's memory."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit import limits
from onnxjit.engine.frames import FrameHandle, Root
from onnxjit.engine.heap import describe
from onnxjit.engine.offers import Offers
from onnxjit.engine.program import Program
from onnxjit.engine.workspace import Workspace
from onnxjit.errors import EPFail
from onnxjit.graph.dtypes import Array
from onnxjit.providers.interface import Device, DeviceArray, failures_of
from onnxjit.runtime.layout import Descriptor
from onnxjit.runtime.memory import WORDS, address_of
from onnxjit.runtime.plan import Delegation, Destination, Detail, Download
from onnxjit.settings import Control, StepEvent


class DelegatingWorkspace(Workspace):
    """A value moves to the CPU only if a step there reads it, and moves each way at most once in a region.

    A descriptor's value is a device array until the CPU needs it. Copies on devices are then kept beside it.
    """

    is_cpu_only = False

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._copies: dict[int, dict[Device | None, DeviceArray]] = {}
        self._fresh: dict[int, None] = {}  # a delegate's results, which nothing else refers to
        self.heap.tables += self._copies, self._fresh

    def run(self, program: Program, inputs: Sequence[Any], control: Control, offers: Offers | None = None) -> list[Any]:
        # A delegate may keep views of its inputs, so nothing is written in place.
        outputs = super().run(program, inputs, control)
        self.kept = ()
        self._copies.clear()
        return outputs

    def _put(self, descriptor: int, value: Any) -> None:
        if not isinstance(value, DeviceArray):
            super()._put(descriptor, value)
            return
        self._leave_on_device(descriptor, value)
        # These may decide a shape or a branch, so generated code has to see them.
        if value.dtype.kind in "iub" and np.prod(value.shape) <= limits.MAX_SYMBOLIC_ELEMENTS:
            self._value(descriptor)

    def _leave_on_device(self, descriptor: int, array: DeviceArray) -> None:
        describe(descriptor, array.dtype, tuple(array.shape), 0)
        self.heap.objects[descriptor] = array

    def _value(self, descriptor: int) -> Any:
        value = self.heap.share(descriptor)
        if isinstance(value, DeviceArray):
            self._copies.setdefault(descriptor, {})[value.device] = value
            value = self.heap.objects[descriptor] = _downloaded(value)
            WORDS[(descriptor >> 3) + Descriptor.DATA] = address_of(value)
        return value

    def _example(self, descriptor: int) -> Any:
        value = self.heap.view(descriptor)
        return np.broadcast_to(np.zeros((), value.dtype), value.shape) if isinstance(value, DeviceArray) else value

    def _outputs(self, root: Root) -> list[Any]:
        return [
            self._output(descriptor, position in self.kept) for position, descriptor in enumerate(root.results.tolist())
        ]

    def _output(self, descriptor: int, is_kept: bool) -> Any:
        value = self.heap.view(descriptor)
        is_own = descriptor in self._fresh and WORDS[(descriptor >> 3) + Descriptor.REFERENCES] == 1
        on_device = (
            value if isinstance(value, DeviceArray) else next(iter(self._copies.get(descriptor, {}).values()), None)
        )
        if is_kept and on_device is not None:
            value = on_device if is_own else _device_copy(on_device)
        elif isinstance(value, DeviceArray):
            value = _downloaded(value)
        elif not is_own:
            return self.heap.take(descriptor)
        self.heap.release(descriptor)
        return value

    def _do(self, frame: FrameHandle, step: Detail, control: Control) -> None:
        if isinstance(step, Download):
            for slot, address in step.inputs:
                if isinstance(self.heap.objects.get(frame.words[slot]), DeviceArray):
                    frame.words[address] = address_of(self._value(frame.words[slot]))
        elif isinstance(step, Delegation):
            self._delegate(frame, step, control)
        else:
            # NumPy's results may be views of its operands.
            self._fresh.clear()
            super()._do(frame, step, control)

    def _delegate(self, frame: FrameHandle, step: Delegation, control: Control) -> None:
        delegate, device, turn = frame.variant.delegates[frame.last_step]
        words, start = frame.words, time.perf_counter()
        leaves = [self._leaves(frame, destination) for destination in step.destinations]
        keep = [
            result.slot in step.read_again or (does and result.slot not in step.read_on_cpu)
            for result, does in zip(step.results, leaves, strict=True)
        ]
        with failures_of(step.provider):
            operands = [self._operand(words[slot], device, slot in step.read_again) for slot in step.inputs]
            with turn:
                values = delegate(operands, [words[word] for word in step.dims], keep)
        _check(frame, step, values)
        for slot in set(step.inputs).difference(step.read_again):
            self._copies.get(words[slot], {}).pop(device, None)
        for result, value, destination in zip(step.results, values, step.destinations, strict=True):
            descriptor = words[result.slot] = self.heap.new()
            self._fresh[descriptor] = None
            if isinstance(value, DeviceArray) and destination != Destination.PROGRAM and not frame.depth:
                self._leave_on_device(descriptor, value)
            else:
                self._put(descriptor, value)
            if result.slot in step.read_on_cpu:
                array = self._value(descriptor)
                if result.address is not None:
                    words[result.address] = address_of(array)
        if control.observe:
            seconds = time.perf_counter() - start
            control.observe(
                StepEvent(step.kernel, step.provider, step.labels, start, seconds, words[step.multiply_adds])
            )

    def _leaves(self, frame: FrameHandle, destination: int) -> bool:
        """Whether a result goes where it may be wanted on the device: to another program, or to a kept output."""
        return destination != Destination.NONE and (
            destination == Destination.PROGRAM or frame.depth > 0 or destination in self.kept
        )

    def _operand(self, descriptor: int, device: Device | None, is_read_again: bool) -> Any:
        value = self._copies.get(descriptor, {}).get(device) or self.heap.share(descriptor)
        if isinstance(value, DeviceArray) and value.device is device:
            return value
        value = self._value(descriptor)
        if device and is_read_again:
            return self._copies.setdefault(descriptor, {}).setdefault(device, device.upload(value))
        return value


def _check(frame: FrameHandle, step: Delegation, values: Sequence[Any]) -> None:
    """Kernels read the results on trust."""
    planned = [f"{x.type.dtype}{list(frame.shape(x.type))}" for x in step.results if x.type]
    actual = [f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray | DeviceArray) else repr(type(x)) for x in values]
    if actual != planned:
        raise EPFail(f"{step.provider} gave ({', '.join(actual)}) where ({', '.join(planned)}) was planned")


def _downloaded(array: DeviceArray) -> Array:
    with failures_of(array.device.kind):
        result = np.asarray(array.numpy(), order="C")
    if (result.dtype, result.shape) != (array.dtype, tuple(array.shape)):
        raise EPFail(f"a {array.device.kind} array changed its type on the way to the host")
    return result


def _device_copy(array: DeviceArray) -> DeviceArray:
    with failures_of(array.device.kind):
        copy = array.device.zeros(array.shape, array.dtype)
        copy.update(array)
    return copy
