"""A stand-in for CuPy and cuBLAS, so that the CUDA provider's own code and kernels run on a machine with no GPU.

Every kernel is compiled to a cubin by NVRTC, and then by the host's C++ compiler. It checks nothing of CuPy itself.
"""

import contextlib
import ctypes
import functools
import itertools
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from onnxjit.providers.gpu import cublas, cuda, nvrtc

_loads = itertools.count()  # the dynamic loader knows a library by its path
_cubin = nvrtc.cubin
_captures = {}  # by the address of the stream


def install(patch):
    patch.setattr(cuda, "_cupy", lambda: _CUPY)
    patch.setattr(cublas, "library", _Cublas)
    patch.setattr(nvrtc, "cubin", _compiled)


@functools.cache
def _compiled(source, architecture):
    assert _cubin(source, architecture)[:4].tobytes() == b"\x7fELF"
    pointers = "".join(f", (unsigned *)arguments[{n}]" for n in range(1, source.count("__restrict__")))
    program = f"{source}static void call_kernel() {{ run((int *)arguments[0]{pointers}); }}"
    with tempfile.TemporaryDirectory() as folder:
        library, header = Path(folder, "kernel.so"), Path(__file__).with_suffix(".h")
        barriers = f"-DHAS_BARRIERS={int('__syncthreads' in source)}"
        command = ["c++", "-shared", "-fPIC", barriers, "-include", header, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=program.encode(), check=True)
        return np.fromfile(library, np.uint8)


def _enqueue(stream_address, work):
    _captures[stream_address].append(work) if stream_address in _captures else work()


class _Module:
    def load(self, code):
        with tempfile.NamedTemporaryFile(prefix=f"kernel{next(_loads)}-") as file:
            file.write(code)
            file.flush()
            self._library = ctypes.CDLL(file.name)

    def get_function(self, name):
        def launch(grid, block, arguments, stream):
            addresses = (ctypes.c_void_p * len(arguments))(*(x.data.ptr for x in arguments))

            def work():
                assert self._library.launch(*grid, addresses) == 0, "a barrier was not reached by all"

            _enqueue(stream.ptr, work)

        return launch


class _Stream(contextlib.nullcontext):
    def __init__(self, non_blocking=False):
        super().__init__()
        self.ptr = id(self) if non_blocking else 0

    def begin_capture(self):
        assert self.ptr
        _captures[self.ptr] = []

    def end_capture(self):
        captured = _captures.pop(self.ptr)

        def launch(stream):
            for work in captured:
                work()

        return SimpleNamespace(launch=launch)

    def synchronize(self):
        assert not _captures


_Stream.null = _Stream()


class _Device(contextlib.nullcontext):
    compute_capability = "90"

    def synchronize(self):
        assert not _captures


class _Pointer:
    def __init__(self, memory, offset):
        self.mem, self.ptr = memory, memory.ptr + offset

    def copy_from_host(self, address, size):
        ctypes.memmove(self.ptr, address, size)

    def copy_to_host(self, address, size):
        ctypes.memmove(address, self.ptr, size)

    def copy_from_device_async(self, source, size, stream):
        ctypes.memmove(self.ptr, source.ptr, size)


class _Array:
    def __init__(self, shape, dtype, memptr):
        self.shape, self.dtype, self.data = shape, dtype, memptr

    def __getitem__(self, tail):
        return _Array(None, self.dtype, _Pointer(self.data, tail.start))


def _unowned(address, size, owner, device):
    return SimpleNamespace(ptr=address, owner=owner)


def _zeros(size, dtype):
    host = np.zeros(size, dtype)
    return _Array((size,), dtype, _Pointer(_unowned(host.ctypes.data, size, host, 0), 0))


def _matrices(address, leading, stride, count, rows, columns, is_transposed):
    """Column-major, as BLAS has them."""
    stored = (columns, rows) if is_transposed else (rows, columns)
    assert leading >= stored[0]
    first = np.frombuffer((ctypes.c_float * 1).from_address(address), np.float32)
    matrices = np.lib.stride_tricks.as_strided(first, (count, *stored), (4 * stride, 4, 4 * leading))
    return matrices.mT if is_transposed else matrices


class _Cublas:
    def cublasCreate_v2(self, handle):
        return 0

    def cublasSetWorkspace_v2(self, handle, address, size):
        return 0

    def cublasSetStream_v2(self, handle, stream):
        self._stream = stream.value
        return 0

    def cublasSgemmStridedBatched(self, handle, *arguments):
        transa, transb, m, n, k, alpha, *rest, count = (getattr(x, "_obj", x).value for x in arguments)
        a, b = _matrices(*rest[:3], count, m, k, transa), _matrices(*rest[3:6], count, k, n, transb)
        beta, c = rest[6], _matrices(*rest[7:], count, m, n, False)
        assert (alpha, beta) == (1, 0)
        _enqueue(self._stream, lambda: np.copyto(c, a @ b))
        return 0


_CUPY = SimpleNamespace(
    zeros=_zeros,
    ndarray=_Array,
    cuda=SimpleNamespace(
        Device=_Device,
        Module=_Module,
        Stream=_Stream,
        MemoryPointer=_Pointer,
        UnownedMemory=_unowned,
        runtime=SimpleNamespace(getDeviceCount=lambda: 1),
    ),
)
