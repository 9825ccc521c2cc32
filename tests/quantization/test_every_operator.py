"""`get_qdq_config` names every operator type, including those that rounding would ruin."""

import numpy as np
import pytest
import support
from quantising import checked, normal, stored

from onnxjit import quantization
from onnxjit.errors import InvalidArgument
from onnxjit.quantization import QuantType


def quantised(model, path, feeds, **settings):
    quantization.quantize(model, path, quantization.get_qdq_config(model, [feeds], **settings))
    return checked(path, model, feeds, tolerance=0.15)


def rounded(model):
    return {node.input[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}


def test_squares_stay_float_in_8_bits(path):
    text = """(float[n, 64] x) => (float[n, 64] y) {
        p = Pow(x, two) m = ReduceMean<axes = [1]>(p) e = Add(m, epsilon) r = Sqrt(e) y = Div(x, r)
    }"""
    model, x = support.parse(text, 17, two=np.float32(2), epsilon=np.float32(1e-6)), normal(16, 64)
    x[0, 0] = 60
    assert rounded(quantised(model, path, {"x": x})).isdisjoint("pme")
    assert rounded(quantised(model, path, {"x": x}, activation_type=QuantType.QUInt16)).issuperset("pme")
    assert "e" in rounded(quantised(model, path, {"x": x}, tensor_quant_overrides={"e": [{"symmetric": False}]}))


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("penalty", [-1e4, -3e38])
def test_a_mask_works_whether_or_not_calibration_saw_padding(padding, penalty, path):
    text = (
        "(float[n, 8] x, float[8] pad) => (float[n, 8] y) { mask = Mul(pad, penalty) s = Add(x, mask) y = Softmax(s) }"
    )
    model, feeds = support.parse(text, penalty=np.float32(penalty)), {"x": normal(4, 8), "pad": np.float32([0, 1] * 4)}
    feeds["x"][0, 0] = 7  # so that the probabilities have their whole range either way
    quantised(model, path, feeds | {"pad": feeds["pad"] * padding})
    checked(path, model, feeds)


def test_exponents_and_the_limits_of_a_range_are_not_rounded(path):
    text = "(float[n] x, float end) => (float[n] y) { r = Range(zero, end, one) p = Pow(x, three) y = Add(p, r) }"
    model = support.parse(text, zero=np.float32(0), one=np.float32(1), three=np.float32(3))
    result = quantised(model, path, {"x": normal(9), "end": np.array(9, np.float32)})
    assert stored(result, "three") == 3
    assert "end" not in rounded(result)


def test_a_node_that_omits_its_first_output(path):
    text = '(float[t, 1, 8] x) => (float[1, 1, 4] y) { "", y = GRU<hidden_size = 4>(x, w, r) }'
    model, feeds = support.parse(text, w=normal(1, 12, 8) / 3, r=normal(1, 12, 4) / 3), {"x": normal(5, 1, 8)}
    with pytest.warns(UserWarning, match="nothing in the model"):
        quantised(model, path, feeds)


def test_classical_operators_are_not_named():
    model = support.parse("(float[n] x) => (float[n] y) { b = ai.onnx.ml.Binarizer(x) y = Neg(b) }")
    assert quantization.get_qdq_config(model, []).op_types_to_quantize == ["Neg"]


def test_excluding_one_nameless_node_does_not_exclude_them_all():
    model = support.parse("(float[n] x) => (float[n] y) { b = Abs(x) y = Neg(b) }")
    with pytest.raises(InvalidArgument, match="no name"):
        quantization.get_qdq_config(model, [], nodes_to_exclude=lambda _, node: node.op_type == "Abs")
