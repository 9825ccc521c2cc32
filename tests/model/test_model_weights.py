"""Stored tensors of every type and encoding."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import assert_same, loaded, parse

from onnxjit import errors
from onnxjit.graph import dtypes


def read(tensor):
    model = parse("() => (w) {}")
    (model.graph.initializer if isinstance(tensor, TensorProto) else model.graph.sparse_initializer).append(tensor)
    return loaded(model).graph.outputs[0].contents


@pytest.mark.parametrize("element", dtypes.ELEMENTS, ids=lambda element: element.onnx_name)
@pytest.mark.parametrize("shape", [(), (0, 2), (3,), (5, 1), (2, 3), (16387,)], ids=str)
def test_every_type_in_both_encodings(element, shape):
    numbers = np.random.default_rng(0).choice([1, 2, 4, 0.5] if element.kind == "float" else [-2, -1, 0, 1, 3], shape)
    array = np.asarray(numbers, str if element.kind == "string" else None).astype(dtypes.from_code(element.code))
    assert_same(read(numpy_helper.from_array(array, "w")), array, rtol=0, atol=0)
    assert_same(read(helper.make_tensor("w", element.code, shape, array.ravel())), array, rtol=0, atol=0)


def test_true_is_always_one():
    flags = read(TensorProto(name="w", data_type=TensorProto.BOOL, dims=[3], raw_data=b"\0\x02\xff"))
    assert flags.view(np.uint8).tolist() == [0, 1, 1]


def test_strings_need_not_be_utf8():
    strings = read(TensorProto(name="w", data_type=TensorProto.STRING, dims=[2], string_data=[b"\xff", b"\xfe"]))
    assert [string.encode(errors="surrogateescape") for string in strings] == [b"\xff", b"\xfe"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"data_type": 1, "dims": [1001], "raw_data": bytes(4000)}, "needs 4004"),
        ({"data_type": 1, "dims": [2001], "raw_data": bytes(8000)}, "needs 8004"),
        ({"data_type": 1, "dims": [1], "raw_data": bytes(8)}, "needs 4"),
        ({"data_type": TensorProto.INT4, "dims": [1001], "raw_data": bytes(500)}, "needs 501"),
        ({"data_type": TensorProto.FLOAT6E2M3, "dims": [4], "int32_data": [1, 2, 3]}, "needs 4"),
        ({"data_type": 6, "dims": [2000], "float_data": [1] * 2000}, "another type"),
        ({"data_type": 7, "dims": [2], "int32_data": [1, 2]}, "holds 0"),
        ({"data_type": 8, "dims": [2], "string_data": [b"a"]}, "1 strings"),
        ({"data_type": 1, "dims": [2**30]}, "holds 0"),
        ({"data_type": 1, "dims": [-1, -1], "float_data": [1]}, "negative"),
        ({"data_type": 1, "dims": [2**62, 4, 0]}, "limit"),
        ({"data_type": 1, "dims": [1] * 100, "float_data": [1]}, "rank"),
        ({"data_type": 99, "dims": [0]}, "element type"),
    ],
)
def test_a_weight_must_fit_its_dims(fields, cause):
    with pytest.raises(errors.InvalidGraph, match=f"'w'.*{cause}"):
        read(TensorProto(name="w", **fields))


def sparse(indices):
    values = numpy_helper.from_array(np.float32([7, 8]), "w")
    return onnx.SparseTensorProto(values=values, indices=numpy_helper.from_array(np.int64(indices)), dims=[2, 3])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights_become_dense(indices):
    assert_same(read(sparse(indices)), np.float32([[0, 7, 0], [0, 0, 8]]))


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [[0, 3], [1, 0]], [1], [[0], [1]]])
def test_sparse_indices_must_fit(indices):
    with pytest.raises(errors.InvalidGraph, match="'w'"):
        read(sparse(indices))


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [
        ("value_int = 3", np.int64(3)),
        ("value_ints = [3, 4]", np.int64([3, 4])),
        ("value_float = 0.5", np.float32(0.5)),
        ("value_floats = [0.5]", np.float32([0.5])),
        ('value_string = "a"', np.array("a", object)),
        ('value_strings = ["a", "b"]', np.array(["a", "b"], object)),
        ("value = int8[2] {1, -2}", np.int8([1, -2])),
    ],
)
def test_constant_nodes_become_constants(attribute, expected):
    graph = loaded(parse(f"() => (y) {{ y = Constant<{attribute}>() }}")).graph
    assert not graph.nodes
    assert_same(graph.outputs[0].contents, expected)
