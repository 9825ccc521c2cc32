"""Making the plans that some examples need, and writing them to a precompiled folder.

What follows a model's first region is reached only by running it. So for a processor whose code cannot run here, each
plan is made twice: once to keep, and once with the same tiling for this machine, to run. Both have the same guards.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxjit.api.feeds import FeedReader
from onnxjit.codegen import processors, targets
from onnxjit.codegen.function import Routine
from onnxjit.codegen.processors import Processor
from onnxjit.engine.engine import completed
from onnxjit.engine.model import Model
from onnxjit.engine.program import MAX_VARIANTS, Arguments, Context, Program, Variant
from onnxjit.engine.store import About, NotCompiled, Store
from onnxjit.errors import Error
from onnxjit.graph.specialise import Region
from onnxjit.model.source import ModelSource
from onnxjit.precompile.coverage import served_sizes, summary
from onnxjit.precompile.detours import Exploration, Place, sizes_from_data
from onnxjit.runtime.cache import Published
from onnxjit.runtime.cores import default_count
from onnxjit.runtime.executable import Executable
from onnxjit.runtime.layout import MAX_THREADS
from onnxjit.runtime.memory import Bytes
from onnxjit.runtime.plan import Evaluation, Plan
from onnxjit.settings import Settings


@dataclass
class Build:
    """The outcome for one processor."""

    processor: Processor
    roots: list[Program]  # one for each set of weights that the examples override
    plans: dict[Variant, Plan]  # as they were written, where the variant's own may be a stand-in
    routines: dict[str, Routine]
    weights: dict[str, Bytes]
    refusing: set[Program]  # those that have been called with arguments on which they cannot run
    seconds: float
    served: list[str]  # as in "any batch, length 2 to 512"
    is_sampled: bool  # whether that was found by running a few sizes, and not from guards
    missed_branches: list[str]  # why each could not be covered


@dataclass(eq=False)
class _Ahead(Context):
    """It never loads a plan, since one in the folder may be foreign code."""

    is_finished: bool = False
    plans: dict[Program, list[bytes]] = field(default_factory=dict)
    sizes: dict[Program, list[list[Place]]] = field(default_factory=dict)
    refusing: set[Program] = field(default_factory=set)

    def obtain(self, program: Program, arguments: Arguments) -> tuple[bytes, Executable]:
        if self.is_finished:
            raise NotCompiled("no plan serves these inputs")
        processor = self.store.processor
        settings = replace(self.settings, processor=processor)
        try:
            region, data = self.compile(program, arguments, settings)
        except Error:
            self.refusing.add(program)
            raise
        runnable = data if processors.this().runs(processor) else self._stand_in(program, arguments, settings, data)
        executable = self.link(runnable, arguments)
        self._write(program, data)
        self._note(program, region, data)
        return data, executable

    def _stand_in(self, program: Program, arguments: Arguments, settings: Settings, foreign: bytes) -> bytes:
        tiling = targets.select(settings.target, processor=settings.processor).name
        _, data = self.compile(program, arguments, replace(settings, processor=None, target=tiling))
        assert Plan.from_bytes(data).programs == Plan.from_bytes(foreign).programs
        return data

    def _write(self, program: Program, data: bytes) -> None:
        for number in itertools.count():
            if (present := self.store.cache.read(program.entry(number))) is None:
                self.store.add(program.entry(number), data)
            if present in (None, data):
                return

    def _note(self, program: Program, region: Region, data: bytes) -> None:
        self.plans.setdefault(program, []).append(data)
        known = self.sizes.setdefault(program, [])
        known += (places for places in sizes_from_data(region) if places not in known)
        self.compilations += 1


class Precompiler:
    """One model, for the CPU."""

    def __init__(self, model: str | os.PathLike[str], settings: Settings) -> None:
        self._source, self._settings = ModelSource(model), completed(settings)
        self._model = Model(self._source, settings)
        self.manifest = self._model.describe_fully()

    def build(
        self,
        root: Path,
        processor: Processor,
        examples: Iterable[Mapping[str, Any]],
        announce: Callable[[Processor, Mapping[str, Any]], None],
    ) -> Build:
        """Add to what the folder holds. `announce` is called before each example."""
        start, (about, folder) = time.perf_counter(), self._open(root)
        store = Store(processor)
        store.cache = folder
        routines: dict[str, Routine] = {}
        context = _Ahead(self._settings, store, routines=routines)
        # So that what another processor's plans have stored is not stored again.
        for name in folder.names():
            if name.startswith("plan-") and (data := folder.read(name)):
                context.weights.learn(Plan.from_bytes(data).weights)

        reader, programs = FeedReader(self.manifest), dict[tuple[str, ...], Program]()
        calls, missed = [], dict[Program, str]()
        thread_count = min(self._settings.threads or default_count(), MAX_THREADS)
        for example in examples:
            announce(processor, example)
            inputs, overrides = reader.read(example)
            names = tuple(sorted(overrides))
            program = programs.setdefault(names, self._model.program(context, names))
            calls.append((program, [*inputs, *(overrides[name] for name in names)]))
            exploration = Exploration(*calls[-1], context.sizes, thread_count)
            missed |= exploration.explore()

        context.is_finished = True
        is_sampled = any(variant.plan.programs for program in programs.values() for variant in program.variants)
        ports = self.manifest.inputs
        served = summary([served_sizes(*call, ports, thread_count, by_running=is_sampled) for call in calls])
        about.record(folder, processor, served)
        reasons = [reason for program, reason in missed.items() if not program.variants]
        plans = {
            variant: Plan.from_bytes(data)
            for program, written in context.plans.items()
            for variant, data in zip(program.variants, written[-MAX_VARIANTS:], strict=True)
        }
        reasons += _loops_never_entered(plans)
        weights = context.weights.open(weight for plan in plans.values() for weight in plan.weights)
        assert weights is not None
        return Build(
            processor,
            roots=[*programs.values()],
            plans=plans,
            routines=routines,
            weights=weights,
            refusing=context.refusing,
            seconds=time.perf_counter() - start,
            served=served,
            is_sampled=is_sampled,
            missed_branches=list(dict.fromkeys(reasons)),
        )

    def _open(self, root: Path) -> tuple[About, Published]:
        """As in the cache, a model with external weights has one folder that names them and another for its plans."""
        about = About.of(self._source, self._settings)
        folder = Published(root, about.key, about.model)
        folder.write("manifest", [self._model.stored()])
        if not self.manifest.external_files:
            return about, folder
        about.write(folder)
        about = replace(about, weights=self._source.external_digest(self.manifest.external_files))
        return about, Published(root, about.key, about.model)


def _loops_never_entered(variants: Iterable[Variant]) -> list[str]:
    """One plan's loop may rightly have no iterations, as for a size of 0, so another's body counts too."""
    has_plan: dict[str, bool] = {}
    for variant in variants:
        details = (step.detail for step in variant.plan.steps)
        for operation in (x for detail in details if isinstance(detail, Evaluation) for x in detail.operations):
            if operation.op == "onnxjit.NoRows":
                body = variant.program(operation.attributes["body"].program)
                has_plan[operation.label] = has_plan.get(operation.label) or bool(body.variants)
    return [f"{label} had no iterations" for label, is_covered in has_plan.items() if not is_covered]
