"""The benchmarks' check of quantised models passes onnxjit, and fails a runtime with a fault in one layer."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import parse

from benchmarks import layers, llama
from benchmarks.contestant import OURS, open_model

WIDTH = 256


def _weights(**scalars):
    rng = np.random.default_rng(0)
    matrices = {name: rng.integers(-127, 128, (WIDTH, WIDTH), np.int8) for name in ("v", "w")}
    return matrices | {"ws": np.float32(1 / 1200), "vz": np.int8(0), "wz": np.int8(0)} | scalars


def _rows():
    return np.random.default_rng(1).standard_normal((9, WIDTH), np.float32)


def static(folder):
    text = """(float[n, 256] x) => (float[n, 256] y) {
        xq = QuantizeLinear(x, s, z)    xd = DequantizeLinear(xq, s, z)
        vd = DequantizeLinear(v, ws, vz)    a = MatMul(xd, vd)
        aq = QuantizeLinear(a, s, z)    ad = DequantizeLinear(aq, s, z)
        wd = DequantizeLinear(w, ws, wz)    b = MatMul(ad, wd)
        bq = QuantizeLinear(b, s, z)    y = DequantizeLinear(bq, s, z)
    }"""
    return parse(text, **_weights(s=np.float32(0.03), z=np.uint8(128))), {"x": _rows()}


def dynamic_in_a_branch(folder):
    text = """(float[n, 256] x, bool[1] deep) => (float[n, 256] y) {
        y = If<
            then_branch = both () => (float[n, 256] b) {
                xq, xs, xz = DynamicQuantizeLinear(x)    ai = MatMulInteger(xq, v, xz, vz)
                af = Cast<to=1>(ai)    sa = Mul(xs, ws)    a = Mul(af, sa)
                aq, s, z = DynamicQuantizeLinear(a)    bi = MatMulInteger(aq, w, z, wz)
                bf = Cast<to=1>(bi)    sb = Mul(s, ws)    b = Mul(bf, sb)
            },
            else_branch = neither () => (float[n, 256] c) { c = Identity(x) }
        >(deep)
    }"""
    return parse(text, **_weights()), {"x": _rows(), "deep": np.bool([True])}


def four_bits(folder):
    shape = llama.Shape(layers=1, width=128, feed_forward=WIDTH, heads=2, key_heads=1, vocabulary=50)
    llama.write_random(shape, 16, folder / "model.onnx")
    feed = {"input_ids": np.arange(9)[np.newaxis], "attention_mask": np.ones((1, 9), np.int64)}
    feed |= {f"past_key_values.0.{part}": np.zeros((1, 1, 0, 64), np.float32) for part in ("key", "value")}
    return onnx.load(folder / "model.onnx"), feed


def _with_weight(name, change):
    """onnxjit, as it would be if a kernel misread that weight."""

    def open_faulty(pieces):
        model = onnx.load_from_string(pieces)
        tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(numpy_helper.to_array(tensor))), name))
        return open_model(OURS, model.SerializeToString(), 1)

    return open_faulty


def _last_column_dropped(weights):
    return weights * (np.arange(WIDTH) < WIDTH - 1)


def _last_row_dropped(weights):
    return _last_column_dropped(weights.T).T


@pytest.mark.parametrize("build", [static, dynamic_in_a_branch, four_bits])
def test_right_kernels_pass(build, tmp_path):
    errors = layers.errors(*build(tmp_path), lambda pieces: open_model(OURS, pieces, 1))
    assert len(errors) >= 2
    assert max(errors.values()) <= layers.TOLERANCE


@pytest.mark.parametrize(
    ("build", "weight", "change", "blamed"),
    [
        (static, "wz", lambda zero: zero + 1, {"bq"}),
        (static, "v", _last_column_dropped, {"aq"}),
        (dynamic_in_a_branch, "wz", lambda zero: zero + 1, {"y"}),
        (dynamic_in_a_branch, "v", _last_row_dropped, {"a"}),
        (four_bits, "layers.0.up_proj.weight_scales", _last_row_dropped, {"layers.0.gated"}),
    ],
)
def test_a_fault_fails_its_own_layers_and_no_others(build, weight, change, blamed, tmp_path):
    errors = layers.errors(*build(tmp_path), _with_weight(weight, change))
    assert {name for name, error in errors.items() if error > layers.TOLERANCE} == blamed


def test_a_model_with_nothing_to_check_is_refused():
    model = parse("(float[n, 256] x) => (float[n, 256] y) { y = Relu(x) }")
    with pytest.raises(ValueError, match="no layers to check"):
        layers.errors(model, {"x": _rows()}, lambda pieces: open_model(OURS, pieces, 1))
