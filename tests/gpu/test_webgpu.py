"""What is particular to WebGPU."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from comparing import whole
from gpu_support import WEBGPU, check, gpu_of, on_gpu, reasons
from support import parse

import onnxjit
from onnxjit.errors import EPFail, InvalidArgument, RuntimeException
from onnxjit.providers.gpu import webgpu
from onnxjit.providers.interface import Unusable


def test_it_is_listed_only_for_a_real_gpu():
    has_gpu = any(adapter.info["adapter_type"] != "CPU" for adapter in webgpu._adapters())
    assert (WEBGPU in onnxjit.get_available_providers()) == has_gpu


def test_bad_choices_of_adapter():
    with pytest.raises(Unusable, match="no adapter 99"):
        webgpu.create({"device_id": "99"})
    with pytest.raises(InvalidArgument, match="backend must be"):
        webgpu.create({"backend": "Glide"})


def test_of_two_ways_to_one_gpu_that_with_int64_comes_first(monkeypatch):
    def adapter(backend, kind, *features):
        return SimpleNamespace(info={"backend_type": backend, "adapter_type": kind}, features={*features})

    best, without, slower = [
        adapter("Vulkan", "DiscreteGPU", "shader-int64"),
        adapter("D3D12", "DiscreteGPU"),
        adapter("Vulkan", "IntegratedGPU", "shader-int64"),
    ]
    monkeypatch.setattr("wgpu.gpu.enumerate_adapters_sync", lambda: [slower, without, best])
    assert webgpu._adapters.__wrapped__() == [best, without, slower]


def test_a_device_without_int64_still_pads_and_pools(monkeypatch):
    gpu = gpu_of(WEBGPU)
    monkeypatch.setattr(gpu, "traits", gpu.traits._replace(has_int64=False))
    text = """(float[1,2,h,5] x, int64[2] i) => (y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w)
        p = AveragePool<kernel_shape = [2, 2], pads = [1, 1, 0, 0]>(c)
        y = Gather<axis = 1>(p, i) }"""
    feeds = {"x": whole(1, 2, 4, 5), "i": np.int64([1, -1])}
    session = check(WEBGPU, parse(text, w=whole(3, 2, 3, 3)), feeds, strict=False)
    assert reasons(session) == {"Gather": "this device has no 64-bit integers"}


def test_an_inexact_function_is_declined():
    session = check(WEBGPU, parse("(float[3] x) => (y) { y = Tan(x) }"), {"x": whole(3)}, rtol=1e-6, strict=False)
    assert reasons(session) == {"Tan": "this device has no accurate tan"}


def test_a_grid_may_be_wider_than_one_dimension_allows(monkeypatch):
    monkeypatch.setattr(webgpu, "_MAX_GRID_WIDTH", 3)
    check(WEBGPU, parse("(float[n] x) => (y) { y = Neg(x) }"), {"x": whole(7 * 256 - 1)})


def test_an_allocation_that_is_too_large():
    with pytest.raises(RuntimeException, match="out of memory"):
        gpu_of(WEBGPU).zeros((1 << 60,), np.dtype(np.uint8))


def test_a_lost_device(monkeypatch):
    gpu = webgpu.WebGpu(webgpu._adapters()[0], "webgpu", 0)
    monkeypatch.setattr(webgpu, "_device", lambda backend, index: gpu)
    session = check(WEBGPU, parse("(float[4] x) => (y) { y = Neg(x) }"), {"x": whole(4)})
    array = gpu.upload(whole(4))
    gpu._device.destroy()
    for use in (array.numpy, gpu.synchronize, lambda: session.run(None, {"x": whole(4)})):
        with pytest.raises(EPFail, match="failed or was lost"):
            use()


@pytest.mark.skipif(sys.platform == "win32", reason="wgpu's abort cannot be caught there")
@pytest.mark.parametrize("survived", [0, 1], ids=["work", "mapping"])
def test_a_device_that_is_lost_just_before_a_submit(monkeypatch, survived):
    gpu = webgpu.WebGpu(webgpu._adapters()[0], "webgpu", 0)
    with monkeypatch.context() as patch:
        patch.setattr(webgpu, "_device", lambda backend, index: gpu)
        session = on_gpu(WEBGPU, model := parse("(float[4] x) => (y) { y = Neg(x) }"))
    submit, numbers = gpu._device.queue.submit, itertools.count()

    def lose_and_submit(commands):
        if next(numbers) == survived:
            gpu._device.destroy()
        submit(commands)

    monkeypatch.setattr(gpu._device.queue, "submit", lose_and_submit)
    for _ in range(2):
        with pytest.raises(EPFail, match="failed or was lost"):
            session.run(None, {"x": whole(4)})
    check(WEBGPU, model, {"x": whole(4)})  # on another device


def test_other_aborts_still_end_the_process():
    script = """if True:
        import os, threading
        from onnxjit.providers.gpu.aborts import survive
        survive(lambda: threading.Thread(target=os.abort).start() or threading.Event().wait())"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60, check=False)
    assert done.returncode not in (0, 1)
