"""Attention, MultiHeadAttention, QAttention and RotaryEmbedding, against onnxruntime."""

import numpy as np
import onnx
import pytest
from microsoft_support import check, evaluate, floats, integers, model_of, rejects, rotary_tables
from support import assert_same, peer, plain
from tracing import compiled

BATCH, LENGTH, HEADS, HEAD = 2, 3, 2, 8
HIDDEN = HEADS * HEAD


def masks(total):
    raw = np.ones((BATCH, LENGTH, total), np.int32)
    raw[0, 1:, 1] = raw[1, :, -1] = 0
    return {
        "none": None,
        "lengths": np.int32([total - 1, total]),
        "ends_and_starts": np.int32([total - 1, total, 0, 1]),
        "per_key": raw[:, -1],
        "per_pair": raw,
        "all_masked": np.zeros((BATCH, total), np.int32),
    }


def projection(width=3 * HIDDEN):
    return {"x": floats(BATCH, LENGTH, 5), "w": floats(5, width), "bias": floats(width)}


@pytest.mark.parametrize("mask", masks(3))
@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("past", [0, 2])
def test_attention(mask, unidirectional, past):
    inputs = projection() | {"mask": masks(past + LENGTH)[mask]}
    inputs["past"] = floats(2, BATCH, HEADS, past, HEAD) if past else None
    check(
        "Attention",
        inputs,
        2,
        num_heads=HEADS,
        unidirectional=unidirectional,
        atol=2e-3 if mask == "all_masked" else 1e-5,
    )


@pytest.mark.parametrize("bias_shape", [(BATCH, HEADS), (1, HEADS), (BATCH, 1)])
def test_attention_with_bias_and_narrow_values(bias_shape):
    inputs = projection(2 * HIDDEN + 6) | {"mask": masks(LENGTH)["per_key"], "past": None}
    inputs["attention_bias"] = floats(*bias_shape, LENGTH, LENGTH)
    check("Attention", inputs, num_heads=HEADS, qkv_hidden_sizes=[HIDDEN, HIDDEN, 6], scale=0.2, mask_filter_value=-3.0)


