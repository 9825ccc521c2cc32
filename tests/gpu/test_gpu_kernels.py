"""Each kernel against plain evaluation, at the edges of its tiles and teams."""

import os

import numpy as np
import pytest
from comparing import full_range, normal, whole
from gpu_support import check, gpu_of, on_gpu, spy
from random_graphs import FEEDS, RandomGraph
from support import assert_same, parse, plain, single_node, with_open_dims

from onnxjit.errors import Fail

SEEDS = range(*map(int, os.environ.get("ONNXJIT_TEST_SEEDS", "0:3").split(":")))
SPECIAL = np.float32([0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 50, -50, 1e30, -1e30, np.inf, -np.inf, np.nan])


def test_product_with_an_epilogue(provider, monkeypatch, empty_cache):
    text = "(float[m,k] x, float[k,n] w, float[n] b) => (y) { p = MatMul(x, w) q = Add(p, b) y = Relu(q) }"
    sizes = [(65, 17, 63), (2, 3, 130), (64, 16, 64), (5, 0, 7), (0, 4, 6)]
    recorded = spy(monkeypatch, gpu_of(provider), "record")
    check(provider, parse(text), *({"x": whole(m, k), "w": whole(k, n), "b": whole(n)} for m, k, n in sizes))
    assert len(recorded[0][0]) == 1


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((2, 1, 9, 20), (3, 20, 7), np.float16),
        ((300,), (300, 9), np.float32),
        ((5, 40), (40,), np.float32),
        ((6, 5), (5, 7), np.int64),
    ],
)
def test_products(provider, left, right, dtype):
    feeds = {"x": whole(*left, dtype=dtype), "w": whole(*right, dtype=dtype)}
    check(provider, single_node("MatMul", feeds), feeds)


