import numpy as np
import pytest
from api_models import X
from support import assert_same, parse

import onnxjit
from onnxjit.graph.operator import OPERATORS


@pytest.fixture(autouse=True)
def _forget_the_operator():
    yield
    OPERATORS.pop("com.example.Mine", None)


def start(body, outputs="y", **weights):
    model = parse(f"(float[n,3] x) => ({outputs}) {{ {body} }}", **weights)
    model.opset_import.add(domain="com.example", version=1)
    return onnxjit.InferenceSession(model.SerializeToString())


def register(function):
    onnxjit.register_operator("Mine", function, domain="com.example")


def test_inputs_attributes_and_several_outputs():
    register(lambda x, bias=None, *, scale=1.0, unit: (x * scale, x.sum(), unit))
    session = start('a = Neg(x) b, total, unit = com.example.Mine<scale=2.0, unit="m">(a) y = Abs(b)', "y, total, unit")
    for x in (X, X[:1]):
        assert_same(session.run(None, {"x": x}), [2 * x, -x.sum(), np.array("m", object)])


def test_registering_again_replaces_even_on_constant_inputs():
    for factor in (2, 3):
        register(lambda w, factor=factor: w * factor)
        session = start("v = com.example.Mine(w) y = Mul(x, v)", w=np.ones(3, np.float32))
        assert_same(session.run(None, {"x": X}), [factor * X])


def test_the_function_may_change_its_inputs():
    register(lambda w: np.add(w, 1, out=w))
    session = start("v = com.example.Mine(w) y = Mul(x, v)", w=np.ones(3, np.float32))
    for _ in range(2):
        assert_same(session.run(None, {"x": X}), [2 * X])


def broken(x):
    raise OSError("the disk is full")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (broken, "OSError: the disk is full"),
        (lambda x: None, "returned NoneType"),
        (lambda x: (), "has 0 outputs"),
        (lambda x: x.astype("datetime64[s]"), "not an ONNX element type"),
    ],
)
def test_a_failure_names_the_node(function, cause):
    register(function)
    with pytest.raises(onnxjit.Fail, match=f"Mine node 'step'.*{cause}"):
        start("[step] y = com.example.Mine(x)").run(None, {"x": X})


def test_nodes_are_checked_when_the_session_is_made():
    with pytest.raises(onnxjit.NotImplemented, match="Mine"):
        start("y = com.example.Mine(x)")
    register(lambda x: x)
    with pytest.raises(onnxjit.InvalidGraph, match="scale"):
        start("y = com.example.Mine<scale=2.0>(x)")


@pytest.mark.parametrize(
    ("name", "domain", "function"),
    [("Add", "", abs), ("Gelu", "com.microsoft", abs), ("Mine", "onnxjit", abs), ("Mine", "com.example", 3)],
)
def test_bad_registrations_are_refused(name, domain, function):
    with pytest.raises(onnxjit.InvalidArgument, match="cannot register"):
        onnxjit.register_operator(name, function, domain=domain)
