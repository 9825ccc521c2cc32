"""From one sequence's logits to its next token."""

import numpy as np

from onnxjit.genai.options import SearchOptions
from onnxjit.graph.dtypes import Array


def penalise(logits: Array, history: Array, options: SearchOptions) -> None:
    """Lower, in place, the logits of the tokens that would repeat the history."""
    if (penalty := options.repetition_penalty) != 1:
        seen = logits[history]
        with np.errstate(over="ignore"):
            logits[history] = np.where(seen < 0, seen * penalty, seen / penalty)
    if 0 < (size := options.no_repeat_ngram_size) <= len(history):
        ngrams = np.lib.stride_tricks.sliding_window_view(history, size)
        repeats = (ngrams[:, :-1] == history[len(history) - size + 1 :]).all(1)
        logits[ngrams[repeats, -1]] = -np.inf


def largest(scores: Array, count: int) -> Array:
    """The indices of the largest scores, from the top down."""
    indices = np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))
    return indices[np.lexsort((indices, -scores[indices]))]


class Sampler:
    def __init__(self, options: SearchOptions) -> None:
        self._options = options
        # With this generator, and `_uniform`, a seed draws what it does in onnxruntime-genai on Linux.
        self._random = np.random.RandomState(None if options.random_seed == -1 else options.random_seed % 2**32)

    def choose(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not self._options.is_random or not np.isfinite(logits[best]):
            return best
        tokens, weights = self._candidates(logits, float(logits[best]))
        if len(tokens) == 1:
            return int(tokens[0])
        bounds = weights.cumsum()
        return int(tokens[bounds[:-1].searchsorted(self._uniform() * bounds[-1], "right")])

    def _candidates(self, logits: Array, top: float) -> tuple[Array, Array]:
        """The `top_k` likeliest tokens, cut to the fewest that have `top_p` of their probability, and their weights."""
        top_k, top_p = self._options.top_k, self._options.top_p
        tokens = largest(logits, top_k) if top_k else np.arange(len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - top) / self._options.temperature)
        if top_p == 1 or (top_k and not top_p):
            return tokens, weights
        total = weights.sum()
        # The tokens below this bound weigh less than the cut leaves out, even all together, so they need no sorting.
        heavy = np.flatnonzero(weights >= min((1 - top_p) * total / len(weights), 1))
        heavy = heavy[largest(weights[heavy], len(heavy))]
        kept = heavy[: weights[heavy].cumsum().searchsorted(top_p * total) + 1]
        return tokens[kept], weights[kept]

    def _uniform(self) -> float:
        low, high = self._random.randint(0, 2**32, 2, np.uint32).tolist()
        return (low + (high << 32)) / 2**64
