import numpy as np
import pytest
from generation_models import EOS, PAD, START, VOCABULARY, decoder, encoder, gpt, search
from support import assert_same, peer, plain, session

from onnxjit.errors import Fail

PROMPTS = np.array([[5, 9, 7], [PAD, 11, 4], [PAD, PAD, 20]], np.int32)
MASK = "int32[b,e] encoder_attention_mask,"
HIDDEN = "float[b,e,8] encoder_hidden_states,"


def run(model, feeds):
    compiled = session(model)
    return compiled.run(None, {port.name: feeds[port.name] for port in compiled.get_inputs()})


def check(model, feeds, *, compiles=False):
    want = peer(model, feeds)
    assert_same(plain(model, feeds), want, 1e-4, 1e-4)
    if compiles:
        assert_same(run(model, feeds), want, 1e-4, 1e-4)
    return want


def masks(batch=3, vocabulary=VOCABULARY):
    rng = np.random.default_rng(1)
    allowed = (rng.random((batch + 1, vocabulary)) > 0.25).astype(np.int32)
    return {"vocab_mask": allowed[0], "prefix_vocab_mask": allowed[1:]}


def beam_inputs(source=PROMPTS, *, length=12, least=0, beams=3, count=2, length_penalty=1.0, repetition=1.0):
    lengths = {"source": source, "max_length": length, "min_length": least}
    return lengths | {"beams": beams, "count": count, "length_penalty": length_penalty, "repetition": repetition}


def test_greedy_search_pads_sequences_that_end():
    inputs = {"ids": PROMPTS, "max_length": 30}
    model, feeds = search("GreedySearch", inputs, decoder=gpt(), no_repeat_ngram_size=1)
    (sequences,), (want,) = run(model, feeds), peer(model, feeds)
    # After the longest sequence, onnxruntime leaves its output unwritten.
    end = np.flatnonzero(sequences.any(0))[-1] + 2
    assert_same(sequences[:, :end], want[:, :end])
    assert end < 30 and (sequences[:, end:] == PAD).all() and EOS not in sequences


@pytest.mark.parametrize("ngram", [0, 2, 3])
def test_greedy_search_with_every_rule(ngram):
    inputs = {"ids": PROMPTS, "max_length": 16, "min_length": 9, "repetition": 1.3, **masks()}
    inputs["mask"] = np.array([[1, 0, 1], [0, 1, 1], [1, 0, 1]], np.int32)
    check(*search("GreedySearch", inputs, decoder=gpt(), init_decoder=gpt(), no_repeat_ngram_size=ngram))


@pytest.mark.parametrize(
    "attributes",
    [
        {"top_p": 1.0},
        {"top_p": 0.8, "temperature": 3.0},
        {"top_p": 0.1, "temperature": 4.0, "min_tokens_to_keep": 5},
        {"top_p": 0.7, "temperature": 3.0, "custom": 1, "filter_value": -1e4},
    ],
)
@pytest.mark.parametrize("seed", [None, 7])
def test_sampling_draws_the_same_tokens(attributes, seed):
    inputs = {"ids": PROMPTS, "max_length": 12, "min_length": 8, "repetition": 1.1, **masks(), "mask": None}
    inputs |= {"presence": masks()["prefix_vocab_mask"][::-1].copy(), "seed": seed}
    check(*search("Sampling", inputs, decoder=gpt(), **attributes))


def test_the_presence_penalty_lowers_the_tokens_of_its_mask():
    allowed = masks()["prefix_vocab_mask"]
    inputs = {"ids": PROMPTS, "max_length": 4} | dict.fromkeys("abcde") | {"presence": 1 - allowed}
    model, feeds = search("Sampling", inputs, 2, decoder=gpt(), top_p=1.0, presence_penalty=1.5)
    lowered, usual = plain(model, feeds)[1], plain(model, feeds | {"presence": 0 * allowed})[1]
    assert_same(lowered, np.where(allowed, usual, usual - 1.5))


@pytest.mark.parametrize("early_stopping", [0, 1])
@pytest.mark.parametrize("length_penalty", [1.0, 0.3, 2.0])
@pytest.mark.parametrize(("beams", "count"), [(1, 1), (3, 2), (5, 5)])
def test_beam_search(early_stopping, length_penalty, beams, count):
    def of(prompts):
        inputs = beam_inputs(prompts, length=20, beams=beams, count=count, length_penalty=length_penalty)
        return search("BeamSearch", inputs, 2, decoder=gpt(), early_stopping=early_stopping)

    # In a batch, onnxruntime goes by another prompt's scores when it decides whether one is done.
    alone = [peer(*of(prompt[None])) for prompt in PROMPTS]
    assert_same(plain(*of(PROMPTS)), [*map(np.concatenate, zip(*alone, strict=True))], 1e-4, 1e-4)


def test_beam_search_with_every_rule_and_its_scores():
    inputs = beam_inputs(length=9, least=9, repetition=1.4) | masks()
    check(*search("BeamSearch", inputs, 3, decoder=gpt(), init_decoder=gpt(), no_repeat_ngram_size=2), compiles=True)


