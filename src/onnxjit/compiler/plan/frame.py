"""Handing out the words of a plan's frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.graph import dtypes
from onnxjit.graph.dims import Dim, Expr, simplify
from onnxjit.graph.dtypes import Array, DType
from onnxjit.runtime.layout import Frame
from onnxjit.runtime.plan import Slot, Stored, Strings, Type, Word
from onnxjit.runtime.weights import Weights

_HALF = 1 << 63


class FrameLayout:
    def __init__(self, inputs: int, weights: Weights) -> None:
        self.words = [0] * (Frame.SIZE + inputs)  # what each holds at first
        self.words[Frame.INPUTS], self.words[Frame.THREADS] = inputs, 1
        self.varying: dict[Word, Expr] = {}  # the numbers that the binder works out
        self.addresses: dict[str, Word] = {}  # of the weights that kernels read, by key
        self.constants: list[tuple[Slot, Stored | Strings | None]] = []
        self.weight_keys: dict[str, None] = {}
        self._weights = weights
        self._numbers: dict[object, Word] = {}

    def new(self) -> Word:
        return self.area(1).start

    def area(self, count: int) -> range:
        self.words += [0] * count
        return range(len(self.words) - count, len(self.words))

    def number(self, dim: Dim) -> Word:
        dim = simplify(dim)
        key = dim.key if isinstance(dim, Expr) else dim
        if key not in self._numbers:
            self._numbers[key] = self.new()
            self.assign(self._numbers[key], dim)
        return self._numbers[key]

    def assign(self, word: Word, dim: Dim) -> None:
        dim = simplify(dim)
        if isinstance(dim, Expr):
            self.varying[word] = dim
        else:
            # The stride of an axis that is never stepped along may be of any size.
            self.words[word] = (dim + _HALF) % (2 * _HALF) - _HALF

    def type(self, dtype: DType, shape: Sequence[Dim]) -> Type:
        return Type(dtype.name, [*map(self.number, shape)])

    def address(self, weight: Array | str) -> Word:
        """Of an array, or of what the weight store has under a key."""
        key = weight if isinstance(weight, str) else self._weights.put(weight)
        self.weight_keys[key] = None
        if key not in self.addresses:
            self.addresses[key] = self.new()
        return self.addresses[key]

    def constant(self, contents: Array | None) -> Slot:
        self.constants.append((self.new(), self.plain(contents)))
        return self.constants[-1][0]

    def plain(self, value: Any) -> Any:
        """A constant or an attribute as a plan can hold it."""
        if isinstance(value, np.ndarray):
            if value.dtype == dtypes.STRING:
                return Strings(value.ravel().tolist(), list(value.shape))
            key = self._weights.put(value)
            self.weight_keys[key] = None
            return Stored(key)
        if isinstance(value, dict):
            return {name: self.plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [item if type(item) in (int, float, str) else self.plain(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value
