import numpy as np
import pytest
from layer_support import check, check_one_plan, check_rejected, normal, primitives, reference
from support import single_node


def operands(batch=2, queries=3, past=None, kv_heads=2, mask=None, counts=None):
    rng = np.random.default_rng(0)
    inputs = {"q": normal(rng, batch, 4, queries, 8)}
    inputs |= {"k": normal(rng, batch, kv_heads, queries, 8), "v": normal(rng, batch, kv_heads, queries, 6)}
    inputs["mask"] = mask
    for name, size in (("past_k", 8), ("past_v", 6)):
        inputs[name] = None if past is None else normal(rng, batch, kv_heads, past, size)
    return inputs | {"counts": counts}


@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("shape", [(3, 5), (3, 4), (4, 3, 5), (2, 1, 3, 5), (2, 4, 3, 5)])
def test_masks_and_grouped_heads(shape, kv_heads, mode):
    mask = normal(np.random.default_rng(mode), *shape)
    inputs = operands(past=2, kv_heads=kv_heads, mask=mask > 0 if mode % 2 else mask)
    attributes = {"is_causal": 1, "qk_matmul_output_mode": mode, "softcap": 1.5 * bool(mode)}
    check("Attention", inputs, outputs=4, oracle=reference, **attributes)


@pytest.mark.parametrize("window", [{"is_causal": 1}, {"left_window_size": 0, "right_window_size": 1}, {}])
def test_a_query_that_sees_no_key_gives_zeros(window):
    check("Attention", operands(counts=np.int64([0, 2])), opset=25, oracle=reference, **window)


@pytest.mark.parametrize("outputs", [1, 4])
def test_padding_may_hold_anything(outputs):
    inputs = operands(counts=np.int64([3, 2]))
    want = reference(single_node("Attention", inputs, outputs, opset=25, qk_matmul_output_mode=3), inputs)
    inputs["k"][1, :, 2] = inputs["v"][1, :, 2] = np.nan
    want[1:3] = [inputs["k"], inputs["v"]][: outputs - 1]
    check("Attention", inputs, outputs=outputs, opset=25, qk_matmul_output_mode=3, oracle=want)


def test_a_growing_cache_shares_a_plan():
    def inputs(batch, queries, past):
        return operands(batch, queries, past, mask=np.ones((queries, past + queries), bool))

    check_one_plan("Attention", inputs, [(1, 5, 0), (1, 1, 5), (2, 1, 6)], outputs=3, is_causal=1)


def test_it_expands_to_the_primitive():
    names = primitives("Attention", operands(mask=np.ones((3, 3), bool)), is_causal=1)
    assert names[-1] == "onnxjit.Attend"
    assert not {"MatMul", "Softmax", "Where"} & {*names}


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("width", [4, 8])
@pytest.mark.parametrize("shape", [(2, 3, 5, 8), (2, 5, 24)])
def test_rotary_embedding(shape, width, interleaved):
    rng = np.random.default_rng(0)
    inputs = {"x": normal(rng, *shape), "cos": normal(rng, 9, width // 2), "sin": normal(rng, 9, width // 2)}
    inputs["positions"] = rng.integers(0, 9, (2, 5))
    check("RotaryEmbedding", inputs, num_heads=3, rotary_embedding_dim=width, interleaved=interleaved)


@pytest.mark.parametrize(("q_heads", "v_heads"), [(4, 0), (2, 6)])
@pytest.mark.parametrize("length", [0, 3])
def test_linear_attention(q_heads, v_heads, length):
    rng, heads = np.random.default_rng(0), v_heads or 2
    widths = {"q": q_heads * 3, "k": 6, "v": heads * 5, "past": 0, "decay": heads * 3, "beta": 1}
    inputs = {name: normal(rng, 2, length, width) / 2 for name, width in widths.items()}
    inputs["past"] = normal(rng, 2, heads, 3, 5)
    attributes = {"q_num_heads": q_heads, "kv_num_heads": 2, "v_num_heads": v_heads}
    check("LinearAttention", inputs, outputs=3, opset=29, oracle=reference, **attributes)


def test_misfits_are_rejected():
    check_rejected("multiple", "Attention", operands(kv_heads=3))
    check_rejected("longer than the keys", "Attention", operands(mask=np.ones((3, 4), bool)))
    check_rejected("mask must broadcast", "Attention", operands(mask=np.ones((2, 3), bool)))
    check_rejected("together", "Attention", operands(past=1) | {"past_v": None})
