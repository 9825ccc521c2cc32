"""A small network with a known answer, and running code in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
import time

import numpy as np
from support import parse, session

PATIENCE_SECONDS = 90


class Dense:
    def __init__(self, size=256, seed=0):
        self.size = size
        self.weight = np.random.default_rng(seed).standard_normal((size, size), np.float32) / 16
        text = f"(float[n,{size}] x) => (float[n,{size}] y) {{ a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }}"
        self.model = parse(text, w=self.weight)

    def feed(self, rows=200):
        return {"x": np.random.default_rng(rows).standard_normal((rows, self.size), np.float32)}

    def check(self, compiled=None, rows=200):
        feed = self.feed(rows)
        (result,) = (compiled or session(self.model)).run(None, feed)
        np.testing.assert_allclose(result, np.maximum(feed["x"] @ self.weight, 0) @ self.weight, atol=1e-3)
        return result


def start(code):
    """The code may use this module's names, and `session`."""
    prelude = "from runtime.serving import *\n"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    """What it printed. It must end well, and without a word on its error stream."""
    with process:
        try:
            printed, complaints = process.communicate(timeout=PATIENCE_SECONDS)
        finally:
            process.kill()
    assert (process.returncode, complaints) == (0, "")
    return printed.strip()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
