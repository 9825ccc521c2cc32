"""What must hold on both vendors' real runtimes."""

import platform
import subprocess
import sys

import numpy as np
import pytest
from support import assert_same, parse, plain

import onnxjit
from onnxjit.errors import Fail, InvalidArgument
from onnxjit.providers.plugin import provider as backend_provider

QNN, OPENVINO = "QNNExecutionProvider", "OpenVINOExecutionProvider"
PRECISION = {QNN: 5e-3, OPENVINO: 1e-5}  # of the largest element

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the HTP emulator is for x86-64 Linux"
)


@pytest.fixture(params=[QNN, OPENVINO])
def provider(request):
    return request.param


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def opened(model, provider, **options):
    session = onnxjit.InferenceSession(model.SerializeToString(), providers=[(provider, options)])
    session.disable_fallback()
    assert session.get_providers()[0] == provider
    return session


def declined(session):
    provider = session.get_providers()[0]
    nodes = [node for piece in session.get_provider_graph_assignment_info() for node in piece.get_nodes()]
    return {node.op_type: node.declined[provider] for node in nodes if node.declined}


def check(session, model, feeds, atol=0.0):
    """Compares with plain evaluation, and gives the number of calls to the provider."""
    provider, steps, options = session.get_providers()[0], [], onnxjit.RunOptions()
    options.observe = steps.append
    for got, want in zip(session.run(None, feeds, options), plain(model, feeds), strict=True):
        assert_same(got, want, rtol=0, atol=atol + PRECISION[provider] * float(np.abs(want).max(initial=0)))
    return sum(step.provider == provider for step in steps)


