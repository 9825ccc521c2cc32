"""`onnxjit export`."""

from collections.abc import Sequence
from pathlib import Path

import click

from onnxjit.cli import ahead, display, options
from onnxjit.cli.display import Report
from onnxjit.cli.feeds import FeedRecipe
from onnxjit.codegen.processors import Processor


@click.command()
@options.example_option
@click.option("--name", default="model", help="What the files and the C names begin with.")
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), required=True, help="A folder.")
@options.processors_option
@options.feed_options
@options.session_options
@options.json_flag
def export(
    recipe: options.SessionRecipe,
    feeds: FeedRecipe,
    *,
    examples: Sequence[str],
    name: str,
    output: Path,
    wanted: Sequence[Processor],
    as_json: bool,
) -> None:
    """Write a model as a C library that needs no Python.

    The folder gets object code, a header, the weights, an example and a Makefile. Examples and processors are as for
    `onnxjit compile`.

    \b
    onnxjit export model.onnx --example one.npz --example many.npz --name model -o out --for x86-64-v3
    make -C out
    """
    from onnxjit.export import library

    with ahead.job_for(recipe, feeds, examples, wanted) as job:
        written = library.export(job.precompiler, job.examples, job.processors, name, output, job.announce)
    report = {"folder": str(output), "code_bytes": written.code_bytes, "weight_bytes": written.weight_bytes}
    display.publish(report | {"builds": [*map(ahead.report_on, written.builds)]}, as_json, _show)


def _show(report: Report) -> None:
    ahead.show_builds(report["builds"])
    code, weights = display.size(report["code_bytes"]), display.size(report["weight_bytes"])
    display.line(f"{report['folder']} holds {code} of object code and {weights} of weights. Run make there.")
