"""Convolutions with the pixels along the lanes."""

import itertools

import numpy as np
import pytest
from comparing import around, check, normal, on_every_target, whole
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_support import check_kernel
from support import parse, single_node

from onnxjit.codegen.targets import select

KIND = "planarconvolution"


@on_every_target
def test_sizes_around_the_vector_and_block_edges(target):
    text = "(float[b,3,h,w] x) => (y) { s = Conv<pads=[1,1,1,1]>(x, k, bias) y = Relu(s) }"
    sizes = itertools.product([1, 9], [1, *around(target.lanes, 2 * target.lanes), 257, 700])
    feeds = [{"x": whole(2, 3, height, width)} for height, width in sizes]
    assert check(parse(text, k=whole(3, 3, 3, 3), bias=whole(3)), *feeds, target=target) == [KIND]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.data())
def test_any_window(data):
    def each(low, high, count):
        return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    rank = data.draw(st.integers(1, 3))
    groups, channels, filters = each(1, 3, 1)[0], *data.draw(st.sampled_from([(1, 1), (2, 5), (17, 9), (3, 100)]))
    kernel, strides, dilations = [*each(1, 3, rank - 1), *each(2, 5, 1)], each(1, 3, rank), each(1, 2, rank)
    sizes = [*each(5, 7, rank - 1), 200]
    feed = {"x": whole(2, groups * channels, *sizes), "w": whole(groups * filters, channels, *kernel)}
    attributes = {"group": groups, "strides": strides, "dilations": dilations, "pads": each(0, 4, 2 * rank)}
    model = single_node("Conv", feed, constants=data.draw(st.sampled_from([[], ["w"]])), **attributes)
    assert check(model, feed) == [KIND]
    assert KIND not in check(model, feed, disabled=["planar"])


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_types(dtype):
    feed = {"x": whole(1, 4, 9, 30, dtype=dtype), "w": whole(2, 4, 3, 3, dtype=dtype)}
    assert KIND in check(single_node("Conv", feed, constants=["w"], pads=[1] * 4), feed)


def test_any_number_of_threads_gives_the_same_bits():
    feed = {"x": normal(1, 40, 50, 60)}
    model = parse("(float[1,40,50,60] x) => (y) { y = Conv<strides=[2,2]>(x, w) }", w=normal(3, 40, 3, 3))
    check_kernel(KIND, model, feed, tolerance=1e-4)


def test_a_nan_stays_within_its_windows():
    feed = {"x": whole(1, 2, 10, 20)}
    feed["x"][0, 0, 4, 19] = feed["x"][0, 1, 9, 0] = np.nan
    model = parse("(float[1,2,10,20] x) => (y) { y = Conv<group=2, pads=[1,1,1,1]>(x, w) }", w=normal(2, 1, 3, 3))
    assert check(model, feed, tolerance=1e-5) == [KIND]


def test_a_network_keeps_its_channels_last():
    text = "(float[1,3,20,20] x) => (y) { a = Conv(x, u) b = Conv(a, v) y = GlobalAveragePool(b) }"
    model = parse(text, u=whole(16, 3, 3, 3), v=whole(16, 16, 1, 1))
    assert KIND not in check(model, {"x": whole(1, 3, 20, 20)}, tolerance=1e-6)


@pytest.mark.parametrize("target", ["avx512", "baseline"])
@pytest.mark.parametrize(("height", "width"), [(28, 14), (17, 33), (70, 300)])
@pytest.mark.parametrize("window", ["pads=[2,2,2,2]", "strides=[2,2], dilations=[3,1], pads=[5,0,5,1]"])
def test_a_lone_filter_shares_its_loads_among_rows(target, height, width, window):
    text = f"(float[1,6,{height},{width}] x) => (y) {{ y = Conv<group=3, {window}>(x, w) }}"
    feeds = {"x": whole(1, 6, height, width)}
    assert KIND in check(parse(text, w=whole(3, 2, 5, 4)), feeds, target=select(target))


@pytest.mark.parametrize("options", [{}, {"count_include_pad": 1}, {"dilations": [2, 1]}])
def test_a_padded_average_pool(options):
    runs = [{"x": normal(*shape)} for shape in [(2, 3, 35, 35), (1, 1, 5, 2), (1, 7, 9, 300)]]
    model = single_node("AveragePool", runs[0], kernel_shape=[3, 4], pads=[1, 2, 1, 1], **options)
    check_kernel(KIND, model, *runs, tolerance=1e-6)
