"""cuBLAS's batched product. It is called directly because CuPy refuses cuBLAS calls while a graph is captured."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from onnxjit.providers.interface import Unusable

# Given this much, cuBLAS allocates nothing during a capture.
WORKSPACE_BYTES = 32 << 20
_ALLOCATION_FAILED = 3


def library() -> Any:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise Unusable(f"the cuBLAS library is missing: pip install 'onnxjit[cuda]' ({error})") from error


class Cublas:
    """A handle on the current device."""

    def __init__(self, workspace: int) -> None:
        self._library, self._handle, self._workspace = library(), c_void_p(), workspace
        self._call("cublasCreate_v2", byref(self._handle))

    def multiply(self, addresses: Sequence[int], parameters: Sequence[int], stream: int) -> None:
        """The parameters are those of `BlasProduct`."""
        batches, rows, columns, depth, *layouts = parameters
        operands, are_transposed = [], []
        for number, address in enumerate(addresses):
            offset, batch_stride, line_stride, is_transposed = layouts[4 * number :][:4]
            operands.append([c_void_p(address + 4 * offset), c_int(line_stride), c_longlong(batch_stride)])
            are_transposed.append(c_int(is_transposed))
        left, right, result = operands
        self._call("cublasSetStream_v2", self._handle, c_void_p(stream))
        # Setting the stream resets the workspace.
        self._call("cublasSetWorkspace_v2", self._handle, c_void_p(self._workspace), c_size_t(WORKSPACE_BYTES))
        # To cuBLAS, whose lines are columns, every matrix is its transpose. So the operands change places.
        sizes = [are_transposed[1], are_transposed[0], c_int(columns), c_int(rows), c_int(depth)]
        matrices = [byref(c_float(1)), *right, *left, byref(c_float(0)), *result]
        self._call("cublasSgemmStridedBatched", self._handle, *sizes, *matrices, c_int(batches))

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise (MemoryError if status == _ALLOCATION_FAILED else RuntimeError)(f"{function} gave status {status}")
