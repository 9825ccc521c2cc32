"""What holds for whole plans: fusion, reuse across sizes, and results that do not depend on threads."""

import numpy as np
import pytest
from comparing import check, full_range, normal
from support import parse, session

from onnxjit.compiler import pipeline

WEIGHTS = {
    "w": normal(64, 64) / 8,
    "bias": normal(64),
    "filters": normal(16, 64, 3) / 8,
    "integers": full_range(np.int8, 64, 48),
    "last": [-1],
    "heads": [0, 0, 4, 16],
    "merged": [0, 0, 64],
    **{name: np.float32(number) for name, number in {"half": 0.5, "one": 1, "two": 2, "tiny": 1e-5}.items()},
}
# Each with its kernels.
BLOCKS = {
    "layer norm": ("y = LayerNormalization(x, bias, bias)", ["loop"]),
    "spelt layer norm": (
        """mean = ReduceMean(x, last) centred = Sub(x, mean) squares = Pow(centred, two)
        variance = ReduceMean(squares, last) safe = Add(variance, tiny) spread = Sqrt(safe)
        unit = Div(centred, spread) y = Mul(unit, bias)""",
        ["loop"],
    ),
    "gelu": ("p = MatMul(x, w) s = Add(p, bias) y = Gelu(s)", ["product"]),
    "spelt gelu": (
        "p = MatMul(x, w) a = Mul(p, half) e = Erf(a) g = Add(e, one) h = Mul(p, g) y = Mul(h, half)",
        ["product"],
    ),
    "residual": ("p = MatMul(x, w) s = Add(p, bias) y = Add(s, x)", ["product"]),
    "attention": (
        """r = Reshape(x, heads) q = Transpose<perm=[0,2,1,3]>(r) k = Transpose<perm=[0,2,3,1]>(r)
        s = MatMul(q, k) p = Softmax(s) a = MatMul(p, q) t = Transpose<perm=[0,2,1,3]>(a) y = Reshape(t, merged)""",
        ["attention", "merge"],
    ),
    "convolution": (
        "t = Transpose<perm=[0,2,1]>(x) c = Conv<pads=[1,1]>(t, filters) y = MaxPool<kernel_shape=[3], pads=[1,1]>(c)",
        None,
    ),
    "quantised": ("q, scale, zero = DynamicQuantizeLinear(x) y = MatMulInteger(q, integers, zero)", None),
    "total": ("y = ReduceMean(x)", None),
}
FUSED = [name for name, (_, kernels) in BLOCKS.items() if kernels]


def block(name):
    return parse(f"(float[b,s,64] x) => (y) {{ {BLOCKS[name][0]} }}", **WEIGHTS)


@pytest.mark.parametrize("name", FUSED)
def test_fusion(name):
    assert check(block(name), {"x": normal(2, 9, 64)}, tolerance=1e-5) == BLOCKS[name][1]


@pytest.mark.parametrize("name", FUSED)
def test_nothing_is_fused_with_optimisation_off(name):
    kernels = check(block(name), {"x": normal(2, 9, 64)}, tolerance=1e-5, optimise=False)
    assert len(kernels) >= 3
    assert "attention" not in kernels


@pytest.mark.parametrize("name", BLOCKS)
def test_outputs_are_identical_at_any_thread_count(name):
    feed = {"x": normal(5, 301, 64)}
    results = {session(block(name), threads=threads).run(None, feed)[0].tobytes() for threads in (1, 2, 3, 7)}
    assert len(results) == 1


@pytest.mark.parametrize("first", [(1, 1), (3, 3), (1, 64)], ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_a_new_batch_size_or_length_compiles_nothing(name, first, monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", str(tmp_path))
    compiled = session(block(name))
    compiled.run(None, {"x": normal(*first, 64)})
    monkeypatch.setattr(pipeline, "plan", lambda *_: pytest.fail("a second plan was compiled"))
    for sizes in [(1, 1), (2, 7), (5, 1), (1, 64), (3, 300)]:
        compiled.run(None, {"x": normal(*sizes, 64)})
