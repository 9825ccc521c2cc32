"""Measurements as a Markdown table and an SVG chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

OURS, PEER = "onnxjit", "onnxruntime"


class Figures(NamedTuple):
    """Of one runtime on one workload."""

    seconds: list[float]  # for each turn
    warm_start: float
    peak_bytes: int


class Measurement(NamedTuple):
    workload: str
    runtimes: dict[str, Figures]
    cold_start: float
    error: float
    is_right: bool

    def speed_over(self, rival: str) -> float:
        """Turn is compared with turn, since they share their inputs and their share of the machine's noise."""
        pairs = zip(self.runtimes[rival].seconds, self.runtimes[OURS].seconds, strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)


def header(rivals: Sequence[str]) -> str:
    titles = [f"{OURS}, ms", f"{PEER}, ms", *(f"Speed over {rival}" for rival in rivals)]
    titles += ["Warm start, s", "Cold start, s", "Peak memory, MiB", "Error"]
    return f"| Workload | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}"


def row(measurement: Measurement, rivals: Sequence[str]) -> str:
    ours, peer = measurement.runtimes[OURS], measurement.runtimes[PEER]
    cells = [
        measurement.workload,
        *(f"{statistics.median(figures.seconds) * 1e3:.1f}" for figures in (ours, peer)),
        *(f"{measurement.speed_over(rival):.2f}x" if rival in measurement.runtimes else "fails" for rival in rivals),
        f"{ours.warm_start:.2f} ({peer.warm_start:.2f})",
        f"{measurement.cold_start:.1f}",
        f"{ours.peak_bytes >> 20} ({peer.peak_bytes >> 20})",
        f"{measurement.error:.0e}" + ("" if measurement.is_right else " WRONG"),
    ]
    return f"| {' | '.join(cells)} |"


def summary(measurements: Sequence[Measurement], rivals: Sequence[str]) -> str:
    sentences = [f"Figures in brackets are {PEER}'s. A start runs from the launch of Python to the first result."]
    for rival in rivals:
        if speeds := [m.speed_over(rival) for m in measurements if rival in m.runtimes]:
            mean = statistics.geometric_mean(speeds)
            sentences.append(f"Speed over {rival}: geometric mean {mean:.2f}x, least {min(speeds):.2f}x.")
    return "\n".join(sentences)


def chart(measurements: Sequence[Measurement], rivals: Sequence[str], path: Path) -> None:
    figure = Figure(figsize=(7.5, 1.2 + 0.28 * len(measurements) * len(rivals)), layout="constrained")
    axes, thickness = figure.subplots(), 0.8 / len(rivals)
    for number, rival in enumerate(rivals):
        speeds = {place: m.speed_over(rival) for place, m in enumerate(measurements) if rival in m.runtimes}
        places = [place - 0.4 + (number + 0.5) * thickness for place in speeds]
        bars = axes.barh(places, list(speeds.values()), thickness, label=f"over {rival}")
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(measurements)), [m.workload for m in measurements])
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel(f"{OURS}'s speed (above 1 is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(rivals), frameon=False)
    figure.savefig(path, metadata={"Date": None})
