import json
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from support import parse

from onnxjit.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    def __init__(self, capture):
        self._capture = capture

    def __call__(self, line):
        return Outcome(main(line.split()), *self._capture.readouterr())

    def report(self, line):
        outcome = self(f"{line} --json")
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)

    def error(self, line):
        outcome = self(line)
        assert outcome.status != 0
        (message,) = [text for text in outcome.err.splitlines() if "taking 1 as" not in text]
        assert message.startswith("onnxjit: error: ")
        return message


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, with an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", str(tmp_path / "cache"))
    return Command(capsys)


@pytest.fixture
def layer(cli):
    """Saves `layer.onnx` and its input `x.npy`, and gives the right output."""
    random = np.random.default_rng(0)
    x, weights = random.standard_normal((5, 64), np.float32), random.standard_normal((64, 32), np.float32)
    text = "(float[n,64] x) => (float[n,32] y) { p = MatMul(x, w) y = Relu(p) }"
    onnx.save(parse(text, w=weights), "layer.onnx")
    np.save("x.npy", x)
    return np.maximum(x @ weights, 0)
