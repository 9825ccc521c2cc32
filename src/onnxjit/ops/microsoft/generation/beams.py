"""BeamSearch and WhisperBeamSearch, which follow the few likeliest sequences for each prompt."""

import bisect
from typing import Any

import numpy as np

from onnxjit import limits
from onnxjit.graph.dtypes import Array
from onnxjit.graph.operator import Subgraph, operator, require
from onnxjit.ops.common import require_choice, require_rank, require_shape
from onnxjit.ops.microsoft.generation.decoders import Decoder, DecoderOnly, EncoderDecoder, require_tokens
from onnxjit.ops.microsoft.generation.rules import Rules, Timestamps
from onnxjit.ops.microsoft.generation.settings import blank_sequences, length_limit, setting
from onnxjit.ops.microsoft.operands import takes_attributes_of

_GPT, _T5, _WHISPER = range(3)
_MAX_BEAMS = 128
# All beams begin alike. With this score, only the first counts.
_DUPLICATE = -1e9


class _Finished:
    """One prompt's best finished sequences, the best first."""

    def __init__(self, capacity: int, length_penalty: float) -> None:
        self.entries: list[tuple[float, Array]] = []
        self.is_closed = False
        self._capacity, self._length_penalty = capacity, np.float64(length_penalty)

    def _score(self, log_probability: float, length: int) -> float:
        return float(np.float32(log_probability / length**self._length_penalty))

    def add(self, sequence: Array, log_probability: float) -> None:
        entry = self._score(log_probability, len(sequence)), sequence.copy()
        bisect.insort(self.entries, entry, key=lambda entry: -entry[0])
        del self.entries[self._capacity :]

    @property
    def is_full(self) -> bool:
        return len(self.entries) == self._capacity

    def would_take(self, log_probability: float, length: int) -> bool:
        return self._score(log_probability, length) > self.entries[-1][0]


def _log_softmax(logits: Array) -> Array:
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    return logits


def _best(scores: Array, count: int) -> Array:
    """The positions of the highest, in falling order. The earlier of equals comes first."""
    highest = np.partition(scores, -count)[-count:]
    require(not np.isnan(highest).any(), "the decoder's logits must be numbers")
    (candidates,) = np.nonzero(scores >= highest[0])
    chosen: Array = candidates[np.argsort(-scores[candidates], stable=True)[:count]]
    return chosen


