"""Moving strings about in Python, with the checks and the arithmetic done once for each shape."""

from typing import Any

import numpy as np

from onnxjit.graph.builder import evaluate
from onnxjit.graph.dtypes import STRING, Array
from onnxjit.graph.operator import OPERATORS, prepared
from onnxjit.ops import indexing, shapes, slicing  # noqa: F401 (they define what is evaluated)
from onnxjit.ops.ml import preprocessing  # noqa: F401

# How many shapes are remembered, and up to how many strings.
_MAX_SHAPES, _MAX_STRINGS = 512, 1024


@prepared("onnxjit.MoveStrings")
class MoveStrings:
    """An operator that only moves the elements of its first inputs, and whose other inputs are `constants`."""

    def __init__(self, *, op: str, attributes: dict[str, Any], constants: list[Array | None]) -> None:
        self._operator, self._constants = OPERATORS[op], constants
        self._attributes = self._operator.complete(attributes, 1)
        self._known: dict[object, Array] = {}

    def run(self, *inputs: Array) -> Array:
        if len(inputs) == 1:
            strings, key = inputs[0], inputs[0].shape
        else:
            strings, key = np.concatenate(inputs, None), tuple([x.shape for x in inputs])
        if (sources := self._known.get(key)) is None:
            sources = self._sources(inputs)
            if sources.size <= _MAX_STRINGS and len(self._known) < _MAX_SHAPES:
                self._known[key] = sources
        return np.asarray(strings.take(sources), STRING)

    def _sources(self, inputs: tuple[Array, ...]) -> Array:
        """Where each string of the result is among those of all the inputs."""
        numbered, start = [], 0
        for x in inputs:
            numbered.append(np.arange(start, start + x.size).reshape(x.shape))
            start += x.size
        return np.array(evaluate(self._operator, [*numbered, *self._constants], self._attributes, 1)[0])
