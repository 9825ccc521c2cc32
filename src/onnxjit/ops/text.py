"""Operators on strings, which are object arrays of `str`."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from onnxjit.graph.dtypes import STRING, Array
from onnxjit.graph.operator import prepared, require
from onnxjit.ops.patterns import compiled

_START_MARK, _END_MARK = "\x02", "\x03"


def strings(x: Array) -> list[str]:
    if x.dtype != STRING:
        raise ValueError(f"expected strings, not {x.dtype}")
    return x.ravel().tolist()


def shaped(elements: Iterable[Any], dtype: Any, like: Array) -> Array:
    """One element for each of another array's."""
    return np.fromiter(elements, dtype, like.size).reshape(like.shape)


def _padded(rows: list[list[str]], shape: tuple[int, ...], padding: str) -> Array:
    """One row for each element of `shape`, along a new last axis."""
    if len(rows) == 1:
        return np.fromiter(rows[0], STRING, len(rows[0])).reshape(*shape, len(rows[0]))
    width = max(map(len, rows), default=0)
    return np.array([row + [padding] * (width - len(row)) for row in rows], STRING).reshape(*shape, width)


@prepared("StringConcat")
class StringConcat:
    def run(self, left: Array, right: Array) -> Array:
        require(left.dtype == right.dtype == STRING, "expected strings")
        return np.asarray(left + right, STRING)


@prepared("StringSplit")
class StringSplit:
    def __init__(self, *, delimiter: str = "", maxsplit: int = -1) -> None:
        self._delimiter, self._maxsplit = delimiter, maxsplit

    def run(self, x: Array) -> tuple[Array, Array]:
        if self._delimiter:
            # As in onnxruntime, an empty string has no parts.
            rows = [text.split(self._delimiter, self._maxsplit) if text else [] for text in strings(x)]
        else:
            rows = [text.strip().split(None, self._maxsplit) for text in strings(x)]
        return _padded(rows, x.shape, ""), shaped(map(len, rows), np.int64, x)


@prepared("StringNormalizer")
class StringNormalizer:
    """Case follows Unicode's default rules whatever `locale` is, so that none has to be installed."""

    def __init__(
        self,
        *,
        case_change_action: str = "NONE",
        is_case_sensitive: int = 0,
        locale: str = "",
        stopwords: list[str] | None = None,
    ) -> None:
        changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
        require(case_change_action in changes, f"there is no case_change_action {case_change_action!r}")
        self._change, self._comparable = changes[case_change_action], changes["NONE" if is_case_sensitive else "LOWER"]
        self._dropped = set(map(self._comparable, stopwords or ()))

    def run(self, x: Array) -> Array:
        require(x.ndim == 1 or (x.ndim == 2 and len(x) == 1), "the input's shape must be [C] or [1, C]")
        texts = strings(x)
        if self._dropped:
            texts = [text for text in texts if self._comparable(text) not in self._dropped]
        return np.array([*map(self._change, texts)] or [""], STRING, ndmin=x.ndim)


@prepared("RegexFullMatch")
class RegexFullMatch:
    def __init__(self, *, pattern: str = "") -> None:
        self._match = compiled(pattern).fullmatch

    def run(self, x: Array) -> Array:
        return shaped(map(bool, map(self._match, strings(x))), bool, x)


@prepared("com.microsoft.Tokenizer")
class Tokenizer:
    def __init__(
        self, *, mark: int, mincharnum: int, pad_value: str, separators: list[str] | None = None, tokenexp: str = ""
    ) -> None:
        require(mincharnum > 0, "mincharnum must be positive")
        require(separators or tokenexp, "it needs either separators or a tokenexp")
        self._mark, self._shortest, self._padding = mark, mincharnum, pad_value
        self._tokens: Callable[[str], list[str]]
        if separators == [""] or (not separators and tokenexp == "."):
            self._tokens = list
        elif separators:
            self._splits, self._tokens = [compiled(separator).split for separator in separators], self._separated
        else:
            self._tokens = compiled(tokenexp).findall

    def _separated(self, text: str) -> list[str]:
        tokens = [text]
        for split in self._splits:
            tokens = [*itertools.chain.from_iterable(map(split, tokens))]
        return tokens

    def run(self, x: Array) -> Array:
        require(x.ndim in (1, 2), "the input must have rank 1 or 2")
        rows, shortest = [*map(self._tokens, strings(x))], self._shortest
        if shortest > 1 or not all(map(all, rows)):
            rows = [[token for token in row if len(token) >= shortest] for row in rows]
        if self._mark and any(rows):
            rows = [[_START_MARK, *row, _END_MARK] for row in rows]
        return _padded(rows, x.shape, self._padding)
