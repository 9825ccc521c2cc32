import numpy as np
import pytest

import onnxjit.ops.catalogue  # noqa: F401
from onnxjit.graph import dtypes
from onnxjit.graph.builder import Builder
from onnxjit.graph.dims import Scope, same_shape
from onnxjit.graph.ir import NeedsData, TensorType, Value


def tensor(*shape, dtype=dtypes.FLOAT32):
    return Value(type=TensorType(dtype, shape))


def ops(b):
    return [node.op for node in b.nodes]


def test_a_number_takes_the_type_of_the_first_operand_that_is_not_boolean():
    b = Builder()
    assert b.Where(tensor(2, dtype=dtypes.BOOL), 0, tensor(2, dtype=dtypes.FLOAT16)).dtype == dtypes.FLOAT16


def test_composites_leave_only_primitives():
    b = Builder()
    b.Softsign(tensor(2))
    assert ops(b) == ["Abs", "Add", "Div"]


def test_constants_fold():
    b = Builder()
    assert b.Mul(b.constant(np.float32([1, 2])), 3).constant.tolist() == [3, 6]
    assert ops(b) == []


def test_without_folding_small_contents_are_still_known():
    b = Builder(fold=False)
    assert b.Reshape(tensor(6), b.Add([1, 2], [1, 1])).shape == (2, 3)
    assert ops(b) == ["Add", "Reshape"]


def test_folding_does_not_inflate_a_constant():
    b = Builder()
    assert b.Expand(np.float32(1), [4096, 4096]).constant is None


def test_limits():
    b = Builder()
    with pytest.raises(ValueError, match="GiB"):
        b.Expand(tensor(1), [2**20, 2**20])
    with pytest.raises(ValueError, match="rank 33"):
        b.Reshape(tensor(1), [1] * 33)


def test_a_shape_from_data_is_not_known():
    with pytest.raises(NeedsData):
        Builder().Reshape(tensor(6), tensor(2, dtype=dtypes.INT64))


def test_comparisons_guard_only_once_a_shape_depends_on_them():
    b, scope = Builder(), Scope()
    n = scope.symbol(5)
    chosen = b.Where(b.Greater(b.dims([n]), 3), b.dims([2 * n]), 1)
    assert not scope.guards
    assert same_shape(b.Expand(tensor(), chosen).shape, [2 * n])
    assert (n - 4, ">=") in scope.guards


def test_dims_wrap_as_their_type_does():
    b = Builder()
    narrowed = b.cast(b.dims([Scope().symbol(300)]), dtypes.INT8)
    assert narrowed.array().tolist() == [44]


def test_an_unknown_operator():
    with pytest.raises(AttributeError, match="no operator Frobnicate"):
        Builder().Frobnicate()
