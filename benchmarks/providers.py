"""How much of a real model a provider runs, and how far its results are from the CPU's.

python -m benchmarks.providers QNNExecutionProvider resnet50 minilm-query --option soc_model=57
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import numpy as np

import onnxjit
from benchmarks import models
from benchmarks.workloads import WORKLOADS

CPU = "CPUExecutionProvider"


def perform(session: onnxjit.InferenceSession, workload: str) -> tuple[np.ndarray, list, float]:
    """The workload's result, the steps that ran, and the seconds that it took."""
    steps, options = [], onnxjit.RunOptions()
    options.observe = steps.append
    calls, outputs, start = WORKLOADS[workload].calls(np.random.default_rng(0)), None, time.perf_counter()
    while True:
        try:
            feed = calls.send(outputs)
        except StopIteration as end:
            return end.value.astype(np.float64), steps, time.perf_counter() - start
        outputs = session.run(None, feed, options)


def measure(workload: str, path: Path, provider: str, options: dict[str, str]) -> None:
    expected, _, _ = perform(onnxjit.InferenceSession(path, providers=[CPU]), workload)
    session = onnxjit.InferenceSession(path, providers=[(provider, options)])
    if provider not in session.get_providers():
        raise SystemExit(f"{provider} cannot be used here")
    session.disable_fallback()
    _, _, first = perform(session, workload)
    result, steps, later = perform(session, workload)
    own = [step for step in steps if step.provider == provider]
    share = sum(step.multiply_adds for step in own) / max(sum(step.multiply_adds for step in steps), 1)
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    print(f"| {workload} | {share:.1%} | {len(own)} | {error:.1e} | {first:.1f} | {later:.3f} |", flush=True)
    pieces = session.get_provider_graph_assignment_info()
    reasons = Counter(node.declined.get(provider) for piece in pieces for node in piece.get_nodes())
    for reason, count in reasons.most_common():
        if reason:
            print(f"    {count} declined: {reason}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("provider")
    parser.add_argument("workloads", nargs="*", default=["resnet50", "resnet50-qdq", "minilm-query"])
    parser.add_argument("--option", action="append", default=[], metavar="NAME=VALUE", help="a provider option")
    parser.add_argument("--models", type=Path, default=models.FOLDER, help="holds <model>/model.onnx, or will")
    arguments = parser.parse_args()
    options = dict(option.split("=", 1) for option in arguments.option)
    print("| Workload | Multiply-adds on it | Calls to it | Relative error | First run, s | Next run, s |")
    for workload in arguments.workloads:
        measure(workload, models.provide(WORKLOADS[workload].model, arguments.models), arguments.provider, options)


if __name__ == "__main__":
    main()
