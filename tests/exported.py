"""Calling an exported library from Python."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from onnxjit.graph import dtypes

STRICT = "CFLAGS=-O1 -std=c11 -Wall -Wextra -Werror"


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )

    @classmethod
    def of(cls, x):
        return cls(x.ctypes.data, dtypes.element(x.dtype).code, x.ndim, (ctypes.c_int64 * x.ndim)(*x.shape))

    def view(self):
        dtype, shape = dtypes.from_code(self.type), self.shape[: self.rank]
        size = int(np.prod(shape)) * dtype.itemsize
        return np.frombuffer((ctypes.c_char * size).from_address(self.data), dtype).reshape(shape)


class Port(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), *Tensor._fields_[1:])


class Refusal(Exception):
    pass


def make(folder, *arguments):
    done = subprocess.run(["make", "-C", folder, STRICT, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Library:
    def __init__(self, folder, name="model"):
        make(folder, f"lib{name}.so")
        self.weights, code = Path(folder, f"{name}.weights"), ctypes.CDLL(Path(folder, f"lib{name}.so").resolve())
        self.open, self.run, self.error, self.close = (code[f"{name}_{x}"] for x in ("open", "run", "error", "close"))
        self.open.restype, self.error.restype = ctypes.c_void_p, ctypes.c_char_p
        self.inputs, self.outputs = (_names(Port.in_dll(code, f"{name}_{x}")) for x in ("inputs", "outputs"))


def _names(first):
    ports, names = ctypes.pointer(first), []
    while (name := ports[len(names)].name) is not None:
        names.append(name.decode())
    return names


class Handle:
    def __init__(self, library, threads=2, weights=None):
        self._library, self._address = library, None
        self._address = ctypes.c_void_p(library.open(bytes(weights or library.weights), threads))
        if not self._address:
            raise Refusal(library.error(None).decode())

    def __del__(self):
        self._library.close(self._address)

    def call(self, tensors):
        """Views of the outputs."""
        outputs = (Tensor * len(self._library.outputs))()
        if self._library.run(self._address, (Tensor * len(tensors))(*tensors), outputs):
            raise Refusal(self._library.error(self._address).decode())
        return [output.view() for output in outputs]

    def run(self, feed):
        arrays = [np.asarray(feed[name], order="C") for name in self._library.inputs]
        return [output.copy() for output in self.call([*map(Tensor.of, arrays)])]
