"""`WebGpuExecutionProvider`: any vendor's GPU through Vulkan, Metal or Direct3D 12, by way of `wgpu`."""

import functools
import importlib.util
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.errors import InvalidArgument, RuntimeException
from onnxjit.graph.dtypes import UINT8, Array
from onnxjit.providers.gpu.aborts import survive
from onnxjit.providers.gpu.device import Copy, Dispatch, Gpu, Handle, Memory, Span, round_up
from onnxjit.providers.gpu.program import Shader
from onnxjit.providers.gpu.provider import GpuProvider, device_index
from onnxjit.providers.gpu.traits import Traits
from onnxjit.providers.interface import Unusable

_BACKENDS = ("D3D12", "Metal", "Vulkan")
_PREFERENCE = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
_INT64_FEATURE = "shader-int64"
_MAX_GRID_WIDTH = 65_535
_PROBE_STEPS = 100_000
_LOOP_PROBE = """
@group(0) @binding(0) var<uniform> steps: vec4<u32>;
@group(0) @binding(1) var<storage, read_write> result: array<u32>;
@compute @workgroup_size(1) fn run() {
    for (var step = 1u; step <= steps.x; step++) { result[0] = step; }
}
"""


def is_available() -> bool:
    """A software adapter is far slower than the CPU provider, so it does not count."""
    return importlib.util.find_spec("wgpu") is not None and not all(map(_is_software, _adapters()))


