"""Code keys, and task grids that follow the number of threads."""

from dataclasses import dataclass

import numpy as np
import pytest
from comparing import normal
from kernel_support import check_kernel, small_numbers
from support import assert_same, loaded, parse, session

from onnxjit.codegen import targets
from onnxjit.compiler import pipeline
from onnxjit.compiler.cpu.kernels.find import Find
from onnxjit.compiler.cpu.keys import Description
from onnxjit.compiler.cpu.provider import CpuProvider
from onnxjit.compiler.loops.tensor import Tensor
from onnxjit.graph.dims import concrete
from onnxjit.graph.dtypes import BOOL
from onnxjit.providers.interface import Buffer
from onnxjit.runtime.cache import Cache
from onnxjit.runtime.weights import Weights
from onnxjit.settings import Settings


def calls_of(model, x, threads=2):
    graph = pipeline.first_region(loaded(model).graph, [x], Settings()).graph
    provider = CpuProvider(targets.select("avx2"), lambda _: True, Weights(Cache()), threads)
    return provider.lower(graph, [*map(Buffer.holding, graph.inputs)])[0]


@dataclass(eq=False)
class WithOption(Find):
    option: object


def key_with(option):
    mask = Tensor.of(Buffer(BOOL, 8), [8])
    return Description(WithOption(mask, mask, mask, option)).key


@pytest.mark.parametrize(("one", "other"), [(1, 2), (0.0, -0.0), ([1], [1, 1]), ("a", None), (range(2), range(3))])
def test_any_field_is_part_of_the_key(one, other):
    assert key_with(one) == key_with(one) != key_with(other)


@pytest.mark.parametrize("option", [frozenset([1]), np.zeros(2), len])
def test_a_field_that_no_key_can_hold_is_refused(option):
    with pytest.raises(TypeError, match="code key"):
        key_with(option)


def test_layers_that_differ_in_sizes_and_scales_are_written_once():
    def layer(rows, depth, columns, scale):
        text = f"(float[{rows},{depth}] x) => (y) {{ p = MatMul(x, w) t = Tanh(p) y = Mul(t, s) }}"
        (call,) = calls_of(parse(text, w=normal(depth, columns), s=np.float32(scale)), normal(rows, depth))
        return call

    small, large = layer(20, 24, 32, 0.3), layer(500, 100, 160, 0.7)
    assert small.routine is large.routine
    assert small.tasks < large.tasks


@pytest.mark.parametrize(
    ("body", "x", "w"),
    [
        ("y = MatMul(x, w)", (4, 384), (384, 1536)),
        ("y = Conv(x, w)", (1, 32, 34, 34), (32, 32, 3, 3)),
        ("y = RNN<hidden_size = 16>(x, w, w)", (3, 12, 16), (1, 16, 16)),
    ],
)
def test_more_threads_get_more_tasks_and_the_same_bits(body, x, w):
    model, x = parse(f"(float{list(x)} x) => (y) {{ {body} }}", w=normal(*w) / 8), normal(*x)
    few, many = (sum(call.tasks for call in calls_of(model, x, threads)) for threads in (2, 32))
    assert few < many
    alone, *teams = (session(model, threads=threads).run(None, {"x": x}) for threads in (1, 2, 7))
    for outputs in teams:
        assert_same(outputs, alone, 0, 0)


LAYERS_OF_FEW_TILES = {
    "query": ("y = MatMul(x, w)", (12, 384), (384, 192)),
    "batched": ("y = MatMul(x, w)", (3, 25, 384), (3, 384, 40)),
    "banded": ("y = MatMul(x, w)", (197, 256), (256, 64)),
    "winograd": ("y = Conv(x, w)", (1, 32, 34, 34), (32, 32, 3, 3)),
    "planar": ("y = Conv<group = 208>(x, w)", (1, 208, 18, 16), (208, 1, 3, 3)),
    "depthwise": ("t = Transpose<perm = [0,3,1,2]>(x) y = Conv<group = 256>(t, w)", (1, 18, 16, 256), (256, 1, 3, 3)),
}


@pytest.mark.parametrize(("body", "x", "w"), LAYERS_OF_FEW_TILES.values(), ids=LAYERS_OF_FEW_TILES)
def test_a_small_layer_keeps_many_threads_equally_busy(body, x, w, monkeypatch):
    model, x = parse(f"(float{list(x)} x) => (y) {{ {body} }}", w=normal(*w) / 8), normal(*x)
    tasks = max(calls_of(model, x, threads=16), key=lambda call: call.multiply_adds).tasks
    assert tasks / -(-tasks // 16) >= 14
    monkeypatch.setenv("ONNXJIT_CHECKED", "1")
    alone, *teams = (session(model, threads=threads).run(None, {"x": x}) for threads in (1, 3, 16, 23))
    for outputs in teams:
        assert_same(outputs, alone, 0, 0)


@pytest.mark.parametrize("dims", ["n", "1000000", "1,n"])
def test_a_whole_reduction_is_shared_out(dims):
    x = np.zeros([1] * dims.count(",") + [1_000_000], np.float32)
    calls = calls_of(parse(f"(float[{dims}] x) => (y) {{ y = ReduceSum(x) }}"), x)
    assert concrete(calls[0].tasks) >= 16


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax", "ReduceMin"])
def test_chunks_cover_a_reduction(op):
    model = parse(f"(float[20000] x) => (y) {{ y = {op}(x) }}")
    sizes = (20000, 0, 1, 8191, 8192, 8193, 3 * 8192)
    check_kernel("loop", model, *({"x": small_numbers(size, most=500)} for size in sizes))
