import numpy as np
import pytest
from support import assert_same, parse, plain, single_node
from tracing import check, check_refused, check_with_peer, live_ops, normal, run_region, serves, shape_guards, trace

WORDS = np.array([["a", "b", "c"]], object)


@pytest.mark.parametrize(
    ("shape", "requested", "expected"),
    [((2, 3, 4), [0, -1], (2, 12)), ((0, 3, 4), [0, -1], (0, 12)), ((2, 0), [5, -1], (5, 0)), ((1, 1), [], ())],
)
def test_reshape(shape, requested, expected):
    check("Reshape", [normal(*shape), np.int64(requested)], normal(*shape).reshape(expected))


@pytest.mark.parametrize(
    ("requested", "cause"),
    [([5, -1], "do not fit"), ([7], "do not fit"), ([-1, -1], "only one"), ([-2, -3], "only one"), ([6, 1, 0], "a 0")],
)
def test_reshape_refusals(requested, cause):
    check_refused("Reshape", [normal(2, 3), requested], cause)


def test_allowzero_makes_a_zero_literal():
    check("Reshape", [normal(2, 0), [0, 7]], normal(0, 7), allowzero=1)
    check_refused("Reshape", [normal(2, 3), [0, -1]], "do not fit", allowzero=1)


def test_reshaping_by_the_inputs_own_dims_needs_no_guard():
    model = parse(
        """(float[n,t,6] x) => (y) {
            s = Shape<end=2>(x) full = Concat<axis=0>(s, heads) y = Reshape(x, full)
        }""",
        heads=np.int64([2, -1]),
    )
    region = trace(model, normal(2, 5, 6))
    assert not shape_guards(region)
    assert run_region(region, normal(0, 1, 6))[0].shape == (0, 1, 2, 3)


def test_an_inexact_reshape_serves_the_sizes_that_divide():
    region = trace(parse("(float[n] x) => (y) { y = Reshape(x, s) }", s=np.int64([-1, 4])), normal(8))
    assert serves(region, normal(20))
    assert not serves(region, normal(21))
    assert run_region(region, normal(20))[0].shape == (5, 4)


@pytest.mark.parametrize("x", [normal(1, 3), WORDS], ids=["floats", "strings"])
def test_rearranging(x):
    check("Shape", [x], np.int64([3]), start=-1, end=9)
    check("Size", [x], np.int64(3))
    check("Squeeze", [x], x[0])
    check("Unsqueeze", [x, [-1, 0]], x[None, :, :, None])
    check("Flatten", [x], x.reshape(3, 1), axis=2)
    check("Transpose", [x], x.T)
    check("Expand", [x, [2, 2, 1]], np.broadcast_to(x, (2, 2, 3)))
    check("Tile", [x, [2, 3]], np.tile(x, [2, 3]))
    check("Tile", [x, [1, 0]], x[:, :0])
    check("Concat", [x, x[:, :0], x], np.hstack([x, x]), axis=-1)


def test_identity_passes_a_sequence():
    feeds = {"x": [normal(2), normal(3)]}
    assert_same(plain(single_node("Identity", feeds), feeds), [feeds["x"]])


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_and_space_are_inverses(mode):
    feeds = {"x": normal(2, 8, 2, 3)}
    check_with_peer("DepthToSpace", [feeds["x"]], blocksize=2, mode=mode)
    spread = plain(single_node("DepthToSpace", feeds, blocksize=2, mode=mode), feeds)
    check("SpaceToDepth", spread, feeds["x"], blocksize=2, mode=mode, opset=28)


@pytest.mark.parametrize(
    "call",
    [
        "Identity(x)",
        "Reshape(x, own)",
        "Expand(x, own)",
        "Expand(x, ones)",
        "Tile(x, ones)",
        "Transpose<perm=[0,1]>(x)",
        "Concat<axis=0>(x)",
        "Slice(x, zeros, own)",
        "Pad(x, pads)",
        "Cast<to=1>(x)",
        "ReduceMax<noop_with_empty_axes=1>(x)",
    ],
)
def test_a_node_that_changes_nothing_vanishes(call):
    weights = {"ones": np.int64([1, 1]), "zeros": np.int64([0, 0]), "pads": np.zeros(4, np.int64)}
    region = trace(parse(f"(float[n,m] x) => (y) {{ own = Shape(x) y = {call} }}", **weights), normal(2, 3))
    assert live_ops(region.graph) == []
    assert not region.scope.guards


def test_misfits_are_refused():
    x = normal(2, 3)
    check_refused("Squeeze", [x, [0]], "must have size 1")
    check_refused("Unsqueeze", [x, [0, -4]], "twice")
    check_refused("Flatten", [x], "out of range", axis=3)
    check_refused("Transpose", [x], "not a permutation", perm=[0, 0])
    check_refused("Expand", [x[:1], [-3, 3]], "negative")
    check_refused("Tile", [x, [2]], "each axis")
    check_refused("Concat", [x, x.T], "must have the shape", axis=0)
    check_refused("DepthToSpace", [normal(1, 3, 1, 1)], "multiple of 4", blocksize=2)
