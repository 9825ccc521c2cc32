import ctypes
import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from onnxjit.codegen import host, llvm, maths, targets
from onnxjit.codegen.function import Function
from onnxjit.codegen.memory import OUT_OF_BOUNDS


def build(function, load=host.load):
    routine = function.finish()
    code = load([llvm.compile_object(routine.source, llvm.host())])
    native = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(code.address(routine.name))
    return lambda x, y, _keep=code: native(x.ctypes.data, y.ctypes.data)


def mapped(operation, x, dtype=np.float32, target=None):
    x = np.resize(x, -(-x.size // 8) * 8)
    y = np.empty(x.shape, dtype)
    f = Function("test", target or targets.select())
    source, result = f.pointer_parameter(x.dtype), f.pointer_parameter(y.dtype)
    for i in f.range(0, x.size, 8):
        result[i] = operation(source.load(i, 8))
    assert build(f)(x, y) == 0
    return x, y


def floats():
    rng = np.random.default_rng(0)
    every_magnitude = rng.integers(0, 2**32, 200_000, np.uint32).view(np.float32)
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 88.7, -87, -103, 1e-40, 65504, 65519.9, 65520, 2**-25]
    return np.concatenate([every_magnitude, np.float32(special), np.linspace(-20, 20, 400_000, dtype=np.float32)])


TRUTH = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin,
    "cos": np.cos,
    "expm1": np.expm1,
    "tan": np.tan,
    "atan": np.arctan,
    "asin": np.arcsin,
    "acos": np.arccos,
}


@pytest.mark.parametrize("name", maths.ERROR_BOUNDS)
def test_error_bound(name):
    x, y = mapped(getattr(maths, name), floats())
    with np.errstate(all="ignore"):
        truth = TRUTH[name](x.astype(np.float64))
        truth[truth > np.finfo(np.float32).max] = np.inf
    np.testing.assert_allclose(y, truth, rtol=maths.ERROR_BOUNDS[name], atol=2.0**-126)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "tanh", "sigmoid"])
def test_doubles_are_good_to_a_few_places(name):
    every_magnitude = np.random.default_rng(0).integers(0, 2**64, 200_000, np.uint64).view(np.float64)
    with np.errstate(all="ignore"):
        given = np.concatenate([every_magnitude, floats() * np.float64(1.01), np.linspace(-750, 750, 9999), [5e-324]])
        x, y = mapped(getattr(maths, name), given, np.float64)
        np.testing.assert_allclose(y, TRUTH[name](x), rtol=1e-15, atol=2.0**-1022)


def mapped_pairs(operation, x, y):
    """Every pair, as the even and the odd lanes of a vector."""
    pairs = np.stack(np.meshgrid(x, y), -1).ravel()
    pairs, results = mapped(lambda v: operation(*(v.shuffle(np.arange(8) & 6 | i) for i in (0, 1))), pairs, x.dtype)
    return pairs[::2], pairs[1::2], results[::2]


@pytest.mark.parametrize(("operation", "truth", "error"), [(maths.power, np.power, 1.2e-7), (maths.fmod, np.fmod, 0)])
def test_functions_of_two_floats(operation, truth, error):
    special = np.float32([0, 1, 2, 3, 0.5, 10, 1.0001, 2**24 - 1, 2**30, 1e-40, 3e38, np.inf, np.nan])
    numbers = np.concatenate([special, -special, floats()[::2000]])
    x, y, got = mapped_pairs(operation, numbers, numbers)
    with np.errstate(all="ignore"):
        want = truth(x.astype(np.float64), y.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got, want, rtol=error, atol=error * 2.0**-126)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_whole_powers_are_exact():
    x, y, got = mapped_pairs(maths.power, np.arange(-10, 11, dtype=np.float32), np.arange(8, dtype=np.float32))
    np.testing.assert_array_equal(got, x.astype(int) ** y.astype(int))
    x, y, got = mapped_pairs(maths.power, np.arange(-10, 11), np.arange(-3, 70))
    np.testing.assert_array_equal(got, np.where((y < 0) & (abs(x) != 1), 0, x ** abs(y)))


def test_the_exponential_is_the_same_at_every_width():
    _, narrow = mapped(maths.exp, floats())
    _, wide = mapped(lambda x: maths.exp(x.shuffle([*range(8)] * 4)).split(4)[3], floats())
    np.testing.assert_array_equal(wide, narrow)


@pytest.mark.parametrize("operation", [maths.tanh, maths.erf])
def test_saturation_is_exact(operation):
    x, y = mapped(operation, np.float32([12, -12, 50, -50, 1e30, -1e30, np.inf, -np.inf]))
    np.testing.assert_array_equal(y, np.sign(x))


@pytest.mark.parametrize("in_software", [False, True])
@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_convert_exactly(narrow, in_software):
    target = targets.select()
    if in_software:
        target = replace(target, machine=target.machine._replace(features=frozenset()))
    name = np.dtype(narrow).name
    bits, widened = mapped(getattr(maths, f"from_{name}"), np.arange(2**16, dtype=np.uint16), target=target)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(widened, bits.view(narrow).astype(np.float32))
        x, narrowed = mapped(getattr(maths, f"to_{name}"), floats(), np.uint16, target)
        np.testing.assert_array_equal(narrowed.view(narrow).astype(np.float32), x.astype(narrow).astype(np.float32))


@pytest.mark.parametrize(("read", "write", "status"), [(8, 8, 0), (9, 8, OUT_OF_BOUNDS), (8, -1, OUT_OF_BOUNDS)])
def test_checked_mode_stops_an_access_outside_a_buffer(read, write, status):
    f = Function("test", targets.select(checked=True))
    source, result = (f.pointer_parameter(np.dtype(np.float32), bounded=False).limited(16) for _ in range(2))
    result[write] = source.load(read, 8)
    y = np.zeros(16, np.float32)
    assert build(f)(np.ones(16, np.float32), y) == status
    assert y.sum() == (0 if status else 8)


@pytest.mark.parametrize("load", [host.load, llvm.Engine])
def test_either_loader_resolves_constants_and_the_c_library(load):
    f = Function("test", targets.select())
    source, result = (f.pointer_parameter(np.dtype(np.float32)) for _ in range(2))
    result[0] = maths.library("atan", source.load(0, 8)) * f.constants(range(8), source.dtype)
    x, y = np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    assert build(f, load)(x, y) == 0
    np.testing.assert_allclose(y, x * np.arctan(x), rtol=1e-6)


def test_attention_weights():
    x, y = mapped(maths.attention_weight, -np.abs(floats()))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, np.exp(x.astype(np.float64)), rtol=0, atol=maths.ATTENTION_WEIGHT_ERROR)
    assert not y[x < -100].any()
