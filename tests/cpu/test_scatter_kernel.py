import ml_dtypes
import numpy as np
import pytest
from kernel_support import TILINGS, check_kernel, small_numbers
from support import parse, session, single_node
from tracing import normal

from onnxjit.errors import Fail

REDUCTIONS = ["none", "add", "mul", "max", "min"]


def check(op, *runs, target=None, **attributes):
    check_kernel("scatter", single_node(op, runs[0], **attributes), *runs, target=target)


def rows(count, width, dtype=np.float32):
    """Updates of five rows, so that most meet."""
    indices = small_numbers(count, 1, dtype=np.int64)
    return {"x": small_numbers(5, width, dtype=dtype), "i": indices, "u": small_numbers(count, width, dtype=dtype)}


@pytest.mark.parametrize("target", TILINGS)
@pytest.mark.parametrize("reduction", ["none", "add"])
def test_rows_at_the_edges_of_vectors_and_tasks(target, reduction):
    sizes = [(9, 33), (1, 1), (0, 4), (3, 0), (7, 16), (200, 777)]
    check("ScatterND", *(rows(*size) for size in sizes), target=target, reduction=reduction)


@pytest.mark.parametrize("depth", [0, 1, 2, 3])
def test_indices_of_any_depth(depth):
    x, indices = normal(3, 4, 9), small_numbers(2, 5, depth, dtype=np.int64, most=2)
    check("ScatterND", {"x": x, "i": indices, "u": normal(2, 5, *x.shape[depth:])}, reduction="add")


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_elements_that_meet_are_applied_in_order(axis, reduction):
    updates = normal(4, 5, 18)
    updates[1, 2, 3] = np.nan
    feeds = {"x": normal(5, 6, 19), "i": small_numbers(4, 5, 18, dtype=np.int32), "u": updates}
    check("ScatterElements", feeds, axis=axis, reduction=reduction)


@pytest.mark.parametrize("reduction", ["none", "add", "mul"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int8, np.uint64, np.bool_])
def test_element_types(dtype, reduction):
    check("ScatterND", rows(12, 19, dtype), reduction=reduction)


@pytest.mark.parametrize("shape", ["7, 1", "1, 1"])
def test_broadcast_indices(shape):
    model = parse(f"""(float[5, 24] x, int64[{shape}] i, float[7, 24] u) => (y) {{
        size = Shape(u)
        spread = Expand(i, size)
        y = ScatterElements<reduction = "add">(x, spread, u)
    }}""")
    feeds = rows(7, 24)
    check_kernel("scatter", model, feeds | {"i": feeds["i"][: int(shape[0])]})


def test_readers_of_the_data_and_of_the_result_each_see_their_own():
    model = parse("""(float[5, 24] x, int64[7, 1] i, float[7, 24] u, float[24, 24] w) => (y, before) {
        data = MatMul(x, w)
        once = ScatterND<reduction = "add">(data, i, u)
        twice = ScatterND<reduction = "max">(once, i, u)
        before = Neg(data)
        both = Add(once, twice)
        y = Sub(both, data)
    }""")
    check_kernel("scatter", model, rows(7, 24) | {"w": small_numbers(24, 24)})


@pytest.mark.parametrize("index", [5, -6, 2**62])
@pytest.mark.parametrize("op", ["ScatterND", "ScatterElements"])
def test_an_index_out_of_range_names_the_node(op, index):
    feeds = rows(3, 1) | {"i": np.int64([[0], [index], [1]])}
    with pytest.raises(Fail, match=f"{op} node .*out of range"):
        session(single_node(op, feeds)).run(None, feeds)
