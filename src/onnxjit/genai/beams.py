"""Beam search: the likeliest few continuations of one prompt."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from onnxjit.genai.options import SearchOptions
from onnxjit.genai.sampling import largest
from onnxjit.graph.dtypes import Array


class _Hypothesis(NamedTuple):
    score: float
    tokens: Array


class Beams:
    def __init__(self, options: SearchOptions, end_tokens: Collection[int]) -> None:
        self._options, self._end_tokens = options, end_tokens
        # The beams start out the same, so only the first may branch.
        self._log_probabilities = np.array([0.0, *[-np.inf] * (options.num_beams - 1)])
        self._ended: list[_Hypothesis] = []
        self.is_done = False

    def extend(self, sequences: Array, logits: Array) -> tuple[Array, Array]:
        """For each new beam, the beam that it continues and its next token."""
        count, vocabulary = logits.shape
        totals = (_log_softmax(logits) + self._log_probabilities[:, None]).ravel()
        # However many of them end, enough are left to go on.
        candidates = largest(totals, count * (1 + len(self._end_tokens)))
        ends = np.isin(candidates % vocabulary, list(self._end_tokens))
        for candidate in candidates[:count][ends[:count]]:
            self._ended.append(self._hypothesis(totals[candidate], sequences[candidate // vocabulary]))
        self._ended = _best(self._ended, count)
        if len(self._ended) == count:
            best_open = self._hypothesis(totals[candidates[0]], sequences[0])
            self.is_done = self._options.early_stopping or best_open.score <= self._ended[-1].score
        chosen = np.resize(candidates[~ends], count)
        self._log_probabilities = totals[chosen]
        return np.divmod(chosen, vocabulary)

    def ranked(self, sequences: Array) -> list[Array]:
        """The best sequences so far, best first."""
        unfinished = [] if self.is_done else map(self._hypothesis, self._log_probabilities, sequences)
        return [hypothesis.tokens for hypothesis in _best([*self._ended, *unfinished], len(sequences))]

    def _hypothesis(self, log_probability: float, tokens: Array) -> _Hypothesis:
        with np.errstate(all="ignore"):
            return _Hypothesis(log_probability / np.float64(len(tokens)) ** self._options.length_penalty, tokens)


def _best(hypotheses: list[_Hypothesis], count: int) -> list[_Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[:count]


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
