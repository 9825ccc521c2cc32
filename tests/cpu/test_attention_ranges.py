"""The attention primitive's kernels, against its evaluation."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from comparing import around, normal
from kernel_support import TILINGS, check_kernel
from support import assert_same, parse, plain, run_with_kernels, session, single_node

import onnxjit.ops.catalogue  # noqa: F401 (defines the operators)
from onnxjit.codegen import targets
from onnxjit.compiler.cpu.kernels.attention_task import BLOCK_KEYS, MAX_SPLITS, MIN_SPLIT_KEYS
from onnxjit.graph.operator import OPERATORS

ATTEND = "test.Attend"


@pytest.fixture(autouse=True)
def _public_name(monkeypatch):
    """A model cannot name an internal operator."""
    monkeypatch.setitem(OPERATORS, ATTEND, OPERATORS["onnxjit.Attend"])


def operands(queries, keys, group=3, depth=16, width=24, dtype=np.float32, **others):
    """A window of a third of the keys, in two sequences. What neither uses is NaN."""
    lengths = np.int64([keys, keys * 2 // 3]).reshape(2, 1, 1, 1)
    stops = lengths - np.arange(queries)[::-1, None]
    starts = stops - keys // 3 - 1
    places = np.arange(keys)[:, None]
    is_unused = (places >= lengths) | (places < lengths - queries - keys // 3)
    k, v = (np.where(is_unused, np.nan, normal(2, 2, keys, size, seed=1)) for size in (depth, width))
    tensors = {"q": normal(2, 2 * group, queries, depth), "k": k, "v": v}
    return {name: x.astype(dtype) for name, x in tensors.items()} | {"starts": starts, "stops": stops} | others


def check(*runs, target=None, open_axes=(2,), **attributes):
    """With the sizes of heads fixed, as they are in models, and then with every size open."""
    model = single_node(ATTEND, runs[0], **{"scale": 0.3, "zero_masked_rows": 1} | attributes)
    for port in model.graph.input:
        axes = (2, 3) if port.name.endswith("mask") else () if port.name == "sinks" else open_axes
        for axis in axes:
            port.type.tensor_type.shape.dim[axis].Clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXJIT_CHECKED", "1")
        alone, team = (session(model, target=target, threads=threads) for threads in (1, 3))
        for feeds in runs:
            outputs, kinds = run_with_kernels(alone, feeds)
            assert "numpy" not in kinds
            assert_same(outputs, plain(model, feeds), 1e-5, 1e-5)
            assert_same(run_with_kernels(team, feeds)[0], outputs, 0, 0)
    return kinds


@pytest.mark.parametrize("target", TILINGS)
@pytest.mark.parametrize("group", [1, 3])
def test_sizes_around_the_panels_blocks_and_splits(target, group):
    columns = targets.select(target).tile_columns
    queries = [5, 0, *around(2, columns // group), 3 * columns]
    keys = [9, 0, 1, *around(3 * BLOCK_KEYS, MIN_SPLIT_KEYS), 3 * MIN_SPLIT_KEYS + 50]
    check(*(operands(*sizes, group) for sizes in itertools.product(queries, keys)), target=target)


@pytest.mark.parametrize("queries", [1, 9, 40])
def test_fixed_and_open_sizes(queries):
    runs = operands(queries, 1300), operands(2, 5, group=2, depth=5, width=3)
    check_kernel("attention", single_node(ATTEND, runs[0], scale=0.3), *runs, tolerance=1e-5)


@pytest.mark.parametrize(("group", "depth", "width"), [(2, 8, 8), (4, 128, 128), (7, 64, 64), (11, 40, 80), (5, 6, 7)])
def test_shapes_of_heads(group, depth, width):
    check(*(operands(queries, 1300, group, depth, width) for queries in (1, 2, 20)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_keys_and_values_are_read_as_they_are_stored(dtype):
    runs = [
        operands(queries, 1300, dtype=dtype) | {"q": normal(2, 6, queries, 16).astype(dtype)} for queries in (1, 40)
    ]
    assert check(*runs) == ["loop", "attention", "merge"]  # the loop widens the queries


def test_sinks_masks_and_a_cap():
    def masked(queries, keys):
        bias = np.where(normal(1, 6, queries, keys) > 1, np.float32(-np.inf), normal(1, 6, queries, keys, seed=2))
        sinks = np.float32([0, 3, -np.inf, 40, -200, 1])
        return operands(queries, keys, sinks=sinks, float_mask=bias, bool_mask=normal(2, 1, queries, keys) < 1)

    check(masked(1, 2), masked(2, 1300), masked(9, 1300), masked(40, 130), softcap=1.5)


@pytest.mark.parametrize("zero_masked_rows", [0, 1])
@pytest.mark.parametrize("queries", [2, 9, 40])
def test_any_range_stays_inside_the_keys(queries, zero_masked_rows):
    bounds = np.int64([-(2**63), -1, 0, 1, 499, 500, 501, 2**31, 2**63 - 1])
    finite = {"k": normal(2, 2, 500, 16), "v": normal(2, 2, 500, 24)}
    picks = np.random.default_rng(queries).choice(bounds, (8, 2, 2, 1, queries, 1))
    runs = [operands(queries, 500) | finite | {"starts": starts, "stops": stops} for starts, stops in picks]
    check(*runs, zero_masked_rows=zero_masked_rows)


def test_nan_stays_in_its_row_across_splits():
    feeds = operands(2, 1300)
    feeds["q"][0, 0, 0, 0] = feeds["k"][1, 1, 800, 0] = np.nan
    check(feeds)


@pytest.mark.parametrize("queries", [1, 9])
def test_long_sums_stay_accurate(queries):
    keys = 20 * MAX_SPLITS * MIN_SPLIT_KEYS + 1
    feeds = {"q": normal(1, 1, queries, 8), "k": np.ones((1, 1, keys, 8), np.float32)}
    feeds["v"] = np.full((1, 1, keys, 8), 0.1, np.float32)
    (y,) = session(single_node(ATTEND, feeds, scale=1.0)).run(None, feeds)
    assert_same(y, np.full_like(y, 0.1), 2e-6, 0)


def test_a_causal_mask_is_never_stored():
    text = "(float[b,2,n,8] x, bool[b,1,1,n] padding) => (y) { y = Attention<is_causal=1>(x, x, x, padding) }"
    feeds = {"x": normal(2, 2, 50, 8), "padding": normal(2, 1, 1, 50) < 1}
    assert run_with_kernels(session(parse(text, opset=23)), feeds)[1] == ["attention", "merge"]
