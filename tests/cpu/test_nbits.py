import numpy as np
import pytest
from support import assert_same, plain, run_with_kernels, session, single_node, with_open_dims

from onnxjit.codegen.targets import TARGETS
from onnxjit.compiler.cpu.lower import nbits


def case(rng, *, depth, columns, bits=4, block=32, level=0, zeros=None, scale_type=np.float32):
    blocks = -(-depth // block)
    inputs = {
        "a": np.zeros((1, depth), np.float32),
        "b": rng.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        "scales": rng.uniform(-1, 1, (columns, blocks)).astype(scale_type).astype(np.float32),
    }
    if zeros == "packed":
        inputs["zeros"] = rng.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
    elif zeros == "float":
        inputs["zeros"] = rng.uniform(0, 1 << bits, (columns, blocks)).astype(np.float32)
    layout = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    return with_open_dims(single_node("com.microsoft.MatMulNBits", inputs, constants=list(inputs)[1:], **layout))


def activations(rng, rows, depth):
    """Whole numbers with 127 in every chunk, which quantising to 8 bits leaves as they are."""
    a = rng.integers(-127, 128, (rows, depth)).astype(np.float32)
    a[:, ::16] = 127
    return a / 4


def check(model, rng, depth, target=None):
    compiled = session(model, target=target)
    for rows in (1, 2, 3, 4, 5, 13, 0):
        feeds = {"a": activations(rng, rows, depth)}
        got, kernels = run_with_kernels(compiled, feeds)
        want = plain(model, feeds)
        assert "numpy" not in kernels
        assert_same(got, want, rtol=0, atol=2e-6 * np.abs(want[0]).max(initial=0))


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 32, None), (4, 16, "packed"), (4, 128, "float"), (2, 16, None), (2, 64, "packed"), (8, 32, "packed")],
)
def test_every_format(level, bits, block, zeros):
    rng = np.random.default_rng(bits + block)
    for depth, columns in ((2 * block, 16), (block + 3, 35)):
        check(case(rng, depth=depth, columns=columns, bits=bits, block=block, level=level, zeros=zeros), rng, depth)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("target", [target.name for target in TARGETS])
def test_every_target(level, target):
    rng = np.random.default_rng(0)
    check(case(rng, depth=96, columns=300, level=level, scale_type=np.float16), rng, 96, target)


@pytest.mark.parametrize("zeros", [None, "packed"])
def test_weights_that_are_packed_in_several_parts(zeros, monkeypatch):
    monkeypatch.setattr(nbits, "_CODES_AT_ONCE", 1)
    rng = np.random.default_rng(1)
    check(case(rng, depth=70, columns=77, zeros=zeros), rng, 70)


def test_the_largest_products_do_not_saturate():
    inputs = {"a": np.full((5, 64), 127, np.float32), "b": np.full((16, 2, 32), 255, np.uint8)}
    inputs["scales"] = np.ones((16, 2), np.float32)
    layout = {"K": 64, "N": 16, "bits": 8, "block_size": 32, "accuracy_level": 4}
    model = single_node("com.microsoft.MatMulNBits", inputs, constants=["b", "scales"], **layout)
    assert (session(model).run(None, {"a": inputs["a"]})[0] == 64 * 127 * 127).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(bad):
    rng = np.random.default_rng(0)
    a = activations(rng, 3, 64)
    a[1, 5], a[2] = bad, 0
    (y,) = session(case(rng, depth=64, columns=16, level=4)).run(None, {"a": a})
    assert np.isfinite(y[0]).all() and not np.isfinite(y[1]).any() and not y[2].any()
