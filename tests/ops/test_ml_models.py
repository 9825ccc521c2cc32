import numpy as np
import pytest
from onnx import TensorProto, helper
from support import assert_same, parse, peer, plain, run_with_kernels, session, single_node
from tracing import compiled

from onnxjit.errors import Fail


def floats(count):
    return np.random.default_rng(count).standard_normal(count).tolist()


ROWS = np.float32(floats(90)).reshape(30, 3)
GAPS = np.float32([[1, np.nan, -2], [0, 0, 0], [-1, -3, -2]])
WORDS = np.array([["b", "?"], ["a", "b"]], object)


def check(op, x, outputs=1, **attributes):
    feeds = x if isinstance(x, dict) else {"x": x}
    model = single_node(f"ai.onnx.ml.{op}", feeds, outputs, **attributes)
    assert_same(plain(model, feeds), peer(model, feeds), atol=1e-5)
    assert_same(compiled(model, feeds), peer(model, feeds), atol=1e-5)


@pytest.mark.parametrize(
    ("op", "x", "attributes"),
    [
        ("Scaler", ROWS, {"offset": [1.0, 2, 3], "scale": [2.0, 3, 4]}),
        ("Scaler", np.int64([1, 2]), {"offset": [0.5], "scale": [2.0]}),
        *[("Normalizer", np.nan_to_num(GAPS), {"norm": norm}) for norm in ("MAX", "L1", "L2")],
        ("Binarizer", ROWS, {"threshold": 0.25}),
        ("Imputer", GAPS, {"imputed_value_floats": [7.0, 8, 9], "replaced_value_float": np.nan}),
        ("Imputer", np.int64([[1, -1]]), {"imputed_value_int64s": [7], "replaced_value_int64": -1}),
        ("ArrayFeatureExtractor", {"x": WORDS[0], "at": np.int64([[1], [0], [1]])}, {}),
        ("ArrayFeatureExtractor", {"x": ROWS, "at": np.int64(2)}, {}),
        ("FeatureVectorizer", {"x": ROWS, "y": ROWS * 2}, {"inputdimensions": [2, 5]}),
        ("OneHotEncoder", WORDS, {"cats_strings": ["a", "b"]}),
        ("OneHotEncoder", GAPS[2], {"cats_int64s": [-2, -1]}),
        ("CategoryMapper", WORDS, {"cats_strings": ["a", "b"], "cats_int64s": [4, 2]}),
        ("CategoryMapper", np.int64([2, 3]), {"cats_strings": ["a", "b"], "cats_int64s": [4, 2]}),
        ("LabelEncoder", GAPS, {"keys_floats": [np.nan, 1.0], "values_strings": ["gap", "one"]}),
        ("LabelEncoder", WORDS, {"keys_strings": ["a", "b"], "values_floats": [0.5, 2], "default_float": 9.0}),
        ("LinearRegressor", ROWS, {"coefficients": floats(6), "intercepts": floats(2), "targets": 2}),
        ("LinearRegressor", ROWS[0], {"coefficients": floats(3)}),
    ],
)
def test_agrees_with_onnxruntime(op, x, attributes):
    check(op, x, **attributes)


def test_zip_map():
    feeds = {"x": ROWS}
    model = single_node("ai.onnx.ml.ZipMap", feeds, classlabels_strings=["z", "a", "m"])
    ours, theirs = plain(model, feeds)[0], peer(model, feeds)[0]
    assert [list(row.items()) for row in ours] == [list(row.items()) for row in theirs]


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("DictVectorizer", {"int64_vocabulary": [3, 2, 0]}),
        ("DictVectorizer", {"int64_vocabulary": [9, 8, 7, 6, 5, 3]}),
        ("DictVectorizer", {"int64_vocabulary": [3, 8, 7, 6, 5, 4, 3]}),
        ("CastMap", {"cast_to": "TO_INT64"}),
        ("CastMap", {"cast_to": "TO_STRING"}),
        ("CastMap", {"map_form": "SPARSE", "max_map": 3}),
    ],
)
def test_maps(op, attributes):
    model = single_node(f"ai.onnx.ml.{op}", {"x": ROWS}, **attributes)
    scalar = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.INT64, scalar))
    feeds = {"x": {3: -1.5, 0: 2.25}}
    assert_same(plain(model, feeds), peer(model, feeds))
    assert_same(compiled(model, feeds), peer(model, feeds))


@pytest.mark.parametrize(("columns", "post_transform"), [(1, "NONE"), (2, "LOGISTIC"), (3, "SOFTMAX")])
def test_linear_classifier(columns, post_transform):
    weights = {"coefficients": floats(3 * columns), "intercepts": floats(columns)}
    labels = list("abc")[: max(columns, 2)]
    check("LinearClassifier", ROWS, 2, classlabels_strings=labels, post_transform=post_transform, **weights)


def kernel(kind, vectors):
    return {"kernel_type": kind, "kernel_params": [0.5, 0.25, 3], "support_vectors": floats(3 * vectors)}


@pytest.mark.parametrize("kind", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("one_class", [0, 1])
def test_svm_regressor(kind, one_class):
    check("SVMRegressor", ROWS, n_supports=4, coefficients=floats(4), rho=[0.1], one_class=one_class, **kernel(kind, 4))


@pytest.mark.parametrize("counts", [[2, 3], [2, 1, 3, 2]])
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_svm_classifier(counts, has_probabilities):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    attributes = {"prob_a": [-1.5] * pairs, "prob_b": floats(pairs)} if has_probabilities else {}
    attributes |= {"coefficients": floats((classes - 1) * vectors), "rho": [0.1] * pairs, **kernel("RBF", vectors)}
    check("SVMClassifier", ROWS, 2, classlabels_ints=[7, 5, 3, 1][:classes], vectors_per_class=counts, **attributes)


@pytest.mark.parametrize(
    ("op", "x", "attributes", "cause"),
    [
        ("OneHotEncoder", WORDS, {"cats_strings": ["a", "b"], "zeros": 0}, r"'\?' is not one of the categories"),
        ("LabelEncoder", WORDS, {"keys_strings": ["a", "b"], "values_int64s": [1]}, "2 keys for 1 values"),
        ("Scaler", ROWS, {"offset": [1.0, 2], "scale": [1.0, 2]}, "do not match the features"),
        ("LinearRegressor", ROWS, {"coefficients": floats(2)}, "needs 3 coefficients, and has 2"),
        ("ZipMap", ROWS, {"classlabels_int64s": [0, 1]}, "rows of 2 scores"),
    ],
)
def test_refusals(op, x, attributes, cause):
    with pytest.raises(Fail, match=cause):
        plain(single_node(f"ai.onnx.ml.{op}", {"x": x}, **attributes), {"x": x})


@pytest.mark.parametrize(("element", "dtype"), [("double", np.float64), ("int64", np.int64)])
def test_an_empty_map_is_vectorised_in_its_declared_type(element, dtype):
    node = 'y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)'
    model = parse(f"(map(string, {element}) x) => ({element}[1, 2] y) {{ {node} }}")
    assert_same(compiled(model, {"x": {}}), [np.zeros((1, 2), dtype)])


def test_a_model_behind_a_map_is_native():
    model = parse("""(map(string, float) x) => (float[1, 1] y) {
        v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)
        y = ai.onnx.ml.LinearRegressor<coefficients = [2.0, 3.0]>(v)
    }""")
    outputs, kinds = run_with_kernels(session(model), {"x": {"b": 0.5, "c": 1}})
    assert_same(outputs, [np.float32([[1.5]])])
    assert kinds.count("numpy") == 1
