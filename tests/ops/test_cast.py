import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from support import assert_same, single_node
from tracing import check, check_refused, compiled

from onnxjit.graph import dtypes
from onnxjit.ops.cast import convert

REAL_TYPES = [dtypes.from_name(element.numpy_name) for element in dtypes.ELEMENTS if element.kind != "complex"]


def test_one_survives_between_any_two_types():
    for source, target in itertools.product(REAL_TYPES, repeat=2):
        converted = convert(convert(np.array(1, np.float32), source), target)
        assert (converted.dtype, converted.shape) == (target, ())
        assert convert(converted, dtypes.FLOAT32) == 1, (source, target)


@pytest.mark.parametrize("source", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("target", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)])
def test_floats_saturate(source, target):
    low, high = dtypes.integer_range(np.dtype(target))
    with np.errstate(over="ignore"):
        edges = np.array([low, high, high + 1, -1.9, 0.9, 300.7, 1e30, -1e30, np.inf, -np.inf], float).astype(source)
        x = np.concatenate([edges, np.nextafter(edges, source(0)), np.nextafter(edges, 2 * edges), [source(np.nan)]])
    want = np.array([0 if np.isnan(n) else int(min(max(n, low), high)) for n in x.tolist()], target)
    to = dtypes.element(want.dtype).code
    check("Cast", [x], want, to=to)
    assert_same(compiled(single_node("Cast", {"x": x}, constants=["x"], to=to), {}), [want])


def test_integers_wrap():
    check("Cast", [np.int16([200, -129])], np.int8([-56, 127]), to=TensorProto.INT8)
    check("Cast", [np.int32([9, -9])], np.array([-7, 7], ml_dtypes.int4), to=TensorProto.INT4)


def test_whatever_is_not_zero_is_true():
    check("Cast", [np.float32([0, -0.0, 0.1, np.nan])], np.array([False, False, True, True]), to=TensorProto.BOOL)
    check("Cast", [np.int64([0, 256, -1])], np.array([False, True, True]), to=TensorProto.BOOL)


def test_float8_saturates_unless_told_not_to():
    x, to = np.float32([1e9, -np.inf, np.nan]), TensorProto.FLOAT8E4M3FN
    check("Cast", [x], np.array([448, -448, np.nan], ml_dtypes.float8_e4m3fn), to=to)
    check("Cast", [x], np.full(3, np.nan, ml_dtypes.float8_e4m3fn), to=to, saturate=0)


@pytest.mark.parametrize(("mode", "expected"), [("up", [4, 4, 4]), ("nearest", [2, 4, 4]), ("down", [2, 2, 4])])
def test_rounding_to_powers_of_two(mode, expected):
    x, attributes = np.float32([2.5, 3, 4, 0, np.inf]), {"to": TensorProto.FLOAT8E8M0, "round_mode": mode, "opset": 24}
    check("Cast", [x], np.array([*expected, 2.0**-127, 2.0**127], ml_dtypes.float8_e8m0fnu), atol=0, **attributes)
    check("Cast", [x], np.array([*expected, np.nan, np.nan], ml_dtypes.float8_e8m0fnu), saturate=0, **attributes)


def test_strings():
    numbers, texts = np.float32([0.1, 1, -np.inf, np.nan]), np.array(["0.1", "1", "-INF", "NaN"], object)
    check("Cast", [numbers], texts, to=TensorProto.STRING)
    check("CastLike", [texts, numbers], numbers)
    check("Cast", [np.array([str(2**60 + 1), "-100.5"], object)], np.int64([2**60 + 1, -100]), to=TensorProto.INT64)
    check_refused("Cast", [np.array(["one"], object)], "'one'", to=TensorProto.FLOAT)


def test_bit_cast():
    check("BitCast", [np.float32([[1, 2]]).T], np.int32([[0x3F800000], [0x40000000]]), to=TensorProto.INT32)
    check("BitCast", [np.array(-1, ml_dtypes.int4)], np.array(15, ml_dtypes.uint4), to=TensorProto.UINT4)
    check_refused("BitCast", [np.float32([1])], "differ in width", to=TensorProto.INT64)