@pytest.mark.parametrize("op", ["GreedySearch", "BeamSearch"])
def test_a_shared_buffer_changes_nothing(op):
    inputs = beam_inputs(least=8) if op == "BeamSearch" else {"ids": PROMPTS, "max_length": 12}
    want = peer(*search(op, inputs, decoder=gpt()))
    for way in (plain, run):
        assert_same(way(*search(op, inputs, decoder=gpt(shares_buffer=True))), want)


@pytest.mark.parametrize("shares_buffer", [False, True])
def test_a_decoder_in_float16(shares_buffer):
    inputs = beam_inputs(length=7)
    got = run(*search("BeamSearch", inputs, 2, decoder=gpt(np.float16, shares_buffer=shares_buffer)))
    assert_same(got, peer(*search("BeamSearch", inputs, 2, decoder=gpt())), 2e-2, 2e-2)


@pytest.mark.parametrize(
    ("first_step", "context"),
    [(True, MASK), (True, MASK + HIDDEN), (True, "int32[b,e] encoder_input_ids," + MASK), (False, MASK)],
)
def test_t5(first_step, context):
    source = np.array([[5, 9, 7, PAD], [PAD, 11, 4, 3]], np.int32)
    graphs = {"encoder": encoder(first_step=first_step), "decoder": decoder(context=context)}
    attributes = {"model_type": 1, "decoder_start_token_id": START, "no_repeat_ngram_size": 2}
    check(*search("BeamSearch", beam_inputs(source, least=4), 2, **graphs, **attributes), compiles=not first_step)


def whisper(*, timestamps=0, prompt=None, outputs=2, op="WhisperBeamSearch", temperature=None, extra=None, **options):
    features = np.random.default_rng(2).standard_normal((2, 5, 8), np.float32)
    inputs = beam_inputs(features, length=16, least=3) | masks(2, 80) | {"mask": None, "prompt": prompt}
    inputs |= {"processor": timestamps}
    attributes = {"model_type": 2, "decoder_start_token_id": 12, "eos_token_id": 11, "early_stopping": 1}
    if op == "WhisperBeamSearch":
        inputs |= {"heads": None, "extra": extra, "temperature": temperature}
        names = ["translate", "transcribe", "start_of_lm", "no_speech", "no_timestamps", "beginning_timestamp"]
        attributes |= {f"{name}_token_id": token for token, name in enumerate(names, 13)}
    attributes["encoder"] = encoder(is_whisper=True, vocabulary=80)
    return search(op, inputs, outputs, decoder=decoder(is_whisper=True, vocabulary=80, **options), **attributes)


@pytest.mark.parametrize("prompt", [None, [12, 14], [12, 14, 18]])
@pytest.mark.parametrize("timestamps", [0, 1])
def test_whisper(prompt, timestamps):
    check(*whisper(timestamps=timestamps, prompt=prompt and np.array([prompt] * 2, np.int32), temperature=0.8))


def test_whisper_in_beam_search():
    check(*whisper(op="BeamSearch", context=HIDDEN))


def test_whisper_with_masked_attention_in_a_shared_buffer():
    options = {"timestamps": 1, "prompt": np.array([[12, 14]] * 2, np.int32)}
    assert_same(run(*whisper(shares_buffer=True, **options)), peer(*whisper(**options)), 1e-4, 1e-4)


def test_extra_decoding_ids_follow_the_prompt():
    sequences, _ = plain(*whisper(extra=np.int32([[30, 31], [32, -1]])))
    assert (sequences[0, :, 1:3] == [30, 31]).all() and (sequences[1, :, 1] == 32).all()


def test_the_probability_of_no_speech():
    model, feeds = whisper(outputs=5)
    feeds["vocab_mask"][:] = feeds["prefix_vocab_mask"][:] = 1
    _, _, scores, _, silence = plain(model, feeds)
    assert_same(silence, np.exp(scores[0, :, 0, 16]))


@pytest.mark.parametrize(
    ("changes", "attributes", "cause"),
    [
        ({"max_length": 3}, {}, "greater than the prompt's length"),
        ({"max_length": 2**31 - 1}, {}, "max_length must lie between"),
        ({"beams": 0}, {}, "num_beams must lie between"),
        ({"count": 4}, {}, "num_return_sequences must lie between"),
        ({"repetition": 0.0}, {}, "repetition_penalty must be positive"),
        ({"vocab_mask": np.ones(3, np.int32)}, {}, "vocab_mask must have the shape"),
        ({"source": PROMPTS[:, :0]}, {}, "must not be empty"),
        ({"source": PROMPTS + 100}, {}, "Gather"),
        ({}, {"model_type": 1}, "needs an encoder"),
        ({}, {"decoder": decoder(context=MASK + HIDDEN)}, "inputs do not match"),
    ],
)
def test_what_is_refused(changes, attributes, cause):
    with pytest.raises(Fail, match=cause):
        plain(*search("BeamSearch", beam_inputs() | changes, **{"decoder": gpt()} | attributes))


def test_cross_attention_scores_are_refused():
    with pytest.raises(Fail, match="cross_qk is not supported"):
        plain(*whisper(outputs=4))
