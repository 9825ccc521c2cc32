"""Matrix products, on both sides of every tile edge."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from comparing import around, check, full_range, on_every_target, whole
from support import parse, single_node, with_open_dims


@on_every_target
def test_sizes_around_the_tile_edges(target):
    rows, columns = [0, *around(2, target.tile_rows, 2 * target.tile_rows)], around(1, target.tile_columns, 256)
    sizes = itertools.product(rows, [0, 1, 3, 4, 5, 9], columns)
    model = parse("(float[m,k] x, float[k,n] w) => (y) { y = MatMul(x, w) }")
    check(model, *({"x": whole(m, k), "w": whole(k, n)} for m, k, n in sizes), target=target)


@on_every_target
def test_stored_weights_with_an_epilogue(target):
    text = "(float[b,m,37] x, float[b,m,n] r) => (y) { p = MatMul(x, w) s = Add(p, bias) t = Add(s, r) y = Relu(t) }"
    for n in [2, target.lanes, *around(target.tile_columns)]:
        feeds = [{"x": whole(2, m, 37), "r": whole(2, m, n)} for m in (*around(target.tile_rows), 1, 0)]
        check(parse(text, w=whole(37, n), bias=whole(n)), *feeds, target=target)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ([7], [7]),
        ([7], [2, 7, 19]),
        ([2, 5, 7], [7]),
        ([3, 1, 5, 7], [2, 7, 19]),
        ([5, 7], [3, 2, 7, 19]),
        ([40, 3000], [3000, 50]),
        ([1, 9], [9, 1000]),
    ],
    ids=str,
)
def test_vectors_batches_and_blocks(left, right, is_open):
    feed = {"x": whole(*left), "w": whole(*right)}
    model = single_node("MatMul", feed, constants=[] if is_open else ["w"])
    check(with_open_dims(model) if is_open else model, feed)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("constants", [[], ["w"]])
def test_other_types(dtype, constants):
    feed = {"x": whole(7, 90, dtype=dtype), "w": whole(90, 21, dtype=dtype)}
    check(single_node("MatMul", feed, constants=constants), feed)


@on_every_target
@pytest.mark.parametrize(("left", "right"), list(itertools.product([np.uint8, np.int8], repeat=2)))
def test_integer_products_are_exact(target, left, right):
    def feed(m, k, n):
        operands = {"x": full_range(left, m, k), "w": full_range(right, k, n)}
        return operands | {"x_zero": full_range(left), "w_zero": full_range(right, n)}

    sizes = itertools.product([7, 1, target.tile_rows], [67, 0, *around(2, 4, 8)], around(target.tile_columns))
    check(with_open_dims(single_node("MatMulInteger", feed(7, 67, 9))), *itertools.starmap(feed, sizes), target=target)


@on_every_target
@pytest.mark.parametrize(
    ("left", "right", "depth", "x_zero", "w_zero"),
    [(np.uint8, np.int8, 64, None, None), (np.int8, np.uint8, 33, [], []), (np.uint8, np.uint8, 6, [7], [19])],
)
def test_integer_products_with_stored_operands(target, left, right, depth, x_zero, w_zero):
    operands = {"x": full_range(left, 7, depth), "w": full_range(right, depth, 19)}
    operands["x_zero"] = None if x_zero is None else full_range(left, *x_zero)
    operands["w_zero"] = None if w_zero is None else full_range(right, *w_zero)
    check(single_node("MatMulInteger", operands, constants=["w", "x_zero", "w_zero"]), operands, target=target)


@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.int8), (np.int8, np.uint8)])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_row_of_integers_times_a_fed_matrix_packs_nothing(left, right, batch):
    feed = {"x": full_range(left, *batch, 1, 301), "w": full_range(right, *batch, 301, 75)}
    feed |= {"x_zero": full_range(left), "w_zero": full_range(right, 75)}
    assert set(check(single_node("MatMulInteger", feed), feed)) == {"loop"}


def test_batched_integer_products_with_zero_points_for_rows_and_columns():
    feed = {"x": full_range(np.uint8, 2, 7, 9), "w": full_range(np.int8, 2, 9, 19)}
    feed |= {"x_zero": full_range(np.uint8, 2, 7, 1), "w_zero": full_range(np.int8, 2, 1, 19)}
    check(single_node("MatMulInteger", feed), feed)
