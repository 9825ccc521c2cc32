"""The classes of onnxruntime's extension module, which libraries reach through `capi`, `_sess` and `_iobinding`.

Each only restates a public class in the extension's terms. `OrtValue` and `OrtDevice` serve at both levels.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from onnxjit.api.binding import IOBinding
from onnxjit.api.memory import OrtDevice
from onnxjit.api.misuse import Misuse
from onnxjit.api.options import RunOptions, SessionOptions
from onnxjit.api.session import InferenceSession
from onnxjit.api.values import OrtValue, at_address, find_device

# Properties there, and the methods that they stand for.
_PROPERTIES = {
    "inputs_meta": "get_inputs",
    "outputs_meta": "get_outputs",
    "overridable_initializers": "get_overridable_initializers",
    "model_meta": "get_modelmeta",
    "session_options": "get_session_options",
    "input_meminfos": "get_input_memory_infos",
    "output_meminfos": "get_output_memory_infos",
    "input_epdevices": "get_input_epdevices",
    "get_profiling_start_time_ns": "get_profiling_start_time_ns",
}


class OrtValueVector(list[OrtValue]):
    def push_back(self, value: Any, is_bool_tensor: bool = False) -> None:
        """An `OrtValue`, or a DLPack capsule."""
        self.append(value if isinstance(value, OrtValue) else OrtValue.from_dlpack(value, is_bool_tensor))

    def push_back_batch(
        self,
        tensors: Sequence[Any],
        addresses: Sequence[int],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        devices: Sequence[OrtDevice],
    ) -> None:
        """Views of the memory of `tensors`, which the caller keeps alive."""
        for address, dtype, shape, device in zip(addresses, dtypes, shapes, devices, strict=True):
            self.append(at_address(address, dtype, shape, find_device(device)))

    def dlpack_at(self, index: int) -> Any:
        return self[index].to_dlpack()

    def element_type_at(self, index: int) -> int:
        return self[index].element_type()

    def to_dlpacks(self, to_tensor: Callable[[Any], Any] | None) -> list[Any]:
        capsules = [value.to_dlpack() for value in self]
        return list(map(to_tensor, capsules)) if to_tensor else capsules

    def reserve(self, size: int) -> None:
        """No effect."""

    def shrink_to_fit(self) -> None:
        """No effect."""


class SessionHandle:
    """A session's `_sess`."""

    def __init__(self, options: SessionOptions, model: str | bytes, is_path: bool, reads_config: bool) -> None:
        self._session = InferenceSession(model, options, read_config_from_model=reads_config)

    @classmethod
    def of(cls, session: InferenceSession) -> Self:
        handle = cls.__new__(cls)
        handle._session = session
        return handle

    def initialize_session(
        self, providers: Sequence[str], options: Sequence[Mapping[str, str]], disabled_optimizers: Iterable[str]
    ) -> None:
        self._session._disabled_optimizers = list(disabled_optimizers)
        self._session.set_providers(providers, options or None)

    def __getattr__(self, name: str) -> Any:
        # The class's own methods, since a subclass may have replaced them with ones that call `_sess`.
        method = getattr(InferenceSession, _PROPERTIES.get(name, name)).__get__(self._session)
        return method() if name in _PROPERTIES else method

    def run_with_ort_values(
        self, feed: Mapping[str, OrtValue], output_names: Sequence[str], run_options: RunOptions | None
    ) -> OrtValueVector:
        return OrtValueVector(InferenceSession.run_with_ort_values(self._session, output_names, feed, run_options))

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: list[OrtValue],
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """Outputs are written to `fetches`, or if that is empty, made on `fetch_devices` and appended to it."""
        if len(feed_names) != len(feeds) or len(fetches) not in (0, len(fetch_names)):
            raise Misuse("the names and the values differ in number")
        binding = IOBinding(self._session)
        for name, value in zip(feed_names, feeds, strict=True):
            binding.bind_ortvalue_input(name, value)
        for position, name in enumerate(fetch_names):
            if fetches:
                binding.bind_ortvalue_output(name, fetches[position])
            else:
                binding.bind_output(name, fetch_devices[position] if position < len(fetch_devices) else "cpu")
        binding._run(self._session, run_options)
        fetches[:] = [binding._outputs[name] for name in fetch_names]


class SessionIOBinding(IOBinding):
    """A binding's `_iobinding`."""

    def __init__(self, session: SessionHandle) -> None:
        super().__init__(session._session)

    @classmethod
    def of(cls, binding: IOBinding) -> Self:
        handle = cls.__new__(cls)
        handle.__dict__ = vars(binding)
        return handle

    def bind_input(self, name: str, array_or_device: Any, *buffer: Any) -> None:
        """`buffer` is an element type, a shape and an address."""
        if buffer:
            super().bind_input(name, array_or_device, 0, *buffer)
        else:
            self.bind_cpu_input(name, array_or_device)

    def bind_output(self, name: str, device: OrtDevice, *buffer: Any) -> None:  # type: ignore[override]
        super().bind_output(name, device, 0, *buffer)

    def get_outputs(self) -> OrtValueVector:
        return OrtValueVector(super().get_outputs())
