"""`onnxjit compile` and `onnxjit cache`."""

import tempfile
import time
from datetime import datetime
from pathlib import Path

import click

from onnxjit.cli import display, options
from onnxjit.cli.display import Report
from onnxjit.cli.feeds import FeedRecipe
from onnxjit.graph.ir import describe
from onnxjit.runtime.cache import evict, is_used, root, usage


@click.command("compile")
@options.feed_options
@options.session_options
@options.json_flag
def compile_ahead(recipe: options.SessionRecipe, feeds: FeedRecipe, as_json: bool) -> None:
    """Fill the cache ahead of time, as in a container build.

    The model is run once for each combination of sizes. Code made for one size serves most others, but a size
    of 1 often has code of its own. The cache serves the same user on the same kind of processor.

    \b
    onnxjit compile model.onnx --dim batch_size=1,8 --dim sequence_length=64
    """
    folder = root()
    if not is_used(for_file=True):
        raise click.ClickException("ONNXJIT_CACHE turns the cache off, so there is nothing to fill")
    _require_writable(folder)
    runs = []
    with display.progress(f"Reading {recipe.model}") as announce:
        session = recipe.open()
        for feed in feeds.each(session):
            inputs = {name: describe(value) for name, value in feed.items()}
            announce(f"Compiling for {', '.join(inputs.values())}")
            start = time.perf_counter()
            session.run(None, feed)
            runs.append({"inputs": inputs, "seconds": time.perf_counter() - start})
    size = sum(model.size for model in usage(folder))
    display.publish({"folder": str(folder), "bytes": size, "runs": runs}, as_json, _show_runs)


def _require_writable(folder: Path) -> None:
    """A session does without a cache that it cannot write, but here that is the whole job."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise click.ClickException(f"cannot write to the cache {folder}: {error.strerror}") from error


def _show_runs(report: Report) -> None:
    rows = ([", ".join(run["inputs"].values()), display.duration(run["seconds"])] for run in report["runs"])
    display.table(["Inputs", ">Time"], rows)
    _show_size(report)


def _show_size(report: Report) -> None:
    display.line(f"{report['folder']} holds {display.size(report['bytes'])}.")


@click.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@click.option("--keep", type=click.IntRange(0), metavar="MIB", help="With clear: keep this much of what was last used.")
@options.json_flag
def cache(action: str, keep: int | None, as_json: bool) -> None:
    """Show or clear the cache of compiled models.

    ONNXJIT_CACHE_DIR moves it, and ONNXJIT_CACHE_BYTES limits its size.
    """
    folder = root()
    if action == "clear":
        # Below zero, so that empty folders go too.
        evict(folder, keep << 20 if keep else -1)
    elif keep is not None:
        raise click.UsageError("--keep goes with clear")
    models = usage(folder)[::-1]
    entries = [
        {"name": x.folder.name, "bytes": x.size, "last_used": f"{datetime.fromtimestamp(x.last_used):%Y-%m-%d %H:%M}"}
        for x in models
    ]
    report = {"folder": str(folder), "bytes": sum(model.size for model in models), "models": entries}
    display.publish(report, as_json, _show_models)


def _show_models(report: Report) -> None:
    rows = ([model["name"], display.size(model["bytes"]), model["last_used"]] for model in report["models"])
    display.table(["Entry", ">Size", "Last used"], rows)
    _show_size(report)
