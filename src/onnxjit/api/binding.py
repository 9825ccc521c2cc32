"""`IOBinding`: inputs and outputs that are named once and used for many runs."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from onnxjit.api import values
from onnxjit.api.misuse import Misuse
from onnxjit.api.values import OrtValue

if TYPE_CHECKING:
    from onnxjit.api.options import RunOptions
    from onnxjit.api.session import InferenceSession


class IOBinding:
    """Bound memory is read, or written, each time that the session runs with this binding."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        # Both are in binding order. None stands for an output that the run allocates.
        self._buffers: dict[str, OrtValue | None] = {}
        self._outputs: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        ports = self._session._feeds.ports
        if name not in ports:
            raise Misuse(f"cannot bind {name!r}: the model's inputs are {list(ports)}")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.contents)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        values.require_host(device_type)
        self.bind_ortvalue_input(name, values.at_address(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run allocates the output in host memory."""
        if buffer_ptr is None:
            self._buffers[name] = None
            self._outputs[name] = OrtValue(None, "an output that has not been computed")
            return
        if element_type is None or shape is None:
            raise ValueError(f"binding {name!r} to a buffer needs its element_type and shape")
        values.require_host(device_type)
        self.bind_ortvalue_output(name, values.at_address(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(output.contents) for output in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Host memory is always in step."""

    def synchronize_outputs(self) -> None:
        """Host memory is always in step."""

    def _run(self, session: InferenceSession, run_options: RunOptions | None) -> None:
        if session is not self._session:
            raise ValueError("an IOBinding must be used with the session that made it")
        if not self._buffers:
            raise Misuse("no output is bound")
        if missing := session._feeds.missing(self._inputs):
            raise Misuse(f"the inputs {missing} are not bound")
        results = session.run_with_ort_values(list(self._buffers), self._inputs, run_options)
        for (name, buffer), result in zip(self._buffers.items(), results, strict=True):
            if buffer is None:
                self._outputs[name] = result
            else:
                _store(name, result, buffer)


def _store(name: str, result: OrtValue, buffer: OrtValue) -> None:
    source, target = result.numpy(), buffer.numpy()
    if (source.dtype, source.shape) != (target.dtype, target.shape):
        raise Misuse(f"the output {name!r} is {values.describe(source)}, but is bound to {values.describe(target)}")
    values.fill(target, source)
