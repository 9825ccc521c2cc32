"""Old opsets keep their meaning: against onnxruntime where it has the form, and otherwise against NumPy."""

import numpy as np
import onnx
import pytest
from support import assert_same, loaded, parse, peer, plain, single_node, with_open_dims

from onnxjit import errors
from onnxjit.graph.operator import OPERATORS
from onnxjit.graph.specialise import specialise
from onnxjit.model.upgrade import is_retired


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def case(op, opset, *more_inputs, x=None, **options):
    inputs = {f"x{index}": array for index, array in enumerate([X if x is None else x, *more_inputs])}
    return pytest.param(op, opset, inputs, options, id=f"{op}-{opset}")


X = normal(2, 4, 3, 5)
EMPTY = np.float32([])
REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
CASES = [
    *(case(f"Reduce{kind}", 11, x=np.abs(X), axes=[1, -1], keepdims=0) for kind in REDUCTIONS),
    *(case(op, 11, **axis) for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in ({}, {"axis": 3}, {"axis": -2})),
    case("Softmax", 11, x=X[:0], axis=2),
    case("ReduceMean", 17),
    case("Squeeze", 11, x=X[:1, :1], axes=[1]),
    case("Unsqueeze", 11, axes=[0, -1]),
    case("Slice", 9, starts=[1, -2], ends=[1000, -1], axes=[1, 3]),
    case("Slice", 9, starts=[1], ends=[2]),
    case("TopK", 9, outputs=2, k=2, axis=1),
    case("Clip", 7, min=-0.5, max=0.25),
    case("Clip", 7, x=np.float32([np.inf, -1]), min=0.0),
    case("Pad", 7, x=X.astype(np.float64), pads=[0, 0, 1, 2, 0, 0, 0, 1], value=1.5),
    case("Split", 11, outputs=2, axis=1, split=[1, 3]),
    case("Split", 13, outputs=2, axis=1),
    case("Dropout", 10, ratio=0.3),
    case("Scatter", 9, np.int64([[1, 0]]), normal(1, 2), x=normal(3, 2)),
    case("Upsample", 7, scales=[1.0, 1.0, 2.0, 1.5]),
    case("Upsample", 9, np.float32([1, 1, 2, 3]), mode="linear"),
    case("Resize", 10, np.float32([1, 1, 2.5, 0.6])),
    case("Resize", 10, np.float32([1, 1, 2.5, 2]), constants=["x1"]),
    case("Resize", 10, np.float32([1, 1, 2.5, 0.6]), mode="linear"),
    case("Resize", 11, EMPTY, EMPTY, np.int64([2, 4, 5, 4]), constants=["x1", "x2"]),
    case(
        "Resize",
        11,
        EMPTY,
        np.float32([1, 1, 2.5, 0.6]),
        coordinate_transformation_mode="tf_half_pixel_for_nn",
        nearest_mode="floor",
    ),
    case("BatchNormalization", 7, *[np.abs(normal(4, 3, 5))] * 4, spatial=0),
    case("BatchNormalization", 7, *[np.abs(normal(4))] * 4, spatial=1),
    case("GridSample", 16, normal(2, 2, 2, 2)),
    case("GridSample", 16, normal(2, 2, 2, 2), mode="bicubic"),
    case("RoiAlign", 10, np.float32([[0, 0, 2, 2]]), np.int64([1])),
    case("DFT", 17, x=normal(2, 4, 4, 1)),
    case("DFT", 17, x=normal(2, 4, 4, 1), axis=2),
    case("ai.onnx.ml.LabelEncoder", 1, x=np.array(["b", "z"], object), classes_strings=["a", "b"]),
    case("ai.onnx.ml.LabelEncoder", 1, x=np.int64([1, 5]), classes_strings=["a", "b"], default_string="?"),
    case("LayerNormalization", 11, normal(5), normal(5), axis=-1, stash_type=1),
    case("SimplifiedLayerNormalization", 14, normal(5), axis=-1, epsilon=1e-6, stash_type=1),
    case("ThresholdedRelu", 8, alpha=0.5),
    case("MeanVarianceNormalization", 7, across_channels=1),
    case("MeanVarianceNormalization", 7, normalize_variance=0),
    case("Affine", 7, alpha=2.0, beta=0.5),
    case("Scale", 7, scale=2.0),
    case("ImageScaler", 7, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0]),
    case("ScaledTanh", 7, alpha=2.0, beta=0.5),
    case("ParametricSoftplus", 7, alpha=2.0, beta=0.5),
    case("DynamicSlice", 9, np.int64([1]), np.int64([3]), np.int64([1])),
    case("Crop", 7, border=[1, 0, 2, 1]),
    case("Crop", 7, border=[1, 0, 0, 0], scale=[2, 3]),
]


