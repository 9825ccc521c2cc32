"""Operators on strings, which are object arrays of `str`."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.graph.operator import operator, require
from onnxjit.ops.caching import cached_by_identity

_START_MARK, _END_MARK = "\x02", "\x03"
_WORD = 0xFFFFFFFF


def _strings(x: Array) -> list[str]:
    require(x.dtype == dtypes.STRING, f"expected strings, not {x.dtype}")
    return x.ravel().tolist()


def _padded(rows: list[list[str]], shape: tuple[int, ...], padding: str) -> Array:
    """One row for each element of `shape`, along a new last axis."""
    width = max(map(len, rows), default=0)
    return np.array([row + [padding] * (width - len(row)) for row in rows], object).reshape(*shape, width)


@functools.lru_cache(maxsize=128)
def _regex(pattern: str) -> Any:
    # ONNX specifies RE2's syntax. Unlike `re`, it also matches in linear time whatever a model's pattern is.
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.longest_match = True
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"{pattern!r} is not a valid regular expression: {error}") from error


@operator("StringConcat")
def string_concat(left: Array, right: Array) -> Array:
    require(left.dtype == right.dtype == dtypes.STRING, "expected strings")
    return np.asarray(left + right, object)


@operator("StringSplit")
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    if delimiter:
        # As in onnxruntime, an empty string has no parts.
        rows = [text.split(delimiter, maxsplit) if text else [] for text in _strings(x)]
    else:
        rows = [text.strip().split(None, maxsplit) for text in _strings(x)]
    return _padded(rows, x.shape, ""), np.array([len(row) for row in rows], np.int64).reshape(x.shape)


@operator("StringNormalizer")
def string_normalizer(
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: list[str] | None = None,
) -> Array:
    """Case follows Unicode's default rules whatever `locale` is, so that none has to be installed."""
    changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    require(case_change_action in changes, f"there is no case_change_action {case_change_action!r}")
    require(x.ndim == 1 or (x.ndim == 2 and len(x) == 1), "the input's shape must be [C] or [1, C]")
    comparable = changes["NONE" if is_case_sensitive else "LOWER"]
    dropped = set(map(comparable, stopwords or ()))
    kept = [changes[case_change_action](text) for text in _strings(x) if comparable(text) not in dropped]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


@operator("RegexFullMatch")
def regex_full_match(x: Array, *, pattern: str = "") -> Array:
    regex = _regex(pattern)
    return np.array([regex.fullmatch(text) is not None for text in _strings(x)], bool).reshape(x.shape)


@operator("com.microsoft.Tokenizer")
def tokenizer(
    x: Array, *, mark: int, mincharnum: int, pad_value: str, separators: list[str] | None = None, tokenexp: str = ""
) -> Array:
    require(x.ndim in (1, 2), "the input must have rank 1 or 2")
    require(mincharnum > 0, "mincharnum must be positive")
    require(separators or tokenexp, "it needs either separators or a tokenexp")
    rows = [
        [token for token in _tokens(text, separators, tokenexp) if len(token) >= mincharnum] for text in _strings(x)
    ]
    if mark and any(rows):
        rows = [[_START_MARK, *row, _END_MARK] for row in rows]
    return _padded(rows, x.shape, pad_value)


def _tokens(text: str, separators: list[str] | None, expression: str) -> list[str]:
    if separators == [""] or (not separators and expression == "."):
        return list(text)
    if not separators:
        return [match.group() for match in _regex(expression).finditer(text)]
    tokens = [text]
    for separator in separators:
        tokens = [part for token in tokens for part in _between_matches(token, separator)]
    return tokens


def _between_matches(text: str, pattern: str) -> Iterator[str]:
    start = 0
    for match in _regex(pattern).finditer(text):
        yield text[start : match.start()]
        start = match.end()
    yield text[start:]


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Array,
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
) -> Array:
    require(x.ndim <= 2, "the input must have rank 1 or 2")
    require(mode in ("TF", "IDF", "TFIDF"), f"there is no mode {mode!r}")
    require(1 <= min_gram_length <= max_gram_length and max_skip_count >= 0, "the gram lengths or skips are invalid")
    pool = pool_strings if x.dtype == dtypes.STRING else pool_int64s
    require(pool is not None, f"it has no pool for {x.dtype} input")
    columns, width = _gram_columns(pool, ngram_counts, ngram_indexes)
    lengths = range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1)
    rows = np.atleast_2d(x)
    counts = np.zeros((len(rows), width), np.float32)
    for row_counts, row in zip(counts, rows.tolist(), strict=True):
        found = Counter(columns[gram] for gram in _grams(row, lengths, max_skip_count) if gram in columns)
        row_counts[list(found)] = list(found.values())
    if mode == "IDF":
        np.minimum(counts, 1, out=counts)
    if mode != "TF" and weights:
        require(
            len(weights) == len(ngram_indexes), f"there are {len(weights)} weights for {len(ngram_indexes)} n-grams"
        )
        counts *= _column_weights(weights, ngram_indexes)
    return counts.reshape(*x.shape[:-1], width)


@cached_by_identity
def _gram_columns(pool: list[Any], starts: list[int], indexes: list[int]) -> tuple[dict[tuple[Any, ...], int], int]:
    """The output column of each n-gram in the pool, and the number of columns."""
    grams: list[tuple[Any, ...]] = []
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=False), 1):
        fits = 0 <= start <= end <= len(pool) and (end - start) % length == 0
        require(fits, f"ngram_counts does not mark out whole {length}-grams in the pool")
        grams += [tuple(pool[first : first + length]) for first in range(start, end, length)]
    require(len(indexes) >= len(grams) and min(indexes, default=-1) >= 0, "each n-gram needs an index of at least 0")
    return dict(zip(grams, indexes, strict=False)), max(indexes) + 1


@cached_by_identity
def _column_weights(weights: list[float], indexes: list[int]) -> Array:
    by_column = np.zeros(max(indexes) + 1, np.float32)
    by_column[indexes] = weights
    return by_column


def _grams(row: list[Any], lengths: range, max_skip: int) -> Iterator[tuple[Any, ...]]:
    for length in lengths:
        longest_step = 1 if length == 1 else min(max_skip + 1, len(row))
        for step in range(1, longest_step + 1):
            yield from zip(*(row[place * step :] for place in range(length)), strict=False)


@operator("com.microsoft.MurmurHash3")
def murmur_hash3(x: Array, *, positive: int = 1, seed: int = 0) -> Array:
    """The 32-bit hash of each element's bytes: UTF-8 for a string, and little-endian for a number."""
    if x.dtype == dtypes.STRING:
        keys = [text.encode() for text in _strings(x)]
    else:
        require(x.itemsize in (4, 8), f"it cannot hash {x.dtype}")
        keys = [number.tobytes() for number in x.flat]
    hashes = np.array([_murmur(key, seed) for key in keys], np.uint32).reshape(x.shape)
    return hashes if positive else hashes.view(np.int32)


def _murmur(key: bytes, seed: int) -> int:
    state = seed & _WORD
    for start in range(0, len(key), 4):
        block = key[start : start + 4]
        state ^= _rotate(int.from_bytes(block, "little") * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
        if len(block) == 4:
            state = (_rotate(state, 13) * 5 + 0xE6546B64) & _WORD
    state ^= len(key) & _WORD
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ state >> shift) * factor & _WORD
    return state ^ state >> 16


def _rotate(word: int, bits: int) -> int:
    return (word << bits | word >> 32 - bits) & _WORD
