"""Matrix products whose right operand is fed."""

import itertools

import numpy as np
import pytest
from comparing import around, check, normal, on_every_target, whole
from kernel_support import check_kernel
from support import parse, session

KIND = "unpackedproduct"


@on_every_target
@pytest.mark.parametrize("flags", [(0, 0), (1, 1)], ids=["plain", "transposed"])
def test_sizes_around_the_chunk_and_block_edges(target, flags):
    model = parse("(float[a,b] x, float[c,d] w) => (y) {{ y = Gemm<transA={}, transB={}>(x, w) }}".format(*flags))
    sizes = itertools.product([1, 4, 5, 257], [0, 1, 17, *around(128)], [3, *around(target.lanes), 160])
    feeds = ({"x": whole(m, k), "w": whole(k, n)} for m, k, n in sizes)
    feeds = ({name: x.T.copy() if flags[0] else x for name, x in feed.items()} for feed in feeds)
    assert check(model, *feeds, target=target) == [KIND]


@pytest.mark.parametrize("rows", [2, 70])
def test_any_number_of_threads_gives_the_same_bits(rows):
    model = parse(f"(float[{rows},300] x, float[300,1100] w) => (y) {{ p = MatMul(x, w) y = Relu(p) }}")
    check_kernel(KIND, model, {"x": normal(rows, 300), "w": normal(300, 1100)}, tolerance=1e-4)


def test_a_cheap_right_operand_is_never_stored():
    model = parse("(float[m,40] x, int8[40,n] q) => (y) { w = Cast<to=1>(q) y = MatMul(x, w) }")
    assert check(model, {"x": whole(3, 40), "q": whole(40, 50, dtype=np.int8)}) == [KIND]


@pytest.mark.parametrize("rows", [1, 5])
def test_the_error_of_a_deep_product_does_not_grow(rows):
    depth = 1 << 19
    feed = {"x": np.full((rows, depth), 0.1, np.float32), "w": np.ones((depth, 16), np.float32)}
    (y,) = session(parse("(float[m,k] x, float[k,n] w) => (y) { y = MatMul(x, w) }")).run(None, feed)
    np.testing.assert_allclose(y, 0.1 * depth, 2e-6)
