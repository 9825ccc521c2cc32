import pickle

import ml_dtypes
import numpy as np
import pytest
from api_models import X, errors_of, identity, start
from support import assert_same

import onnxjit

WORDS = np.array(["a", "né"], object)

AS_ON_ONNXRUNTIME = [
    ("float[n,m]", X.tolist(), X),
    ("float[n,m]", list(X.astype(np.float64)), X),
    ("float[n,m]", X.T, X.T),
    ("float[n,m]", np.broadcast_to(X[0], (4, 3)), np.tile(X[0], (4, 1))),
    ("float[n,m]", pickle.loads(pickle.dumps(X)), X),
    ("float[n]", [], np.float32([])),
    ("int64[n]", np.array([1, 2], np.longlong), np.int64([1, 2])),
    ("bool[n]", [1, 0], np.array([True, False])),
    ("string[n]", ["a", "né"], WORDS),
    ("string[n]", WORDS.astype(str), WORDS),
    ("string[n]", np.array([1, "né"], object), np.array(["1", "né"], object)),
    ("string", np.array("a"), np.array("a", object)),
    ("seq(float[n])", [X[0], X[1, :2]], [X[0], X[1, :2]]),
    ("seq(float[n])", [], []),
    ("optional(float[n])", [1], np.float32([1])),
    ("optional(float[n])", None, None),
]
ONLY_HERE = [
    ("float[n,m]", X.astype(X.dtype.newbyteorder()), X),
    ("float[n]", (1, 2), np.float32([1, 2])),
    ("float", 1.5, np.array(1.5, np.float32)),
    ("float", np.float32(1.5), np.array(1.5, np.float32)),
    ("bfloat16[n]", [1.5], np.array([1.5], ml_dtypes.bfloat16)),
    ("string[n]", np.array([b"a", "né".encode()]), WORDS),
    ("string[n]", np.array([b"a", "né"], object), WORDS),
    ("string[n]", WORDS.astype(np.dtypes.StringDType()), WORDS),
    ("seq(float[n])", [[1], [2, 3]], [np.float32([1]), np.float32([2, 3])]),
]


@pytest.mark.parametrize(("onnx_type", "fed", "expected"), AS_ON_ONNXRUNTIME)
def test_feeds(runtime, onnx_type, fed, expected):
    assert_same(identity(runtime, onnx_type).run(None, {"x": fed}), [expected])


@pytest.mark.parametrize(("onnx_type", "fed", "expected"), ONLY_HERE)
def test_feeds_that_onnxruntime_refuses_or_misreads(onnx_type, fed, expected):
    assert_same(identity(onnxjit, onnx_type).run(None, {"x": fed}), [expected])


def test_a_list_of_one_stands_for_a_scalar(runtime):
    session = start(runtime, "(float[n,3] x, float rate) => (float[n,3] y) { y = Mul(x, rate) }")
    assert_same(session.run(None, {"x": X, "rate": [16000]}), [X * 16000])


def test_an_input_declared_scalar_takes_any_shape(runtime):
    session = start(runtime, "(float x) => (y) { y = Neg(x) }")
    for x in (np.array(2, np.float32), np.float32([2]), X, X[:0], np.array(3, np.float32)):
        assert_same(session.run(None, {"x": x}), [-x])


def test_an_optional_input_may_be_left_out(runtime):
    assert identity(runtime, "optional(float[n])").run(None, {}) == [None]


def vectorised(runtime, element, fed):
    body = 'y = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(x)'
    session = start(runtime, f"(map(string, {element}) x) => ({element}[1,2] y) {{ {body} }}")
    assert session.get_inputs()[0].type == f"map(string,tensor({element}))"
    return session.run(None, {"x": fed})[0]


def test_a_map_is_a_dict(runtime):
    assert_same(vectorised(runtime, "float", {"b": 3}), np.float32([[0, 3]]))


@pytest.mark.parametrize(("element", "dtype"), [("double", np.float64), ("int64", np.int64)])
def test_a_map_takes_the_declared_type(element, dtype):
    assert_same(vectorised(onnxjit, element, {"b": np.float32(3)}), np.array([[0, 3]], dtype))


def test_the_feed_may_hold_ortvalues(runtime):
    feed = {"x": runtime.OrtValue.ortvalue_from_numpy(X)}
    assert_same(start(runtime).run(["negated"], feed), [-X])


@pytest.mark.parametrize("fed", [X.astype(np.float64), X.astype(str), X[0], X.T, [X.tolist()]])
def test_a_wrong_type_rank_or_size_is_refused(runtime, fed):
    with pytest.raises(errors_of(runtime).InvalidArgument):
        start(runtime).run(None, {"x": fed})


@pytest.mark.parametrize(
    ("onnx_type", "fed"),
    [("float[n]", ["a"]), ("float[n,m]", [[1], [1, 2]]), ("int8[n]", [300]), ("seq(float[n])", [np.ones(1)])],
)
def test_a_list_that_does_not_fit_is_refused(runtime, onnx_type, fed):
    with pytest.raises(RuntimeError):
        identity(runtime, onnx_type).run(None, {"x": fed})


@pytest.mark.parametrize(
    ("onnx_type", "fed"),
    [
        ("string[n]", [["a"], ["b", "c"]]),
        ("string[n]", np.array([b"\xff"])),
        ("float", np.float64(1)),
        ("float[n]", {"a": 1}),
        ("seq(float[n])", X),
        ("seq(float[n])", [None]),
    ],
)
def test_a_refusal_names_the_input(onnx_type, fed):
    with pytest.raises(onnxjit.InvalidArgument, match="the input 'x' must be"):
        identity(onnxjit, onnx_type).run(None, {"x": fed})


def test_missing_and_unknown_inputs(runtime):
    session = start(runtime)
    with pytest.raises(ValueError, match=r"Required inputs \(\['x'\]\) are missing"):
        session.run(None, {"ghost": X})
    with pytest.raises(errors_of(runtime).InvalidArgument, match="Invalid input name: ghost"):
        session.run(None, {"x": X, "ghost": X})
    assert_same(session.run(["negated"], {"x": X, "ghost": None}), [-X])
