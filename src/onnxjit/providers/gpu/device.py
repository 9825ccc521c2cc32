"""The little that a GPU's driver must do. Everything else is the same for WebGPU and CUDA."""

from __future__ import annotations

import contextlib
import math
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnxjit.errors import EPFail, Error, InvalidArgument, RuntimeException
from onnxjit.graph.dtypes import STRING, UINT8, Array, DType
from onnxjit.providers.gpu.program import Shader
from onnxjit.providers.gpu.traits import Traits
from onnxjit.providers.interface import Device, DeviceArray

# The driver's own objects.
Memory: TypeAlias = Any
Handle: TypeAlias = Any

# Each launch's parameters start at a multiple of this many bytes, as WebGPU requires.
PARAMETER_ALIGNMENT = 256


class Span(NamedTuple):
    memory: Memory
    start: int
    size: int  # in bytes


class Copy(NamedTuple):
    source: Memory
    destination: Memory
    size: int


class Dispatch(NamedTuple):
    bound: Handle
    groups: int
    parameters: Sequence[int]


class Gpu(Device):
    """Its abstract methods are called inside `using`."""

    name: str  # for messages
    compiler = ""  # whatever `build` depends on
    traits: Traits

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def build(self, source: str) -> str | Array:
        """What `load` takes, and the cache keeps."""
        return source

    @abstractmethod
    def allocate(self, size: int, *, for_parameters: bool = False) -> Memory:
        """Zeroed, in whole words, and at least one."""

    @abstractmethod
    def write(self, memory: Memory, data: Array) -> None:
        """The data is a flat array of bytes."""

    @abstractmethod
    def load(self, shader: Shader) -> Handle: ...

    @abstractmethod
    def bind(self, kernel: Handle | None, parameters: Span, buffers: Sequence[Memory]) -> Handle:
        """A kernel with its arguments. None stands for the library's matrix product."""

    def record(self, dispatches: Sequence[Dispatch]) -> Handle:
        """Work that may be submitted many times."""
        return dispatches

    @abstractmethod
    def submit(
        self, before: Sequence[Copy], work: Handle | None, after: Sequence[Copy], reads: Sequence[tuple[Memory, int]]
    ) -> list[Array]:
        """Copy, compute and copy again, then fetch the first bytes of each memory in `reads`."""

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        """One thread at a time, with the driver's errors put plainly."""
        with self._lock:
            try:
                yield
            except Error:
                raise
            except Exception as error:
                cause = " ".join(str(error).split())
                if self.is_out_of_memory(error):
                    raise RuntimeException(f"{self.name} is out of memory: {cause}") from error
                raise EPFail(f"{self.name} failed or was lost: {cause}") from error

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> GpuArray:
        if dtype == STRING:
            raise InvalidArgument(f"{self.kind} memory cannot hold strings")
        with self.using():
            return self.array(self.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)

    def array(self, memory: Memory, shape: tuple[int, ...], dtype: DType) -> GpuArray:
        return GpuArray(self, memory, tuple(shape), dtype)


@dataclass(eq=False)
class GpuArray(DeviceArray):
    device: Gpu
    memory: Memory
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> Array:
        with self.device.using():
            (data,) = self.device.submit([], None, [], [(self.memory, self.nbytes)])
        return data.view(self.dtype).reshape(self.shape)

    def update(self, source: Array | DeviceArray) -> None:
        if (source.dtype, source.shape) != (self.dtype, self.shape):
            raise InvalidArgument(f"{source.dtype}{[*source.shape]} cannot overwrite {self.dtype}{[*self.shape]}")
        with self.device.using():
            if isinstance(source, np.ndarray):
                self.device.write(self.memory, as_bytes(source))
            elif source is not self:
                assert isinstance(source, GpuArray)
                self.device.submit([Copy(source.memory, self.memory, self.nbytes)], None, [], [])


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(UINT8)


def round_up(size: int, multiple: int = 4) -> int:
    return -(-size // multiple) * multiple
