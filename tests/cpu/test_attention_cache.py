"""Caches of keys and values: updated in place when past and present are bound to one buffer, and copied otherwise."""

import itertools

import numpy as np
import pytest
from comparing import normal
from kernel_support import check_kernel
from support import assert_same, parse, peer, plain, run_with_kernels, session, single_node

import onnxjit
from onnxjit.compiler import pipeline
from onnxjit.graph.operator import OPERATORS, Operator
from onnxjit.ops.attention_cache import update_cache_in_steps

CAPACITY = 500
CACHES = "{T}[1,2,c,16] past_k, {T}[1,2,c,16] past_v"
RESULTS = "({T}[1,n,?] y, {T}[1,2,?,16] present_k, {T}[1,2,?,16] present_v)"
MODELS = {
    "GroupQueryAttention": f"""({{T}}[1,n,64] q, {{T}}[1,n,32] k, {{T}}[1,n,32] v, {CACHES}, int32[1] last, int32 total)
        => {RESULTS} {{{{
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
            q, k, v, past_k, past_v, last, total) }}}}""",
    "MultiHeadAttention": f"""({{T}}[1,n,32] k, {{T}}[1,n,32] v, {CACHES}, int32[1] used) => {RESULTS} {{{{
        y, present_k, present_v = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(
            v, k, v, , , , past_k, past_v, used) }}}}""",
    "Attention": f"""({{T}}[1,4,n,16] q4, {{T}}[1,2,n,16] k4, {{T}}[1,2,n,16] v4, {CACHES}, int64[1] at, int64[1] count)
        => (y, present_k, present_v) {{{{
        present_k = TensorScatter(past_k, k4, at)
        present_v = TensorScatter(past_v, v4, at)
        y = Attention<is_causal=1>(q4, present_k, present_v, , , , count) }}}}""",
}


def step(start, end, dtype):
    """The feeds of any of the models, but for the caches."""
    new = end - start
    shapes = {"q": (1, new, 64), "k": (1, new, 32), "v": (1, new, 32)}
    shapes |= {"q4": (1, 4, new, 16), "k4": (1, 2, new, 16), "v4": (1, 2, new, 16)}
    feeds = {name: normal(*shape, seed=7 * end + n).astype(dtype) for n, (name, shape) in enumerate(shapes.items())}
    feeds |= {"last": np.int32([end - 1]), "total": np.array(end, np.int32), "used": np.int32([start])}
    return feeds | {"at": np.int64([start]), "count": np.int64([end])}


def run_in_place(compiled, feeds):
    """The attention's result, and the names of the kernels that ran."""
    binding, options, events = compiled.io_binding(), onnxjit.RunOptions(), []
    options.observe = events.append
    for port in compiled.get_inputs():
        binding.bind_cpu_input(port.name, feeds[port.name])
    binding.bind_output("y")
    for port in compiled.get_outputs()[1:]:
        past = feeds[port.name.replace("present", "past")]
        binding.bind_ortvalue_output(port.name, onnxjit.OrtValue.ortvalue_from_numpy(past))
    compiled.run_with_iobinding(binding, options)
    return binding.get_outputs()[0].numpy(), [event.kernel for event in events]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("op", MODELS)
def test_a_cache_that_is_bound_twice_is_appended_to_in_place(op, dtype, monkeypatch):
    model = parse(MODELS[op].format(T="float" if dtype == np.float32 else "float16"), opset=24)
    compiled, tolerance = session(model), 1e-5 if dtype == np.float32 else 1e-2
    caches = {name: np.full((1, 2, CAPACITY, 16), np.nan, dtype) for name in ("past_k", "past_v")}
    for start, end in [(0, 40), (40, 41), (41, 44), (44, CAPACITY - 1), (CAPACITY - 1, CAPACITY)]:
        feeds = step(start, end, dtype) | caches
        before = [cache.copy() for cache in caches.values()]
        copied, copying_kernels = run_with_kernels(compiled, feeds)
        assert_same(copied, plain(model, feeds), tolerance, tolerance)
        assert_same([*caches.values()], before, 0, 0)

        y, kernels = run_in_place(compiled, feeds)
        assert len(kernels) == len(copying_kernels) - 2
        assert np.isfinite(y).all()
        assert_same(y, copied[0], 0, 0)
        for cache, present in zip(caches.values(), copied[1:], strict=True):
            assert_same(cache[:, :, :end], present[:, :, :end], 0, 0)
            assert np.isnan(cache[:, :, end:]).all()
        # One plan serves every step.
        monkeypatch.setattr(pipeline, "plan", lambda *_, **__: pytest.fail("it compiled again"))


