"""Checking compiled kernels against plain evaluation."""

import os
from unittest import mock

import numpy as np
from support import assert_same, plain, run_with_kernels, session, with_open_dims

TILINGS = ["avx512", "avx2", "neon", "baseline"]


def check_kernel(kind, model, *runs, target=None, tolerance=0, disabled=()):
    """With bounds checks, a kernel of this kind gives the right results, and the same ones on any number of threads.

    The model's own sizes are tried on the first feeds, and open sizes on all of them.
    """
    with mock.patch.dict(os.environ, ONNXJIT_CHECKED="1"):
        for variant, served in ((model, runs[:1]), (with_open_dims(model), runs)):
            alone, team = (session(variant, target=target, threads=threads, disabled=disabled) for threads in (1, 3))
            for feeds in served:
                outputs, kinds = run_with_kernels(alone, feeds)
                assert "numpy" not in kinds
                assert kind in kinds or feeds is not runs[0]
                assert_same(outputs, plain(variant, feeds), tolerance, tolerance)
                assert_same(run_with_kernels(team, feeds)[0], outputs, 0, 0)


def small_numbers(*shape, dtype=np.float32, most=4):
    """Whole numbers, with many ties."""
    return np.random.default_rng(shape).integers(-most, most + 1, shape).astype(dtype)
