import ml_dtypes
import numpy as np
import pytest
from rewriting import check, integers
from tracing import normal

DEQUANTISE = "a = DequantizeLinear(x, s, z);"
ACTIVATION = {"s": 0.02, "z": np.uint8(100)}
IMAGE = {"x": integers(2, 4, 6, 6, dtype=np.uint8)}
ROWS = {"x": integers(5, 16, dtype=np.uint8)}


def scales(*shape):
    return np.abs(normal(*shape)) / 100 + np.float32(0.001)


def weights(*shape, axis=None, dtype=np.int8):
    channels = () if axis is None else (shape[axis],)
    return {"w": integers(*shape, dtype=dtype), "ws": scales(*channels), "wz": integers(*channels, dtype=dtype)}


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("axis", [None, 1])
def test_matmul_runs_on_integers(dtype, axis):
    body = DEQUANTISE + "b = DequantizeLinear(w, ws, wz); y = MatMul(a, b)"
    check(body, ROWS, "MatMulInteger Cast Mul", **ACTIVATION, **weights(16, 7, axis=axis, dtype=dtype))


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(("alpha", "steps"), [(1.0, "Mul"), (0.25, "Mul"), (2.0, "Mul Mul")])
def test_alpha_never_scales_the_bias(transposed, alpha, steps):
    body = f"""{DEQUANTISE} b = DequantizeLinear<axis={1 - transposed}>(w, ws, wz); c = DequantizeLinear(q, s);
        y = Gemm<alpha={alpha}, beta=0.5, transB={transposed}>(a, b, c)"""
    w = weights(7, 16, axis=0) if transposed else weights(16, 7, axis=1)
    check(body, ROWS, f"MatMulInteger Cast {steps} Add", **ACTIVATION, **w, q=integers(7, dtype=np.int32, bits=9))


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize(("attributes", "inputs"), [("pads=[1,0,2,1], strides=[2,1]", 4), ("group=2", 2)])
def test_conv_runs_on_integers(axis, attributes, inputs):
    body = f"""{DEQUANTISE} b = DequantizeLinear<axis=0>(w, ws, wz); c = DequantizeLinear<axis=0>(q, ws);
        y = Conv<{attributes}>(a, b, c)"""
    constants = {**ACTIVATION, **weights(6, inputs, 3, 3, axis=axis), "q": integers(6, dtype=np.int32, bits=9)}
    check(body, IMAGE, "ConvInteger Cast Mul Add", tolerance=1e-4, **constants)


def test_zero_points_of_zero_are_left_out():
    body = DEQUANTISE + "b = DequantizeLinear(w, ws, wz); y = MatMul(a, b)"
    constants = {**ACTIVATION, **weights(16, 7, axis=1), "wz": np.zeros(7, np.int8)}
    assert check(body, ROWS, "MatMulInteger Cast Mul", **constants).nodes[0].optional(3) is None


@pytest.mark.parametrize(("attributes", "shape"), [("axis=1", [4]), ("axis=-1, block_size=3", [2, 4, 2])])
def test_parameters_follow_their_axis_through_a_transpose(attributes, shape):
    body = f"a = DequantizeLinear<{attributes}>(x, s, z); y = Transpose<perm=[1,2,0]>(a)"
    feeds, zero_points = {"x": integers(2, 4, 6, dtype=np.int8)}, integers(*shape, dtype=np.int8)
    check(body, feeds, "Transpose DequantizeLinear", s=scales(*shape), z=zero_points)


def test_one_scale_with_many_zero_points_is_left_alone():
    body = "t = Transpose(x); a = DequantizeLinear(t, s, z); y = Transpose(a)"
    check(body, ROWS, "Transpose DequantizeLinear Transpose", s=0.5, z=integers(5, dtype=np.uint8))


def test_a_dequantise_feeds_several_consumers():
    body = DEQUANTISE + "b = DequantizeLinear(w, ws); t = MatMul(a, b); y = Add(t, a)"
    check(body, ROWS, "DequantizeLinear MatMulInteger Cast Mul Add", **ACTIVATION, **weights(16, 16))


def test_the_scale_of_an_activation_may_be_fed():
    body = DEQUANTISE + "b = DequantizeLinear(w, ws); y = MatMul(a, b)"
    check(
        body,
        {**ROWS, "s": np.array(0.1, np.float32), "z": np.array(3, np.uint8)},
        "MatMulInteger Mul Cast Mul",
        **weights(16, 7),
    )


