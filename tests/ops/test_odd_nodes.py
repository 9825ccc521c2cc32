"""Nodes that the standard leaves open or refuses, and to which onnxruntime gives a sensible answer."""

import numpy as np
import pytest
from layer_support import check_one_plan
from support import assert_same, parse, peer, plain, session, single_node
from tracing import check, check_refused, compiled, normal, staged

NONE = np.int64([])
X = normal(2, 3)
CODES = np.uint8([[9, 200], [31, 4], [77, 130]])


def floats(count):
    return normal(count).tolist()


def check_as_on_onnxruntime(op, operands, **options):
    """The model states no ranks, since ONNX's shape inference would refuse some of these nodes."""
    feeds = {f"x{i}": np.asarray(x) if isinstance(x, np.generic) else x for i, x in enumerate(operands)}
    model = single_node(op, feeds, **options)
    for port in model.graph.input:
        if port.type.HasField("tensor_type"):
            port.type.tensor_type.ClearField("shape")
    want = peer(model, feeds)
    has_sequence = any(isinstance(x, list) for x in operands)
    for run in (plain, compiled) if has_sequence else (plain, staged, compiled):
        assert_same(run(model, feeds), want, atol=1e-5)


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        ("Squeeze", [normal(2, 1, 3), NONE], {}),
        ("Concat", [normal(1, 0), X], {"axis": 1}),
        ("Concat", [X, normal(0, 5), X], {"axis": 0}),
        ("Concat", [X, normal(2, 0, 1)], {"axis": 1}),
        ("Concat", [normal(0, 3), normal(0, 2)], {"axis": 0}),
        ("ConcatFromSequence", [[normal(0, 2), X]], {"axis": 0}),
        ("Reshape", [normal(2, 0, 4), np.int64([-1, 0, 2])], {"allowzero": 1}),
        ("Expand", [normal(2), np.int64([[3, 2]])], {}),
        ("ConstantOfShape", [np.int64([[3, 2]])], {}),
        ("Pad", [X, np.int64([[1, 0, 0, 2]])], {}),
        ("Resize", [X, None, None, np.int64([[4, 6]])], {}),
        ("Resize", [X, None, np.float32([[2, 2]])], {"mode": "linear", "nearest_mode": ""}),
        ("Split", [X, NONE], {"outputs": 2}),
        ("SplitToSequence", [X, NONE], {}),
        ("GatherND", [X, np.zeros((4, 0), np.int64)], {}),
        ("GatherND", [X, np.zeros((2, 4, 0), np.int64)], {"batch_dims": 1}),
        ("Compress", [X, np.array([False, True, True])], {"axis": 0}),
        ("Compress", [X, X > 0], {}),
        ("NonZero", [np.float32(1)], {}),
        ("NonZero", [np.float32(0)], {}),
        ("ReduceMean", [normal(2, 0), np.int64([1])], {}),
        ("ReduceSum", [np.float32(2), np.int64([0])], {}),
        ("ReduceL1", [np.float32(-2), np.int64([-1])], {}),
        ("ArgMax", [np.float32(2)], {}),
        ("Clip", [np.float32([np.inf, -np.inf]), np.float32(0)], {}),
        ("PRelu", [normal(2, 1) - 1, normal(3)], {}),
        ("SimplifiedLayerNormalization", [X, normal(3)], {"stash_type": 0}),
        ("GroupNormalization", [normal(1, 4, 3), normal(4, 1), normal(4, 1)], {"num_groups": 2}),
        ("MeanVarianceNormalization", [normal(2, 3, 4)], {}),
        ("DFT", [normal(1, 4, 2)], {"onesided": 1}),
        ("STFT", [normal(1, 8, 2), np.int64(2), normal(4)], {}),
        ("StringSplit", [np.array(["", "a,,b"], object)], {"outputs": 2, "delimiter": ","}),
        (
            "com.microsoft.QGemm",
            [CODES[:, 0].copy(), np.float32(1), np.uint8(3), CODES, np.float32(2), np.uint8(5)],
            {},
        ),
        ("com.microsoft.DynamicQuantizeMatMul", [X, CODES, np.float32(0.01), np.uint8(3), normal(1, 2)], {}),
    ],
)
def test_odd_operands(op, operands, options):
    check_as_on_onnxruntime(op, operands, **options)


