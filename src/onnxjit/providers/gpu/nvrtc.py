"""Compiling CUDA C, which needs no GPU. The result is a cubin, since a driver may be too old for this NVRTC's PTX."""

from typing import Any

import numpy as np

from onnxjit.errors import EPFail
from onnxjit.graph.dtypes import UINT8, Array
from onnxjit.providers.interface import Unusable


def version() -> str:
    try:
        return ".".join(map(str, _call("nvrtcVersion")))
    except (ImportError, RuntimeError) as error:
        raise Unusable(f"the NVRTC library is missing: pip install 'onnxjit[cuda]' ({error})") from error


def cubin(source: str, architecture: str) -> Array:
    """`architecture` is a compute capability without its point, such as "90"."""
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        _call("nvrtcCompileProgram", program, 1, [f"--gpu-architecture=sm_{architecture}".encode()])
        return np.frombuffer(_output("CUBIN", program), UINT8)
    except EPFail as error:
        log = _output("ProgramLog", program).decode(errors="replace").strip("\0\n")
        raise EPFail(f"{error}: {log}") from None
    finally:
        _call("nvrtcDestroyProgram", program)


def _output(kind: str, program: Any) -> bytearray:
    result = bytearray(*_call(f"nvrtcGet{kind}Size", program))
    _call(f"nvrtcGet{kind}", program, result)
    return result


def _call(function: str, *arguments: Any) -> list[Any]:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, function)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise EPFail(f"{function} failed with {status.name}")
    return results
