"""Elementwise work, reductions and gathers."""

import ml_dtypes
import numpy as np
import pytest
from comparing import around, check, full_range, normal, on_every_target, whole
from support import assert_same, parse, plain, session, single_node

from onnxjit.errors import Fail

MIXED = """(float[a,b,c] x) => (y, rows, columns, all, best) {
    rows = ReduceSum(x, last)
    columns = ReduceMax(x, middle)
    all = ReduceSum(x)
    best = ArgMax<axis=2>(x)
    turned = Transpose<perm=[0,2,1]>(x)
    y = Abs(turned)
}"""


@on_every_target
def test_lengths_around_the_vector_widths(target):
    model = parse(MIXED, last=[2], middle=[1])
    lengths = around(2, target.lanes, 4 * target.lanes, 5 * target.lanes)
    shapes = [(2, 3, n) for n in lengths] + [(2, n, 3) for n in lengths] + [(3, 70, 1001), (0, 2, 2), (2, 0, 2)]
    check(model, *({"x": whole(*shape)} for shape in shapes), target=target)


@on_every_target
@pytest.mark.parametrize("length", [3, 12, 64, 261])
def test_softmax_of_a_fixed_length(target, length):
    model = parse(f"(float[n,{length}] x) => (y, z) {{ y = Softmax(x) z = Softmax<axis=0>(x) }}")
    check(model, {"x": 30 * normal(9, length)}, target=target, tolerance=1e-6)


@pytest.mark.parametrize("shape", ["n", "1,n", "2,n"])
def test_softmax_of_one_or_two_rows(shape):
    model = parse(f"(float[{shape}] x) => (y) {{ y = Softmax(x) }}")
    rows = [int(size) for size in shape.split(",")[:-1]]
    check(model, *({"x": normal(*rows, length)} for length in (2, 77, 20000)), tolerance=1e-6)


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin", "ReduceSum", "ArgMax", "ArgMin", "Softmax"])
def test_nans_and_infinities_in_reductions(op):
    x = whole(6, 45)
    x[0, 0] = x[1, 20] = x[2, 44] = np.nan
    x[3, 7], x[4] = np.inf, -np.inf
    operands = {"x": x, "axes": np.array([1])} if op.startswith("Reduce") else {"x": x}
    attributes = {} if op.startswith("Reduce") else {"axis": 1}
    check(single_node(op, operands, constants=["axes"], **attributes), {"x": x}, tolerance=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_each_operator_on_narrow_floats_rounds(dtype):
    name = np.dtype(dtype).name
    model = parse(f"({name}[n] x, {name}[n] w) => (y) {{ a = Mul(x, w) b = Add(a, x) c = Div(b, w) y = Sub(c, x) }}")
    assert check(model, {"x": normal(999).astype(dtype), "w": normal(999, seed=1).astype(dtype)}) == ["loop"]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
@pytest.mark.parametrize(("op", "attributes"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
def test_integer_division(op, attributes, dtype):
    x = full_range(dtype, 41)
    feed = {"x": x, "w": np.resize(np.array([-1, 3, -7, 1]).astype(dtype), 41)}
    model = single_node(op, feed, **attributes)
    check(model, feed)
    feed["w"][40] = 0
    with pytest.raises(Fail, match="division by zero"):
        session(model).run(None, feed)


@pytest.mark.parametrize("optimise", [True, False])
@pytest.mark.parametrize("op", ["Gather", "GatherElements"])
def test_an_index_out_of_range_fails_and_the_session_goes_on(op, optimise):
    model = parse(f"(float[n] x, int64[m] i) => (y) {{ g = {op}(x, i) y = ReduceSum(g) }}")
    compiled, good = session(model, optimise=optimise), {"x": whole(5), "i": np.arange(20) % 10 - 5}
    for position, index in [(0, 5), (19, -6), (9, 2**63 - 1), (9, -(2**63))]:
        with pytest.raises(Fail, match=f"{op}.*out of range"):
            compiled.run(None, good | {"i": np.where(np.arange(20) == position, index, good["i"])})
    with pytest.raises(Fail, match=op):
        compiled.run(None, good | {"x": whole(0)})
    assert_same(compiled.run(None, good), plain(model, good))


def test_a_border_does_not_fail_the_check_of_what_it_surrounds():
    model = parse("(int32[n,8] x, int32[n,8] w) => (y) { q = Div(x, w) y = Pad(q, pads) }", pads=[2, 0, 2, 0])
    check(model, {"x": whole(3, 8, dtype=np.int32), "w": np.full((3, 8), 2, np.int32)})


@pytest.mark.parametrize("length", [5, 21, 37, 300, 4099])
def test_the_last_vector_of_a_fixed_length_overlaps(length):
    model = parse(MIXED.replace("a,b,c", f"a,9,{length}"), last=[2], middle=[1])
    check(model, {"x": whole(3, 9, length)})


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["float", "uint8"])
def test_pixels_and_planes(dtype, count):
    text = f"""({dtype}[n,{count}] x, {dtype}[{count},n] z) => (planes, pixels, best, every) {{
        planes = Transpose(x)
        turned = Transpose(z)
        pixels = Max(turned, x)
        best = ReduceMax(x, one)
        every = Slice(z, one, end, one, step)
    }}"""
    model, kind = parse(text, one=[1], end=[999], step=[count]), np.float32 if dtype == "float" else np.uint8
    check(model, *({"x": whole(n, count, dtype=kind), "z": whole(count, n, dtype=kind)} for n in (1, 15, 16, 67, 300)))


@pytest.mark.parametrize(("source", "to"), [("f4", 6), ("u4", 1), ("f8", 13), ("i8", 11), ("i1", 2)])
def test_bit_casts(source, to):
    feed = {"x": (9 * normal(37) ** 2).astype(source)}
    check(single_node("BitCast", feed, to=to), feed)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_borders_that_repeat_the_input(mode):
    model = parse(f'(float[a,b,c] x, int64[6] p) => (y) {{ y = Pad<mode="{mode}">(x, p) }}')
    amounts = [(0, 2, 3, 1, 0, 18), (0, 0, 0, 0, 0, 2), (1, 1, 0, 0, 3, 0)]
    check(model, *({"x": whole(2, 5, 19), "p": np.int64(pads)} for pads in amounts))


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reversing_sequences(time_axis):
    feed = {"x": whole(4, 4, 19), "lengths": np.int64([0, 4, 1, 3])}
    model = single_node("ReverseSequence", feed, time_axis=time_axis, batch_axis=1 - time_axis)
    check(model, feed)
    with pytest.raises(Fail, match="length 5 is out of range"):
        session(model).run(None, feed | {"lengths": feed["lengths"] + 1})


def test_diagonals_of_an_einsum():
    model = parse('(float[n,m,n] x, float[m,m] z) => (y) { y = Einsum<equation="iji,jj->ji">(x, z) }')
    check(model, *({"x": whole(n, m, n), "z": whole(m, m)} for n, m in ((3, 20), (17, 2))))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_by_fed_scales(mode):
    model = parse(f'(float[1,2,h,w] x, float[4] s) => (y) {{ y = Resize<mode="{mode}">(x, "", s) }}')
    scales = [(2, 2), (1 / 3, 0.7), (1.2345678, 1), (0.01, 3)]
    check(model, *({"x": normal(1, 2, 9, 21), "s": np.float32([1, 1, *each])} for each in scales), tolerance=1e-6)
    for bad in (0, -1, np.nan, np.inf):
        with pytest.raises(Fail, match="positive and finite"):
            session(model).run(None, {"x": normal(1, 2, 9, 21), "s": np.float32([1, 1, 1, bad])})
