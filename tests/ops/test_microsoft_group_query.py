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


def quantised(inputs, bits, kind):
    """The same step with caches of codes, and its attributes."""
    dtype, low = (np.int8, -128) if bits == 8 else (np.uint8, 0)
    shape = *inputs["past_key"].shape[:3], HEAD * bits // 8
    inputs = inputs | {name: integers(dtype, low, low + 256, *shape) for name in ("past_key", "past_value")}
    scales = (1, 2, 1, HEAD) if kind == "PER_CHANNEL" else (1,)
    inputs |= {name: (2 + abs(floats(*scales))) / (1 << bits) for name in ("k_scale", "v_scale")}
    return inputs, HEADS | {"kv_cache_bit_width": bits, "k_quant_type": kind, "v_quant_type": kind}


@pytest.mark.parametrize("name", ["prompt", "ragged_token", "token_into_buffer", "chunk_into_buffer"])
@pytest.mark.parametrize(("bits", "kind"), [(8, "PER_TENSOR"), (8, "PER_CHANNEL"), (4, "PER_CHANNEL")])
def test_quantised_caches(name, bits, kind):
    inputs, attributes = quantised(step(*STEPS[name], rotated=HEAD) | {"sink": floats(4)}, bits, kind)
    check(OP, inputs, 3, do_rotary=1, softcap=3.0, compiles="into" in name, **attributes)


def test_quantised_caches_that_misfit_are_refused():
    inputs, attributes = quantised(step(*STEPS["token"]), 8, "PER_CHANNEL")
    rejects(OP, inputs | {"k_scale": None}, "needs k_scale", **attributes)
    rejects(OP, inputs | {"v_scale": floats(3)}, "v_scale must have", **attributes)
    rejects(OP, inputs, "past_key and past_value must be float32", **HEADS)


WINDOW = {"local_window_size": 3, "sliding_window_cache": 1}


def check_window(inputs, lengths, counts=None, **attributes):
    """Only the rows that hold tokens are specified."""
    got = evaluate(OP, inputs, 3, **attributes, **WINDOW)
    attributes.pop("compiles", None)
    want = peer(model_of(OP, inputs, 3, **attributes, **WINDOW), inputs)
    capacity = inputs["past_key"].shape[2]
    for entry, length in enumerate(lengths):
        rows, count = length if length < 3 else 3 + (length - 3) % (capacity - 2), counts[entry] if counts else length
        assert_same(got[0][entry, :count], want[0][entry, :count], 1e-4, 1e-5)
        assert_same([x[entry, :, :rows] for x in got[1:]], [x[entry, :, :rows] for x in want[1:]], 1e-4, 1e-5)


@pytest.mark.parametrize("capacity", [3, 6])
@pytest.mark.parametrize(("new", "lengths"), [(1, [1]), (1, [2, 6, 7, 8, 11]), (9, [9, 9]), (2, [7]), (8, [15])])
def test_a_cache_of_one_window(capacity, new, lengths):
    inputs = step(new, capacity, lengths, rotated=HEAD) | {"bias": floats(1, 4, new, max(lengths))}
    check_window(inputs, lengths, do_rotary=1, compiles=len(lengths) > 1, **HEADS)


@pytest.mark.parametrize(("new", "counts"), [(1, [0, 1, 1]), (4, [0, 4, 2])])
def test_padded_chunks_in_a_window(new, counts):
    lengths = [6, 9, 7]
    check_window(step(new, 6, lengths) | {"counts": np.int32(counts), "total": np.int32(12)}, lengths, counts, **HEADS)


@pytest.mark.parametrize("new", [1, 4])
def test_a_quantised_window(new):
    inputs, attributes = quantised(step(new, 6, [7]), 8, "PER_CHANNEL")
    check_window(inputs, [7], **attributes)


def test_a_window_must_fit_its_cache():
    rejects(OP, step(1, 2, [2]), "room for local_window_size", **HEADS, **WINDOW)
    rejects(OP, step(1, 4, [2]), "needs a past and local_window_size", **HEADS, sliding_window_cache=1)