class _Search:
    def __init__(self, model: Decoder, rules: Rules, beams: int, length: int, pad: int, length_penalty: float) -> None:
        self._model, self._rules, self._beams, self._pad = model, rules, beams, pad
        self._sequences = blank_sequences(model.prompt, length, pad).repeat(beams, 0)
        self._length = model.prompt.shape[1]
        self._totals = np.where(np.arange(len(self._sequences)) % beams, _DUPLICATE, 0).astype(np.float32)
        self._finished = [_Finished(beams, length_penalty) for _ in model.prompt]

    def run(self, *, stops_early: bool, keeps_scores: bool) -> tuple[Array, Array]:
        """Gives the scores of every step, if they are kept, and the probabilities after the prompt."""
        steps, parents, shared = self._sequences.shape[1] - self._length, None, 0
        for step in range(steps):
            so_far = self._sequences[:, : self._length]
            logits = self._model.next_logits(so_far, parents, shared) if step else self._model.first_logits()
            scores = _log_softmax(self._rules.of_vocabulary(logits))
            if step == 0:
                require(scores.shape[1] >= 2, "the vocabulary must have at least two tokens")
                require(not keeps_scores or steps * scores.nbytes <= limits.MAX_TENSOR_BYTES, "the scores are too many")
                history = np.zeros((steps if keeps_scores else 0, *scores.shape), np.float32)
                first_probabilities = np.exp(scores[:: self._beams])
            self._rules.apply(scores, so_far)
            scores += self._totals[:, None]
            if keeps_scores:
                history[step] = scores
            parents, shared = self._advance(scores, stops_early)
            if all(finished.is_closed for finished in self._finished):
                break
        return history.reshape(len(history), len(self._finished), self._beams, scores.shape[1]), first_probabilities

    def _advance(self, scores: Array, stops_early: bool) -> tuple[Array, int]:
        """Add a token to each row. Gives the row that each continues, and how many first tokens that left alone."""
        beams, parents, tokens = self._beams, np.arange(len(scores)), np.full(len(scores), self._pad)
        for first, finished in zip(range(0, len(scores), beams), self._finished, strict=True):
            own = slice(first, first + beams)
            if finished.is_closed:
                self._totals[own] = 0
                continue
            # At most half of these end their sequences.
            candidates = scores[own].ravel()
            best = _best(candidates, 2 * beams)
            totals, (sources, chosen) = candidates[best], np.divmod(best, scores.shape[1])
            for rank in np.flatnonzero(chosen[:beams] == self._rules.eos):
                finished.add(self._sequences[first + sources[rank], : self._length], totals[rank])
            kept = np.flatnonzero(chosen != self._rules.eos)[:beams]
            parents[own], tokens[own], self._totals[own] = first + sources[kept], chosen[kept], totals[kept]
            finished.is_closed = finished.is_full and (stops_early or not finished.would_take(totals[0], self._length))
        so_far = self._sequences[:, : self._length]
        shared = int(np.logical_and.accumulate((so_far == so_far[parents]).all(0)).sum())
        so_far[:] = so_far[parents]
        self._sequences[:, self._length] = tokens
        self._length += 1
        return parents, shared

    def results(self, count: int) -> tuple[Array, Array]:
        """Each prompt's best sequences, finished or not, and their scores."""
        for row, (sequence, total) in enumerate(zip(self._sequences, self._totals, strict=True)):
            if not (finished := self._finished[row // self._beams]).is_closed:
                finished.add(sequence[: self._length], total)
        sequences = np.full((len(self._finished), count, self._sequences.shape[1]), self._pad, np.int32)
        scores = np.empty(sequences.shape[:2], np.float32)
        for prompt, rank in np.ndindex(scores.shape):
            scores[prompt, rank], sequence = self._finished[prompt].entries[rank]
            sequences[prompt, rank, : len(sequence)] = sequence
        return sequences, scores


def _encoder_inputs(source: Array, mask: Array | None, model_type: int, pad: int) -> dict[str, Array]:
    if model_type == _WHISPER:
        require_rank("the input features", source, 3)
        return {"encoder_input_ids": source}
    require_tokens("input_ids", source)
    require_shape("attention_mask", mask, source.shape)
    if mask is None:
        # Only padding on the left is hidden, since the token that ends a text may be the same.
        mask = np.logical_or.accumulate(source != pad, axis=1)
    return {"encoder_input_ids": source, "encoder_attention_mask": mask.astype(np.int32)}


def _timestamps(
    eos: int,
    start: int,
    *,
    beginning_timestamp_token_id: int | None = None,
    no_timestamps_token_id: int | None = None,
    start_of_lm_token_id: int | None = None,
    transcribe_token_id: int | None = None,
    translate_token_id: int | None = None,
) -> Timestamps:
    """Older files name none of these tokens, which then have their places in Whisper's first vocabularies."""
    first = beginning_timestamp_token_id or eos + 107
    never = [no_timestamps_token_id or first - 1, start_of_lm_token_id or first - 4]
    return Timestamps(first, eos, never, [start, transcribe_token_id or first - 5, translate_token_id or first - 6])


@operator("com.microsoft.WhisperBeamSearch")
@takes_attributes_of(_timestamps)
def whisper_beam_search(
    source: Array,
    max_length: Array,
    min_length: Array | None,
    num_beams: Array,
    num_return_sequences: Array,
    length_penalty: Array | None = None,
    repetition_penalty: Array | None = None,
    vocab_mask: Array | None = None,
    prefix_vocab_mask: Array | None = None,
    attention_mask: Array | None = None,
    decoder_input_ids: Array | None = None,
    logits_processor: Array | None = None,
    cross_qk_layer_head: Array | None = None,
    extra_decoding_ids: Array | None = None,
    temperature: Array | None = None,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    decoder_output_cross_qk: int = 0,
    decoder_start_token_id: int = -1,
    early_stopping: int = 0,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
    model_type: int = _WHISPER,
    no_repeat_ngram_size: int = 0,
    no_speech_token_id: int = -1,
    vocab_size: int = -1,
    outputs: int = 1,
    **special_tokens: int | None,
) -> tuple[Array, ...]:
    """Its inputs and attributes include those of BeamSearch, so this serves both."""
    require_choice("model_type", model_type, (_GPT, _T5, _WHISPER))
    require(outputs < 4 or (outputs == 5 and not decoder_output_cross_qk), "the output cross_qk is not supported")
    length, beams = length_limit(max_length), setting(num_beams, "num_beams", 1)
    count = setting(num_return_sequences, "num_return_sequences", 1)
    require(1 <= beams <= _MAX_BEAMS, f"num_beams must lie between 1 and {_MAX_BEAMS}")
    require(1 <= count <= beams, "num_return_sequences must lie between 1 and num_beams")

    model: Decoder
    if model_type == _GPT:
        model = DecoderOnly(decoder, init_decoder, source, attention_mask, pad_token_id, beams, length)
    elif encoder is None:
        raise ValueError(f"model_type {model_type} needs an encoder")
    else:
        sources = _encoder_inputs(source, attention_mask, model_type, pad_token_id)
        prompt = decoder_input_ids if model_type == _WHISPER else None
        if prompt is None:
            require(decoder_start_token_id >= 0, "it needs decoder_start_token_id")
            prompt = np.full((len(source), 1), decoder_start_token_id, np.int32)
        require(prompt.shape[:1] == source.shape[:1], "decoder_input_ids must have a row for each input")
        model = EncoderDecoder(encoder, decoder, sources, prompt, beams, length, 3 if decoder_output_cross_qk else 2)
    rules = Rules(
        eos_token_id,
        model.prompt.shape,
        vocab_size,
        setting(min_length, "min_length", 0),
        setting(repetition_penalty, "repetition_penalty", 1.0),
        no_repeat_ngram_size,
        vocab_mask,
        prefix_vocab_mask,
        setting(temperature, "temperature", 1.0),
    )
    if extra_decoding_ids is not None and extra_decoding_ids.size:
        require_tokens("extra_decoding_ids", extra_decoding_ids)
        require(len(extra_decoding_ids) == len(source), "extra_decoding_ids must have a row for each input")
        rules.forced = extra_decoding_ids
    if model_type == _WHISPER and setting(logits_processor, "logits_processor", 0) == 1:
        rules.timestamps = _timestamps(eos_token_id, decoder_start_token_id, **special_tokens)

    search = _Search(model, rules, beams, length, pad_token_id, setting(length_penalty, "length_penalty", 1.0))
    history, probabilities = search.run(stops_early=bool(early_stopping), keeps_scores=outputs > 2)
    sequences, scores = search.results(count)
    require(outputs < 5 or 0 <= no_speech_token_id < probabilities.shape[1], "it needs no_speech_token_id")
    silence = probabilities[:, no_speech_token_id if outputs == 5 else 0]
    dtype = next((x.dtype for x in (length_penalty, repetition_penalty, temperature) if x is not None), scores.dtype)
    scores, history, silence = (x.astype(dtype, copy=False) for x in (scores, history, silence.copy()))
    return sequences, scores, history, np.empty(0, np.float32), silence


@operator("com.microsoft.BeamSearch")
def beam_search(
    input_ids: Array,
    max_length: Array,
    min_length: Array | None,
    num_beams: Array,
    num_return_sequences: Array,
    *others: Array | None,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    decoder_start_token_id: int = -1,
    early_stopping: int = 0,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
    model_type: int = _GPT,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    outputs: int = 1,
) -> Any:
    results = whisper_beam_search(
        *(input_ids, max_length, min_length, num_beams, num_return_sequences, *others),
        decoder=decoder,
        eos_token_id=eos_token_id,
        pad_token_id=pad_token_id,
        decoder_start_token_id=decoder_start_token_id,
        early_stopping=early_stopping,
        encoder=encoder,
        init_decoder=init_decoder,
        model_type=model_type,
        no_repeat_ngram_size=no_repeat_ngram_size,
        vocab_size=vocab_size,
        outputs=outputs,
    )
    return results[:3]