@pytest.mark.parametrize(
    ("feeds", "constants"),
    [
        (ROWS, {**ACTIVATION, **weights(16, 16, axis=0)}),
        (ROWS, {"s": scales(16), "z": integers(16, dtype=np.uint8), **weights(16, 7)}),
        (ROWS, {**ACTIVATION, **weights(16, 7, dtype=np.int16)}),
        (ROWS, {**ACTIVATION, **weights(16, 7), "s": 1e-30, "ws": 1e-12}),
        (ROWS, {**ACTIVATION, **weights(2, 16, 7)}),
        ({"x": np.full((1, 34000), 255, np.uint8)}, {**ACTIVATION, **weights(34000, 2)}),
    ],
    ids=["weights along K", "activations per axis", "16 bits", "scales underflow", "batched", "sums may overflow"],
)
def test_products_that_stay_in_floats(feeds, constants):
    body = DEQUANTISE + "b = DequantizeLinear<axis=0>(w, ws, wz); y = MatMul(a, b)"
    check(body, feeds, "DequantizeLinear MatMul", **constants)


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(ml_dtypes.int4, 4), (ml_dtypes.uint4, 4), (ml_dtypes.int2, 2), (ml_dtypes.uint2, 2), (np.int8, 8), (np.uint8, 8)],
)
@pytest.mark.parametrize("zero_point", ["", ", wz"])
@pytest.mark.parametrize("depth", [48, 37])
def test_blocked_weights_stay_packed(dtype, bits, zero_point, depth):
    body = f"b = DequantizeLinear<axis=0, block_size=16>(w, ws{zero_point}); y = MatMul(x, b)"
    w, wz = integers(depth, 5, dtype=dtype, bits=bits), integers(3, 5, dtype=dtype, bits=bits)
    graph = check(body, {"x": normal(2, 3, depth)}, "MatMulNBits", opset=25, w=w, ws=scales(3, 5), wz=wz)
    assert graph.nodes[0].attributes["accuracy_level"] == 0


def test_blocked_weights_behind_a_transpose_stay_packed():
    body = "b = DequantizeLinear<block_size=16>(w, ws); y = Gemm<transB=1>(x, b)"
    check(body, {"x": normal(2, 32)}, "MatMulNBits", w=integers(5, 32, dtype=np.int8), ws=scales(5, 2))


@pytest.mark.parametrize(("axis", "size", "blocks"), [(1, 16, (48, 2)), (0, 24, (2, 32)), (0, 8, (6, 32))])
def test_blocks_that_matmul_nbits_lacks(axis, size, blocks):
    body = f"b = DequantizeLinear<axis={axis}, block_size={size}>(w, ws); y = MatMul(x, b)"
    check(body, {"x": normal(2, 48)}, "MatMul", w=integers(48, 32, dtype=np.int8), ws=scales(*blocks))


def test_large_weights_are_not_dequantised_ahead():
    body = "b = DequantizeLinear(w, ws); y = MatMul(x, b)"
    check(body, {"x": normal(1, 1100)}, "DequantizeLinear MatMul", **weights(1100, 1000))


@pytest.mark.parametrize(
    ("second", "s", "cancels"),
    [
        ({}, 0.02, True),
        ({"r": 0.03}, 0.02, False),
        ({"n": np.uint8(99)}, 0.02, False),
        ({"n": np.int8(100)}, 0.02, False),
        ({}, 1e38, False),
        ({}, np.float16(0.02), False),
    ],
)
def test_requantisation(second, s, cancels):
    constants = {**ACTIVATION, "s": s, "r": s, "n": ACTIVATION["z"], **second}
    check(
        DEQUANTISE + "y = QuantizeLinear(a, r, n)",
        ROWS,
        "" if cancels else "DequantizeLinear QuantizeLinear",
        **constants,
    )


def test_requantisation_along_another_axis_stays():
    body = "a = DequantizeLinear<axis=2>(x, s); y = QuantizeLinear<axis=3>(a, s)"
    check(body, IMAGE, "DequantizeLinear QuantizeLinear", s=scales(6))


@pytest.mark.parametrize("s", [0.02, scales(4)])
@pytest.mark.parametrize(
    ("node", "constants"),
    [
        ("MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)", {}),
        ("Transpose<perm=[0,2,3,1]>(a)", {}),
        ("Reshape(a, c)", {"c": [0, 1, 4, -1]}),
        ("Slice(a, c, d, c)", {"c": [2], "d": [5]}),
        ("Gather(a, c)", {"c": [[1, 0], [0, -1]]}),
        ("Gather<axis=-1>(a, c)", {"c": [[1, 0]]}),
    ],
)
def test_elements_are_moved_as_integers(node, constants, s):
    op = node.replace("<", "(").partition("(")[0]
    check(f"a = DequantizeLinear(x, s); y = {node}", IMAGE, f"{op} DequantizeLinear", s=s, **constants)


@pytest.mark.parametrize(
    ("node", "constants"),
    [
        ("MaxPool<kernel_shape=[2,2]>(a)", {"s": -0.02}),
        ("Reshape(a, c)", {"s": scales(4), "c": [4, -1]}),
        ("Slice(a, c, d, c)", {"s": scales(4), "c": [1], "d": [3]}),
        ("Gather<axis=1>(a, c)", {"s": scales(4), "c": [3, 2, 1, 0]}),
    ],
)
def test_moves_that_would_mix_scales_stay(node, constants):
    op = node.replace("<", "(").partition("(")[0]
    check(f"a = DequantizeLinear(x, s); y = {node}", IMAGE, f"DequantizeLinear {op}", **constants)


@pytest.mark.parametrize(
    ("attributes", "shape", "gathers"),
    [("axis=1", (), 1), ("axis=1", (8,), 1), ("axis=0", (9,), 3), ("block_size=4", (9, 2), 3)],
)
def test_an_embedding_table_stays_quantised(attributes, shape, gathers):
    constants = {"w": integers(9, 8, dtype=np.int8), "ws": scales(*shape), "wz": integers(*shape, dtype=np.int8)}
    body = f"t = DequantizeLinear<{attributes}>(w, ws, wz); y = Gather(t, x)"
    check(body, {"x": np.int64([[0, 8, -2], [3, 3, 1]])}, "Gather " * gathers + "DequantizeLinear", **constants)
