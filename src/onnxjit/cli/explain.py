"""`onnxjit explain`."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from onnxjit import RunOptions
from onnxjit.api.assignment import OrtEpAssignedSubgraph
from onnxjit.api.providers import CPU
from onnxjit.api.trace import Trace
from onnxjit.cli import display, options
from onnxjit.cli.display import Report
from onnxjit.cli.feeds import FeedRecipe
from onnxjit.labels import Label
from onnxjit.runtime.cores import default_count
from onnxjit.settings import StepEvent

_NUMPY = "numpy"
_MAX_NUMBERS = 6


@click.command()
@options.feed_options
@click.option("--runs", type=click.IntRange(1), default=5, help="Runs to watch; the median one is shown.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="List only the N slowest steps.")
@click.option("--nodes", "all_nodes", is_flag=True, help="Name every node of a step.")
@click.option("--trace", "trace_file", type=options.FILE, help="Write a Chrome trace here, for Perfetto.")
@options.session_options
@options.json_flag
def explain(
    recipe: options.SessionRecipe,
    feeds: FeedRecipe,
    runs: int,
    top: int | None,
    all_nodes: bool,
    trace_file: Path | None,
    as_json: bool,
) -> None:
    """Show which nodes became which kernel, and where the time goes.

    A step is a generated kernel, or a node that leaves native code, which is marked with a *. Its share of peak is
    its multiply-adds per second over the most that these threads can do in float32.

    \b
    onnxjit explain model.onnx --top 10 --trace trace.json
    """
    from onnxjit.codegen import peak, targets

    if trace_file:
        options.check_destination(trace_file, recipe.model, feeds.paths())
    trace = Trace()
    watched: list[list[StepEvent]] = [[] for _ in range(runs)]
    with display.progress(f"Compiling {recipe.model}") as announce:
        session = recipe.open()
        feed = feeds.one(session)
        session.run(None, feed)
        for number, events in enumerate(watched, 1):
            announce(f"Watching run {number} of {runs}")
            with trace.span("model_run"):
                session.run(None, feed, RunOptions(observe=events.append))
    if trace_file:
        for events in watched:
            for event in events:
                trace.add_step(event)
        trace.write(trace_file)

    target, cores = targets.select(recipe.target), default_count()
    peak_rate = peak.multiply_adds_per_second(target) * min(recipe.threads or cores, cores)
    median = sorted(watched, key=_seconds)[runs // 2]
    steps = _steps(median, peak_rate)
    pieces = session.get_provider_graph_assignment_info()
    report = {
        "target": target.name,
        "threads": recipe.threads or cores,
        "peak_multiply_adds_per_second": peak_rate,
        **_totals(median, peak_rate),
        "providers": _providers(median, pieces, peak_rate),
        "declined": _declined(pieces),
        "kinds": _kinds(median, peak_rate),
        "numpy_operators": Counter(_operator(step["nodes"][0]) for step in steps if step["kernel"] == _NUMPY),
        "leaves_native_code": _leaving(steps),
        "steps": _slowest_first(steps)[:top] if top else steps,
    }
    display.publish(report, as_json, functools.partial(_show, all_nodes=all_nodes))


def _seconds(events: Sequence[StepEvent]) -> float:
    return sum(event.seconds for event in events)


def _totals(events: Sequence[StepEvent], peak_rate: float) -> Report:
    seconds, multiply_adds = _seconds(events), sum(event.multiply_adds for event in events)
    has_share = multiply_adds and seconds and all(event.provider == CPU for event in events)
    share = multiply_adds / seconds / peak_rate if has_share else None
    return {"calls": len(events), "seconds": seconds, "multiply_adds": multiply_adds, "share_of_peak": share}


def _steps(events: Sequence[StepEvent], peak_rate: float) -> list[Report]:
    """In the order of their first calls. A step in a loop has many."""
    calls: dict[tuple[str, ...], list[StepEvent]] = {}
    for event in events:
        calls.setdefault((event.kernel, event.provider, event.reason, *event.nodes), []).append(event)
    return [
        {"step": number, "kernel": kernel, "provider": provider, "nodes": nodes, "reason": reason or None}
        | _totals(group, peak_rate)
        for number, ((kernel, provider, reason, *nodes), group) in enumerate(calls.items(), 1)
    ]


def _leaving(steps: Sequence[Report]) -> list[Report]:
    """The steps that Python runs, by reason. All are here, however few `--top` lists."""
    groups: dict[str, list[Report]] = {}
    for step in steps:
        if step["reason"]:
            groups.setdefault(step["reason"], []).append(step)
    return _slowest_first(
        [
            {
                "reason": reason,
                "steps": [step["step"] for step in group],
                "nodes": [node for step in group for node in step["nodes"]],
                "seconds": sum(step["seconds"] for step in group),
            }
            for reason, group in groups.items()
        ]
    )


def _kinds(events: Sequence[StepEvent], peak_rate: float) -> list[Report]:
    calls: dict[tuple[str, str], list[StepEvent]] = {}
    for event in events:
        calls.setdefault((_kind(event.kernel), event.provider), []).append(event)
    return _slowest_first(
        [{"kernel": kind, "provider": provider, **_totals(x, peak_rate)} for (kind, provider), x in calls.items()]
    )


def _providers(events: Sequence[StepEvent], pieces: Sequence[OrtEpAssignedSubgraph], peak_rate: float) -> list[Report]:
    return [
        {"provider": name, "pieces": count, **_totals([x for x in events if x.provider == name], peak_rate)}
        for name, count in Counter(piece.ep_name for piece in pieces).items()
    ]


def _declined(pieces: Sequence[OrtEpAssignedSubgraph]) -> list[Report]:
    labels: dict[tuple[str, str], dict[str, None]] = {}
    for node in (node for piece in pieces for node in piece.get_nodes()):
        for refusal in node.declined.items():
            labels.setdefault(refusal, {})[Label(node.op_type, node.name)] = None
    return [{"provider": provider, "reason": why, "nodes": list(nodes)} for (provider, why), nodes in labels.items()]


def _slowest_first(entries: list[Report]) -> list[Report]:
    return sorted(entries, key=lambda entry: -entry["seconds"])


def _kind(kernel: str) -> str:
    """A kernel's name without the hash of its code."""
    return re.sub(r"_[0-9a-f]{32}$", "", kernel)


