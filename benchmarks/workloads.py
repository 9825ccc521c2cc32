"""What is timed on each model.

A workload is a generator: it yields a feed, is sent the outputs, and in the end returns the array to be compared.
So one that keeps state between calls reads like the program it stands for, and only the calls are timed.
"""

from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator as Random

Feed = dict[str, np.ndarray]
Calls = Generator[Feed, list[np.ndarray], np.ndarray]


class Workload(NamedTuple):
    model: str
    calls: Callable[[Random], Calls]
    tolerance: float = 2e-4  # the norm of the difference from onnxruntime's result, over the norm of that


def _independent(feeds: Iterable[Feed], output: int = 0) -> Calls:
    results = []
    for feed in feeds:
        outputs = yield feed
        results.append(outputs[output].ravel())
    return np.concatenate(results)


def _sentences(rng: Random, count: int, longest: int) -> Feed:
    lengths = np.append(longest, rng.integers(longest // 2, longest + 1, count - 1))
    mask = (np.arange(longest) < lengths[:, np.newaxis]).astype(np.int64)
    words = rng.integers(1000, 25000, mask.shape)
    return {"input_ids": words * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def embed(rng: Random, count: int, length: int) -> Calls:
    return _independent([_sentences(rng, count, length)])


def embed_new_lengths(rng: Random) -> Calls:
    lengths = np.geomspace(6, 200, 8) * rng.uniform(0.7, 1.3, 8)
    return _independent(_sentences(rng, 1, int(length)) for length in rng.permutation(lengths))


def signal(rng: Random, shape: tuple[int, ...]) -> Calls:
    return _independent([{"x": rng.standard_normal(shape, np.float32)}])


def find_text(rng: Random) -> Calls:
    """A white page with lines of black specks, which the detector takes for writing."""
    specks = np.kron(rng.random((160, 320)) < 0.4, np.ones((3, 2), bool))
    y, x = np.ogrid[:480, :640]
    is_ink = specks & (y % 36 >= 18) & (abs(x - 320) < 270)
    page = np.where(is_ink, np.float32(-1), np.float32(1))
    return _independent([{"x": np.tile(page, (1, 3, 1, 1))}])


def read_text(rng: Random) -> Calls:
    shapes = [(lines, 3, 48, rng.integers(300, 500)) for lines in (1, 2)]
    return _independent({"x": rng.uniform(-1, 1, shape).astype(np.float32)} for shape in shapes)


def identify_file(rng: Random) -> Calls:
    return _independent([{"bytes": rng.integers(ord(" "), ord("~"), (1, 2048), np.int32)}])


def speak(rng: Random) -> Calls:
    def sentence(sounds: int) -> Feed:
        # A blank follows each phoneme. Without noise, the two runtimes can be compared.
        ids = np.kron(rng.integers(14, 60, (1, sounds)), [1, 0])
        return {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([0, 1, 0])}

    return _independent(sentence(rng.integers(least, 2 * least)) for least in (14, 25))


def detect_voice(rng: Random) -> Calls:
    state = np.zeros((2, 1, 128), np.float32)
    for chunk in rng.uniform(-0.4, 0.4, (100, 1, 576)).astype(np.float32):
        _, state = yield {"input": chunk, "sr": np.array(16000), "state": state}
    return state


def classify(rng: Random, calls: int, rows: int) -> Calls:
    return _independent(({"X": rng.standard_normal((rows, 30), np.float32)} for _ in range(calls)), output=1)


def generate(rng: Random, prompt: int, further: int) -> Calls:
    """The further tokens are drawn, not chosen by the model, so that every runtime gets the same ones."""
    nothing = np.zeros((1, 3, 0, 64), np.float32)
    past = {f"past_key_values.{layer}.{part}": nothing for part in ("key", "value") for layer in range(30)}
    seen = 0
    for count in [prompt, *[1] * further]:
        seen += count
        feed = {"input_ids": rng.integers(200, 4000, (1, count)), "attention_mask": np.ones((1, seen), np.int64)}
        logits, *present = yield feed | past
        past = dict(zip(past, present, strict=True))
    return logits[0, -1]


# Quantised models get wide tolerances: one rounding that falls the other way is carried through every later layer.
WORKLOADS = {
    "minilm-query": Workload("minilm", partial(embed, count=1, length=12)),
    "minilm-batch": Workload("minilm", partial(embed, count=8, length=128)),
    "minilm-mixed": Workload("minilm", embed_new_lengths),
    "resnet50": Workload("resnet50", partial(signal, shape=(1, 3, 224, 224))),
    "whisper-encoder": Workload("whisper-encoder", partial(signal, shape=(1, 80, 3000))),
    "ocr-detect": Workload("ocr-detect", find_text, 2e-3),
    "ocr-read": Workload("ocr-read", read_text, 2e-3),
    "magika": Workload("magika", identify_file, 2e-3),
    "piper": Workload("piper", speak, 2e-2),
    "silero-stream": Workload("silero", detect_voice, 2e-3),
    "forest-row": Workload("forest", partial(classify, calls=100, rows=1)),
    "forest-batch": Workload("forest", partial(classify, calls=1, rows=5000)),
    "minilm-int8": Workload("minilm-int8", partial(embed, count=1, length=128), 0.3),
    "resnet50-qdq": Workload("resnet50-qdq", partial(signal, shape=(1, 3, 224, 224)), 0.1),
    "smollm-prefill": Workload("smollm-int4", partial(generate, prompt=128, further=0), 0.05),
    "smollm-decode": Workload("smollm-int4", partial(generate, prompt=4, further=32), 0.05),
}
