"""`onnxjit verify`."""

import functools
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click

import onnxjit
from onnxjit.cli import comparison, display, options, peer, runners
from onnxjit.cli.display import Report
from onnxjit.cli.feeds import Feed, FeedRecipe
from onnxjit.cli.timing import Trial
from onnxjit.runtime.cores import default_count

_PLAIN = "plain"


@click.command()
@options.feed_options
@click.option("--against", type=click.Choice([_PLAIN, peer.NAME]), default=_PLAIN, help="What to compare with.")
@click.option("--tolerance", type=click.FloatRange(0), default=1e-3, help="The relative error allowed in floats.")
@click.option("--seconds", type=click.FloatRange(0), default=1.0, help="Against onnxruntime, how long to time each.")
@options.session_options
@options.json_flag
def verify(
    recipe: options.SessionRecipe, feeds: FeedRecipe, against: str, tolerance: float, seconds: float, as_json: bool
) -> None:
    """Compare the compiled run with plain evaluation or onnxruntime, and name the first node that differs.

    Plain evaluation is one NumPy call for each node, with no rewrites. The exit status is 1 for a fault, and 0 if the
    results agree or differ only by a near tie or a rounding step.

    \b
    onnxjit verify model.onnx -i inputs.npz --against onnxruntime
    """
    from onnxjit.cli.divergence import Search
    from onnxjit.cli.excerpts import Excerpts

    is_peer = against == peer.NAME
    if is_peer:
        peer.require(f"--against {peer.NAME}")
    reference = functools.partial(runners.by_peer if is_peer else runners.plain, recipe)
    with display.progress(f"Running {recipe.model} both ways") as announce:
        session = recipe.open()
        feed = feeds.one(session)
        # First, because the session is what refuses a feed that does not fit.
        got = runners.results_of(session, feed)
        del session
        if is_peer:
            tolerance = max(tolerance, comparison.allowance_inside(recipe.model))
        expected = reference(recipe.model, feed)
        outputs = [comparison.compare(name, value, expected[name], tolerance) for name, value in got.items()]
        agrees, finding = all(output["agrees"] for output in outputs), None
        if not agrees:
            with TemporaryDirectory() as folder:
                excerpts = Excerpts(recipe.model, feed, Path(folder))
                compiled = functools.partial(runners.compiled, recipe)
                finding = Search(excerpts, compiled, reference, tolerance, not is_peer, announce).explain(got)
        report: Report = {"against": against, "agrees": agrees, "passes": agrees or bool(finding and finding.cause)}
        report |= {"outputs": outputs, "first_difference": finding and finding._asdict()}
        if is_peer:
            announce("Timing both")
            report |= _speeds(recipe, feed, seconds)
    display.publish(report, as_json, _show)
    if not report["passes"]:
        where = f"first differ at {finding.node}" if finding else "differ, but no node does when its values are exposed"
        raise click.ClickException(f"the results {where}")


def _speeds(recipe: options.SessionRecipe, feed: Feed, seconds: float) -> Report:
    # Spelt out, because the two runtimes may count cores differently.
    trial = Trial(replace(recipe, threads=recipe.threads or default_count()), feed, seconds, runs=None, warmup=1)
    results = [trial.measure(onnxjit), peer.call(replace(trial, recipe=runners.for_peer(trial.recipe)).measure)]
    ours, theirs = (result["latency_seconds"]["median"] for result in results)
    return {"threads": trial.recipe.threads, "results": results, "speedup": theirs / ours}


def _show(report: Report) -> None:
    other = "plain evaluation" if report["against"] == _PLAIN else report["against"]
    _show_values("Output", report["outputs"])
    if difference := report["first_difference"]:
        _show_values("First value to differ", difference["values"])
    if "results" in report:
        rows = ((f"{x['runtime']} {x['version']}", x["latency_seconds"]["median"]) for x in report["results"])
        display.table(["Runtime", ">Median"], ([name, display.duration(median)] for name, median in rows))
        display.line(f"Threads: {report['threads']}. onnxjit runs at {report['speedup']:.2f}x the speed of {other}.")
    if report["agrees"]:
        display.line(f"The compiled run agrees with {other}.")
    elif report["passes"]:
        display.line(f"The results differ by {difference['cause']} at {difference['node']}, which is no fault.")
        display.line(f"Each part of the model agrees with {other} when both are given the same values.")


def _show_values(heading: str, values: list[Report]) -> None:
    display.table(
        [heading, "Type", ">Error", "Agrees"],
        ([x["name"], x["type"], f"{x['error']:.2g}", "yes" if x["agrees"] else "NO"] for x in values),
    )