@pytest.mark.parametrize(("op", "opset", "inputs", "options"), CASES)
def test_as_onnxruntime_does(op, opset, inputs, options):
    model = single_node(op, inputs, opset=opset, **options)
    assert_same(plain(model, inputs), peer(model, inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (1, "Reshape<shape = [0, -1], consumed_inputs = [0]>(x)", X.reshape(2, -1)),
        (1, "Concat(x, x)", np.concatenate([X, X], 1)),
        (1, 'Cast<to = "DOUBLE">(x)', X.astype(np.float64)),
        (1, "Clip<min = 0.0>(x)", np.maximum(X, 0)),
        (1, "Pad<paddings = [1, 1, 1, 1, 1, 1, 1, 1]>(x)", np.pad(X, 1)),
        (1, "Upsample<height_scale = 1.0, width_scale = 2.0>(x)", X.repeat(2, 3)),
        (6, "Add<broadcast = 1, axis = 1>(x, w)", X + normal(4)[:, None, None]),
        (6, "PRelu(x, w)", np.where(X > 0, X, X * normal(4)[:, None, None])),
        (6, "Dropout<is_test = 1>(x)", X),
    ],
)
def test_forms_from_before_opset_7(opset, node, expected):
    model = parse(f"(float[2,4,3,5] x) => (y) {{ y = {node} }}", opset, w=normal(4))
    assert_same(plain(model, {"x": X}), [expected])


def test_the_first_dropout_mask_has_the_type_of_its_input():
    assert_same(plain(single_node("Dropout", {"x": X}, 2, opset=7), {"x": X}), [X, np.ones_like(X)])


def test_batch_normalization_trains_when_it_has_more_outputs():
    one = np.ones(4, np.float32)
    inputs = {"x": X, "scale": one, "bias": 0 * one, "mean": one, "var": one}
    mean, var = X.mean((0, 2, 3)), X.var((0, 2, 3))
    y = (X - mean[:, None, None]) / np.sqrt(var[:, None, None] + np.float32(1e-5))
    got = plain(single_node("BatchNormalization", inputs, 5, opset=9, momentum=0.5), inputs)
    assert_same(got, [y, (1 + mean) / 2, (1 + var) / 2, mean, var], atol=1e-5)


def test_the_first_group_normalization_scales_each_group():
    old = {"x": X, "scale": np.float32([2, 3]), "bias": np.float32([1, -1])}
    new = {name: array if name == "x" else array.repeat(2) for name, array in old.items()}
    expected = peer(single_node("GroupNormalization", new, opset=21, num_groups=2), new)
    assert_same(plain(single_node("GroupNormalization", old, opset=18, num_groups=2), old), expected, atol=1e-5)


@pytest.mark.parametrize("lengths", ['""', "lengths"])
@pytest.mark.parametrize("direction", [0, 1])
def test_the_first_scan_has_a_batch_axis(lengths, direction):
    body = "b (float[2] s, float[2] v) => (float[2] t, float[2] u) { t = Add(s, v) u = Mul(t, k) }"
    scan = f"Scan<num_scan_inputs = 1, directions = [{direction}], body = {body}>({lengths}, start, x)"
    ports = "(int64[2] lengths, float[2,2] start, float[2,3,2] x, float[2] k) => (float[2,2] y, float[2,3,2] z)"
    model = parse(f"{ports} {{ y, z = {scan} }}", opset=8)
    feeds = {"lengths": np.int64([3, 2]), "start": normal(2, 2), "x": normal(2, 3, 2), "k": normal(2)}
    assert_same(plain(model, feeds), peer(model, feeds))


@pytest.mark.parametrize("axis", [4, -5, 2**63 - 1])
def test_an_old_softmax_axis_must_exist(axis):
    with pytest.raises(errors.Fail, match="Softmax node"):
        plain(single_node("Softmax", {"x": X}, opset=11, axis=axis), {"x": X})


@pytest.mark.parametrize("axis", [1, 3])
def test_an_old_softmax_does_not_end_a_region(axis):
    graph = loaded(with_open_dims(single_node("Softmax", {"x": X}, opset=11, axis=axis))).graph
    assert specialise(graph, [X]).rest is None


def test_every_schema_attribute_is_taken_by_its_operator():
    untaken = [
        (name, attribute)
        for schema in onnx.defs.get_all_schemas()
        if (name := f"{schema.domain}.{schema.name}".lstrip(".")) in OPERATORS and not is_retired(name)
        for attribute in schema.attributes
        if attribute not in OPERATORS[name].signature.parameters
    ]
    assert not untaken