def _operator(label: str) -> str:
    return label.partition(" node ")[0]


def _brief(labels: Sequence[str]) -> str:
    """The first node, and the operators that were fused with it."""
    others = Counter(map(_operator, labels[1:]))
    return " + ".join([*labels[:1], *(op if count == 1 else f"{count} {op}" for op, count in others.items())])


def _numbers(steps: Sequence[int]) -> str:
    return ", ".join(map(str, steps[:_MAX_NUMBERS])) + (", ..." if len(steps) > _MAX_NUMBERS else "")


def _show(report: Report, all_nodes: bool) -> None:
    def cells(entry: Report) -> list[object]:
        return [
            _kind(entry["kernel"]) + (" *" if entry["kernel"] == _NUMPY else ""),
            entry["provider"].removesuffix("ExecutionProvider"),
            entry["calls"],
            display.duration(entry["seconds"]),
            f"{entry['seconds'] / (report['seconds'] or 1):.1%}",
            entry["share_of_peak"] and f"{entry['share_of_peak']:.0%}",
        ]

    headings = ["Kernel", "On", ">Calls", ">Time", ">Of run", ">Of peak"]
    name: Callable[[Sequence[str]], str] = ", ".join if all_nodes else _brief
    display.table([">#", *headings, "Nodes"], ([x["step"], *cells(x), name(x["nodes"])] for x in report["steps"]))
    display.table(headings, map(cells, report["kinds"]))
    if report["declined"] or any(entry["provider"] != CPU for entry in report["providers"]):
        _show_placement(report, name)
    if leaving := report["leaves_native_code"]:
        display.table(
            ["* Leaves native code because", "Steps", ">Time", "Nodes"],
            ([x["reason"], _numbers(x["steps"]), display.duration(x["seconds"]), name(x["nodes"])] for x in leaving),
        )
    through_numpy = ", ".join(f"{count} {op}" for op, count in report["numpy_operators"].items())
    display.line(f"Through NumPy: {through_numpy or 'nothing'}.")
    display.line(
        f"The steps took {display.duration(report['seconds'])}. The peak for {report['target']} with "
        f"{report['threads']} thread(s) is {2 * report['peak_multiply_adds_per_second'] / 1e9:.0f} GFLOP/s."
    )


def _show_placement(report: Report, name: Callable[[Sequence[str]], str]) -> None:
    total = report["multiply_adds"] or 1
    display.table(
        ["Provider", ">Pieces", ">Time", ">Of multiply-adds"],
        (
            [x["provider"], x["pieces"], display.duration(x["seconds"]), f"{x['multiply_adds'] / total:.1%}"]
            for x in report["providers"]
        ),
    )
    if declined := report["declined"]:
        display.table(
            ["Declined by", "Because", "Nodes"], ([x["provider"], x["reason"], name(x["nodes"])] for x in declined)
        )
