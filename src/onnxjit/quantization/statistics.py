"""Summaries of the values that a tensor takes. Their size does not grow with the number of batches."""

import math

import numpy as np

from onnxjit.graph.dtypes import Array

_LEAST_PER_BIN = 16
_CUTS_TRIED = 128
_EMPTY = 1e-4  # stands for the count of a bin that has none, whose logarithm is needed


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

    def __init__(self, bins: int) -> None:
        super().__init__()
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

    @property
    def _width(self) -> float:
        return math.ldexp(1 / self._side, self._exponent)


class PercentileHistogram(Histogram):
    def __init__(self, percentile: float, bins: int) -> None:
        super().__init__(bins)
        self._share_cut = 1 - percentile / 100

    def bounds(self, symmetric: bool) -> tuple[float, float]:
        """Symmetric bounds cut by magnitude; others cut half of the share from each end."""
        counts, side = self._counts, self._side
        cut = self._share_cut * counts.sum()
        if symmetric:
            above = side - _bins_within(counts[:side] + counts[: side - 1 : -1], cut)
            below = -above
        else:
            below, above = _bins_within(counts, cut / 2) - side, side - _bins_within(counts[::-1], cut / 2)
        return max(below * self._width, self.low), min(above * self._width, self.high)


class EntropyHistogram(Histogram):
    """Cuts magnitudes where their distribution, clipped, is closest to what a few levels can show of it."""

    def __init__(self, bins: int, levels: int) -> None:
        super().__init__(bins)
        self._bins, self._levels = bins, levels

    def add(self, values: Array, low: float, high: float) -> None:
        # Every grid holds zero exactly, so a Relu's many zeros say nothing about any.
        super().add(values[values != 0], low, high)

    def bounds(self, symmetric: bool) -> tuple[float, float]:
        side, reach = self._side, max(-self.low, self.high)
        totals = np.append(0, (self._counts[side:] + self._counts[side - 1 :: -1]).cumsum())
        # With few values in a bin, noise would decide.
        bins = min(self._bins, totals[-1] // _LEAST_PER_BIN)
        if bins > self._levels:
            edges = np.rint(np.linspace(0, math.ceil(reach / self._width), bins + 1)).astype(np.intp).clip(0, side)
            counts = np.diff(totals[edges])
            cuts = np.linspace(bins, self._levels, _CUTS_TRIED).astype(np.intp)
            best = min(cuts, key=lambda cut: _divergence(counts, cut, self._levels))
            reach = min(reach, edges[best] * self._width)
        return (-reach, reach) if symmetric else (min(max(-reach, self.low), reach), max(min(reach, self.high), -reach))


def _divergence(counts: Array, cut: int, levels: int) -> float:
    """Kullback and Leibler's, from the first bins with all the rest in their last, to those bins in equal groups."""
    clipped = np.append(counts[: cut - 1], counts[cut - 1 :].sum())
    group = (np.arange(cut) * levels // cut)[clipped > 0]
    # What was clipped is missing here, and is not made up for by normalising, or a spike would draw the cut to itself.
    coarse = (np.bincount(group, counts[:cut][clipped > 0]) / np.maximum(np.bincount(group), 1))[group]
    exact = clipped[clipped > 0]
    return float(exact @ np.log(exact / np.maximum(coarse, _EMPTY)))


def _bins_within(counts: Array, total: float) -> int:
    """How many leading bins hold no more than `total` values together."""
    return int(np.searchsorted(counts.cumsum(), total, side="right"))
