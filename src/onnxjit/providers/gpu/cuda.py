"""`CUDAExecutionProvider`: NVIDIA GPUs, with CuPy for memory, launches and graphs.

All work goes to the legacy default stream, which orders it with other libraries' work unless they opt out.
"""

import contextlib
import functools
import importlib.util
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit.errors import InvalidArgument
from onnxjit.graph.dtypes import UINT8, Array, DType
from onnxjit.providers.gpu import cublas, nvrtc
from onnxjit.providers.gpu.device import Copy, Dispatch, Gpu, GpuArray, Handle, Memory, Span, round_up
from onnxjit.providers.gpu.program import Shader
from onnxjit.providers.gpu.provider import GpuProvider, device_index
from onnxjit.providers.gpu.traits import THREADS, Traits
from onnxjit.providers.interface import Unusable

# A kernel's arguments may take 4 KiB, which is far more than this many pointers.
TRAITS = Traits("cuda", max_buffers=128, max_bytes=(1 << 31) - 4, has_blas=True)
# CUDA 13 has no code generator, and cuBLAS no kernels, for anything before Turing.
_LEAST_CAPABILITY = 75


def is_available() -> bool:
    if importlib.util.find_spec("cupy") is None:
        return False
    return any(_capability(index) >= _LEAST_CAPABILITY for index in range(_device_count()))


def create(options: Mapping[str, str]) -> GpuProvider:
    return GpuProvider(device(device_index(options)))


@functools.cache
def device(index: int) -> "Cuda":
    if index >= (count := _device_count()):
        raise Unusable(f"there is no CUDA device {index}; this machine has {count}")
    if (capability := _capability(index)) < _LEAST_CAPABILITY:
        raise Unusable(
            f"CUDA device {index} has compute capability {capability / 10}, and CUDA 13 needs {_LEAST_CAPABILITY / 10};"
            " WebGpuExecutionProvider may reach it"
        )
    return Cuda(index)


def _capability(index: int) -> int:
    return int(_cupy().cuda.Device(index).compute_capability)


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise Unusable(f"CuPy is missing: pip install 'onnxjit[cuda]' ({error})") from error
    return cupy


def _device_count() -> int:
    runtime = _cupy().cuda.runtime
    try:
        return runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise Unusable(f"the NVIDIA driver is missing, too old, or has no device ({error})") from error


@dataclass
class _Recording:
    """Launched one by one at first. It becomes a graph on its second run, since many sizes come only once."""

    dispatches: Sequence[Dispatch]
    has_run: bool = False
    graph: Any = None


class Cuda(Gpu):
    """Its memory is flat CuPy arrays of bytes."""

    kind, traits = "cuda", TRAITS

    def __init__(self, index: int) -> None:
        super().__init__()
        self.cupy, self.index, self.name = _cupy(), index, f"CUDA device {index}"
        self._stream = self.cupy.cuda.Stream.null
        self._architecture = self.cupy.cuda.Device(index).compute_capability
        self.compiler = f"NVRTC {nvrtc.version()} for sm_{self._architecture}"
        with self.using():
            self._workspace = self.allocate(cublas.WORKSPACE_BYTES)
            self._blas = cublas.Cublas(self._workspace.data.ptr)

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        with super().using(), self.cupy.cuda.Device(self.index), self._stream:
            yield

    def build(self, source: str) -> Array:
        return nvrtc.cubin(source, self._architecture)

    def allocate(self, size: int, *, for_parameters: bool = False) -> Memory:
        return self.cupy.zeros(max(round_up(size), 4), UINT8)

    def write(self, memory: Memory, data: Array) -> None:
        memory.data.copy_from_host(data.ctypes.data, data.size)

    def load(self, shader: Shader) -> Handle:
        assert not isinstance(shader["code"], str)
        module = self.cupy.cuda.Module()
        module.load(shader["code"].tobytes())
        return module.get_function("run")

    def bind(self, kernel: Handle | None, parameters: Span, buffers: Sequence[Memory]) -> Handle:
        return kernel, (parameters.memory[parameters.start :], *buffers)

    def record(self, dispatches: Sequence[Dispatch]) -> Handle:
        return _Recording(dispatches) if dispatches else None

    def submit(
        self, before: Sequence[Copy], work: Handle | None, after: Sequence[Copy], reads: Sequence[tuple[Memory, int]]
    ) -> list[Array]:
        self._copy(before)
        if work:
            self._play(work)
        self._copy(after)
        # The caller may go on to use its own memory on any stream.
        self._stream.synchronize()
        arrays = [np.empty(size, UINT8) for _, size in reads]
        for (memory, size), array in zip(reads, arrays, strict=True):
            memory.data.copy_to_host(array.ctypes.data, size)
        return arrays

    def _copy(self, copies: Sequence[Copy]) -> None:
        for source, destination, size in copies:
            destination.data.copy_from_device_async(source.data, size, self._stream)

    def _play(self, work: _Recording) -> None:
        if not work.has_run:
            self._launch(work.dispatches, self._stream)
            work.has_run = True
            return
        if work.graph is None:
            capturing = self.cupy.cuda.Stream(non_blocking=True)  # the default stream cannot capture
            capturing.begin_capture()
            try:
                self._launch(work.dispatches, capturing)
            finally:
                graph = capturing.end_capture()
            work.graph = graph
        work.graph.launch(self._stream)

    def _launch(self, dispatches: Sequence[Dispatch], stream: Any) -> None:
        for (kernel, arguments), groups, parameters in dispatches:
            if kernel is None:
                self._blas.multiply([memory.data.ptr for memory in arguments[1:]], parameters, stream.ptr)
            else:
                kernel((groups,), (THREADS,), arguments, stream=stream)

    def synchronize(self) -> None:
        with self.using():
            self.cupy.cuda.Device(self.index).synchronize()

    def array(self, memory: Memory, shape: tuple[int, ...], dtype: DType) -> "CudaArray":
        return CudaArray(self, memory, tuple(shape), dtype)

    def at_address(self, address: int, shape: tuple[int, ...], dtype: DType) -> GpuArray:
        return self._view(address, None, shape, dtype)

    def from_dlpack(self, source: Any) -> GpuArray:
        with self.using():
            lent = self.cupy.from_dlpack(source)
        if not lent.flags.c_contiguous:
            raise InvalidArgument("a tensor that is shared through DLPack must be contiguous")
        return self._view(lent.data.ptr, lent, lent.shape, lent.dtype)

    def _view(self, address: int, owner: Any, shape: tuple[int, ...], dtype: DType) -> GpuArray:
        cuda, size = self.cupy.cuda, math.prod(shape) * dtype.itemsize
        with self.using():
            pointer = cuda.MemoryPointer(cuda.UnownedMemory(address, size, owner, self.index), 0)
            return self.array(self.cupy.ndarray((size,), UINT8, pointer), shape, dtype)


class CudaArray(GpuArray):
    device: Cuda

    def address(self) -> int:
        return self.memory.data.ptr

    def __dlpack__(self, **options: Any) -> Any:
        with self.device.using():
            return self.device.cupy.ndarray(self.shape, self.dtype, self.memory.data).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.memory.__dlpack_device__()
