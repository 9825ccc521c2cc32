"""Measurements as a Markdown table and an SVG chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.contestant import OURS, PEER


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
    layer_error: float | None  # the worst, if the model is quantised
    is_right: bool

    def speed_over(self, rival: str) -> float:
        """Turn is compared with turn, since they share their inputs and their share of the machine's noise."""
        pairs = zip(self.runtimes[rival].seconds, self.runtimes[OURS].seconds, strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)


Groups = dict[str, list[Measurement]]


def header(rivals: Sequence[str]) -> str:
    titles = [f"{OURS}, ms", f"{PEER}, ms", *(f"Speed over {rival}" for rival in rivals)]
    titles += ["Warm start, s", "Cold start, s", "Peak memory, MiB", "Error"]
    return f"| Workload | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}"


def row(measurement: Measurement, rivals: Sequence[str]) -> str:
    ours, peer = measurement.runtimes[OURS], measurement.runtimes[PEER]
    error = f"{measurement.error:.0e}"
    if measurement.layer_error is not None:
        error = f"{measurement.layer_error:.0e} a layer, {error} in all"
    cells = [
        measurement.workload,
        *(_milliseconds(statistics.median(figures.seconds)) for figures in (ours, peer)),
        *(f"{measurement.speed_over(rival):.2f}x" if rival in measurement.runtimes else "fails" for rival in rivals),
        f"{ours.warm_start:.2f} ({peer.warm_start:.2f})",
        f"{measurement.cold_start:.1f}",
        f"{ours.peak_bytes >> 20} ({peer.peak_bytes >> 20})",
        error + ("" if measurement.is_right else " WRONG"),
    ]
    return f"| {' | '.join(cells)} |"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f}"


def _speeds(measurements: Sequence[Measurement], rival: str) -> dict[str, float]:
    return {m.workload: m.speed_over(rival) for m in measurements if rival in m.runtimes}


def summary(groups: Groups, rivals: Sequence[str]) -> str:
    lines = [
        f"Figures in brackets are {PEER}'s. A start runs from the launch of Python to the first result.\n",
        "| Speed over | Group | Workloads | Geometric mean | Least |\n|---|---|--:|--:|---|",
    ]
    everything = [measurement for group in groups.values() for measurement in group]
    for rival in rivals:
        for title, measurements in (groups | {"All": everything}).items():
            if speeds := _speeds(measurements, rival):
                mean, least = statistics.geometric_mean(speeds.values()), min(speeds, key=speeds.__getitem__)
                lines.append(f"| {rival} | {title} | {len(speeds)} | {mean:.2f}x | {speeds[least]:.2f}x, {least} |")
    return "\n".join(lines)


def chart(groups: Groups, rivals: Sequence[str], path: Path) -> None:
    """A panel for each group, side by side. The scale is logarithmic, so a loss is as long as the same gain."""
    rows = max(map(len, groups.values()))
    figure = Figure(figsize=(5 * len(groups), 1.5 + (0.12 + 0.14 * len(rivals)) * rows), layout="constrained")
    panels = figure.subplots(1, len(groups), sharex=True, squeeze=False)[0]
    for axes, (title, measurements) in zip(panels, groups.items(), strict=True):
        _panel(axes, title, measurements, rivals)
        axes.set_ylim(rows - 0.5, -0.5)
    everything = [measurement for group in groups.values() for measurement in group]
    bars = [Patch(color=f"C{number}") for number in range(len(rivals))]
    labels = [f"over {rival}: {_mean(everything, rival)} in all" for rival in rivals]
    figure.legend(bars, labels, loc="outside upper center", ncols=len(rivals), frameon=False)
    figure.supxlabel(f"{OURS}'s speed (above 1 is faster; means are geometric)", fontsize=10)
    figure.savefig(path, metadata={"Date": None})


def _mean(measurements: Sequence[Measurement], rival: str) -> str:
    speeds = _speeds(measurements, rival)
    return f"mean {statistics.geometric_mean(speeds.values()):.2f}x" if speeds else "fails"


def _panel(axes: Axes, title: str, measurements: Sequence[Measurement], rivals: Sequence[str]) -> None:
    names, thickness = [m.workload for m in measurements], 0.8 / len(rivals)
    for number, rival in enumerate(rivals):
        speeds = _speeds(measurements, rival)
        places = [names.index(name) - 0.4 + (number + 0.5) * thickness for name in speeds]
        bars = axes.barh(places, [speed - 1 for speed in speeds.values()], thickness, left=1, color=f"C{number}")
        axes.bar_label(bars, [f"{speed:.2f}x" for speed in speeds.values()], padding=3, fontsize=8)
    axes.set_title(f"{title}: {_mean(measurements, PEER)} over {PEER}", fontsize=10)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(names)), names)
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
