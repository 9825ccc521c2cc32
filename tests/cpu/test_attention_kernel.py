"""Attention becomes one kernel however it is spelt."""

import itertools

import numpy as np
import pytest
from comparing import around, check, normal, on_every_target
from support import parse

INPUTS = "(float[b,2,s,12] q, float[b,2,t,12] k, float[b,2,t,10] v, float[b,1,s,t] mask) => (y)"
SCORES = "kt = Transpose<perm=[0,1,3,2]>(k) qk = MatMul(q, kt)"
WEIGHTED = "p = Softmax(z) y = MatMul(p, v)"
SPELLINGS = {
    "bare": f"{SCORES} z = Identity(qk) {WEIGHTED}",
    "added mask": f"{SCORES} scaled = Div(qk, c) z = Add(scaled, mask) {WEIGHTED}",
    "scaled operands": f"""
        kt = Transpose<perm=[0,1,3,2]>(k) a = Mul(q, c) b = Mul(kt, c)
        qk = MatMul(a, b) z = Add(mask, qk) {WEIGHTED}""",
    "selected": f"{SCORES} hidden = IsInf(mask) z = Where(hidden, lowest, qk) {WEIGHTED}",
    "capped": f"{SCORES} bent = Tanh(qk) capped = Mul(bent, c) z = Add(capped, mask) {WEIGHTED}",
    "guarded": f"""
        {SCORES} z = Add(qk, mask) p = Softmax(z) bad = IsNaN(p) safe = Where(bad, zero, p) y = MatMul(safe, v)""",
    "einsum": f'qk = Einsum<equation="bhsd,bhtd->bhst">(q, k) z = Add(qk, mask) {WEIGHTED}',
    "operator": "y = Attention(q, k, v, mask)",
    "causal": "y = Attention<is_causal=1>(q, k, v)",
}
CONSTANTS = {"c": np.float32(0.7), "zero": np.float32(0), "lowest": np.float32(-np.inf)}


def spelt(body):
    return parse(f"{INPUTS} {{ {body} }}", opset=23, **CONSTANTS)


def feed(queries, keys, batch=2):
    mask = np.where(normal(batch, 1, queries, keys) > 0.5, np.float32(-np.inf), np.float32(0))
    operands = {"q": normal(batch, 2, queries, 12), "k": normal(batch, 2, keys, 12, seed=1)}
    return operands | {"v": normal(batch, 2, keys, 10), "mask": mask}


@on_every_target
def test_sizes_around_the_panels_and_blocks(target):
    queries = [5, 0, 1, *around(target.tile_columns), 150]
    keys = [9, 0, 1, *around(target.tile_rows, 96), 200]
    feeds = itertools.starmap(feed, itertools.product(queries, keys))
    assert check(spelt(SPELLINGS["added mask"]), *feeds, target=target, tolerance=1e-5) == ["attention", "merge"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling):
    kernels = check(spelt(SPELLINGS[spelling]), feed(7, 5), feed(1, 30), feed(20, 100, batch=1), tolerance=1e-5)
    assert "attention" in kernels
    assert "product" not in kernels


@pytest.mark.parametrize("spelling", ["added mask", "guarded", "operator"])
def test_hidden_rows_and_nans(spelling):
    hostile = feed(9, 200)
    hostile["mask"][:, :, 0] = -np.inf
    hostile["mask"][:, :, 1, :150] = -np.inf
    hostile["mask"][:, :, 2, 100] = np.inf
    hostile["mask"][:, :, 3, 199] = np.nan
    hostile["q"][0, 0, 4, 0] = np.nan
    hostile["k"][1, 1, 17, 3] = np.nan
    assert "attention" in check(spelt(SPELLINGS[spelling]), hostile, tolerance=1e-5)


@pytest.mark.parametrize("heads", ["3", "h"])
def test_heads_that_share_keys_by_broadcasting(heads):
    model = parse(f"(float[b,{heads},s,16] q, float[b,1,t,16] k, float[b,1,t,8] v) => (y) {{ {SPELLINGS['bare']} }}")
    sizes = itertools.product([1, 7, 40], [5, 500])
    feeds = ({"q": normal(2, 3, s, 16) / 4, "k": normal(2, 1, t, 16), "v": normal(2, 1, t, 8)} for s, t in sizes)
    assert check(model, *feeds, tolerance=1e-5) == ["attention", "merge"]


def test_weights_that_are_also_an_output():
    model = parse(f"{INPUTS.replace('(y)', '(y, p)')} {{ {SPELLINGS['added mask']} }}", **CONSTANTS)
    check(model, feed(7, 20), tolerance=1e-5)


def test_scores_that_lose_part_of_their_batch():
    cut = "z = Slice(qk, first, last, first) kept = Slice(v, first, last, first) p = Softmax(z) y = MatMul(p, kept)"
    model = parse(f"{INPUTS} {{ {SCORES} {cut} }}", first=[0], last=[-1])
    check(model, feed(7, 5, batch=1), feed(7, 5, batch=4), tolerance=1e-5)


def test_a_softmax_along_another_axis_is_not_attention():
    assert "attention" not in check(
        spelt(f"{SCORES} p = Softmax<axis=2>(qk) y = MatMul(p, v)"), feed(7, 7), tolerance=1e-5
    )
