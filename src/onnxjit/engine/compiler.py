"""The way from a graph to a plan: specialise, rewrite, partition, lower, plan. A warm start never imports this."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxjit.codegen import targets
from onnxjit.engine.planner import Planner
from onnxjit.engine.settings import Settings
from onnxjit.errors import Fail
from onnxjit.graph.ir import Graph
from onnxjit.graph.specialise import Region, specialise
from onnxjit.passes.optimise import optimise
from onnxjit.providers import pieces
from onnxjit.providers.cpu.provider import CpuProvider
from onnxjit.providers.interface import Buffer, Provider
from onnxjit.providers.partition import Partition
from onnxjit.runtime.plan import Plan
from onnxjit.runtime.weights import Weights

_MAX_NODES_NAMED = 20


def first_region(graph: Graph, examples: Sequence[Any], settings: Settings) -> Region:
    fold = settings.optimise and "fold_constants" not in settings.disabled_rules
    region = specialise(graph, examples, fold=fold)
    return replace(region, graph=optimise(region.graph, settings.disabled_rules)) if settings.optimise else region


def plan(
    region: Region, examples: Sequence[Any], settings: Settings, weights: Weights, others: Sequence[Provider]
) -> Plan:
    """`others` are the providers that are preferred to the CPU."""
    target = targets.select(settings.target, checked=settings.checked)
    cpu = CpuProvider(target, lambda name: settings.optimise and name not in settings.disabled_rules)
    inputs = [Buffer.holding(value) for value in region.graph.inputs]
    for provider in others:
        provider.allows = cpu.allows
    if others:
        partition = Partition(region.graph, [*others, cpu])
        refusals = partition.refusals()
        if not settings.cpu_fallback and (labels := partition.fallbacks()):
            raise _forbidden_fallback(labels, refusals)
        steps, outputs = pieces.lower(partition, inputs)
    else:
        (steps, outputs), refusals = cpu.lower(region.graph, inputs), []
    return Planner(region, inputs, steps, outputs).plan(examples, target, weights, refusals)


def _forbidden_fallback(labels: list[str], refusals: list[tuple[str, str, str]]) -> Fail:
    named = labels[:_MAX_NODES_NAMED]
    lines = [f"{label} was declined by {provider}: {why}" for label, provider, why in refusals if label in named]
    lines += [f"and {len(labels) - len(named)} more"] * (len(labels) > len(named))
    heading = f"{len(labels)} node(s) would run on the CPU, but fallback to the CPU has been explicitly disabled:"
    return Fail("\n  ".join([heading, *lines]))
