"""Regular expressions, in RE2's syntax as ONNX specifies. The longest match wins.

RE2 matches in linear time whatever a model's pattern is, but its binding takes microseconds for each match. So `re`
takes the patterns that it cannot backtrack on and reads in the same way, which are most of those that tokenise.
"""

import contextlib
import re
from typing import Any, Protocol

_ESCAPE = r"\\(?:[wWdDtnr]|[!-/:-@\[-^`{-~])"
_MEMBER = r"[^\\\[\]^&~|-]"
_CLASS = rf"\[\^?(?:{_MEMBER}-{_MEMBER}|{_MEMBER}(?!-[^\]])|{_ESCAPE}(?!-[^\]]))+-?\]"
_CHARACTER = rf"(?:{_CLASS}|{_ESCAPE}|[^\\\[\]^$.|?*+(){{}}])"
# Single characters of which only the last repeats, or a whole word of some least length.
_SIMPLE = re.compile(rf"{_CHARACTER}+\+?|\\b(?:\\w)+\+\\b")
_RUNS = re.compile(rf"{_CHARACTER}\+")
_BLANKS = "".join(filter(str.isspace, map(chr, range(128))))


class Pattern(Protocol):
    """As in `re`, for a pattern without groups."""

    def fullmatch(self, text: str, /) -> object: ...

    def findall(self, text: str, /) -> list[Any]: ...

    def split(self, text: str, /) -> list[Any]: ...


class _General:
    def __init__(self, pattern: str) -> None:
        try:
            import re2  # type: ignore[import-untyped]
        except ModuleNotFoundError:
            raise ValueError(f"the pattern {pattern!r} needs google-re2: pip install 'onnxjit[regex]'") from None

        options = re2.Options()
        options.longest_match = True
        options.log_errors = False
        options.never_capture = True
        try:
            self._regex = re2.compile(pattern, options)
        except re2.error as error:
            raise ValueError(f"{pattern!r} is not a valid regular expression: {error}") from error

    def fullmatch(self, text: str) -> object:
        return self._regex.fullmatch(text)

    def findall(self, text: str) -> list[str]:
        return [match.group() for match in self._regex.finditer(text)]

    def split(self, text: str) -> list[str]:
        edges = [0, *(edge for match in self._regex.finditer(text) for edge in match.span()), len(text)]
        return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


class _Runs:
    """One class, repeated. In ASCII text, blanking all else and splitting finds its runs three times as fast."""

    def __init__(self, regex: re.Pattern[str]) -> None:
        self._findall, self.fullmatch, self.split = regex.findall, regex.fullmatch, regex.split
        self._blanking = "".join(c if regex.match(c) else " " for c in map(chr, range(128)))

    def findall(self, text: str) -> list[str]:
        return text.translate(self._blanking).split() if text.isascii() else self._findall(text)


def compiled(pattern: str) -> Pattern:
    if _SIMPLE.fullmatch(pattern):
        with contextlib.suppress(re.error):  # RE2 says what is wrong
            regex = re.compile(pattern, re.ASCII)
            return _Runs(regex) if _RUNS.fullmatch(pattern) and not regex.search(_BLANKS) else regex
    return _General(pattern)
