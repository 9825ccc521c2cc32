"""Time the GPU providers at batch 1, beside the CPU provider, and beside PyTorch if it is installed with CUDA.

python -m benchmarks.gpu [--provider WebGpuExecutionProvider] [resnet50 minilm-query]

Every call starts and ends with arrays in host memory.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import onnxjit
from benchmarks import models
from benchmarks.workloads import WORKLOADS, Feed

CPU = "CPUExecutionProvider"
GPUS = ["CUDAExecutionProvider", "WebGpuExecutionProvider"]
# What each model was exported from: a class of transformers, and a checkpoint.
CHECKPOINTS = {
    "resnet50": ("ResNetForImageClassification", "microsoft/resnet-50"),
    "minilm-query": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
}
Run = Callable[[Feed], np.ndarray]


def with_onnxjit(path: Path, provider: str) -> Run:
    options = onnxjit.SessionOptions()
    if provider != CPU:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxjit.InferenceSession(path, options, providers=[provider])
    if provider not in session.get_providers():
        raise SystemExit(f"{provider} cannot be used here")
    return lambda feed: session.run(None, feed)[0]


def has_torch_with_cuda() -> bool:
    is_installed = all(map(importlib.util.find_spec, ("torch", "transformers")))
    return is_installed and importlib.import_module("torch").cuda.is_available()


def with_torch(workload: str) -> Run:
    import torch
    import transformers

    kind, checkpoint = CHECKPOINTS[workload]
    module = getattr(transformers, kind).from_pretrained(checkpoint).eval().cuda()

    @torch.inference_mode()
    def run(feed: Feed) -> np.ndarray:
        inputs = {"pixel_values" if name == "x" else name: torch.from_numpy(x).cuda() for name, x in feed.items()}
        return module(**inputs)[0].cpu().numpy()

    return run


def median_seconds(run: Run, feed: Feed, duration: float) -> float:
    times: list[float] = []
    while len(times) < 5 or sum(times[2:]) < duration:
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])  # the first calls tune, and capture graphs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(CHECKPOINTS))
    parser.add_argument("--provider", action="append", help="by default, each one that has a GPU here")
    parser.add_argument("--seconds", type=float, default=3, help="for each timing")
    parser.add_argument("--models", type=Path, default=models.FOLDER, help="holds <model>/model.onnx, or will")
    arguments = parser.parse_args()
    providers = arguments.provider or [name for name in GPUS if name in onnxjit.get_available_providers()]
    print("| Workload | Runs on | Median, ms | Relative difference from the CPU |\n|---|---|---|---|")
    for workload in arguments.workloads:
        path = models.provide(WORKLOADS[workload].model, arguments.models)
        feed = next(WORKLOADS[workload].calls(np.random.default_rng(0)))
        runs = {provider: with_onnxjit(path, provider) for provider in (CPU, *providers)}
        if workload in CHECKPOINTS and has_torch_with_cuda():
            runs["PyTorch, eager"] = with_torch(workload)
        expected = runs[CPU](feed)
        for name, run in runs.items():
            error = np.linalg.norm(run(feed) - expected) / np.linalg.norm(expected)
            print(f"| {workload} | {name} | {median_seconds(run, feed, arguments.seconds) * 1e3:.2f} | {error:.1e} |")


if __name__ == "__main__":
    main()
