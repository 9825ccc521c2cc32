"""The way from a graph to a plan: specialise, rewrite, partition, lower, plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from onnxjit.codegen import targets
from onnxjit.codegen.batch import Batch
from onnxjit.codegen.function import Routine
from onnxjit.compiler.cpu.provider import CpuProvider
from onnxjit.compiler.head_start import usual_routines
from onnxjit.compiler.parts import in_parts
from onnxjit.compiler.plan.planner import Planner
from onnxjit.errors import Fail
from onnxjit.graph.excerpts import Excerpt, Numbering
from onnxjit.graph.ir import Graph
from onnxjit.graph.specialise import Region, specialise
from onnxjit.passes.optimise import optimise
from onnxjit.passes.primitives import spell_out_primitives
from onnxjit.passes.widening import widen_narrow_floats
from onnxjit.providers import pieces
from onnxjit.providers.interface import Buffer, Provider
from onnxjit.providers.partition import Partition
from onnxjit.runtime.cores import default_count
from onnxjit.runtime.plan import Plan
from onnxjit.runtime.weights import Weights
from onnxjit.settings import Settings

_MAX_NODES_NAMED = 20
# Specialising a region walks all the rest, so after this many regions the rest is cut into parts.
_REGIONS_BEFORE_PARTS = 32


def first_region(graph: Graph, examples: Sequence[Any], settings: Settings, fixed_axes: Sequence[int] = ()) -> Region:
    region = specialise(graph, examples, fold=settings.allows("fold_constants"), fixed_axes=fixed_axes)
    return replace(region, graph=optimise(region.graph, settings.disabled_rules)) if settings.optimise else region


def cut(whole: Numbering, excerpt: Sequence[Any], regions_before: int) -> Graph:
    """One of the graphs that a plan of `whole` leads to."""
    graph = whole.graph(Excerpt(*excerpt))
    return in_parts(graph) if regions_before == _REGIONS_BEFORE_PARTS else graph


def plan(
    region: Region,
    source: Graph,
    numbering: Callable[[], Numbering],
    settings: Settings,
    weights: Weights,
    others: Sequence[Provider] = (),
    unrounded: Sequence[bool] = (),
    routines: dict[str, Routine] | None = None,
) -> Plan:
    """`others` are the providers that are preferred to the CPU. `unrounded` says which inputs come as float32.

    `routines` gets the IR of each that the plan has.
    """
    target = targets.select(settings.target, checked=settings.checked, processor=settings.processor)
    graph = region.graph
    with Batch.resumed(target.machine, settings.threads or default_count()) as batch:
        for routine in usual_routines(target):
            batch.start(routine)
        cpu = CpuProvider(target, settings.allows, weights, region.scope.threads, batch)
        for provider in others:
            provider.allows = settings.allows
        if others:
            if plain := spell_out_primitives(graph, frozenset.intersection(*(other.primitives for other in others))):
                graph = optimise(plain, settings.disabled_rules) if settings.optimise else plain
            inputs, partition = [*map(Buffer.holding, graph.inputs)], Partition(graph, [*others, cpu])
            refusals = partition.refusals()
            if not settings.cpu_fallback and (labels := partition.fallbacks()):
                raise _forbidden_fallback(labels, refusals)
            steps, outputs = pieces.lower(partition, inputs)
        else:
            wide = {value for value, is_wide in zip(graph.inputs, unrounded, strict=False) if is_wide}
            wide_outputs = range(len(graph.outputs)) if region.rest else source.unrounded
            fold = settings.allows("fold_constants")
            graph = widen_narrow_floats(graph, fold=fold, wide_inputs=wide, wide_outputs=wide_outputs)
            inputs = [*map(Buffer.holding, graph.inputs)]
            (steps, outputs), refusals = cpu.lower_widened(graph, inputs), []
        planner = Planner(region, inputs, steps, outputs, target, weights)
        planned = planner.plan(numbering, refusals, batch, has_devices=bool(others))
    if routines is not None:
        routines |= planner.writer.routines
    return planned


def _forbidden_fallback(labels: list[str], refusals: list[tuple[str, str, str]]) -> Fail:
    named = labels[:_MAX_NODES_NAMED]
    lines = [f"{label} was declined by {provider}: {why}" for label, provider, why in refusals if label in named]
    if len(labels) > len(named):
        lines.append(f"and {len(labels) - len(named)} more")
    heading = f"{len(labels)} node(s) would run on the CPU, but fallback to the CPU has been explicitly disabled:"
    return Fail("\n  ".join([heading, *lines]))
