"""`onnxjit run`."""

import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from onnxjit.cli import display, options
from onnxjit.cli.display import Report
from onnxjit.cli.feeds import FeedRecipe
from onnxjit.files import write_atomically
from onnxjit.graph import dtypes
from onnxjit.graph.dtypes import Array
from onnxjit.graph.ir import describe

_SHOWN_ELEMENTS = 4


@click.command()
@options.feed_options
@click.option("-o", "--output", type=options.FILE, help="Save the outputs in this .npz file.")
@options.session_options
@options.json_flag
def run(recipe: options.SessionRecipe, feeds: FeedRecipe, output: Path | None, as_json: bool) -> None:
    """Run a model once, and summarise or save its outputs.

    \b
    onnxjit run model.onnx -i image.npy -o outputs.npz
    onnxjit run model.onnx --dim batch_size=2 --dim sequence_length=16
    """
    if output:
        options.check_destination(output, recipe.model, feeds.paths())
    with display.progress(f"Running {recipe.model}"):
        session = recipe.open()
        feed = feeds.one(session)
        outputs = dict(zip((port.name for port in session.get_outputs()), session.run(None, feed), strict=True))
    if output:
        write_atomically(output, [_archive(outputs)])
    display.publish({"inputs": _summaries(feed), "outputs": _summaries(outputs)}, as_json, _show)


def _summaries(values: Mapping[str, Any]) -> list[Report]:
    return [{"name": name, "type": describe(value), **_contents(value)} for name, value in values.items()]


def _contents(value: Any) -> Report:
    if not isinstance(value, np.ndarray):
        return {} if value is None else {"length": len(value)}
    first = value.flat[:_SHOWN_ELEMENTS]
    if value.dtype.kind in "OUSc":
        return {"shape": list(value.shape), "first": [str(element) for element in first]}
    contents = {"shape": list(value.shape), "first": first.tolist()}
    if value.size:
        numbers = value.astype(np.float64)
        with np.errstate(all="ignore"):
            contents |= {"min": numbers.min().item(), "mean": numbers.mean().item(), "max": numbers.max().item()}
    return contents


def _show(report: Report) -> None:
    for heading, summaries in (("Input", report["inputs"]), ("Output", report["outputs"])):
        display.table([heading, "Type", ">Min", ">Mean", ">Max", "First elements"], map(_row, summaries))


def _row(summary: Report) -> list[str]:
    kind = summary["type"] + (f" of {summary['length']}" if "length" in summary else "")
    statistics = [_brief(summary.get(key, "")) for key in ("min", "mean", "max")]
    return [summary["name"], kind, *statistics, " ".join(map(_brief, summary.get("first", ())))]


def _brief(element: object) -> str:
    return f"{element:.5g}" if isinstance(element, float) else str(element)


def _archive(outputs: Mapping[str, Any]) -> bytes:
    """Not `np.savez`, which would take an output called "file" for its own parameter."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for output, value in outputs.items():
            for name, array in _arrays(output, value):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
    return buffer.getvalue()


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """Sequences and maps are taken apart, and types that NumPy cannot store become ones that it can."""
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays(f"{name}.{key}", item)
    elif value is not None:
        array = np.asarray(value)
        if array.dtype == dtypes.STRING:
            array = array.astype(str)
        elif array.dtype.type.__module__ == "ml_dtypes":
            array = array.astype(np.float32 if dtypes.is_float(array.dtype) else np.int8)
        yield name, array
