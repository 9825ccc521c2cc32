import numpy as np
import pytest
from support import plain, single_node
from tracing import check, check_refused, check_with_peer, normal

X = np.float32([-1000, -30, -3, -0.5, -1e-4, 0, 1e-4, 0.5, 3, 30, 1000])
ACTIVATIONS = [
    ("Relu", {}),
    ("LeakyRelu", {"alpha": 2.0}),
    ("ThresholdedRelu", {"alpha": 0.5}),
    ("Elu", {"alpha": 0.3}),
    ("Selu", {}),
    ("Celu", {"alpha": 2.0}),
    ("Gelu", {}),
    ("Gelu", {"approximate": "tanh"}),
    ("HardSigmoid", {}),
    ("HardSwish", {}),
    ("Mish", {}),
    ("Softplus", {}),
    ("Softsign", {}),
    ("Shrink", {"bias": 1.5, "lambd": 0.5}),
]


@pytest.mark.parametrize(("op", "attributes"), ACTIVATIONS)
def test_against_onnxruntime(op, attributes):
    check_with_peer(op, [X], **attributes)


@pytest.mark.parametrize(("op", "attributes"), ACTIVATIONS)
def test_float16_is_rounded_once(op, attributes):
    half = X.astype(np.float16)
    feeds = {"x": half.astype(np.float32)}
    (wide,) = plain(single_node(op, feeds, **attributes), feeds)
    check(op, [half], wide.astype(np.float16), rtol=0, atol=0, **attributes)


def test_softplus_keeps_its_tails():
    check("Softplus", [np.float64([-700, 1e300])], np.float64([np.exp(-700), 1e300]), rtol=1e-14, atol=0)


def test_clip():
    x = np.float32([-np.inf, 0, 5, np.nan])
    check("Clip", [x, None, np.float32(1)], np.float32([np.finfo(np.float32).min, 0, 1, np.nan]))
    check("Clip", [x, np.float32(3), np.float32(1)], np.float32([1, 1, 1, np.nan]))
    check("Clip", [np.int64(2**60 + 1), np.int64([0])], np.int64(2**60 + 1))


def test_integer_activations():
    check("Shrink", [np.int8([-5, 0, 5])], np.int8([-3, 0, 3]), bias=1.5)
    check("PRelu", [np.int32([[-2, 2]]), np.int32([3])], np.int32([[-6, 2]]))


def test_gates():
    gate, linear = normal(2, 3), normal(3, 2).T
    check("SwiGLU", [gate, linear], gate / (1 + np.exp(-2 * gate)) * linear, alpha=2.0)
    check_refused("GeGLU", [gate, linear[:1]], "must have the shape")


def test_misfits_are_refused():
    check_refused("PRelu", [normal(3), normal(2)], "do not broadcast")
    check_refused("Clip", [normal(3), normal(3)], "one element")
    check_refused("Gelu", [normal(3)], "approximate must be", approximate="fast")
