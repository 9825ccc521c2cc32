"""`onnxjit compile` and `onnxjit cache`."""

import os
import tempfile
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import click

from onnxjit.cli import display, options
from onnxjit.cli.ahead import precompile, show_builds
from onnxjit.cli.display import Report
from onnxjit.cli.feeds import FeedRecipe
from onnxjit.codegen import processors
from onnxjit.codegen.processors import Processor
from onnxjit.engine.store import About, obstacle
from onnxjit.graph.ir import describe
from onnxjit.runtime.cache import Folder, Usage, evict, is_used, root, usage


@click.command("compile")
@options.example_option
@click.option("--into", type=click.Path(file_okay=False, path_type=Path), help="Write a precompiled folder here.")
@options.processors_option
@options.feed_options
@options.session_options
@options.json_flag
def compile_ahead(
    recipe: options.SessionRecipe,
    feeds: FeedRecipe,
    *,
    examples: Sequence[str],
    into: Path | None,
    wanted: Sequence[Processor],
    as_json: bool,
) -> None:
    """Compile ahead of time, into a folder to ship or else into this user's cache.

    The model is run on each example, and on each combination of sizes. Code made for one size serves most others,
    but a size of 1 often has code of its own. ONNXJIT_PRECOMPILED names the folder to sessions.

    \b
    onnxjit compile model.onnx --example one.npz --example many.npz --into compiled --for x86-64-v3,x86-64-v4
    onnxjit compile model.onnx --dim batch_size=1,8 --dim sequence_length=64
    """
    if into:
        builds = precompile(recipe, feeds, examples, wanted, into)
        display.publish(_folder_report(into) | {"builds": builds}, as_json, _show_builds)
    elif wanted:
        raise click.UsageError("--for goes with --into")
    else:
        runs = _fill_cache(recipe, feeds, examples)
        display.publish(_folder_report(root()) | {"runs": runs}, as_json, _show_runs)


def _fill_cache(recipe: options.SessionRecipe, feeds: FeedRecipe, examples: Sequence[str]) -> list[Report]:
    if not is_used(for_file=True):
        raise click.ClickException("ONNXJIT_CACHE turns the cache off, so there is nothing to fill")
    _require_writable(root())
    runs = []
    with display.progress(f"Reading {recipe.model}") as announce:
        session = recipe.open()
        for feed in feeds.with_examples(examples, session.get_inputs()):
            inputs = {name: describe(value) for name, value in feed.items()}
            announce(f"Compiling for {', '.join(inputs.values())}")
            start = time.perf_counter()
            session.run(None, feed)
            runs.append({"inputs": inputs, "seconds": time.perf_counter() - start})
    return runs


def _folder_report(folder: Path) -> Report:
    return {"folder": str(folder), "bytes": sum(model.size for model in usage(folder))}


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


def _show_builds(report: Report) -> None:
    show_builds(report["builds"])
    _show_size(report)


def _show_size(report: Report) -> None:
    display.line(f"{report['folder']} holds {display.size(report['bytes'])}.")


@click.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@click.option("--keep", type=click.IntRange(0), metavar="MIB", help="With clear: keep this much of what was last used.")
@options.json_flag
def cache(action: str, keep: int | None, as_json: bool) -> None:
    """Show or clear the cache of compiled models.

    ONNXJIT_CACHE_DIR moves it, and ONNXJIT_CACHE_BYTES limits its size. The folder in ONNXJIT_PRECOMPILED is shown
    too, and is never cleared.
    """
    folder = root()
    if action == "clear":
        # Below zero, so that empty folders go too.
        evict(folder, keep << 20 if keep else -1)
    elif keep is not None:
        raise click.UsageError("--keep goes with clear")
    report = _listing(folder, is_private=True)
    if precompiled := os.environ.get("ONNXJIT_PRECOMPILED"):
        report["precompiled"] = _listing(Path(precompiled), is_private=False)
    display.publish(report, as_json, _show_models)


def _listing(folder: Path, *, is_private: bool) -> Report:
    if os.path.isdir(folder) and not os.access(folder, os.R_OK | os.X_OK):
        display.note(f"{folder} is closed to this user")
    return _folder_report(folder) | {"models": [_entry(model, is_private=is_private) for model in usage(folder)[::-1]]}


def _entry(model: Usage, *, is_private: bool) -> Report:
    folder = Folder(model.folder, is_private=is_private)
    about, is_copy = About.read(folder), os.path.exists(model.folder / "file")
    reason = folder.fault if is_copy else obstacle(folder, processors.this() if is_private else None)
    if not reason:
        for name in folder.names():
            folder.map(name)  # which tests its checksum
        reason = folder.fault
    return {
        "name": model.folder.name,
        "model": about.name if about else "a copy of a file" if is_copy else None,
        "processors": list(about.processors) if about else [],
        "bytes": model.size,
        "last_used": f"{datetime.fromtimestamp(model.last_used):%Y-%m-%d %H:%M}",
        "usable": not reason,
        "reason": reason,
    }


def _show_models(report: Report) -> None:
    rows = (
        [
            x["name"][:22],
            x["model"],
            display.size(x["bytes"]),
            x["last_used"],
            f"no: {x['reason']}" if x["reason"] else "yes",
        ]
        for x in report["models"]
    )
    display.table(["Entry", "Model", ">Size", "Last used", "Usable"], rows)
    _show_size(report)
    if "precompiled" in report:
        display.line("")
        _show_models(report["precompiled"])
