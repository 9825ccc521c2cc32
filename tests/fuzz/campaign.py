"""Making numbered cases, trying them, and keeping what goes wrong."""

import contextlib
import pickle
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from random import Random

import onnx

from fuzz import mutations, seeds
from fuzz.trial import Case, Subject

_ORT_FILE_EVERY = 8


def make_case(seed, number):
    random = Random(f"{seed} {number}")
    if number % _ORT_FILE_EVERY == _ORT_FILE_EVERY - 1:
        return _ort_file_case(random)
    origin = seeds.choose(random)
    model, feeds = onnx.ModelProto(), dict(origin.feeds)
    model.CopyFrom(origin.model)
    count = random.choice([0, 1, 1, 1, 2, 2, 3])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for mutation in random.choices(list(mutations.MUTATIONS), list(mutations.MUTATIONS.values()), k=count):
            mutation(random, model, feeds)
        mutations.declare_inputs(random, model, feeds)
        data = model.SerializeToString()
        if count == 0 and random.random() < 0.7:
            data = mutations.changed_bytes(random, data)
        # The later runs meet a plan's guards and its kernels' checks, and the last one follows whatever failed.
        runs = [feeds, *(mutations.changed_feeds(random, feeds) for _ in range(3)), feeds]
    return Case(origin.name, data, runs, optimise=random.random() < 0.85)


def _ort_file_case(random):
    origin, data = random.choice(seeds.ort_files())
    for _ in range(random.randint(1, 3)):
        data = mutations.changed_flatbuffer(random, data)
    return Case(f"{origin.name}.ort", data, [origin.feeds, mutations.changed_feeds(random, origin.feeds)])


def run(seed, numbers, folder):
    """How often each outcome came. The first case of each kind of finding is saved in the folder and printed."""
    counts = Counter()
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Subject(Path(scratch))) as subject:
        for number in numbers:
            case = make_case(seed, number)
            outcome = subject.attempt(case)
            counts[outcome.kind] += 1
            if outcome.is_finding and counts[outcome.kind] == 1:
                folder.mkdir(parents=True, exist_ok=True)
                saved = folder / f"{seed}-{number}.case"
                saved.write_bytes(pickle.dumps(case))
                saved.with_suffix(".txt").write_text(f"{case.name}: {outcome.kind}\n{outcome.details}")
                print(f"{saved}: {outcome.kind} ({case.name})", flush=True)
    return counts
