"""One model, from its files to its results."""

import os
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnxjit.engine.model import Model
from onnxjit.engine.offers import Offers
from onnxjit.engine.program import Context, Program
from onnxjit.engine.store import About, ModelStore
from onnxjit.engine.workspace import Workspace
from onnxjit.errors import RuntimeException
from onnxjit.model.source import ModelSource
from onnxjit.providers.interface import Provider
from onnxjit.runtime.cores import default_count
from onnxjit.runtime.layout import MAX_THREADS
from onnxjit.runtime.plan import Plan
from onnxjit.settings import Control, Settings

_UNATTENDED = Control()


class Engine:
    def __init__(self, source: ModelSource, settings: Settings, providers: Sequence[Provider] = ()) -> None:
        """`providers` are those that are preferred to the CPU, best first."""
        if settings.target:  # so that the constructor refuses an unknown one
            from onnxjit.codegen import targets

            targets.select(settings.target)
        settings = completed(settings, providers)
        store = ModelStore(About.of(source, settings, providers), settings, is_cached=source.is_cached)
        self.model = Model(source, settings)
        self.manifest = self.model.open(store)
        if (source.is_cached or settings.precompiled) and self.manifest.external_files:
            # Checkpoints share a graph, but each is evicted by itself.
            store = store.with_weights(source.external_digest(self.manifest.external_files))
        store.require_plans()
        store.report_faults()
        self._context = Context(settings, store, providers)
        self._workspace_type = Workspace
        if providers:
            from onnxjit.engine.delegating import DelegatingWorkspace

            self._workspace_type = DelegatingWorkspace
        self._threads = min(settings.threads or default_count(), MAX_THREADS)
        self._programs: dict[tuple[str, ...], Program] = {}
        self._usual = self._program(())
        self._idle: list[Workspace] = []

    def _program(self, overridden: tuple[str, ...]) -> Program:
        if overridden not in self._programs:
            self._programs.setdefault(overridden, self.model.program(self._context, overridden))
        return self._programs[overridden]

    def run(
        self,
        inputs: Sequence[Any],
        overrides: Mapping[str, Any],
        control: Control | None,
        kept: Collection[int] = (),
        offers: Offers | None = None,
    ) -> list[Any]:
        """`inputs` follow `manifest.inputs`; `overrides` are for `manifest.overridable`. Gives every output.

        If the CPU is not alone, inputs may be device arrays, and so may the outputs whose positions are `kept`.
        An output that could be written straight to the buffer on offer for it is that buffer.
        """
        program, idle = self._usual, self._idle
        if overrides:
            names = tuple(sorted(overrides))
            program, inputs = self._program(names), [*inputs, *(overrides[name] for name in names)]
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = self._workspace_type(self._threads)
        if kept:
            workspace.kept = kept
        try:
            outputs = workspace.run(program, inputs, control or _UNATTENDED, offers)
        except MemoryError as error:
            raise RuntimeException(f"there is not enough memory for this run: {error}") from error
        finally:
            if self._context.loaders:
                self._end_loading()
        # The last in is the first out, so the workspaces that a burst of threads left behind age at the bottom.
        if idle and any(oldest.sits_idle() for oldest in idle[:1]):
            del idle[:1]
        if not workspace.is_crowded:
            idle.append(workspace)
        return outputs

    def plans(self) -> list[Plan]:
        """Those that the latest run used."""
        return [plan for workspace in self._idle[-1:] for plan in workspace.latest_plans()]

    def prepare(self, inputs: Sequence[Any]) -> None:
        """Make the first region's plan for these inputs without running it."""
        workspace = self._workspace_type(self._threads)
        try:
            workspace.begin(self._usual, inputs)
        finally:
            self._end_loading()
        self._idle.append(workspace)

    def _end_loading(self) -> None:
        """The last run that needed new plans lets the graphs go. Other runs never wait for the compiler."""
        context, thread = self._context, threading.get_ident()
        if thread not in context.loaders:
            return
        with context.lock:
            context.loaders.discard(thread)
            context.store.cache.trim()
            # Stay ready after a refusal, or each bad request would read the model again.
            if not context.loaders and sys.exception() is None:
                context.graphs.clear()
                context.numberings.clear()
                self.model.forget()


def completed(settings: Settings, providers: Sequence[Provider] = ()) -> Settings:
    """With what the providers and the environment add."""
    disabled = settings.disabled_rules.union(*(provider.disabled_rules for provider in providers))
    return replace(settings, disabled_rules=disabled, checked=os.environ.get("ONNXJIT_CHECKED") == "1")