@pytest.mark.parametrize(
    ("op", "image", "weights", "attributes"),
    [
        ("Conv", (2, 6, 9, 8), (10, 3, 3, 2), {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ("Conv", (1, 5, 7, 7), (5, 1, 3, 3), {"group": 5, "pads": [2] * 4, "dilations": [2, 2]}),
        ("ConvTranspose", (1, 3, 5), (3, 4, 3), {"strides": [2], "pads": [1, 0]}),
    ],
)
def test_convolutions(provider, op, image, weights, attributes):
    feeds = {"x": whole(*image), "w": whole(*weights)}
    model = with_open_dims(single_node(op, feeds, constants=["w"], **attributes))
    check(provider, model, {"x": feeds["x"]}, {"x": whole(*image[:-1], 12)})


def test_integer_convolution(provider):
    feeds = {"x": full_range(np.uint8, 1, 3, 6, 6), "w": full_range(np.int8, 5, 3, 3, 3)}
    feeds |= {"x_zero": np.array(7, np.uint8), "w_zero": full_range(np.int8, 5)}
    check(provider, single_node("ConvInteger", feeds, pads=[1] * 4), feeds)


def test_attention_is_one_kernel(provider, monkeypatch, empty_cache):
    text = """(float[2,m,20] q, float[2,20,n] k, float[2,n,70] v, float[m,n] mask) => (y) {
        s = MatMul(q, k) t = Add(s, mask) p = Softmax(t) y = MatMul(p, v) }"""
    runs = []
    for m, n in [(17, 130), (3, 5)]:
        mask = np.zeros((m, n), np.float32)
        mask[0], mask[1, :-1], mask[2] = -np.inf, -np.inf, np.finfo(np.float32).min
        runs.append({"q": normal(2, m, 20), "k": normal(2, 20, n), "v": normal(2, n, 70), "mask": mask})
    recorded = spy(monkeypatch, gpu_of(provider), "record")
    check(provider, parse(text), *runs, rtol=1e-4, atol=1e-5)
    assert len(recorded[0][0]) == 1


@pytest.mark.parametrize("window", [{"is_causal": 1}, {"left_window_size": 30, "right_window_size": 2}])
def test_attention_in_ranges(provider, window):
    runs = []
    for queries, keys in [(17, 200), (1, 70), (40, 9)]:
        counts = np.int64([keys, keys // 2])
        k, v = normal(2, 2, keys, 20), normal(2, 2, keys, 70)
        k[1, :, keys // 2 :] = v[1, :, keys // 2 :] = np.nan
        feeds = {"q": normal(2, 6, queries, 20), "k": k, "v": v, "mask": normal(queries, keys)}
        runs.append(feeds | {"past_k": None, "past_v": None, "counts": counts})
    model = with_open_dims(single_node("Attention", runs[0], opset=25, **window))
    runs = [{name: x for name, x in feeds.items() if x is not None} for feeds in runs]
    check(provider, model, *runs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-2)])
@pytest.mark.parametrize("past", [70, 90])
def test_group_query_attention(provider, past, dtype, tolerance):
    shapes = {"q": (2, 3, 64), "k": (2, 3, 32), "v": (2, 3, 32), "past_k": (2, 2, past, 16), "past_v": (2, 2, past, 16)}
    feeds = {name: normal(*shape).astype(dtype) for name, shape in shapes.items()}
    feeds |= {"last": np.int32([72, 40]), "total": np.array(73, np.int32)}
    inputs = feeds | dict.fromkeys(["cos", "sin", "positions", "bias"]) | {"sink": normal(4).astype(dtype)}
    attributes = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 20}
    model = single_node("com.microsoft.GroupQueryAttention", inputs, 3, constants=["sink"], **attributes)
    check(provider, model, feeds, rtol=tolerance, atol=tolerance)


def test_reductions(provider):
    text = """(float[n,3000] x) => (soft, normalised, best, down, all) {
        soft = Softmax(x)
        normalised = LayerNormalization(x, scale)
        best = ArgMax<axis = 1>(x)
        down = ReduceMin(x, first)
        all = ReduceSum(x) }"""
    model = parse(text, scale=normal(3000), first=[0])
    with_nan = whole(2, 3000)
    with_nan[1, 77] = np.nan
    check(provider, model, {"x": whole(3, 3000)}, {"x": with_nan}, rtol=1e-5, atol=1e-6)


def test_long_sums_stay_accurate(provider):
    x = np.full((60_000, 8), 0.9, np.float32)
    x[5, 0] = np.inf
    check(provider, parse("(float[n,8] x) => (y) { y = ReduceSum(x, first) }", first=[0]), {"x": x}, rtol=1e-6)


def test_pooling_and_resizing(provider):
    text = """(float[1,3,h,w] x) => (most, mean, large) {
        most = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(x)
        mean = AveragePool<kernel_shape = [3, 2], pads = [1, 1, 1, 0], ceil_mode = 1>(x)
        large = Resize<mode = "linear">(x, , scales) }"""
    check(provider, parse(text, scales=np.float32([1, 1, 2, 2])), {"x": normal(1, 3, 7, 6)}, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_padding(provider, mode):
    feeds = {"x": whole(3, 5, 4) > 0, "pads": np.int64([2, -1, 0, 1, 2, -1])}
    check(provider, single_node("Pad", feeds, constants=["pads"], mode=mode), {"x": feeds["x"]})


def test_padding_an_empty_axis(provider):
    model = parse("(float[n,2] x) => (y) { y = Pad(x, pads, fill) }", pads=[1, 0, 2, 0], fill=np.float32(7))
    check(provider, model, {"x": whole(0, 2)})


def test_bytes_that_share_a_word_are_written_apart(provider):
    text = "(int8[n,3] x, int8[n,2] y) => (z) { s = Mul(x, x) c = Concat<axis = 1>(s, y) z = Transpose(c) }"
    check(provider, parse(text), {"x": full_range(np.int8, 301, 3), "y": full_range(np.int8, 301, 2)})


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.uint64])
def test_integers_are_exact(provider, dtype):
    kind = np.dtype(dtype).name
    text = f"({kind}[n] x, {kind}[n] y) => (a, b, c) {{ a = Mul(x, y) b = Div(x, y) c = Mod(x, y) }}"
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, limits.max // 3, 1, 7, *[-1, -7] * (limits.min < 0)], dtype)
    x, y = np.meshgrid(edges, edges[edges != 0])
    check(provider, parse(text), {"x": x.ravel(), "y": y.ravel()})


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64, np.float32])
def test_casts(provider, dtype):
    codes = [1, 2, 3, 4, 5, 6, 7, 9, 12, 13]
    magnitudes = np.float32([0, 0.9, 1.5, 127.9, 128, 256, 7e4, 2**31, 3e9, 2**32, 2**63, 2**64, np.inf, np.nan])
    x = np.concatenate([magnitudes, -magnitudes]) if dtype == np.float32 else full_range(np.int64, 64).astype(dtype)
    if dtype != np.float32:
        x[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    port = "float" if dtype == np.float32 else x.dtype.name
    casts = " ".join(f"y{code} = Cast<to = {code}>(x)" for code in codes)
    check(provider, parse(f"({port}[n] x) => ({', '.join(f'y{code}' for code in codes)}) {{ {casts} }}"), {"x": x})


def test_counting_beyond_32_bits(provider):
    text = "(float[n] x) => (y) { s = Size(x) big = Mul(s, step) y = Range(zero, big, step) }"
    check(provider, parse(text, zero=0, step=(1 << 31) + 5), {"x": whole(3)})
    check(provider, parse(text, zero=0, step=1 << 28), {"x": whole(3)}, {"x": whole(40)})


def test_every_float16_converts_and_rounds(provider):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    text = "(float16[n] x, float[n] f) => (wide, y) { wide = Cast<to = 1>(x) p = Mul(wide, f) y = Cast<to = 10>(p) }"
    factors = np.random.default_rng(0).choice(np.float32([1, 1 + 2**-11, 0.5, 1.3]), halves.size)
    check(provider, parse(text), {"x": halves, "f": factors})


def test_quantising(provider):
    text = """(float[2,1,3,2,2,5] x) => (q, y) {
        q = QuantizeLinear<axis = 2>(x, scale, zero) y = DequantizeLinear<axis = 2>(q, scale, zero) }"""
    model = parse(text, scale=np.float32([0.5, 2, 2**-7]), zero=np.int8([-3, 0, 100]))
    check(provider, model, {"x": whole(2, 1, 3, 2, 2, 5)})


@pytest.mark.parametrize("op", ["Exp", "Log", "Sqrt", "Tanh", "Erf", "Sigmoid", "Sin", "Cos", "Softplus", "Elu"])
def test_functions(provider, op):
    x = np.concatenate([SPECIAL, normal(2000) * np.geomspace(1e-6, 1e6, 2000, dtype=np.float32), 1 + normal(99) / 99])
    model = single_node(op, {"x": x})
    check(provider, model, {"x": x}, rtol=2e-6, atol=2e-8 if op in ("Sin", "Cos") else 1e-37)


def test_powers(provider):
    x, y = np.meshgrid(SPECIAL, SPECIAL)
    check(provider, single_node("Pow", {"x": x, "y": y}), {"x": x, "y": y}, rtol=2e-5, atol=1e-37)


def test_bad_data_names_its_node_and_leaves_the_session_usable(provider):
    text = """(int32[5,2] x, int64[n] i, int32[2] d) => (y) { [pick] g = Gather(x, i) [share] y = Div(g, d) }"""
    session, x, ones = on_gpu(provider, parse(text)), whole(5, 2, dtype=np.int32), np.ones(2, np.int32)
    for index in (5, -6, 1 << 32):
        with pytest.raises(Fail, match=r"Gather node 'pick' cannot run on \(int32\[5,2\], int64\[2\]\).*out of range"):
            session.run(None, {"x": x, "i": np.int64([0, index]), "d": ones})
    with pytest.raises(Fail, match=r"Div node 'share'.*division by zero"):
        session.run(None, {"x": x, "i": np.int64([0, 1]), "d": ones * 0})
    assert_same(session.run(None, {"x": x, "i": np.int64([-5, 4]), "d": ones}), [x[[0, 4]]])


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(provider, seed):
    graph = RandomGraph(seed)
    model = graph.model()
    session = on_gpu(provider, model, strict=False)
    for feeds in map(graph.feeds, range(FEEDS)):
        for value, got, want in zip(graph.outputs, session.run(None, feeds), plain(model, feeds), strict=True):
            assert_same(got, want, rtol=0, atol=value.tolerance * graph.magnitude)


@pytest.mark.parametrize("attributes", [{"strides": [2, 4]}, {"dilations": [2, 3]}], ids=["strided", "dilated"])
def test_a_nan_stays_in_its_transposed_window(provider, attributes):
    x = whole(1, 2, 6, 6)
    x[0, 0, 2, 2] = np.nan
    operands = {"x": x, "w": whole(2, 5, 3, 3), "b": whole(5)}
    check(provider, single_node("ConvTranspose", operands, constants=["w", "b"], **attributes), {"x": x})


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("MaxPool", {}, {"outputs": 2, "kernel_shape": [3], "pads": [1, 1]}),
        ("LpPool", {}, {"kernel_shape": [3]}),
        ("ReverseSequence", {"lengths": np.int64([0, 1, 2, 2])}, {}),
        ("Col2Im", {"image": np.int64([19]), "block": np.int64([4])}, {"strides": [2], "pads": [1, 0]}),
    ],
)
def test_other_windows_and_orders(provider, op, operands, attributes):
    feeds = {"x": whole(2, 4, 9)}
    check(provider, single_node(op, feeds | operands, constants=operands, **attributes), feeds, rtol=1e-6)


def test_what_only_the_cpu_computes_is_left_to_it(provider):
    text = """(int32[n] i, float[n] x) => (p, y) {
        p = Pow(i, i)
        noise = RandomNormalLike(x)
        silence = Mul(noise, zero)
        y = Add(x, silence)
    }"""
    feeds = {"i": np.arange(-2, 7, dtype=np.int32), "x": whole(9)}
    check(provider, parse(text, zero=np.float32(0)), feeds, strict=False)
