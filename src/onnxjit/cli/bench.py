"""`onnxjit bench`."""

from dataclasses import replace

import click

import onnxjit
from onnxjit.cli import display, options, peer
from onnxjit.cli.display import Report
from onnxjit.cli.feeds import FeedRecipe
from onnxjit.cli.timing import Trial
from onnxjit.graph.ir import describe
from onnxjit.runtime.cores import default_count


@click.command()
@options.feed_options
@click.option("--seconds", type=click.FloatRange(0), default=3.0, help="How long to time each runtime.")
@click.option("--runs", type=click.IntRange(1), help="Time this many runs instead.")
@click.option("--warmup", type=click.IntRange(0), default=2, help="Untimed runs after the first.")
@click.option("--compare", is_flag=True, help="Time onnxruntime too, in a separate process.")
@options.session_options
@options.json_flag
def bench(
    recipe: options.SessionRecipe,
    feeds: FeedRecipe,
    seconds: float,
    runs: int | None,
    warmup: int,
    compare: bool,
    as_json: bool,
) -> None:
    """Measure latency and throughput, beside onnxruntime if asked.

    \b
    onnxjit bench model.onnx --dim batch_size=8 --compare
    """
    if compare:
        peer.require("--compare")
    # Spelt out, because the two runtimes may count cores differently.
    recipe = replace(recipe, threads=recipe.threads or default_count())
    with display.progress("Timing onnxjit") as announce:
        trial = Trial(recipe, feeds.one(recipe.open()), seconds, runs, warmup)
        results = [trial.measure(onnxjit)]
        if compare:
            announce(f"Timing {peer.NAME}")
            results.append(peer.call(trial.measure))
    inputs = {name: describe(value) for name, value in trial.feed.items()}
    report: Report = {"inputs": inputs, "threads": recipe.threads, "results": results}
    if compare:
        ours, theirs = (result["latency_seconds"]["median"] for result in results)
        report["speedup"] = theirs / ours
    display.publish(report, as_json, _show)


def _show(report: Report) -> None:
    display.table(["Input", "Type"], report["inputs"].items())
    display.table(
        ["Runtime", ">Start-up", ">Min", ">Median", ">90%", ">99%", ">Runs/s"],
        (
            [
                f"{result['runtime']} {result['version']}",
                *map(display.duration, [result["start_up_seconds"], *result["latency_seconds"].values()]),
                f"{result['runs_per_second']:,.1f}",
            ]
            for result in report["results"]
        ),
    )
    comparison = f" onnxjit runs at {report['speedup']:.2f}x the speed of {peer.NAME}." if "speedup" in report else ""
    display.line(f"Threads: {report['threads']}.{comparison}")
