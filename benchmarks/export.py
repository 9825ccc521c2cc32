"""MiniLM as an exported library, beside a session: its size, its time to a first result, and its speed."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import models
from onnxjit.runtime.cores import default_count

SHAPES = (1, 12), (8, 128)
NAMES = "input_ids", "attention_mask", "token_type_ids"

# Each takes the threads, the batch, the length and the number of runs, feeds ones, and prints the seconds of each run.
IN_C = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "model.h"

int main(int argc, char **argv) {
    static int64_t ones[1 << 16];
    for (int i = 0; i < 1 << 16; i++) ones[i] = 1;
    int64_t shape[] = {atoi(argv[2]), atoi(argv[3])};
    model_tensor input = {ones, 7, 2, shape}, inputs[] = {input, input, input}, outputs[MODEL_OUTPUT_COUNT];
    model *handle = model_open("model.weights", atoi(argv[1]));
    for (int run = 0; run < atoi(argv[4]); run++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        if (model_run(handle, inputs, outputs)) return 1;
        clock_gettime(CLOCK_MONOTONIC, &end);
        printf("%g\\n", end.tv_sec - start.tv_sec + 1e-9 * (end.tv_nsec - start.tv_nsec));
    }
}
"""
IN_PYTHON = """
import sys, time, numpy, onnxjit
options = onnxjit.SessionOptions()
options.intra_op_num_threads, *shape, runs = map(int, sys.argv[2:])
session = onnxjit.InferenceSession(sys.argv[1], options)
feed = {port.name: numpy.ones(shape, numpy.int64) for port in session.get_inputs()}
for _ in range(runs):
    start = time.perf_counter()
    session.run(None, feed)
    print(time.perf_counter() - start)
"""


def build(model: Path) -> None:
    """In the working directory."""
    examples = []
    for batch, length in SHAPES:
        np.savez(f"{batch}.npz", **dict.fromkeys(NAMES, np.ones((batch, length), np.int64)))
        examples += ["--example", f"{batch}.npz"]
    subprocess.run([sys.executable, "-m", "onnxjit", "export", model, *examples, "-o", "."], check=True)
    Path("timed.c").write_text(IN_C)
    subprocess.run("make --silent && cc -O2 timed.c libmodel.a -lm -pthread -o timed", shell=True, check=True)


def launch(command: list[str], *numbers: int) -> tuple[float, float]:
    """The seconds of the whole process, and the median of its runs."""
    start = time.perf_counter()
    printed = subprocess.check_output([*command, *map(str, numbers)], env=os.environ | {"ONNXJIT_CACHE_DIR": "cache"})
    return time.perf_counter() - start, statistics.median(map(float, printed.split()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("--models", type=Path, default=models.FOLDER, help="holds <model>/model.onnx, or will")
    parser.add_argument("--threads", type=int, default=default_count())
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    model = models.provide("minilm", arguments.models).absolute()
    commands = ["./timed"], [sys.executable, "-c", IN_PYTHON, str(model)]

    def row(title: str, shape: tuple[int, int], runs: int) -> None:
        turns = [[launch(x, arguments.threads, *shape, runs) for x in commands] for _ in range(arguments.turns)]
        whole, each = 1000 * np.median(turns, axis=0).T
        library, session = each if runs > 1 else whole
        print(f"| {title} | {library:.2f} | {session:.2f} |")

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        build(model)
        print(f"libmodel.so has {Path('libmodel.so').stat().st_size / 1000:.0f} KB\n")
        print("| Milliseconds | Library | Session, with a warm cache |\n|---|--:|--:|")
        row("A process that gives one result", SHAPES[0], runs=1)
        row("A query of 12 tokens", SHAPES[0], runs=500)
        row("8 texts of 128 tokens", SHAPES[1], runs=20)


if __name__ == "__main__":
    main()