@pytest.mark.parametrize(("kernel", "stride"), [(7, 7), (6, 2), (6, 1), (8, 2)])
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("MaxPool", {}),
        ("MaxPool", {"outputs": 2}),
        ("AveragePool", {"auto_pad": "VALID"}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {}),
    ],
)
def test_a_pool_wider_than_its_input(op, options, kernel, stride):
    geometry = {"kernel_shape": [kernel, 2], "strides": [stride, 2]}
    check_as_on_onnxruntime(op, [normal(1, 2, 5, 4)], opset=17, **geometry, **options)


def test_gemm_of_a_vector_is_a_vector_as_in_onnxs_tests():
    check("Gemm", [normal(2), X], normal(2) @ X)


def test_a_convolution_wider_than_its_input_is_refused():
    check_refused("Conv", [normal(1, 1, 5), normal(1, 1, 7)], "does not fit", strides=[7])


def test_an_empty_operand_that_would_add_rows_is_refused():
    check_refused("Concat", [normal(1, 0), X], "must have the shape", axis=0)


def test_a_past_that_fits_shares_a_plan_with_an_empty_one():
    def inputs(length):
        return {"past": normal(2, length), "x": X}

    check_one_plan("Concat", inputs, [(0,), (2,), (5,)], axis=1)


def test_one_session_serves_operands_that_fit_and_that_do_not():
    model = parse("(float[a,b] past, float[c,d] x) => (y) { y = Concat<axis = 1>(past, x) }")
    runner = session(model)
    for past, x in [((1, 0), (2, 3)), ((2, 2), (2, 3)), ((1, 0), (2, 0)), ((2, 3), (1, 0)), ((2, 0), (2, 3))]:
        feeds = {"past": normal(*past), "x": normal(*x)}
        assert_same(runner.run(None, feeds), peer(model, feeds))


SVM = {"support_vectors": floats(6), "coefficients": floats(4), "rho": floats(2)}
SVM |= {"kernel_type": "RBF", "kernel_params": [0.1, 0.0, 3.0]}
SVC = SVM | {"vectors_per_class": [1, 1], "classlabels_ints": [3, 4], "outputs": 2}
LINEAR = {"coefficients": floats(12), "outputs": 2}
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [3.0, 2.0],
    "n_targets": 1,
}


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("LinearClassifier", LINEAR | {"intercepts": floats(3), "classlabels_ints": [5, 6, 7]}),
        ("LinearClassifier", LINEAR | {"intercepts": floats(1), "classlabels_ints": [5, 6]}),
        ("LinearClassifier", LINEAR | {"intercepts": floats(2), "classlabels_ints": [5, 6, 7]}),
        ("LinearClassifier", LINEAR | {"intercepts": floats(1)}),
        ("LinearRegressor", {"coefficients": floats(7), "intercepts": floats(2), "targets": 2}),
        ("LinearRegressor", {"coefficients": floats(3), "post_transform": "SOFTMAX"}),
        ("SVMRegressor", SVM | {"n_supports": 2}),
        ("SVMClassifier", SVC),
        ("SVMClassifier", SVC | {"prob_a": [-1.0, 2.0], "prob_b": [0.5, 2.0]}),
        ("TreeEnsembleRegressor", STUMP | {"nodes_missing_value_tracks_true": [1]}),
        ("TreeEnsembleRegressor", STUMP | {"post_transform": "SOFTMAX"}),
    ],
)
def test_odd_classical_models(op, options):
    check_as_on_onnxruntime(f"ai.onnx.ml.{op}", [X], **options)


@pytest.mark.parametrize(("opset", "value"), [(2, 4), (4, 5)])
def test_a_repeated_key(opset, value):
    table = {"keys_int64s": [1, 1], "values_int64s": [4, 5]}
    check("ai.onnx.ml.LabelEncoder", [np.int64([1, 3])], np.int64([value, -1]), opset=opset, **table)


def test_the_default_opset_need_not_be_imported():
    model = parse("(float[2,3] x) => (y) { y = Softmax(x) }")
    del model.opset_import[0]
    assert_same(compiled(model, {"x": X}), peer(model, {"x": X}))
