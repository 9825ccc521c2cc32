import numpy as np
import pytest
from onnx import TensorProto
from support import assert_same, parse, plain
from tracing import check, check_refused, check_with_peer, normal, run_region, serves, staged, trace


def test_constant_of_shape():
    check("ConstantOfShape", [[2, 0]], normal(2, 0))
    check("ConstantOfShape", [np.int64([])], np.int8(7), value=np.int8([7]))
    check_refused("ConstantOfShape", [[-1]], "negative")


@pytest.mark.parametrize("dtype", [np.int16, np.int64, np.float16, np.float32])
@pytest.mark.parametrize("bounds", [(1, 8, 3), (10, 4, -2), (4, 4, 1), (4, 1, 1)])
def test_range(dtype, bounds):
    check("Range", [*map(dtype, bounds)], np.arange(*bounds, dtype=dtype), opset=27)


def test_range_spans_more_than_its_type():
    check("Range", [*np.int16([-30000, 30000, 20000])], np.int16([-30000, -10000, 10000]))


def test_range_refusals():
    check_refused("Range", [0, 5, 0], "cannot be 0")
    check_refused("Range", [0.0, np.inf, 1.0], "not finite")
    check_refused("Range", [[0, 1], 5, 1], "scalars")


def counting_model(start):
    text = "(float[n] x) => (y) { n = Size(x) limit = CastLike(n, start) y = Range(start, limit, step) }"
    return parse(text, start=start, step=np.ones_like(start))


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_counting_to_a_size_stays_symbolic(dtype):
    region = trace(counting_model(dtype(2)), normal(5))
    assert region.rest is None
    for length in (0, 9):
        assert serves(region, normal(length))
        assert_same(run_region(region, normal(length)), [np.arange(2, length, dtype=dtype)])


def test_counting_from_a_fraction():
    model, feeds = counting_model(np.float32(0.5)), {"x": normal(2)}
    assert_same([plain(model, feeds), staged(model, feeds)], [[np.float32([0.5, 1.5])]] * 2)


@pytest.mark.parametrize("k", [-9, -1, 0, 2])
def test_diagonals(k):
    x = np.full((2, 3, 4), np.nan, np.float32)
    check("Trilu", [x, k], np.triu(x, k))
    check("Trilu", [x, k], np.tril(x, k), upper=0)
    check("EyeLike", [x[0]], np.eye(3, 4, k, np.int32), k=k, dtype=TensorProto.INT32)


def test_trilu_blanks_strings():
    check("Trilu", [np.array([["a"], ["b"]], object)], np.array([["a"], [""]], object))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot_ignores_indices_out_of_range(axis):
    check_with_peer("OneHot", [[[0, -1, 3], [2, -3, -4]], 3, np.float32([-1, 5])], axis=axis)


def test_one_hot_with_float_operands():
    values = np.array(["off", "on"], object)
    check("OneHot", [np.float32([1.5]), np.float32([2]), values], values[None])
    check_refused("OneHot", [[0], 0, [0, 1]], "must be positive")