def test_keys_and_values_in_one_buffer_are_appended_to_in_place():
    text = """(float[1,n,8] x, float[2,1,2,c,16] past, int32[1] used) => (y, present) {
        y, present = com.microsoft.Attention<num_heads=2, past_present_share_buffer=1>(x, w, , , past, , used) }"""
    model = parse(text, w=normal(8, 96))
    compiled, feeds = session(model), {"x": normal(1, 2, 8), "past": normal(2, 1, 2, 9, 16), "used": np.int32([4])}
    want = plain(model, feeds)
    y, kernels = run_in_place(compiled, feeds)
    assert_same([y, feeds["past"]], want, 1e-5, 1e-5)
    assert not any(name.startswith("cachecopy") for name in kernels)


@pytest.mark.parametrize("op", ["GroupQueryAttention", "Attention"])
@pytest.mark.parametrize(("start", "end"), [(0, 130), (440, 441), (400, 403)])
def test_against_onnxruntime(op, start, end):
    model = parse(MODELS[op].format(T="float"), opset=24)
    feeds = step(start, end, np.float32) | {f"past_{x}": normal(1, 2, CAPACITY, 16, seed=ord(x)) for x in "kv"}
    assert_same(run_with_kernels(session(model), feeds)[0], peer(model, feeds), 1e-4, 1e-5)


@pytest.mark.parametrize("clears", [0, 1])
def test_updates_stay_inside_the_cache(clears, monkeypatch):
    monkeypatch.setitem(OPERATORS, "test.UpdateCache", OPERATORS["onnxjit.UpdateCache"])  # a model cannot name it

    def update(rows, length, capacity, *starts):
        tensors = {"past": normal(2, 3, rows, 20), "new": normal(2, 3, length, 20, seed=1)}
        return tensors | {"starts": np.int64(starts).reshape(2, 1, 1, 1), "capacity": np.array(capacity)}

    runs = [update(9, 3, 9, 0, 6), update(9, 3, 9, 7, 2**63 - 1), update(9, 1, 9, -(2**63), 8), update(9, 0, 9, 1, 2)]
    runs += [update(4, 3, 7, 4, 2), update(0, 3, 3, 0, 0), update(2, 2, 8, 5, 0)]
    check_kernel("scatter", single_node("test.UpdateCache", runs[0], clears=clears), *runs)

    counts = np.int64([[2, 0], [1, 9], [2**63 - 1, -5]]).reshape(3, 2, 1, 1, 1)
    runs = [run | {"evicted": evicted} for run, evicted in zip([update(9, 1, 9, 7, 3)] * 3, counts, strict=True)]
    check_kernel("eviction", single_node("test.UpdateCache", runs[0], clears=clears), *runs)

    # A provider that lacks the primitive gets the same.
    wants = [plain(single_node("test.UpdateCache", run, clears=clears), run) for run in runs]
    monkeypatch.setitem(OPERATORS, "test.InSteps", Operator("test.InSteps", expansion=update_cache_in_steps))
    assert_same([plain(single_node("test.InSteps", run, clears=clears), run) for run in runs], wants)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_a_window_slides_in_place(dtype):
    codes = ', kv_cache_bit_width=8, k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR"' if dtype == np.int8 else ""
    real, name = (np.float16, "float16") if dtype == np.float16 else (np.float32, "float")

    def model_of(attributes):
        text = f"""({name}[1,n,64] q, {name}[1,n,32] k, {name}[1,n,32] v, {CACHES}, int32[1] last, int32 total)
            => (y, present_k, present_v) {{{{ y, present_k, present_v = com.microsoft.GroupQueryAttention
            <num_heads=4, kv_num_heads=2, local_window_size=4{codes}{attributes}>
            (q, k, v, past_k, past_v, last, total, , , , , , scale, scale) }}}}"""
        return parse(text.format(T="int8" if codes else name), scale=np.float32([0.02]))

    whole, sliding = model_of(""), session(model_of(", sliding_window_cache=1"))
    pasts, windows = ({name: np.zeros((1, 2, rows, 16), dtype) for name in ("past_k", "past_v")} for rows in (0, 6))
    for start, end in itertools.pairwise([0, 3, *range(4, 12), 14, 30, 31]):
        want, pasts["past_k"], pasts["past_v"] = plain(whole, step(start, end, real) | pasts)
        y, kernels = run_in_place(sliding, step(start, end, real) | windows)
        assert_same(y, want, 1e-2 if real == np.float16 else 1e-5, 1e-5)
        assert sum(name.startswith("cachecopy") for name in kernels) == (0 if end - start == 1 else 2)
