"""Summaries of the values that a tensor takes. Their size does not grow with the number of batches."""

import math

import numpy as np

from onnxjit.graph.dtypes import Array


class Extremes:
    """The least and greatest value, or their moving averages over batches."""

    def __init__(self, averaging: float | None = None) -> None:
        self._averaging = averaging
        self.low, self.high = math.inf, -math.inf

    def add(self, values: Array, low: float, high: float) -> None:
        if self._averaging is None or self.low > self.high:
            self.low, self.high = min(self.low, low), max(self.high, high)
        else:
            self.low += self._averaging * (low - self.low)
            self.high += self._averaging * (high - self.high)

    def bounds(self, symmetric: bool) -> tuple[float, float]:
        reach = max(-self.low, self.high)
        return (-reach, reach) if symmetric else (self.low, self.high)


class Histogram(Extremes):
    """Counts in equal bins on both sides of zero. When a value falls outside them, bins merge to reach it."""

    def __init__(self, percentile: float, bins: int) -> None:
        super().__init__()
        self._share_cut = 1 - percentile / 100
        # The reach is a power of two, so up to half of each side is unused.
        self._side = 2 * bins
        self._counts = np.zeros(2 * self._side, np.int64)
        self._exponent = -100

    def add(self, values: Array, low: float, high: float) -> None:
        super().add(values, low, high)
        if reach := max(-low, high):
            self._widen(math.frexp(reach)[1])
        per_unit = np.float32(math.ldexp(self._side, -self._exponent))
        places = np.floor(values.ravel() * per_unit).astype(np.intp) + self._side
        self._counts += np.bincount(places.clip(0, self._counts.size - 1), minlength=self._counts.size)

    def _widen(self, exponent: int) -> None:
        if exponent > self._exponent:
            places = (np.arange(-self._side, self._side) >> min(exponent - self._exponent, 62)) + self._side
            merged = np.zeros_like(self._counts)
            np.add.at(merged, places, self._counts)
            self._counts, self._exponent = merged, exponent

    def bounds(self, symmetric: bool) -> tuple[float, float]:
        """Symmetric bounds cut by magnitude; others cut half of the share from each end."""
        counts, side = self._counts, self._side
        cut = self._share_cut * counts.sum()
        if symmetric:
            above = side - _bins_within(counts[:side] + counts[: side - 1 : -1], cut)
            below = -above
        else:
            below, above = _bins_within(counts, cut / 2) - side, side - _bins_within(counts[::-1], cut / 2)
        width = math.ldexp(1 / side, self._exponent)
        return max(below * width, self.low), min(above * width, self.high)


def _bins_within(counts: Array, total: float) -> int:
    """How many leading bins hold no more than `total` values together."""
    return int(np.searchsorted(counts.cumsum(), total, side="right"))
