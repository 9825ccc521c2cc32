"""Logits processors: the rules that raise, lower or forbid a token, given the sequence so far."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxjit.graph.dtypes import Array
from onnxjit.graph.operator import require
from onnxjit.ops.common import require_shape

FORBIDDEN = np.finfo(np.float32).min
# Whisper's first timestamp is within a second, in steps of 20 ms.
_LATEST_FIRST_TIMESTAMP = 50


@dataclass
class Timestamps:
    """Whisper's: they come in pairs, and never go back. All tokens from `first` on are timestamps."""

    first: int
    end_of_text: int
    never: list[int]
    only_in_prompt: list[int]

    def apply(self, scores: Array, sequence: Array) -> None:
        require(0 < self.first < len(scores), "beginning_timestamp_token_id is outside the vocabulary")
        text, times = scores[: self.first], scores[self.first :]
        (stamps,) = np.nonzero(sequence >= self.first)
        has_begun = stamps.size > 0 and stamps[0] < len(sequence) - 1
        forbidden = self.never + self.only_in_prompt if has_begun else self.never
        scores[[token for token in forbidden if 0 <= token < len(scores)]] = FORBIDDEN
        if not has_begun:
            times[_LATEST_FIRST_TIMESTAMP + 1 :] = FORBIDDEN

        ends_in_stamp = sequence[-1] >= self.first
        needs_partner = ends_in_stamp and has_begun and sequence[-2] < self.first
        if needs_partner:
            text[: self.end_of_text] = FORBIDDEN
        elif ends_in_stamp:
            times[:] = FORBIDDEN
        if stamps.size:
            latest = sequence[stamps[-1]] - self.first
            times[: latest if needs_partner else latest + 1] = FORBIDDEN

        peak = times.max()
        if peak > FORBIDDEN and peak + np.log(np.exp(times - peak).sum()) > text.max():
            text[:] = FORBIDDEN  # a timestamp of some kind is likelier than any word


@dataclass
class Rules:
    eos: int
    prompt_shape: tuple[int, ...]
    vocab_size: int  # the logits may be padded beyond it. All count unless it is positive.
    min_length: int
    repetition_penalty: float
    no_repeat_ngram_size: int
    vocab_mask: Array | None
    prefix_vocab_mask: Array | None
    temperature: float = 1.0
    presence_penalties: Array | None = None
    timestamps: Timestamps | None = None
    forced: Array | None = None  # [batch, steps]: the first tokens, up to any that is negative

    def __post_init__(self) -> None:
        require(self.repetition_penalty > 0, "repetition_penalty must be positive")

    def of_vocabulary(self, logits: Array) -> Array:
        require(self.vocab_size <= logits.shape[1], "vocab_size is greater than the number of logits")
        return logits[:, : self.vocab_size] if self.vocab_size > 0 else logits

    def apply(self, scores: Array, sequences: Array) -> None:
        """Change [rows, vocabulary] in place."""
        (rows, size), (batch, prompt_length) = scores.shape, self.prompt_shape
        if self.repetition_penalty != 1 or self.no_repeat_ngram_size > 0:
            require(sequences.min() >= 0 and sequences.max() < size, "a token is outside the vocabulary")
        if self.repetition_penalty != 1:
            seen = np.take_along_axis(scores, sequences, 1)
            lowered = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
            np.put_along_axis(scores, sequences, lowered, 1)
        if 0 < self.no_repeat_ngram_size <= sequences.shape[1]:
            ngrams = sliding_window_view(sequences, self.no_repeat_ngram_size, 1)
            row, place = np.nonzero((ngrams[:, :, :-1] == ngrams[:, -1:, 1:]).all(2))
            scores[row, ngrams[row, place, -1]] = FORBIDDEN
        if self.vocab_mask is not None:
            require_shape("vocab_mask", self.vocab_mask, [size])
            np.copyto(scores, FORBIDDEN, where=self.vocab_mask == 0)
        if self.prefix_vocab_mask is not None and sequences.shape[1] == prompt_length:
            require_shape("prefix_vocab_mask", self.prefix_vocab_mask, [batch, size])
            np.copyto(scores, FORBIDDEN, where=self.prefix_vocab_mask.repeat(rows // batch, 0) == 0)
        if sequences.shape[1] < self.min_length and 0 <= self.eos < size:
            scores[:, self.eos] = FORBIDDEN
        if self.temperature > 0 and self.temperature != 1:
            scores /= self.temperature
        if self.presence_penalties is not None:
            require_shape("presence_mask", self.presence_penalties, scores.shape)
            scores -= self.presence_penalties
        if self.timestamps is not None:
            for own_scores, sequence in zip(scores, sequences, strict=True):
                self.timestamps.apply(own_scores, sequence)
        if self.forced is not None and (step := sequences.shape[1] - prompt_length) < self.forced.shape[1]:
            require(self.forced.max() < size, "extra_decoding_ids has a token outside the vocabulary")
            so_far = self.forced[:, : step + 1].repeat(rows // batch, 0)
            (chosen,) = np.nonzero((so_far >= 0).all(1))
            scores[chosen] = FORBIDDEN
            scores[chosen, so_far[chosen, -1]] = 0
