"""What is particular to CUDA."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from comparing import whole
from gpu_support import CUDA, ON_HARDWARE, check, gpu_of, spy
from support import assert_same, parse

from onnxjit import OrtValue
from onnxjit.compiler.gpu import lowering
from onnxjit.errors import EPFail
from onnxjit.providers.gpu import cuda, nvrtc
from onnxjit.providers.gpu.cuda import _cupy as import_cupy
from onnxjit.providers.gpu.nvrtc import cubin
from onnxjit.providers.interface import Unusable


@pytest.mark.parametrize("left", ["Identity", "Transpose<perm = [0, 2, 1]>"])
@pytest.mark.parametrize("right", ["Identity", "Transpose<perm = [0, 2, 1]>"])
def test_large_products_go_to_cublas_and_are_replayed(left, right, monkeypatch, empty_cache):
    monkeypatch.setattr(lowering, "_LARGE_PRODUCT", 1)
    multiplied = spy(monkeypatch, gpu_of(CUDA)._blas, "multiply")
    x, w = (whole(2, 6, 7) if left == "Identity" else whole(2, 7, 6)), whole(2, 7, 9)
    w = w if right == "Identity" else w.mT.copy()
    ports = f"float{[*x.shape]} x, float{[*w.shape]} w"
    model = parse(f"({ports}) => (y) {{ a = {left}(x) b = {right}(w) p = MatMul(a, b) y = Relu(p) }}")
    check(CUDA, model, *({"x": x + run, "w": w} for run in range(4)))
    assert len(multiplied) == 2  # the first run, and the capture


def test_memory_is_viewed_by_its_address():
    gpu = gpu_of(CUDA)
    owner = gpu.upload(whole(2, 3))
    assert_same(gpu.at_address(owner.address() + 12, (3,), owner.dtype).numpy(), whole(2, 3)[1])


def test_a_missing_package_or_device_is_named(monkeypatch):
    with pytest.raises(Unusable, match="no CUDA device 99"):
        cuda.device(99)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(Unusable, match="CuPy is missing"):
        import_cupy()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(Unusable, match="NVRTC library is missing"):
        nvrtc.version()


def test_a_device_from_before_turing_is_refused(monkeypatch):
    monkeypatch.setattr(cuda._cupy().cuda, "Device", lambda index: SimpleNamespace(compute_capability="61"))
    monkeypatch.setattr(cuda.importlib.util, "find_spec", lambda name: object())
    assert not cuda.is_available()
    with pytest.raises(Unusable, match=r"capability 6\.1, and CUDA 13 needs 7\.5"):
        cuda.device.__wrapped__(0)


def test_a_compiler_error_has_its_log():
    with pytest.raises(EPFail, match="nonsense"):
        cubin("nonsense x;", "90")


if ON_HARDWARE:

    def test_dlpack_shares_memory_both_ways():
        cupy = import_cupy()
        lent = cupy.asarray(whole(2, 3))
        value = OrtValue.from_dlpack(lent)
        value.update_inplace(np.ones((2, 3), np.float32))
        assert cupy.from_dlpack(value).data.ptr == lent.data.ptr
        assert_same(lent.get(), np.ones((2, 3), np.float32))
