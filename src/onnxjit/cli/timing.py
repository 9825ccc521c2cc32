"""Timing a runtime that has onnxruntime's API."""

import time
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from onnxjit.cli.display import Report
from onnxjit.cli.feeds import Feed
from onnxjit.cli.options import SessionRecipe

_MIN_RUNS = 3


@dataclass(frozen=True)
class Trial:
    recipe: SessionRecipe
    feed: Feed
    seconds: float
    runs: int | None
    warmup: int

    def measure(self, runtime: ModuleType) -> Report:
        start = time.perf_counter()
        session = self.recipe.open(runtime)
        session.run(None, self.feed)
        start_up = time.perf_counter() - start
        for _ in range(self.warmup):
            session.run(None, self.feed)
        ends = [time.perf_counter()]
        while len(ends) <= (self.runs or _MIN_RUNS) or (not self.runs and ends[-1] - ends[0] < self.seconds):
            session.run(None, self.feed)
            ends.append(time.perf_counter())
        latencies = np.diff(ends)
        least, median, p90, p99 = np.percentile(latencies, [0, 50, 90, 99]).tolist()
        return {
            "runtime": runtime.__name__,
            "version": runtime.__version__,
            "runs": latencies.size,
            "start_up_seconds": start_up,
            "latency_seconds": {"min": least, "median": median, "p90": p90, "p99": p99},
            "runs_per_second": latencies.size / (ends[-1] - ends[0]),
        }