def test_attention_with_rotary_embedding():
    inputs = projection()
    query, key, value = np.split(inputs["x"] @ inputs["w"] + inputs["bias"], 3, -1)
    tables = {"start": np.int64([0])} | rotary_tables(LENGTH, HEAD // 2)
    query, key = (evaluate("RotaryEmbedding", {"x": x} | tables)[0] for x in (query, key))
    want = evaluate("MultiHeadAttention", {"q": query, "k": key, "v": value}, num_heads=HEADS)
    assert_same(evaluate("Attention", inputs, num_heads=HEADS, do_rotary=1), want, 1e-4, 1e-5)


def test_attention_with_a_shared_buffer():
    inputs = projection() | {"mask": None, "past": floats(2, BATCH, HEADS, 9, HEAD)}
    shared = inputs | {"attention_bias": None, "length": np.int32([2])}
    output, present = evaluate("Attention", shared, 2, num_heads=HEADS, past_present_share_buffer=1)
    want = evaluate("Attention", inputs | {"past": inputs["past"][:, :, :, :2]}, 2, num_heads=HEADS)
    assert_same([output, present], [want[0], np.concatenate([want[1], inputs["past"][:, :, :, 5:]], 3)])


def test_attention_with_a_mask_for_the_longest_sequence():
    mask = integers(np.int32, 0, 2, BATCH, 1, 8, 8)
    inputs = projection() | {"mask": mask, "past": floats(2, BATCH, HEADS, 2, HEAD)}
    want = evaluate("Attention", inputs | {"mask": mask[:, 0, 2:5, :5]}, num_heads=HEADS)
    assert_same(evaluate("Attention", inputs, num_heads=HEADS), want)


@pytest.mark.parametrize("columns", [(), (3 * HIDDEN,)])
def test_quantised_attention(columns):
    inputs = {
        "x": integers(np.uint8, 0, 256, BATCH, LENGTH, HIDDEN),
        "w": integers(np.int8, -60, 60, HIDDEN, 3 * HIDDEN),
        "bias": floats(3 * HIDDEN),
        "x_scale": np.float32(0.01),
        "w_scale": np.abs(floats(*columns)) / 100,
        "mask": masks(LENGTH + 2)["per_key"],
        "x_zero": np.uint8(120),
        "w_zero": integers(np.int8, -3, 3, *columns),
        "past": floats(2, BATCH, HEADS, 2, HEAD),
    }
    check("QAttention", inputs, 2, num_heads=HEADS, unidirectional=1)


@pytest.mark.parametrize("mask", ["none", "lengths", "per_key", "per_pair"])
@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize(("past", "keys"), [(0, 3), (2, 3), (0, 5)])
def test_multi_head_attention(mask, unidirectional, past, keys):
    inputs = {"q": floats(BATCH, LENGTH, HIDDEN), "k": floats(BATCH, keys, HIDDEN), "v": floats(BATCH, keys, HIDDEN)}
    inputs |= {"bias": floats(3 * HIDDEN), "mask": masks(past + keys)[mask]}
    inputs["attention_bias"] = floats(1, HEADS, LENGTH, past + keys)
    inputs |= {name: floats(BATCH, HEADS, past, HEAD) if past else None for name in ("past_key", "past_value")}
    check("MultiHeadAttention", inputs, 3, num_heads=HEADS, unidirectional=unidirectional)


def test_multi_head_attention_gives_its_scores():
    inputs = {name: floats(BATCH, LENGTH, HIDDEN) for name in "qkv"} | {"bias": None, "mask": masks(LENGTH)["per_key"]}
    model = model_of("MultiHeadAttention", inputs, 4, num_heads=HEADS)
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # onnxruntime cannot infer it
    assert_same(plain(model, inputs), peer(model, inputs), 1e-4, 1e-5)


def test_multi_head_attention_on_cached_cross_keys():
    inputs = {
        "q": floats(BATCH, LENGTH, HIDDEN),
        "k": floats(BATCH, HEADS, 5, HEAD),
        "v": floats(BATCH, HEADS, 5, HEAD),
    }
    check("MultiHeadAttention", inputs | {"bias": floats(3 * HIDDEN)}, num_heads=HEADS)


def test_multi_head_attention_on_packed_inputs():
    packed = floats(BATCH, LENGTH, HEADS, 3, HEAD)
    apart = {name: packed[:, :, :, index].reshape(BATCH, LENGTH, HIDDEN) for index, name in enumerate("qkv")}
    want = check("MultiHeadAttention", apart, num_heads=HEADS)
    assert_same(evaluate("MultiHeadAttention", {"q": packed}, num_heads=HEADS), want)
    assert_same(evaluate("MultiHeadAttention", {"q": apart["q"], "k": packed[:, :, :, 1:]}, num_heads=HEADS), want)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("shape", [(BATCH, LENGTH, HIDDEN), (BATCH, HEADS, LENGTH, HEAD)])
@pytest.mark.parametrize("positions", [np.int64([4]), np.int64([[0, 1, 2], [7, 3, 5]])])
@pytest.mark.parametrize("rotated", [0, 4])
def test_rotary_embedding(interleaved, shape, positions, rotated):
    inputs = {"x": floats(*shape), "positions": positions} | rotary_tables(8, (rotated or HEAD) // 2)
    attributes = {"rotary_embedding_dim": rotated, "num_heads": HEADS} if rotated else {}
    check("RotaryEmbedding", inputs, interleaved=interleaved, **attributes)


@pytest.mark.parametrize("start", [-1, 6])
def test_rotary_positions_outside_the_tables_are_refused(start):
    rejects(
        "RotaryEmbedding", {"x": floats(1, 3, HEAD), "start": np.int64([start])} | rotary_tables(8, 4), "range|bounds"
    )


def test_misfits_are_refused():
    rejects("Attention", projection(), "num_heads", num_heads=5)
    rejects("Attention", projection() | {"mask": np.int32([1, 2, 3])}, "mask", num_heads=HEADS)
    rejects(
        "MultiHeadAttention",
        {"q": floats(2, 3, HIDDEN), "k": floats(1, 3, HIDDEN), "v": floats(1, 3, HIDDEN)},
        "key",
        num_heads=HEADS,
    )


def masked_step(*, beams=1, packed=False):
    """One token after five, in buffers of nine."""
    inputs = {"q": floats(4, 1, 96 if packed else 32)} | {name: None if packed else floats(4, 1, 32) for name in "kv"}
    inputs |= {"mask": np.int32([[1, 0, 1, 1, 1, 1]] * 4), "attention_bias": floats(1, 2, 1, 6)}
    inputs |= {"past_key": floats(4, 2, 9, 16), "past_value": floats(4, 2, 9, 16), "used": np.int32([5])}
    sources = integers(np.int32, 0, beams, 4 // beams, beams, 9) if beams > 1 else None
    return inputs | {"beams": np.int32([beams]), "sources": sources, "bias": floats(96)}


@pytest.mark.parametrize("beams", [1, 2, 4])
def test_decoder_masked_self_attention(beams):
    attributes = {"num_heads": 2, "past_present_share_buffer": 1, "scale": 0.3, "mask_filter_value": -2.0}
    check("DecoderMaskedMultiHeadAttention", masked_step(beams=beams), 3, **attributes)


def test_decoder_masked_attention_with_packed_inputs():
    inputs, attributes = masked_step(packed=True), {"num_heads": 2, "past_present_share_buffer": 1}
    apart = dict(zip("qkv", (part.copy() for part in np.split(inputs["q"], 3, 2)), strict=True))
    want = check("DecoderMaskedMultiHeadAttention", inputs | apart, 3, compiles=False, **attributes)
    assert_same(evaluate("DecoderMaskedMultiHeadAttention", inputs, 3, **attributes), want)


def test_decoder_masked_cross_attention_and_its_scores():
    inputs = {"q": floats(2, 1, 32), "k": floats(2, 2, 7, 16), "v": floats(2, 2, 7, 16)}
    inputs |= {"mask": np.int32([[1, 1, 1, 1, 0, 1, 0]] * 2)} | dict.fromkeys("abcdef") | {"bias": floats(96)}
    model = model_of("DecoderMaskedMultiHeadAttention", inputs, 4, num_heads=2, output_qk=1)
    model.graph.node[0].output[1:3] = "", ""
    del model.graph.output[1:3]
    model.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_same(compiled(model, inputs), peer(model, inputs), 1e-4, 1e-5)
