"""Comparing compiled runs with plain evaluation."""

import numpy as np
import pytest
from support import assert_same, plain, run_with_kernels, session

from onnxjit.codegen.targets import TARGETS

on_every_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


def whole(*shape, dtype=np.float32):
    """Small whole numbers, so that float results are exact in any order of summation."""
    return np.random.default_rng([1, *shape]).integers(-3, 4, shape).astype(dtype)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def full_range(dtype, *shape):
    """Half are the type's extremes, which is where saturating instructions go wrong."""
    numbers, limits = np.random.default_rng([2, *shape]), np.iinfo(dtype)
    extremes = numbers.choice([limits.min, limits.max], shape)
    return np.where(numbers.random(shape) < 0.5, extremes, numbers.integers(limits.min, limits.max, shape)).astype(
        dtype
    )


def around(*edges):
    """The sizes below, at and above each edge."""
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


def check(model, *feeds, tolerance=0, target=None, **options):
    """Run one session on each feed, with no step in NumPy. Gives the kinds of kernel of the last run."""
    compiled = session(model, target=target and target.name, **options)
    for feed in feeds:
        outputs, kernels = run_with_kernels(compiled, feed)
        assert_same(outputs, plain(model, feed), tolerance, tolerance)
        assert "numpy" not in kernels
    return kernels
