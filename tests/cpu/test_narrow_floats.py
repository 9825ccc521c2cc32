"""float16 and bfloat16 are computed in float32, and rounded only at a Cast, in a cache and at the outputs."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from comparing import normal, on_every_target, whole
from kernel_support import check_kernel
from support import assert_same, loaded, parse, plain, run_with_kernels, session, single_node, with_open_dims

from onnxjit.codegen import targets
from onnxjit.compiler.cpu.provider import CpuProvider
from onnxjit.graph.specialise import specialise
from onnxjit.passes.optimise import optimise
from onnxjit.providers.interface import Buffer
from onnxjit.runtime.cache import Cache
from onnxjit.runtime.weights import Weights

HALF = np.float16
on_both_types = pytest.mark.parametrize("dtype", [HALF, ml_dtypes.bfloat16])


def assert_everywhere(model, feeds, *want, tolerance=0):
    """Fused and unfused, with fixed and open sizes, and by plain evaluation."""
    for variant in (model, with_open_dims(model)):
        for optimised in (True, False):
            assert_same(session(variant, optimise=optimised).run(None, feeds), want, tolerance, tolerance)
    assert_same(plain(model, feeds), want, tolerance, tolerance)


def test_squares_beyond_the_range_of_float16():
    text = """(float16[2,16] x) => (y) {
        same = Cast<to = 10>(x)
        squares = Pow(same, two)
        still = Cast<to = 10>(squares)
        mean = ReduceMean(still, last)
        rms = Sqrt(mean)
        y = Div(x, rms) }"""
    x = (normal(2, 16) * 500).astype(HALF)
    want = x / np.sqrt(np.mean(x.astype(float) ** 2, -1, keepdims=True))
    assert_everywhere(parse(text, two=HALF(2), last=[-1]), {"x": x}, want.astype(HALF), tolerance=1e-3)


@pytest.mark.parametrize(
    "between",
    [
        "u = Identity(t)",
        "u = Relu(t)",
        "u = LeakyRelu(t)",
        "u = Sum(t, zero)",
        "u = Gemm(t, one)",
        "u = Transpose(t)",
        "c = Concat<axis = 0>(t, x) u = Gather(c, first)",
        "u = CumSum(t, axis)",
        "u = ScatterElements(x, place, t)",
        'u = ScatterElements<reduction = "add">(zero, place, t)',
        "u, i = TopK(t, count)",
        "d = Det(t) u = Add(d, zero)",
        "w = Cast<to = 1>(t) v = Div(w, wide) n = Cast<to = 10>(v) u = Mul(n, x)",
        "w = Unsqueeze(one, first) u = GroupedMatMul(t, w, place)",
    ],
)
def test_no_operator_rounds_its_result(between):
    weights = {"zero": HALF([[0]]), "one": HALF([[1]]), "wide": np.float32(512), "axis": 0}
    weights |= {"first": [0], "count": [1], "place": [[0]]}
    text = f"(float16[1,1] x) => (y) {{ t = Mul(x, x) {between} q = Div(u, x) y = Reshape(q, count) }}"
    opset = onnx.defs.get_schema("GroupedMatMul").since_version if "Grouped" in between else 21
    assert_everywhere(parse(text, opset, **weights), {"x": HALF([[512]])}, HALF([512]))


@on_both_types
def test_small_terms_are_not_lost(dtype):
    name = np.dtype(dtype).name
    model = parse(f"({name}[1] x, {name}[1] big) => (y) {{ t = Add(x, big) y = Sub(t, big) }}")
    assert_everywhere(model, {"x": np.ones(1, dtype), "big": np.full(1, 8192, dtype)}, np.ones(1, dtype))


@pytest.mark.parametrize("back", ["Cast<to = 10>(w)", "CastLike(w, x)"])
def test_a_cast_of_the_model_rounds(back):
    model = parse(f"(float16[2] x) => (y) {{ t = Mul(x, x) w = Cast<to = 1>(t) n = {back} y = Div(n, x) }}")
    assert_everywhere(model, {"x": HALF([512, 2])}, HALF([np.inf, 2]))


def test_an_output_is_rounded_but_its_readers_do_not_see_that():
    model = parse("(float16[1] x) => (t, y) { t = Mul(x, x) y = Div(t, x) }")
    assert_everywhere(model, {"x": HALF([512])}, HALF([np.inf]), HALF([512]))


def test_bits_are_those_of_the_rounded_value():
    model = parse("(float16[1] x) => (y) { t = Mul(x, x) y = BitCast<to = 4>(t) }", 26)
    assert_everywhere(model, {"x": HALF([512])}, HALF([np.inf]).view(np.uint16))


@pytest.mark.parametrize("present", ["Concat<axis = 0>(past, new)", "Transpose(new)"])
def test_attention_sees_the_cache_as_it_is_stored(present):
    text = f"""(float16[1,1] x, float16[0,1] past) => (present, y) {{
        new = Add(x, big)
        present = {present}
        keys = Transpose(present)
        scores = MatMul(x, keys)
        y = Sub(scores, big) }}"""
    feeds = {"x": HALF([[1]]), "past": np.zeros((0, 1), HALF)}
    assert_everywhere(parse(text, big=HALF(8192)), feeds, HALF([[8192]]), HALF([[0]]))


def test_constants_are_folded_without_overflow():
    model = parse("(float16[2] x) => (y) { t = Mul(c, c) u = Relu(t) v = Div(u, c) y = Add(x, v) }", c=HALF([300, 3]))
    assert_everywhere(model, {"x": HALF([1, 1])}, HALF([301, 4]))


def test_an_attribute_is_not_rounded():
    feeds = {"x": HALF([[2**-12]]), "w": HALF([[2**-12]])}
    assert_everywhere(single_node("com.microsoft.FusedMatMul", feeds, alpha=2.0**24), feeds, HALF([[1]]))


def test_a_range_of_computed_constants():
    model = parse(
        "(float16[3] x) => (y) { n = Add(a, b) r = Range(z, n, a) y = Add(x, r) }", 27, z=HALF(0), a=HALF(1), b=HALF(2)
    )
    assert_everywhere(model, {"x": HALF([1, 1, 1])}, HALF([1, 2, 3]))


def test_two_masks_leave_a_padded_row_finite():
    text = """(float16[1,3,8] q, float16[1,8,3] k, float16[1,3,8] v, float16[1,1,3] padding) => (y) {
        scores = MatMul(q, k)
        mask = Add(causal, padding)
        masked = Add(scores, mask)
        weights = Softmax(masked)
        y = MatMul(weights, v) }"""
    lowest = np.finfo(HALF).min
    model, v = parse(text, causal=np.triu(np.full((3, 3), lowest), 1)), np.tile(whole(8, dtype=HALF), (1, 3, 1))
    feeds = {"q": np.full((1, 3, 8), 2, HALF), "k": np.full((1, 8, 3), -2, HALF), "v": v}
    feeds["padding"] = HALF([[[lowest, 0, 0]]])
    assert_everywhere(model, feeds, v)
    assert "attention" in run_with_kernels(session(model), feeds)[1]


def test_softmax_rounds_once():
    x = (normal(4, 50) * 3).astype(HALF)
    weights = np.exp(x.astype(float))
    assert_everywhere(
        single_node("Softmax", {"x": x}), {"x": x}, (weights / weights.sum(1, keepdims=True)).astype(HALF)
    )


@on_every_target
@on_both_types
def test_narrow_panels(dtype, target):
    feeds = {"x": whole(13, 21, dtype=dtype), "w": whole(21, 37, dtype=dtype)}
    check_kernel("product", single_node("MatMul", feeds, constants=["w"]), feeds, target=target.name)


@pytest.mark.parametrize("optimised", [True, False])
@pytest.mark.parametrize(
    ("body", "x", "w"),
    [
        ("y = MatMul(x, w)", (2, 64), (64, 64)),
        ("y = Gemm<transB = 1>(x, w)", (2, 64), (64, 64)),
        ('y = Einsum<equation = "ik,jk->ij">(x, w)', (2, 64), (64, 64)),
        ("a = Cast<to = 1>(x) b = Cast<to = 1>(w) y = MatMul(a, b)", (2, 64), (64, 64)),
        ("y = Conv(x, w)", (1, 64, 2, 2), (64, 64, 1, 1)),
        ("y = RNN<hidden_size = 64>(x, w, w)", (2, 1, 64), (1, 64, 64)),
        ("i = ArgMax<keepdims = 0>(x) r = Gather(w, i) y = Exp(r)", (2, 2), (64, 64)),
    ],
)
def test_weights_stay_narrow_in_memory(body, x, w, optimised):
    model = parse(f"(float16{list(x)} x) => (y) {{ {body} }}", w=(normal(*w) / 8).astype(HALF))
    feeds = {"x": normal(*x).astype(HALF)}
    assert_same(session(model, optimise=optimised).run(None, feeds), plain(model, feeds), 1e-3, 1e-3)
    graph = specialise(loaded(model).graph, [feeds["x"]], fold=optimised).graph
    provider = CpuProvider(targets.select(), lambda _: optimised, Weights(Cache()), threads=2)
    steps, _ = provider.lower(optimise(graph) if optimised else graph, [*map(Buffer.holding, graph.inputs)])
    large = [buffer for step in steps for buffer in step.buffers() if buffer.size >= 64 * 64]
    assert large and all(buffer.dtype.itemsize == 2 for buffer in large)
