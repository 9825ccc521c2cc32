"""The way from a graph to a plan: specialise, rewrite, partition, lower, plan. A warm start never imports this."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxjit.codegen import targets
from onnxjit.engine.planner import Planner
from onnxjit.engine.settings import Settings
from onnxjit.graph.ir import Graph
from onnxjit.graph.specialise import Region, specialise
from onnxjit.passes.optimise import optimise
from onnxjit.providers import partition
from onnxjit.providers.cpu.provider import CpuProvider
from onnxjit.providers.interface import Buffer
from onnxjit.runtime.plan import Plan
from onnxjit.runtime.weights import Weights


def first_region(graph: Graph, examples: Sequence[Any], settings: Settings) -> Region:
    fold = settings.optimise and "fold_constants" not in settings.disabled_rules
    region = specialise(graph, examples, fold=fold)
    return replace(region, graph=optimise(region.graph, settings.disabled_rules)) if settings.optimise else region


def plan(region: Region, examples: Sequence[Any], settings: Settings, weights: Weights) -> Plan:
    target = targets.select(settings.target, checked=settings.checked)
    providers = [CpuProvider(target, lambda name: settings.optimise and name not in settings.disabled_rules)]
    inputs = [Buffer.holding(value) for value in region.graph.inputs]
    steps, outputs = partition.lower(region.graph, inputs, providers)
    return Planner(region, inputs, steps, outputs).plan(examples, target, weights)
