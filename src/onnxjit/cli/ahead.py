"""From `--example`, `--dim` and `--for` to plans, and the report of what they serve."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxjit import NodeArg
from onnxjit.cli import display
from onnxjit.cli.display import Report
from onnxjit.cli.feeds import FeedRecipe
from onnxjit.cli.options import SessionRecipe
from onnxjit.codegen import processors
from onnxjit.codegen.processors import Processor
from onnxjit.graph.ir import describe

if TYPE_CHECKING:
    from onnxjit.precompile.build import Build, Precompiler


class Job(NamedTuple):
    precompiler: "Precompiler"
    examples: Sequence[Mapping[str, Any]]
    processors: Sequence[Processor]
    announce: Callable[[Processor, Mapping[str, Any]], None]


@contextlib.contextmanager
def job_for(
    recipe: SessionRecipe, feeds: FeedRecipe, examples: Sequence[str], wanted: Sequence[Processor]
) -> Iterator[Job]:
    """Its progress is shown meanwhile."""
    from onnxjit.precompile.build import Precompiler

    with display.progress(f"Reading {recipe.model}") as show:

        def announce(processor: Processor, feed: Mapping[str, Any]) -> None:
            show(f"Compiling for {processor.name}: {', '.join(map(describe, feed.values()))}")

        precompiler = Precompiler(recipe.model, recipe.cpu_settings())
        all_feeds = feeds.with_examples(examples, [*map(NodeArg, precompiler.manifest.inputs)])
        yield Job(precompiler, all_feeds, wanted or [processors.this()], announce)


def precompile(
    recipe: SessionRecipe, feeds: FeedRecipe, examples: Sequence[str], wanted: Sequence[Processor], folder: Path
) -> list[Report]:
    """A report for each processor."""
    with job_for(recipe, feeds, examples, wanted) as job:
        return [report_on(job.precompiler.build(folder, x, job.examples, job.announce)) for x in job.processors]


def report_on(build: "Build") -> Report:
    return {
        "processor": build.processor.name,
        "plans": len(build.plans),
        "seconds": build.seconds,
        "serves": build.served,
        "is_sampled": build.is_sampled,
        "missed_branches": build.missed_branches,
    }


def show_builds(builds: Sequence[Report]) -> None:
    rows = ([x["processor"], x["plans"], display.duration(x["seconds"]), "; ".join(x["serves"])] for x in builds)
    display.table(["Processor", ">Plans", ">Time", "Serves"], rows)
    if any(build["is_sampled"] for build in builds):
        display.line("The model's course depends on its data, so these sizes are from a few trial runs.")
    for reason in dict.fromkeys(reason for build in builds for reason in build["missed_branches"]):
        display.line(f"A branch is not covered, and needs an example that takes it: {reason}")