def create(options: Mapping[str, str]) -> GpuProvider:
    backend = options.get("backend")
    if backend not in (None, *_BACKENDS):
        raise InvalidArgument(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")
    return GpuProvider(_device(backend, device_index(options)))


def device(index: int) -> Gpu:
    return _device(None, index)


def _is_software(adapter: Any) -> bool:
    return adapter.info["adapter_type"] == "CPU"


@functools.cache
def _adapters() -> list[Any]:
    """Best first."""
    try:
        import wgpu
    except ImportError as error:
        raise Unusable("the wgpu package is missing: pip install 'onnxjit[webgpu]'") from error
    found = [adapter for adapter in wgpu.gpu.enumerate_adapters_sync() if adapter.info["backend_type"] in _BACKENDS]
    return sorted(found, key=_rank)


def _rank(adapter: Any) -> tuple[int, bool]:
    """Windows lists a GPU under Vulkan and under Direct3D 12, where wgpu's default shader compiler has no int64."""
    return _PREFERENCE.get(adapter.info["adapter_type"], 2), _INT64_FEATURE not in adapter.features


@functools.cache
def _device(backend: str | None, index: int) -> "WebGpu":
    adapters = [adapter for adapter in _adapters() if backend in (None, adapter.info["backend_type"])]
    if not adapters:
        raise Unusable(f"no {backend or 'Vulkan, Metal or Direct3D 12'} driver was found")
    if index >= len(adapters):
        raise Unusable(f"there is no adapter {index}; this machine has {len(adapters)}")
    gpu = WebGpu(adapters[index], "dml" if backend == "D3D12" else "webgpu", index)
    if _is_software(adapters[index]) and not gpu.finishes_long_loops():
        raise Unusable(f"{gpu.name} ends long loops early, which gives wrong results; it needs a newer Mesa")
    return gpu


class WebGpu(Gpu):
    def __init__(self, adapter: Any, kind: str, index: int) -> None:
        super().__init__()
        info, limits, features = adapter.info, adapter.limits, adapter.features & {_INT64_FEATURE}
        self.kind, self.index, self.name = kind, index, f"the WebGPU device {info['device']!r}"
        self._max_allocation = limits["max-buffer-size"]
        self.traits = Traits(
            "wgsl",
            max_buffers=limits["max-storage-buffers-per-shader-stage"],
            max_bytes=min(limits["max-storage-buffer-binding-size"], self._max_allocation, (1 << 31) - 4),
            has_int64=bool(features),
        )
        self._device = adapter.request_device_sync(required_features=list(features), required_limits=limits)
        self._staging: Memory = None

    def finishes_long_loops(self) -> bool:
        """Older versions of Mesa's software driver silently leave a loop after 65,535 iterations."""
        with self.using():
            steps, result = self.allocate(16, for_parameters=True), self.allocate(4)
            self.write(steps, np.array([_PROBE_STEPS], np.uint32).view(UINT8))
            bound = self.bind(self.load(Shader(code=_LOOP_PROBE, writes=[True])), Span(steps, 0, 16), [result])
            (reached,) = self.submit([], [Dispatch(bound, 1, [])], [], [(result, 4)])
        return reached.view(np.uint32)[0] == _PROBE_STEPS

    def allocate(self, size: int, *, for_parameters: bool = False) -> Memory:
        return self._buffer(size, "UNIFORM|COPY_DST" if for_parameters else "STORAGE|COPY_DST|COPY_SRC")

    def _buffer(self, size: int, usage: str) -> Memory:
        if size > self._max_allocation:
            raise RuntimeException(f"{self.name} is out of memory: {size} bytes are more than one buffer can hold")
        return self._device.create_buffer(size=max(round_up(size), 4), usage=usage)

    def is_out_of_memory(self, error: Exception) -> bool:
        return super().is_out_of_memory(error) or "not enough memory" in str(error).lower()

    def write(self, memory: Memory, data: Array) -> None:
        if data.size:
            whole_words = np.pad(data, (0, -data.size % 4)) if data.size % 4 else data
            self._device.queue.write_buffer(memory, 0, whole_words)

    def load(self, shader: Shader) -> Handle:
        kinds = ["uniform", *("storage" if is_written else "read-only-storage" for is_written in shader["writes"])]
        entries = [{"binding": n, "visibility": "COMPUTE", "buffer": {"type": kind}} for n, kind in enumerate(kinds)]
        layout = self._device.create_bind_group_layout(entries=entries)
        pipeline = self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self._device.create_shader_module(code=shader["code"]), "entry_point": "run"},
        )
        return pipeline, layout

    def bind(self, kernel: Handle, parameters: Span, buffers: Sequence[Memory]) -> Handle:
        pipeline, layout = kernel
        entries = [
            {"binding": number, "resource": {"buffer": memory, "offset": start, "size": size}}
            for number, (memory, start, size) in enumerate([parameters, *(Span(b, 0, b.size) for b in buffers)])
        ]
        return pipeline, self._device.create_bind_group(layout=layout, entries=entries)

    def submit(
        self, before: Sequence[Copy], work: Handle | None, after: Sequence[Copy], reads: Sequence[tuple[Memory, int]]
    ) -> list[Array]:
        *starts, total = itertools.accumulate((round_up(size) for _, size in reads), initial=0)
        if total and (self._staging is None or self._staging.size < total):
            self._staging = self._buffer(total, "MAP_READ|COPY_DST")
        encoder = self._device.create_command_encoder()

        def copy(source: Memory, destination: Memory, size: int, start: int = 0) -> None:
            if size:
                encoder.copy_buffer_to_buffer(source, 0, destination, start, round_up(size))

        for entry in before:
            copy(*entry)
        if work:
            _encode(encoder.begin_compute_pass(), work)
        for entry in after:
            copy(*entry)
        for (memory, size), start in zip(reads, starts, strict=True):
            copy(memory, self._staging, size, start)
        commands = encoder.finish()
        survive(lambda: self._device.queue.submit([commands]))
        return self._fetch([Span(self._staging, start, size) for (_, size), start in zip(reads, starts, strict=True)])

    def _fetch(self, spans: Sequence[Span]) -> list[Array]:
        if not any(span.size for span in spans):
            return [np.zeros(0, UINT8) for _ in spans]
        # If the wait is interrupted, the buffer stays half mapped, and so is not used again.
        staging, self._staging = self._staging, None
        survive(lambda: staging.map_async("READ")).sync_wait()  # asking for the mapping submits too
        mapped = np.frombuffer(staging.read_mapped(copy=False), UINT8)
        arrays = [mapped[start : start + size].copy() for _, start, size in spans]
        del mapped
        staging.unmap()
        self._staging = staging
        return arrays

    def synchronize(self) -> None:
        with self.using():
            self.submit([], None, [], [(self.allocate(4), 4)])  # a read waits for all that came before it


def _encode(compute_pass: Any, dispatches: Sequence[Dispatch]) -> None:
    for (pipeline, bind_group), groups, _ in dispatches:
        height = -(-groups // _MAX_GRID_WIDTH)
        compute_pass.set_pipeline(pipeline)
        compute_pass.set_bind_group(0, bind_group)
        compute_pass.dispatch_workgroups(-(-groups // height), height)
    compute_pass.end()
