"""Counting n-grams. Integers are counted natively, and `passes/strings.py` turns tokens into integers."""

from typing import Any

import numpy as np

from onnxjit.graph.builder import Builder
from onnxjit.graph.dtypes import FLOAT32, INT64, STRING, Array
from onnxjit.graph.ir import Value
from onnxjit.graph.operator import OPERATORS, prepared, require

# Each length and each skip is a look-up of its own.
_MAX_LOOK_UPS = 16


@prepared("TfIdfVectorizer")
class TfIdfVectorizer:
    def __init__(
        self,
        *,
        max_gram_length: int,
        max_skip_count: int,
        min_gram_length: int,
        mode: str,
        ngram_counts: list[int],
        ngram_indexes: list[int],
        pool_int64s: list[int] | None = None,
        pool_strings: list[str] | None = None,
        weights: list[float] | None = None,
    ) -> None:
        require(mode in ("TF", "IDF", "TFIDF"), f"there is no mode {mode!r}")
        are_valid = 1 <= min_gram_length <= max_gram_length and max_skip_count >= 0
        require(are_valid, "the gram lengths or skips are invalid")
        lengths = range(min_gram_length, max_gram_length + 1)
        # For strings and for integers.
        self.columns = {
            is_text: _gram_columns(pool, ngram_counts, ngram_indexes, lengths)
            for is_text, pool in ((True, pool_strings), (False, pool_int64s))
            if pool is not None
        }
        self.width, self._max_skip, self._counts = max(ngram_indexes) + 1, max_skip_count, mode != "IDF"
        self.weights: dict[int, float] | None = None
        if mode != "TF" and weights:
            cause = f"there are {len(weights)} weights for {len(ngram_indexes)} n-grams"
            require(len(weights) == len(ngram_indexes), cause)
            if set(weights) != {1}:
                self.weights = dict(zip(ngram_indexes, weights, strict=True))

    def run(self, x: Array) -> Array:
        require(x.ndim <= 2, "the input must have rank 1 or 2")
        if (columns := self.columns.get(x.dtype == STRING)) is None:
            raise ValueError(f"it has no pool for {x.dtype} input")
        result = np.zeros((*x.shape[:-1], self.width), np.float32)
        # Few columns are found, and a memoryview is the quickest way to single elements.
        elements: Any = result.ravel().data
        start, weights = 0, self.weights
        for row in x.tolist() if x.ndim == 2 else [x.ravel().tolist()]:
            found, totals = self._found(row, columns), elements[start : start + self.width]
            for column in found if self._counts else set(found):
                totals[column] += 1.0
            if weights:
                for column in set(found):
                    totals[column] *= weights[column]
            start += self.width
        return result

    def _found(self, row: list[Any], columns: dict[int, dict[Any, int]]) -> list[int]:
        found: list[int | None] = []
        for length, column_of in columns.items():
            if length == 1:
                found += map(column_of.get, row)
                continue
            for step in range(1, min(self._max_skip + 1, len(row)) + 1):
                found += map(column_of.get, zip(*[row[place * step :] for place in range(length)], strict=False))
        return [column for column in found if column is not None]


def _gram_columns(pool: list[Any], starts: list[int], indexes: list[int], lengths: range) -> dict[int, dict[Any, int]]:
    """For each of the lengths, the output column of its n-grams. Those longer than one are tuples."""
    columns, count = {}, 0
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=False), 1):
        fits = 0 <= start <= end <= len(pool) and (end - start) % length == 0
        require(fits, f"ngram_counts does not mark out whole {length}-grams in the pool")
        if length in lengths and start < end:
            places = [pool[start + place : end : length] for place in range(length)]
            grams = places[0] if length == 1 else zip(*places, strict=True)
            columns[length] = dict(zip(grams, indexes[count:], strict=False))
        count += (end - start) // length
    require(len(indexes) >= count and min(indexes, default=-1) >= 0, "each n-gram needs an index of at least 0")
    return columns


@OPERATORS["TfIdfVectorizer"].expand
def _count_integers(b: Builder, x: Value, **attributes: Any) -> Value | None:
    """An n-gram is one integer, whose digits are its tokens' numbers. 0 stands for any token that the pool lacks."""
    vectorizer, skips = TfIdfVectorizer(**attributes), attributes["max_skip_count"]
    columns, tokens = vectorizer.columns.get(False), np.unique(np.array(attributes["pool_int64s"] or (), INT64))
    if not columns or x.rank > 2 or x.dtype.kind != "i":
        return None
    base = len(tokens) + 1
    if base ** max(columns) >= 1 << 63 or sum(1 if length == 1 else skips + 1 for length in columns) > _MAX_LOOK_UPS:
        return None

    def look_up(keys: Value, known: Array, values: Array, default: int) -> Value:
        return b.call("ai.onnx.ml.LabelEncoder", keys, keys_tensor=known, values_tensor=values, default_int64=default)

    rows, count = x.shape[0] if x.rank == 2 else 1, x.shape[-1] if x.rank else 1
    digits = look_up(b.Reshape(x, [rows, count], allowzero=1), tokens, np.arange(1, base), 0)
    found = []
    for length, column_of in columns.items():
        grams = np.searchsorted(tokens, np.array([*column_of], INT64).reshape(-1, length)) + 1
        known = grams @ base ** np.arange(length, dtype=INT64)
        for step in range(1, 2 if length == 1 else skips + 2):
            padded, keys = b.Pad(digits, [0, 0, 0, (length - 1) * step]), digits
            for place in range(1, length):
                later = b.Slice(padded, [place * step], [place * step + count], [1])
                keys = b.Add(keys, b.Mul(later, base**place))
            found.append(look_up(keys, known, np.array([*column_of.values()], INT64), -1))

    # What is not found adds zero to the last column.
    indices, zeros = b.Concat(*found, axis=1), b.Expand(np.float32(0), [rows, vectorizer.width])
    result = b.ScatterElements(zeros, indices, b.cast(b.GreaterOrEqual(indices, 0), FLOAT32), axis=1, reduction="add")
    if attributes["mode"] == "IDF":
        result = b.Min(result, 1)
    if vectorizer.weights:
        weights = np.zeros(vectorizer.width, FLOAT32)
        weights[[*vectorizer.weights]] = [*vectorizer.weights.values()]
        result = b.Mul(result, weights)
    return b.Reshape(result, [*x.shape[:-1], vectorizer.width], allowzero=1)
