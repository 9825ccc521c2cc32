"""The host's C tables, called as a plugin calls them, and the graphs that it shows."""

import ctypes

import numpy as np
import onnx
import pytest
from support import assert_same, loaded, parse, peer, plain

from onnxjit.errors import EPFail, InvalidArgument, NoSuchFile
from onnxjit.graph.dims import concrete
from onnxjit.graph.specialise import specialise
from onnxjit.providers.plugin import abi, host, library, piece, wire
from onnxjit.providers.plugin.spelling import Spelling

CREATE_ENV, GET_DIMENSIONS, GET_KEY_VALUE = 3, 62, 297


def call(table, slot, *arguments):
    return abi.call(abi.method(table.address, slot), *arguments)


def test_a_missing_function_gives_an_error_status():
    with pytest.raises(EPFail, match="does not provide OrtApi function 3"):
        abi.check(call(host.API, CREATE_ENV), "testing")


def test_only_versions_that_exist_are_served():
    assert [call(host.BASE, 0, version) for version in (24, 25)] == [host.API.address, 0]


def test_a_stale_handle_or_a_short_buffer_is_an_error():
    typed, dims = host.Typed(np.dtype("f"), (2, 3)), (ctypes.c_int64 * 2)()
    with pytest.raises(EPFail, match="room for 1 of 2"):
        abi.check(call(host.API, GET_DIMENSIONS, typed, dims, 1), "testing")
    assert call(host.API, GET_DIMENSIONS, typed, dims, 2) == 0
    assert list(dims) == [2, 3]
    stale = host.Object().handle
    with pytest.raises(EPFail, match="KeyError"):
        abi.check(call(host.API, GET_DIMENSIONS, stale, dims, 2), "testing")
    assert call(host.API, GET_KEY_VALUE, stale, b"key") == 0


def test_an_interruption_in_a_callback_is_raised_after_the_call():
    def interrupted():
        raise KeyboardInterrupt

    table = abi.Table("Test", 1)
    table.plain(0)(interrupted)
    with pytest.raises(KeyboardInterrupt):
        call(table, 0)


def test_what_is_not_a_plugin_is_refused(tmp_path):
    path = tmp_path / "plugin.so"
    with pytest.raises(NoSuchFile):
        library.register("bad", path)
    path.write_text("text")
    with pytest.raises(EPFail, match="cannot be loaded as a provider library"):
        library.register("bad", path)
    with pytest.raises(InvalidArgument, match="no library is registered"):
        library.unregister("bad")


def spelt(model, *examples, channels_last=False):
    description, dims = piece.describe(specialise(loaded(model).graph, examples).graph)
    return Spelling(piece.instantiate(description, [*map(concrete, dims)]), channels_last=channels_last)


def ops(spelling):
    return [node.op.rpartition(".")[2] for node in spelling.graph.nodes]


def test_two_gathers_share_one_cast():
    table = np.ones((5, 2), np.float32)
    model = parse("(int64[2] i) => (y, z) { y = Gather(a, i)  z = Gather(b, i) }", a=table, b=table + 1)
    indices = np.int64([-1, 2])
    (feed,) = spelt(model, indices).feeds
    assert_same(feed.taken_from([indices]), np.int32([4, 2]))


def test_a_residual_block_is_transposed_only_at_its_edges():
    text = "(float[1,2,4,4] x) => (y) { a = Conv(x, w)  r = Relu(a)  b = Conv(r, w)  y = Add(b, x) }"
    model = parse(text, w=np.ones((2, 2, 1, 1), np.float32))
    spelling = spelt(model, np.ones((1, 2, 4, 4), np.float32), channels_last=True)
    assert ops(spelling) == ["Transpose", "Conv", "Relu", "Conv", "Add", "Transpose"]


def test_quantised_operators_keep_pairs_of_their_own():
    model = parse(
        """(uint8[1,2,4,4] x) => (y, n) {
            d = DequantizeLinear(x, s)  p = MaxPool<kernel_shape=[2,2]>(d)
            q = QuantizeLinear(p, s)  y = DequantizeLinear(q, s)  n = Neg(d) }""",
        s=np.float32(0.5),
    )
    graph = spelt(model, np.ones((1, 2, 4, 4), np.uint8), channels_last=True).graph
    uses = graph.uses()
    moving = [node for node in graph.nodes if node.op.endswith(("Transpose", "MaxPool"))]
    around = [(node.input(0).producer.op, uses[node.output][0].op) for node in moving]
    assert around == [("DequantizeLinear", "QuantizeLinear")] * 3
    assert all(len(uses[node.output]) == 1 for node in graph.nodes if node.op == "DequantizeLinear")


def test_named_operators_are_restored_in_a_valid_file():
    rng = np.random.default_rng(0)
    model = parse(
        "(float[n,4] x) => (y) { h = Gemm<transB=1>(x, w, b)  g = Gelu(h)  y = LayerNormalization(g, b) }",
        w=rng.standard_normal((3, 4), np.float32),
        b=rng.standard_normal(3, np.float32),
    )
    x = rng.standard_normal((2, 4), np.float32)
    spelling = spelt(model, x)
    assert ops(spelling) == ["Gemm", "Gelu", "LayerNormalization", "Mul"]
    written = onnx.load_from_string(wire.serialise(spelling.graph))
    onnx.checker.check_model(written, full_check=True)
    assert_same(peer(written, {written.graph.input[0].name: x}), plain(model, {"x": x}), atol=1e-5)
