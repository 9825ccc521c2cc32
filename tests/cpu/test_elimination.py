import numpy as np
import pytest
from comparing import normal
from kernel_support import check_kernel
from support import session, single_node

from onnxjit.errors import Fail


def shuffled(*shape, dtype):
    """Well-conditioned matrices whose pivots are off the diagonal, each in its own way."""
    size = shape[-1]
    orders = normal(*shape[:-1]).argsort(-1)
    return (np.eye(size)[orders] + normal(*shape) / (5 * size + 1)).astype(dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize("op", ["Det", "com.microsoft.Inverse"])
def test_any_count_and_size(op, dtype, tolerance):
    shapes = [(11, 3, 3), (1, 1, 1), (8, 32, 32), (3000, 4, 4), (0, 2, 2), (2, 0, 0)]
    runs = [{"x": shuffled(*shape, dtype=dtype)} for shape in shapes]
    check_kernel("elimination", single_node(op, runs[0]), *runs, tolerance=tolerance)


def test_a_singular_matrix():
    feeds = {"x": np.float32([[[0, 1], [0, 2]], [[0, 1], [2, 0]]])}
    check_kernel("elimination", single_node("Det", feeds), feeds)
    with pytest.raises(Fail, match="singular"):
        session(single_node("com.microsoft.Inverse", feeds)).run(None, feeds)
