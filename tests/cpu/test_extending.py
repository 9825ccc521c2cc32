import numpy as np
from comparing import check, whole
from extending import X, in_new_process, model
from support import assert_same, plain, run_with_kernels, session


def use_the_examples():
    for op, kernel in [("Cube<offset = 2.0>", "loop"), ("Squash", "loop"), ("Reverse<axis = 1>", "loop")]:
        assert check(model(f"y = example.{op}(x)"), {"x": X}, tolerance=1e-6) == [kernel]
    assert check(model("y = example.Double(x)"), {"x": X}, {"x": np.tile(X, (333, 1))}) == ["double"]
    assert check(model("r = example.Reverse(x) y = example.Reverse(r)"), {"x": X}) == []

    product, feeds = model("y = MatMul(x, w)", w=whole(150, 200)), {"x": whole(13, 150)}
    outputs, kernels = run_with_kernels(session(product, target="avx512-wide"), feeds)
    assert kernels == ["product"]
    assert_same(outputs, plain(product, feeds), 0, 0)


def test_the_documented_extensions_work(empty_cache):
    in_new_process(__file__, use_the_examples)
