"""From `--example`, `--dim` and `--for` to a folder of plans, and the report of what it serves."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxjit import NodeArg
from onnxjit.cli import display
from onnxjit.cli.display import Report
from onnxjit.cli.feeds import FeedRecipe
from onnxjit.cli.options import SessionRecipe
from onnxjit.codegen import processors
from onnxjit.codegen.processors import Processor
from onnxjit.graph.ir import describe


def precompile(
    recipe: SessionRecipe, feeds: FeedRecipe, examples: Sequence[str], wanted: Sequence[Processor], folder: Path
) -> list[Report]:
    """A report for each processor."""
    from onnxjit.precompile.build import Precompiler

    with display.progress(f"Reading {recipe.model}") as announce:
        precompiler = Precompiler(recipe.model, recipe.cpu_settings())
        all_feeds = feeds.with_examples(examples, [*map(NodeArg.of, precompiler.manifest.inputs)])

        def build(processor: Processor) -> Report:
            def announce_feed(feed: Mapping[str, Any]) -> None:
                announce(f"Compiling for {processor.name}: {', '.join(map(describe, feed.values()))}")

            start = time.perf_counter()
            built = precompiler.build(folder, processor, all_feeds, announce_feed)
            return {
                "processor": processor.name,
                "plans": sum(map(len, built.plans.values())),
                "seconds": time.perf_counter() - start,
                "serves": built.served,
                "is_sampled": built.is_sampled,
                "missed_branches": built.missed_branches,
            }

        return [*map(build, wanted or [processors.this()])]


def show_builds(builds: Sequence[Report]) -> None:
    rows = ([x["processor"], x["plans"], display.duration(x["seconds"]), "; ".join(x["serves"])] for x in builds)
    display.table(["Processor", ">Plans", ">Time", "Serves"], rows)
    if any(build["is_sampled"] for build in builds):
        display.line("The model's course depends on its data, so these sizes are from a few trial runs.")
    for reason in dict.fromkeys(reason for build in builds for reason in build["missed_branches"]):
        display.line(f"A branch is not covered, and needs an example that takes it: {reason}")
