"""What is left to Python once strings are numbers. `passes/strings.py` says when they are."""

import itertools
from typing import Any

import numpy as np

from onnxjit.graph.dtypes import INT64, STRING, Array
from onnxjit.graph.operator import prepared

_UNKNOWN = itertools.repeat(-1)


@prepared("onnxjit.Encode", reason="it looks strings up, so that generated code can work on their codes")
class Encode:
    """For each input, the position of each of its strings in a vocabulary, or -1."""

    def __init__(self, *, vocabulary: list[str]) -> None:
        self._code_of = dict(zip(vocabulary, itertools.count())).get

    def run(self, *inputs: Array) -> tuple[Array, ...]:
        results = []
        for x in inputs:
            if x.dtype != STRING:
                raise ValueError(f"expected strings, not {x.dtype}")
            results.append(np.fromiter(map(self._code_of, x.flat, _UNKNOWN), INT64, x.size).reshape(x.shape))
        return tuple(results)


@prepared("onnxjit.Decode")
class Decode:
    def __init__(self, *, vocabulary: list[str]) -> None:
        self._strings = np.array(vocabulary, STRING)

    def run(self, codes: Array) -> Any:
        return self._strings[codes] if codes.ndim else np.array(self._strings[codes], STRING)
