import numpy as np
import pytest
from support import assert_same, parse, plain, run_with_kernels, session


@pytest.mark.parametrize("name", ["float", "float16", "uint8", "int64"])
def test_block_and_square_edges(name):
    model = parse(f"({name}[a,b,c] x) => (y) {{ s = Add(x, x) y = Transpose<perm = [0, 2, 1]>(s) }}")
    compiled = session(model)
    for shape in ((2, 8, 8), (1, 33, 257), (3, 7, 1), (1, 70, 15), (2, 0, 4)):
        feeds = {"x": np.random.default_rng(0).integers(0, 100, shape).astype({"float": "float32"}.get(name, name))}
        got, kernels = run_with_kernels(compiled, feeds)
        assert kernels == ["transposition"]
        assert_same(got, plain(model, feeds))
