"""GreedySearch and Sampling, which follow one sequence for each prompt."""

from collections.abc import Callable, Iterator

import numpy as np

from onnxjit.graph.dtypes import Array
from onnxjit.graph.operator import Subgraph, operator, require
from onnxjit.ops.microsoft.generation.decoders import DecoderOnly
from onnxjit.ops.microsoft.generation.rules import Rules
from onnxjit.ops.microsoft.generation.settings import blank_sequences, length_limit, setting

_MODULUS, _MULTIPLIER = 2**31 - 1, 16807


def _generate(model: DecoderOnly, rules: Rules, length: int, pad: int, choose: Callable[[Array], Array]) -> Array:
    """As in onnxruntime, the token that ends a sequence is replaced by padding."""
    sequences = blank_sequences(model.prompt, length, pad)
    has_ended, first = np.zeros(len(sequences), bool), model.prompt.shape[1]
    for place in range(first, length):
        logits = model.first_logits() if place == first else model.next_logits(sequences[:, :place], None)
        scores = rules.of_vocabulary(logits)
        rules.apply(scores, sequences[:, :place])
        tokens = choose(scores)
        has_ended |= tokens == rules.eos
        sequences[:, place] = np.where(has_ended, pad, tokens)
        if has_ended.all():
            break
    return sequences


@operator("com.microsoft.GreedySearch")
def greedy_search(
    input_ids: Array,
    max_length: Array,
    min_length: Array | None = None,
    repetition_penalty: Array | None = None,
    vocab_mask: Array | None = None,
    prefix_vocab_mask: Array | None = None,
    attention_mask: Array | None = None,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    decoder_start_token_id: int = -1,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
    model_type: int = 0,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
) -> Array:
    require(model_type == 0, f"model_type {model_type} is not supported")
    length = length_limit(max_length)
    model = DecoderOnly(decoder, init_decoder, input_ids, attention_mask, pad_token_id, 1, length)
    rules = Rules(
        eos_token_id,
        input_ids.shape,
        vocab_size,
        setting(min_length, "min_length", 0),
        setting(repetition_penalty, "repetition_penalty", 1.0),
        no_repeat_ngram_size,
        vocab_mask,
        prefix_vocab_mask,
    )
    return _generate(model, rules, length, pad_token_id, lambda scores: scores.argmax(1))


def _uniform_draws(seed: int) -> Iterator[float]:
    """Park and Miller's generator, two numbers to a draw. A seed then gives the tokens of onnxruntime on Linux."""
    state, span = seed % _MODULUS or 1, _MODULUS - 1
    while True:
        low = state * _MULTIPLIER % _MODULUS
        state = low * _MULTIPLIER % _MODULUS
        yield (low - 1 + (state - 1) * span) / span**2


def _nucleus_floor(scores: Array, top_p: float, least_kept: int) -> Array:
    """Each row's lowest score among the fewest tokens whose probabilities add up to `top_p`."""
    rising = np.sort(scores, 1)
    mass = np.exp(rising - rising[:, -1:]).cumsum(1, np.float64)
    dropped = (mass <= (1 - top_p) * mass[:, -1:]).sum(1, keepdims=True)
    return np.take_along_axis(rising, np.minimum(dropped, max(scores.shape[1] - max(least_kept, 1), 0)), 1)


@operator("com.microsoft.Sampling")
def sampling(
    input_ids: Array,
    max_length: Array,
    min_length: Array | None = None,
    repetition_penalty: Array | None = None,
    vocab_mask: Array | None = None,
    prefix_vocab_mask: Array | None = None,
    attention_mask: Array | None = None,
    presence_mask: Array | None = None,
    seed: Array | None = None,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    custom: int = 0,
    decoder_start_token_id: int = -1,
    encoder: Subgraph | None = None,
    filter_value: float = -1e20,
    init_decoder: Subgraph | None = None,
    min_tokens_to_keep: int = 0,
    model_type: int = 0,
    no_repeat_ngram_size: int = 0,
    presence_penalty: float = 0.0,
    temperature: float = 1.0,
    top_p: float = 0.0,
    vocab_size: int = -1,
) -> tuple[Array, Array]:
    """The second result holds the scores that the last tokens were drawn from."""
    require(model_type == 0, f"model_type {model_type} is not supported")
    length = length_limit(max_length)
    model = DecoderOnly(decoder, init_decoder, input_ids, attention_mask, pad_token_id, 1, length)
    rules = Rules(
        eos_token_id,
        input_ids.shape,
        vocab_size,
        setting(min_length, "min_length", 0),
        setting(repetition_penalty, "repetition_penalty", 1.0),
        no_repeat_ngram_size,
        vocab_mask,
        prefix_vocab_mask,
        temperature,
        None if presence_mask is None else presence_mask.astype(np.float32) * presence_penalty,
    )
    draws, filtered = _uniform_draws(setting(seed, "seed", 0)), np.empty(0)

    def draw(scores: Array) -> Array:
        nonlocal filtered
        floor = _nucleus_floor(scores, top_p, 1 if custom else min_tokens_to_keep)
        filtered = np.where(scores < floor, np.float32(filter_value), scores)
        mass = np.exp(filtered - filtered.max(1, keepdims=True)).cumsum(1, np.float64)
        require(not np.isnan(mass[:, -1]).any(), "the greatest logit of each row must be finite")
        return np.array([np.searchsorted(row[:-1], next(draws) * row[-1], "right") for row in mass])

    return _generate(model, rules, length, pad_token_id, draw), filtered
