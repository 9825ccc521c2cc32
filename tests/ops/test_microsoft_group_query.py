"""GroupQueryAttention, against onnxruntime."""

import numpy as np
import pytest
from microsoft_support import check, evaluate, floats, integers, model_of, rejects, rotary_tables
from support import assert_same, loaded, peer, with_open_dims

from onnxjit.graph.specialise import specialise

OP, HEAD = "GroupQueryAttention", 32
HEADS = {"num_heads": 4, "kv_num_heads": 2}
# The number of new tokens, the size of the past buffer, and each batch entry's length after the step.
STEPS = {
    "prompt": (5, 0, [5, 5]),
    "padded_prompt": (5, 0, [2, 5]),
    "prompt_into_buffer": (3, 9, [3, 3]),
    "first_token": (1, 0, [1]),
    "token": (1, 4, [5]),
    "ragged_token": (1, 4, [3, 5]),
    "token_into_buffer": (1, 9, [3, 6]),
    "chunk": (3, 4, [7]),
    "chunk_into_buffer": (3, 9, [7]),
}


def step(new, buffer, lengths, *, packed=False, rotated=0):
    batch = len(lengths)
    inputs = {"q": floats(batch, new, (8 if packed else 4) * HEAD)}
    inputs |= {name: None if packed else floats(batch, new, 2 * HEAD) for name in "kv"}
    inputs |= {name: floats(batch, 2, buffer, HEAD) for name in ("past_key", "past_value")}
    inputs |= {"seqlens": np.int32(lengths) - 1, "total": np.int32(max(lengths))}
    inputs |= rotary_tables(16, rotated // 2) if rotated else {"cos": None, "sin": None}
    return inputs | dict.fromkeys(["positions", "bias", "sink", "k_scale", "v_scale", "q_norm", "k_norm", "counts"])


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(
    ("layout", "attributes"),
    [
        ({}, {}),
        ({"packed": True, "rotated": HEAD}, {"do_rotary": 1, "scale": 0.1}),
        ({"rotated": 16}, {"do_rotary": 1, "rotary_interleaved": 1}),
        ({}, {"softcap": 0.7}),
        ({}, {"smooth_softmax": 1}),
        ({}, {"causal": 0}),
    ],
)
def test_steps(name, layout, attributes):
    check(OP, step(*STEPS[name], **layout), 3, **HEADS, **attributes)


@pytest.mark.parametrize("name", STEPS)
def test_bias_sink_and_positions(name):
    new, _, lengths = STEPS[name]
    inputs = step(*STEPS[name], rotated=HEAD)
    inputs |= {"bias": floats(len(lengths), 4, new, max(lengths)), "sink": floats(4)}
    inputs["positions"] = integers(np.int64, 0, 11, len(lengths), new)
    check(OP, inputs, 3, **HEADS, do_rotary=1, softcap=2.0)


@pytest.mark.parametrize("name", STEPS)
def test_local_window(name):
    # Asking for the weights also makes onnxruntime's rows of padding well defined.
    check(OP, step(*STEPS[name]), 4, **HEADS, local_window_size=2, qk_output=2)


@pytest.mark.parametrize("qk_output", [1, 2])
def test_scores(qk_output):
    check(OP, step(*STEPS["chunk"]), 4, **HEADS, qk_output=qk_output)


def test_without_a_past():
    check(OP, step(*STEPS["prompt"]) | {"past_key": None, "past_value": None}, 3, **HEADS)


def test_float16():
    inputs = step(*STEPS["chunk"], rotated=HEAD)
    halves = {name: x.astype(np.float16) for name, x in inputs.items() if x is not None and x.dtype == np.float32}
    check(OP, inputs | halves, 3, **HEADS, do_rotary=1, rtol=1e-2, atol=1e-2)


def test_queries_that_only_read_the_cache():
    inputs = step(2, 6, [6], rotated=HEAD) | {"k": floats(1, 0, 2 * HEAD), "v": floats(1, 0, 2 * HEAD)}
    check(OP, inputs, 3, **HEADS, do_rotary=1)


def test_right_padded_chunks():
    lengths, counts = [5, 7], [2, 3]
    inputs = step(3, 9, lengths, rotated=HEAD) | {"counts": np.int32(counts), "total": np.int32(9)}
    got = evaluate(OP, inputs, 3, **HEADS, do_rotary=1)
    want = peer(model_of(OP, inputs, 3, **HEADS, do_rotary=1), inputs)
    for entry, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        assert_same(got[0][entry, :count], want[0][entry, :count], 1e-4, 1e-5)
        assert_same(got[1][entry, :, :length], want[1][entry, :, :length], 1e-4, 1e-5)


def test_heads_are_normalised_before_they_are_rotated():
    inputs = step(*STEPS["chunk"], rotated=HEAD)
    weights = {"q": floats(HEAD), "k": floats(HEAD)}
    normalised = {}
    for name, weight in weights.items():
        heads = inputs[name].reshape(1, 3, -1, HEAD)
        normalised[name] = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-6) * weight).reshape(1, 3, -1)
    got = evaluate(OP, inputs | {"q_norm": weights["q"], "k_norm": weights["k"]}, 3, **HEADS, do_rotary=1)
    assert_same(got, check(OP, inputs | normalised, 3, **HEADS, do_rotary=1), 1e-4, 1e-5)


def test_the_unused_part_of_the_buffer_is_never_read():
    inputs = step(*STEPS["token_into_buffer"])
    want = evaluate(OP, inputs, 3, **HEADS)
    inputs["past_key"][0, :, 2:] = inputs["past_value"][0, :, 2:] = np.nan
    assert_same(evaluate(OP, inputs, 3, **HEADS), want)


@pytest.mark.parametrize("seqlen", [-1, 5, 2**31 - 1, -(2**31)])
def test_lengths_out_of_range_are_refused(seqlen):
    rejects(OP, step(*STEPS["token"]) | {"seqlens": np.int32([seqlen])}, "range|bounds", **HEADS)


def test_misfits_are_refused():
    inputs = step(*STEPS["token"])
    rejects(OP, inputs, "multiple", num_heads=4, kv_num_heads=3)
    rejects(OP, inputs | {"past_value": None}, "together", **HEADS)
    rejects(OP, inputs | {"past_key": floats(1, 2, 4, 16)}, "past_key", **HEADS)
    rejects(OP, inputs, "cos_cache", **HEADS, do_rotary=1)


def test_a_growing_cache_needs_one_specialisation():
    def guards(name):
        inputs = step(*STEPS[name], packed=True, rotated=HEAD)
        graph = loaded(with_open_dims(model_of(OP, inputs, 3, **HEADS, do_rotary=1, constants=("cos", "sin")))).graph
        region = specialise(graph, [np.asarray(inputs[value.name]) for value in graph.inputs])
        assert region.rest is None
        return sorted(map(str, region.scope.guards))

    assert all(guards(name) == guards("prompt") for name in ("first_token", "token", "ragged_token", "chunk"))
