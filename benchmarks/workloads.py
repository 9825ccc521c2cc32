"""What is timed on each model.

A workload is a generator: it yields a feed, is sent the outputs, and in the end returns the array to be compared.
So one that keeps state between calls reads like the program it stands for, and only the calls are timed.
"""

from collections.abc import Callable, Generator, Iterable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator as Random

Feed = dict[str, np.ndarray]
Calls = Generator[Feed, list[np.ndarray], np.ndarray]
REQUESTS = 50  # of one row each


class Workload(NamedTuple):
    model: str
    calls: Callable[[Random], Calls]
    tolerance: float = 2e-4  # the norm of the difference from onnxruntime's result, over the norm of that
    is_quantised: bool = False  # if so, each layer is checked as well: see layers.py


def _independent(feeds: Iterable[Feed], output: int = 0) -> Calls:
    results = []
    for feed in feeds:
        outputs = yield feed
        results.append(_numbers(outputs[output]))
    return np.concatenate(results)


def _numbers(output: np.ndarray | list[dict[int, float]]) -> np.ndarray:
    if isinstance(output, list):
        return np.array([row[label] for row in output for label in sorted(row)])
    return output.ravel()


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


def classify_text(rng: Random) -> Calls:
    texts = (" ".join(f"word{rank % 5000}" for rank in ranks) for ranks in rng.zipf(1.3, (REQUESTS, 40)))
    return _independent(({"X": np.full((1, 1), text, object)} for text in texts), output=1)


def classify_records(rng: Random) -> Calls:
    """Some of the categories are new to the model."""
    numbers = rng.standard_normal((REQUESTS, 1, 4), np.float32)
    names = rng.choice([f"kind{number}" for number in range(55)], (REQUESTS, 1, 2)).astype(object)
    return _independent(({"numbers": x, "names": y} for x, y in zip(numbers, names, strict=True)), output=1)


def pool_embeddings(rng: Random) -> Calls:
    bounds = np.cumsum([0, *rng.integers(1, 40, 64)])
    return _independent([{"ids": rng.integers(0, 20000, bounds[-1]), "offsets": bounds[:-1]}])


def detect_objects(rng: Random, sizes: list[tuple[int, int]], outputs: list[str]) -> Calls:
    """On mosaics of coloured squares."""
    summaries = []
    for height, width in sizes:
        colours = rng.random((3, height, width), np.float32)
        picture = colours[:, np.arange(height) // 20][:, :, np.arange(width) // 20]
        found = dict(zip(outputs, (yield {"x": np.ascontiguousarray(picture)}), strict=True))
        # Near ties change the order, and which detections come last. So each of the best ten counts by its lead
        # over the eleventh, and they are averaged.
        scores = np.sort(found["scores"])[-11:]
        leads = np.maximum(found["scores"] - scores[0], 0)
        for name, values in found.items():
            mean = np.average(values, axis=0, weights=leads).ravel()
            # A mask is pasted into whole pixels, so the least change to its box may stretch it by one.
            summaries.append(mean / np.linalg.norm(mean) * (0.02 if name == "masks" else 1))
        summaries.append(scores)
    return np.concatenate(summaries)


def translate(rng: Random, source: int, steps: int) -> Calls:
    """The first step also fills the cache of the encoder's keys and values, and later ones give those back empty."""
    slots = product(range(6), ("decoder", "encoder"), ("key", "value"))
    past = {f"past_key_values.{n}.{side}.{part}": np.zeros((1, 8, 0, 64), np.float32) for n, side, part in slots}
    encoded = {
        "encoder_hidden_states": rng.normal(0, 0.25, (1, source, 512)).astype(np.float32),
        "encoder_attention_mask": np.ones((1, source), np.int64),
    }
    for step in range(steps):
        feed = {"input_ids": rng.integers(200, 4000, (1, 1)), "use_cache_branch": np.bool([step > 0])}
        logits, *present = yield feed | encoded | past
        for name, value in zip(list(past), present, strict=True):
            if step == 0 or ".decoder." in name:
                past[name] = value
    return logits[0, -1]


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


_picture = partial(signal, shape=(1, 3, 224, 224))
_boxes = partial(detect_objects, sizes=[(300, 400)], outputs=["boxes", "scores", "labels"])
_masks = partial(detect_objects, sizes=[(300, 400), (333, 250)], outputs=["boxes", "labels", "scores", "masks"])
_translation = partial(translate, source=60, steps=24)
# A quantised model's result gets a wide tolerance: one rounding that falls the other way reaches every later layer.
_quantised = partial(Workload, is_quantised=True)

NETWORKS = {
    "minilm-query": Workload("minilm", partial(embed, count=1, length=12)),
    "minilm-batch": Workload("minilm", partial(embed, count=8, length=128)),
    "minilm-mixed": Workload("minilm", embed_new_lengths),
    "resnet50": Workload("resnet50", _picture),
    "mobilenet": Workload("mobilenet", _picture, 2e-3),
    "swin": Workload("swin", _picture),
    "whisper-encoder": Workload("whisper-encoder", partial(signal, shape=(1, 80, 3000))),
    "ocr-detect": Workload("ocr-detect", find_text, 2e-3),
    "ocr-read": Workload("ocr-read", read_text, 2e-3),
    "magika": Workload("magika", identify_file, 2e-3),
    "piper": Workload("piper", speak, 2e-2),
    "silero-stream": Workload("silero", detect_voice, 2e-3),
    "minilm-int8": _quantised("minilm-int8", partial(embed, count=1, length=128), 0.3),
    "resnet50-qdq": _quantised("resnet50-qdq", _picture, 0.1),
    "smollm-prefill": _quantised("smollm-int4", partial(generate, prompt=128, further=0), 0.05),
    "smollm-decode": _quantised("smollm-int4", partial(generate, prompt=4, further=32), 0.05),
}
WHOLE_JOBS = {
    "ssdlite": Workload("ssdlite", _boxes, 2e-3),
    "maskrcnn": Workload("maskrcnn", _masks, 2e-3),
    "t5-decode": Workload("t5-decoder", _translation),
    "t5-decode-int8": _quantised("t5-decoder-int8", _translation, 0.1),
    "loop-rnn": Workload("loop-rnn", partial(signal, shape=(200, 1, 64))),
    "embedding-bag": Workload("embedding-bag", pool_embeddings),
    "tfidf-row": Workload("tfidf", classify_text),
    "columns-row": Workload("columns", classify_records),
    "svc-row": Workload("svc", partial(classify, calls=REQUESTS, rows=1), 2e-3),
    "knn-row": Workload("knn", partial(classify, calls=REQUESTS, rows=1)),
    "forest-row": Workload("forest", partial(classify, calls=100, rows=1)),
    "forest-batch": Workload("forest", partial(classify, calls=1, rows=5000)),
}
GROUPS = {"Networks": NETWORKS, "Whole jobs": WHOLE_JOBS}
WORKLOADS = NETWORKS | WHOLE_JOBS