WHOLE = {
    "image network": (
        """(float[1,3,9,8] x) => (y, r) {
            c = Conv<auto_pad="SAME_LOWER", strides=[2,1]>(x, w, b)  r = Relu(c)  s = Mul(r, gain)
            p = MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(s)  j = Concat<axis=1>(p, p)
            g = GlobalAveragePool(j)  f = Flatten(g)  y = Gemm<transB=1>(f, last, bias) }""",
        {"w": normal(4, 3, 3, 2), "b": normal(4), "gain": normal(4, 1, 1), "last": normal(5, 8), "bias": normal(5)},
        (1, 3, 9, 8),
    ),
    "one spatial axis": (
        """(float[2,4,9] x) => (y) {
            c = Conv<dilations=[2], group=2>(x, w)  k = Clip(c, low, high)  y = ConvTranspose<strides=[2]>(k, up) }""",
        {"w": normal(6, 2, 3), "low": np.float32(-1), "high": np.float32(2), "up": normal(6, 3, 2)},
        (2, 4, 9),
    ),
    "transformer": (
        """(float[2,5,8] x) => (y) {
            h = MatMul(x, w)  g = Gelu(h)  n = LayerNormalization(g, scale, shift)
            t = Transpose<perm=[0,2,1]>(n)  s = MatMul(n, t)  y = Softmax(s) }""",
        {"w": normal(8, 8), "scale": normal(8) / 2, "shift": normal(8) / 2},
        (2, 5, 8),
    ),
    "backward slice and pad": (
        "(float[4,5] x) => (y) { s = Slice(x, starts, ends, axes, steps)  y = Pad(s, pads) }",
        {"starts": [-1], "ends": [-99], "axes": [1], "steps": [-2], "pads": [1, 0, 0, 2]},
        (4, 5),
    ),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_network_runs_as_one_piece(provider, name):
    text, weights, shape = WHOLE[name]
    model = parse(text, **weights)
    session = opened(model, provider)
    assert check(session, model, {"x": normal(*shape)}) == 1
    assert declined(session) == {}


def test_a_quantised_convolution_neither_saturates_nor_loses_its_layout(provider):
    rng = np.random.default_rng(0)
    model = parse(
        """(float[1,32,5,6] x) => (y) {
            q = QuantizeLinear(x, xs, zero)  d = DequantizeLinear(q, xs, zero)
            f = DequantizeLinear<axis=0>(w, ws)  c = Conv<pads=[1,0,1,0]>(d, f)
            r = QuantizeLinear(c, step, zero)  y = DequantizeLinear(r, step, zero) }""",
        xs=np.float32(1 / 255),
        zero=np.uint8(0),
        w=rng.integers(100, 128, (16, 32, 3, 3), np.int8),
        ws=np.linspace(0.001, 0.008, 16, dtype=np.float32),
        step=np.float32(1),
    )
    session = opened(model, provider)
    assert check(session, model, {"x": rng.uniform(0.7, 1, (1, 32, 5, 6)).astype(np.float32)}, atol=1) == 1
    assert declined(session) == {}


def test_wide_types_stay_exact(provider):
    model = parse("(int64[2] i, double[2] d, float[2] x) => (a, m, y) { a = Add(i, i)  m = Mul(d, d)  y = Tanh(x) }")
    feeds = {"i": np.int64([2**40 + 1, -3]), "d": np.float64([1 + 2**-40, 1e100]), "x": normal(2)}
    session = opened(model, provider)
    assert_same(session.run(["a", "m"], feeds), plain(model, feeds)[:2], rtol=0, atol=0)
    assert {op: reason.split()[0] for op, reason in declined(session).items()} == {"Add": "int64", "Mul": "float64"}


def test_arithmetic_that_decides_integers_stays_exact(provider):
    model = parse(
        "(float[64] x) => (q, i) { m = Mul(x, x)  q = QuantizeLinear(m, s, z)  a = Add(x, big)  i = Cast<to=6>(a) }",
        s=np.float32(2**-13),
        z=np.uint16(0),
        big=np.float32(5000),
    )
    assert check(opened(model, provider), model, {"x": normal(64)}) == 0


def test_an_empty_tensor_at_a_later_shape_goes_to_the_cpu(provider):
    model = parse("(float[n,3] x) => (y) { y = MatMul(x, w) }", w=normal(3, 2))
    session = opened(model, provider)
    assert [check(session, model, {"x": normal(rows, 3)}) for rows in (2, 0)] == [1, 0]
    assert declined(session) == {"MatMul": "a tensor is empty"}


def test_new_shapes_keep_the_plan_and_few_are_kept(provider, empty_cache, compilations, monkeypatch):
    compiled, compile_shape = [], backend_provider._compile
    monkeypatch.setattr(backend_provider, "_compile", lambda *given: compiled.append(1) or compile_shape(*given))
    model = parse("(float[n,4] x) => (y) { r = Reshape(x, shape)  y = MatMul(r, w) }", shape=[-1, 2], w=normal(2, 3))
    session, counts = opened(model, provider, max_compiled_shapes="2"), []
    for rows in (2, 3, 2, 4, 2, 3):
        assert check(session, model, {"x": normal(rows, 4)}) == 1
        counts.append(len(compiled))
    assert counts == [1, 2, 2, 3, 3, 4]
    assert check(opened(model, provider, max_compiled_shapes="2"), model, {"x": normal(5, 4)}) == 1
    assert len(compilations) == 1


def test_indices_may_be_negative_but_not_out_of_range(provider):
    model = parse(
        "(int64[3] i) => (y, z) { y = Gather(a, i)  z = Gather<axis=1>(b, i) }", a=normal(6, 2), b=normal(2, 7)
    )
    session = opened(model, provider)
    assert check(session, model, {"i": np.int64([5, -1, -6])}) == 1
    for index in (6, -7, 2**32):
        with pytest.raises(Fail, match=r"Gather node 'y'.*out of range"):
            session.run(None, {"i": np.int64([0, index, 0])})


@pytest.mark.parametrize("first", ["Identity", "Neg"])
def test_normalisation_survives_large_and_constant_rows(provider, first):
    text = f"(float[2,16] x) => (y) {{ t = {first}(x)  y = LayerNormalization<epsilon=1e-12>(t, scale) }}"
    model = parse(text, scale=normal(16))
    rows = normal(2, 16) + 50000 if first == "Identity" else normal(2, 16) * np.float32([[1000], [0]])
    check(opened(model, provider), model, {"x": rows}, atol=0.01)


def test_attention_on_a_fully_masked_row(provider):
    model = parse("(float[1,1,2,4] x, bool[2,2] mask) => (y) { y = Attention(x, x, x, mask) }", opset=23)
    check(opened(model, provider), model, {"x": normal(1, 1, 2, 4), "mask": np.array([[True, False], [False, False]])})


def test_causal_attention_is_spelt_out(provider):
    text = "(float[1,4,5,8] q, float[1,2,5,8] k) => (y) { y = Attention<is_causal=1>(q, k, k) }"
    model = parse(text, opset=23)
    check(opened(model, provider), model, {"q": normal(1, 4, 5, 8), "k": normal(1, 2, 5, 8)}, atol=0.01)


def test_a_bad_bound_on_shapes_is_refused(provider):
    with pytest.raises(InvalidArgument, match="max_compiled_shapes"):
        opened(parse("(float[2] x) => (y) { y = Tanh(x) }"), provider, max_compiled_shapes="0")


@pytest.mark.parametrize(
    ("call", "shape", "weights"),
    [
        ('AveragePool<kernel_shape=[2,2], auto_pad="SAME_UPPER">(x)', (1, 3, 32, 32), ()),
        ("Conv<group=3, pads=[1,0,1,0]>(x, w)", (1, 6, 5, 5), (3, 2, 1, 2)),
        ("ConvTranspose<strides=[3,2], output_padding=[1,1]>(x, w)", (1, 1, 3, 3), (1, 2, 3, 3)),
        ("ConvTranspose<dilations=[2,2]>(x, w)", (1, 1, 3, 3), (1, 1, 2, 2)),
        ("Conv<strides=[1,3], pads=[0,2,1,2]>(x, w)", (1, 1, 6, 7), (1, 1, 1, 2)),
        ("MaxPool<kernel_shape=[3,1], strides=[2,2]>(x)", (2, 3, 7, 7), ()),
        ("MatMul(x, w)", (1, 2, 1, 2, 1), (2, 1, 1, 1, 2)),
    ],
)
def test_what_htp_gets_wrong_stays_on_the_cpu(call, shape, weights):
    model = parse(f"(float{list(shape)} x) => (y) {{ y = {call} }}", w=normal(*weights))
    session = opened(model, QNN)
    assert check(session, model, {"x": normal(*shape)}) == 0
    assert len(declined(session)) == 1


def test_a_piece_that_only_dequantises(provider):
    model = parse("(uint8[3] q) => (y) { y = DequantizeLinear(q, s) }", s=np.float32(0.5))
    assert check(opened(model, provider), model, {"q": np.uint8([0, 7, 255])}) == 1


def test_a_result_that_reads_no_data(provider):
    model = parse("(float[n] x) => (y) { s = Shape(x)  y = ConstantOfShape(s) }")
    assert check(opened(model, provider), model, {"x": normal(3)}) == 0


def test_what_the_qnn_plugin_declines_is_reported():
    model = parse("(float[4] x) => (y) { t = Tanh(x)  y = Erf(t) }")
    session = opened(model, QNN)
    assert check(session, model, {"x": normal(4)}) == 1
    assert declined(session) == {"Erf": "the plugin declined Erf"}


def test_the_qnn_plugin_can_be_registered_and_chosen_by_device():
    import onnxruntime_qnn

    model, options = parse("(float[4] x) => (y) { y = Tanh(x) }"), onnxjit.SessionOptions()
    onnxjit.register_execution_provider_library(QNN, onnxruntime_qnn.get_library_path())
    try:
        options.add_provider_for_devices([x for x in onnxjit.get_ep_devices() if x.ep_name == QNN], {})
        session = onnxjit.InferenceSession(model.SerializeToString(), options)
    finally:
        onnxjit.unregister_execution_provider_library(QNN)
    assert session.get_providers()[0] == QNN
    assert check(session, model, {"x": normal(4)}) == 1


@pytest.mark.parametrize("option", [{"precision": "FP8"}, {"load_config": "[1]"}, {"colour": "red"}])
def test_bad_openvino_options_are_refused(option):
    with pytest.raises(InvalidArgument, match=next(iter(option))):
        opened(parse("(float[2] x) => (y) { y = Tanh(x) }"), OPENVINO, **option)


def test_neither_loads_onnxruntime_or_telemetry(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(parse("(float[2] x) => (y) { y = Tanh(x) }").SerializeToString())
    script = f"""
import sys, numpy, onnxjit
sessions = [onnxjit.InferenceSession(sys.argv[1], providers=[name]) for name in {[QNN, OPENVINO]}]
for session in sessions:
    session.run(None, {{"x": numpy.ones(2, "f")}})
    assert len(session.get_providers()) == 2
assert not [name for name in sys.modules if name.partition(".")[0] in ("onnxruntime", "openvino_telemetry")]
"""
    subprocess.run([sys.executable, "-c", script, path], check=True)
