"""`onnxjit verify`."""

import click

from onnxjit.cli import display, options
from onnxjit.cli.display import Report
from onnxjit.cli.feeds import FeedRecipe


@click.command()
@options.feed_options
@click.option("--tolerance", type=click.FloatRange(0), default=1e-3, help="The relative error allowed in floats.")
@options.session_options
@options.json_flag
def verify(recipe: options.SessionRecipe, feeds: FeedRecipe, tolerance: float, as_json: bool) -> None:
    """Compare the compiled run with plain evaluation, and name the first node that differs.

    Plain evaluation is one NumPy call for each node, with no rewrites. The exit status is 1 if an output differs.
    """
    from onnxjit.cli.divergence import Reference

    with display.progress(f"Running {recipe.model} both ways") as announce:
        session = recipe.open()
        reference = Reference(recipe, session, feeds.one(session), tolerance)
        outputs = reference.compare_outputs()
        agrees = all(output["agrees"] for output in outputs)
        difference = None if agrees else reference.first_difference(announce)
    display.publish({"agrees": agrees, "outputs": outputs, "first_difference": difference}, as_json, _show)
    if difference:
        raise click.ClickException(f"the results first differ at {difference['node']}")
    if not agrees:
        raise click.ClickException("the results differ, but no node does when its values are exposed")


def _show(report: Report) -> None:
    _show_values("Output", report["outputs"])
    if difference := report["first_difference"]:
        _show_values("First value to differ", difference["values"])
    elif report["agrees"]:
        display.line("The compiled run agrees with plain evaluation.")


def _show_values(heading: str, values: list[Report]) -> None:
    display.table(
        [heading, "Type", ">Error", "Agrees"],
        ([x["name"], x["type"], f"{x['error']:.2g}", "yes" if x["agrees"] else "NO"] for x in values),
    )
