"""`IOBinding`: inputs and outputs that are named once and used for many runs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxjit.api import values
from onnxjit.api.misuse import Misuse, as_runtime_error
from onnxjit.api.values import OrtValue
from onnxjit.errors import Fail, InvalidArgument
from onnxjit.providers.interface import Device, DeviceArray

if TYPE_CHECKING:
    from onnxjit.api.handles import OrtValueVector, SessionIOBinding
    from onnxjit.api.memory import OrtDevice
    from onnxjit.api.options import RunOptions
    from onnxjit.api.session import InferenceSession


class IOBinding:
    """Bound memory is read, or written, each time that the session runs with this binding."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        # Both are in binding order. A device, or None for the host, stands for an output that the run allocates.
        self._buffers: dict[str, OrtValue | Device | None] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._has_all_inputs = False
        self._idle: list[_Destinations] = []  # replaced when an output is bound otherwise, or anything is cleared

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        ports = self._session._feeds.ports
        if name not in ports:
            raise Misuse(f"cannot bind {name!r}: the model's inputs are {list(ports)}")
        self._inputs[name] = _own_view(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.contents)

    def bind_input(
        self,
        name: str,
        device_type: str | OrtDevice,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = values.find_device(device_type, device_id)
        self.bind_ortvalue_input(name, values.at_address(buffer_ptr, element_type, shape, device))

    def bind_output(
        self,
        name: str,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run allocates the output on the device, or on the host if there is none."""
        if buffer_ptr is None:
            try:
                device = values.find_device(device_type, device_id)
            except InvalidArgument:
                device = None  # a program that was written for a GPU goes on, as its session did
            self._bind(name, device, OrtValue(None, "an output that has not been computed"))
            return
        if element_type is None or shape is None:
            raise ValueError(f"binding {name!r} to a buffer needs its element_type and shape")
        device = values.find_device(device_type, device_id)
        self.bind_ortvalue_output(name, values.at_address(buffer_ptr, element_type, shape, device))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind(name, ortvalue, ortvalue)

    def _bind(self, name: str, buffer: OrtValue | Device | None, output: OrtValue) -> None:
        if name not in self._buffers or self._buffers[name] is not buffer:
            self._buffers[name], self._idle = buffer, []
        self._outputs[name] = output

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        return self._iobinding.get_outputs()

    @property
    def _iobinding(self) -> SessionIOBinding:
        from onnxjit.api.handles import SessionIOBinding

        return SessionIOBinding.of(self)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [x.on_host() if _device_of(x) else copy.deepcopy(x.contents) for x in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._has_all_inputs, self._idle = False, []

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._outputs.clear()
        self._idle = []

    def synchronize_inputs(self) -> None:
        _synchronize(self._inputs.values())

    def synchronize_outputs(self) -> None:
        _synchronize(self._outputs.values())

    def _run(self, session: InferenceSession, run_options: RunOptions | None) -> None:
        if session is not self._session:
            raise ValueError("an IOBinding must be used with the session that made it")
        if not self._buffers:
            raise Misuse("no output is bound")
        if not self._has_all_inputs:
            if missing := session._feeds.missing(self._inputs):
                raise Misuse(f"the inputs {missing} are not bound")
            self._has_all_inputs = True
        # A run takes it for itself, and gives it back only if all went well.
        idle = self._idle
        try:
            prepared = idle.pop()
        except IndexError:
            prepared = _Destinations(session, self._buffers)
        try:
            results = session._run_bound(self._inputs, prepared.kept, prepared.offers, run_options)
        except (Fail, InvalidArgument) as error:
            raise as_runtime_error(error) from error
        ports = session._engine.manifest.outputs
        for name, position, view, buffer in prepared.bound:
            if view is None or results[position] is not view:
                _store(name, OrtValue(results[position], ports[position].type), buffer)
        for name, position, device in prepared.allocated:
            self._outputs[name] = OrtValue(values.moved(results[position], device), ports[position].type)
        idle.append(prepared)


class _Destinations:
    """Where a run's outputs go. It is worked out once for as long as the same outputs are bound."""

    def __init__(self, session: InferenceSession, buffers: Mapping[str, OrtValue | Device | None]) -> None:
        # Imported here, so that importing the package stays quick.
        from onnxjit.engine.offers import Offers

        self.kept: list[int] = []
        self.bound: list[tuple[str, int, Any, OrtValue]] = []
        self.allocated: list[tuple[str, int, Device | None]] = []
        for (name, buffer), position in zip(buffers.items(), session._positions(list(buffers)), strict=True):
            if _device_of(buffer):
                self.kept.append(position)
            if isinstance(buffer, OrtValue):
                self.bound.append((name, position, _own_view(buffer.contents), buffer))
            else:
                self.allocated.append((name, position, buffer))
        offered = {position: view for _, position, view, _ in self.bound if isinstance(view, np.ndarray)}
        self.offers = Offers(len(session.get_outputs()), offered) if offered else None


def _own_view(value: Any) -> Any:
    """An array's owner may give it another shape or type in place, but not this view."""
    return value.view() if isinstance(value, np.ndarray) else value


def _device_of(bound: Any) -> Device | None:
    contents = bound.contents if isinstance(bound, OrtValue) else bound
    if isinstance(contents, DeviceArray):
        return contents.device
    return contents if isinstance(contents, Device) else None


def _synchronize(bound: Iterable[Any]) -> None:
    for device in filter(None, set(map(_device_of, bound))):
        device.synchronize()


def _store(name: str, result: OrtValue, buffer: OrtValue) -> None:
    source, target = result.tensor(), buffer.tensor()
    if source is target:
        return
    if (source.dtype, source.shape) != (target.dtype, target.shape):
        raise Misuse(f"the output {name!r} is {values.describe(source)}, but is bound to {values.describe(target)}")
    values.fill(target, source)
