import ml_dtypes
import numpy as np
import pytest
from layer_support import check, check_one_plan, check_rejected, integers, normal, reference

from onnxjit.graph.builder import Builder
from onnxjit.ops.quantisation import align_parameter


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def scales(rng, *shape):
    return np.asarray(rng.uniform(0.01, 0.05, shape), np.float32)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, ml_dtypes.int4, ml_dtypes.uint2])
@pytest.mark.parametrize(
    ("shape", "attributes"), [((), {}), ((1,), {}), ((7,), {"axis": -2}), ((2, 3, 3), {"axis": 1, "block_size": 3})]
)
def test_granularities(rng, dtype, shape, attributes):
    parameters = {"scale": scales(rng, *shape), "zero": np.asarray(rng.integers(0, 3, shape)).astype(dtype)}
    options = {"opset": 25, "oracle": reference, **attributes}
    check("QuantizeLinear", {"x": normal(rng, 2, 7, 3)} | parameters, **options)
    check("DequantizeLinear", {"x": rng.integers(0, 4, (2, 7, 3)).astype(dtype)} | parameters, **options)


def test_quantising_saturates_and_rounds_to_even_before_the_zero_point():
    inputs = {"x": np.float32([0.5, 1.5, 1e30, -np.inf]), "scale": np.float32(1), "zero": np.int8(1)}
    check("QuantizeLinear", inputs, oracle=[np.int8([1, 3, 127, -128])])
    check("com.microsoft.QuantizeLinear", inputs | {"x": np.float32(2.5)}, oracle=[np.int8(3)])


def test_the_last_block_of_an_aligned_parameter_may_be_short():
    b = Builder()
    assert align_parameter(b, b.constant([[1, 2]]), (1, 5), 1, 3).array().tolist() == [[1, 1, 1, 2, 2]]


@pytest.mark.parametrize("x", [[0, 0], [], [1, 2.5], [-3, -1], [-1.3, 0.2, 4]])
def test_dynamic_quantisation(x):
    empty = [np.uint8([]), np.float32(1), np.uint8(0)]
    check("DynamicQuantizeLinear", {"x": np.float32(x)}, outputs=3, oracle=reference if x else empty)


@pytest.mark.parametrize(("rows", "columns"), [((), ()), ((3,), (5,)), ((2, 3, 1), (2, 1, 5))])
def test_integer_products_are_exact(rng, rows, columns):
    a, b = integers(rng, np.uint8, 2, 3, 999), integers(rng, np.int8, 2, 999, 5)
    a_zero, b_zero = integers(rng, np.uint8, *rows), integers(rng, np.int8, *columns)
    want = (a.astype(np.int32) - (a_zero[:, None] if a_zero.ndim == 1 else a_zero)) @ (b.astype(np.int32) - b_zero)
    check("MatMulInteger", {"a": a, "b": b, "a_zero": a_zero, "b_zero": b_zero}, oracle=[want])


def test_integer_convolution_pads_with_the_zero_point():
    inputs = {"x": np.uint8([[[11, 12]]]), "w": np.int8([[[1, 2]], [[3, 5]]]), "z": np.uint8(10), "u": np.int8([0, 4])}
    check("ConvInteger", inputs, pads=[1, 1], oracle=[np.int32([[[2, 5, 2], [1, 1, -2]]])])


def test_qlinear_operators(rng):
    def quantised(name, shape, per=()):
        return {
            name: integers(rng, np.uint8, *shape),
            f"{name}s": scales(rng, *per),
            f"{name}z": np.full(per, 120, "B"),
        }

    output = {"scale": np.float32(0.4), "zero": np.uint8(101)}
    check("QLinearMatMul", quantised("a", (2, 3, 8)) | quantised("b", (8, 4), (4,)) | output, opset=21)
    inputs = quantised("x", (1, 4, 5, 5)) | quantised("w", (6, 2, 3, 3), (6,)) | output
    check("QLinearConv", inputs | {"bias": np.arange(6, dtype=np.int32) * 999}, group=2, pads=[1, 0, 1, 2])


def test_misfits_are_rejected(rng):
    x, a = normal(rng, 2, 3), integers(rng, np.uint8, 2, 2)
    check_rejected(r"shape \[3\]", "QuantizeLinear", {"x": x, "scale": scales(rng, 2)})
    check_rejected(r"shape \[2, 2\]", "QuantizeLinear", {"x": x, "scale": scales(rng, 2, 3)}, block_size=2)
    check_rejected("the rows", "MatMulInteger", {"a": a, "b": a, "zero": integers(rng, np.uint8, 3)})


def test_new_sizes_share_a_plan(rng):
    check_one_plan("DynamicQuantizeLinear", lambda n: {"x": normal(rng, n, 3)}, [(1,), (9,)], outputs=3)
