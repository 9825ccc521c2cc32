"""One model, from its files to its results."""

import functools
import gc
import json
import os
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnxjit.background import Background
from onnxjit.engine.offers import Offers
from onnxjit.engine.program import Context, Program
from onnxjit.engine.store import About, ModelStore
from onnxjit.engine.workspace import Workspace
from onnxjit.errors import RuntimeException
from onnxjit.graph.ir import Graph
from onnxjit.graph.operator import CUSTOM
from onnxjit.model.manifest import Manifest
from onnxjit.model.source import ModelSource
from onnxjit.providers.interface import Provider
from onnxjit.runtime.cores import default_count
from onnxjit.runtime.layout import MAX_THREADS
from onnxjit.runtime.plan import Plan
from onnxjit.settings import Control, Settings

_UNATTENDED = Control()
# A graph has cycles, so its weights wait for the collector. This many bytes are worth a pass of its own.
_BYTES_WORTH_COLLECTING = 16 << 20


class Model:
    """Parses the files only when the cache cannot answer."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self._graph: Graph | None = None

    def parse(self) -> Manifest:
        model = self.load()
        self._graph = model.graph
        describing = Background(lambda: model.manifest)  # which may wait for another process
        import_compiler()
        describing.wait()
        return model.manifest

    def stored(self, manifest: Manifest) -> bytes:
        """The entry that spares later sessions the parsing."""
        custom = sorted({node.op for node in self.graph(()).walk()} & CUSTOM)
        return json.dumps([manifest.to_dict(), custom]).encode()

    def program(self, context: Context, overridden: tuple[str, ...]) -> Program:
        return Program(context, json.dumps(overridden), functools.partial(self.graph, overridden))

    def load(self) -> Any:
        from onnxjit.model.load import load

        return load(
            self._source,
            fixed_dims=dict(self._settings.fixed_dims),
            denoted_dims=dict(self._settings.denoted_dims),
            given_weights=self._settings.given_weights,
            logits=self._settings.logits,
            foreign=self._library_operators(),
        )

    def _library_operators(self) -> Mapping[str, Any]:
        if not self._settings.libraries:
            return {}
        from onnxjit.providers.plugin import operator_nodes

        return operator_nodes.binders(self._settings.libraries)

    def graph(self, overridden: Sequence[str]) -> Graph:
        graph = self._graph = self._graph or self.load().graph
        by_name = {value.name: value for value in graph.bound}
        fed = [by_name[name] for name in overridden]
        bound = {value: constant for value, constant in graph.bound.items() if value not in fed}
        return _decomposed(replace(graph, inputs=[*graph.inputs, *fed], bound=bound))

    def forget(self) -> None:
        was_loaded, self._graph = self._graph is not None, None
        if was_loaded and self._source.size >= _BYTES_WORTH_COLLECTING:
            gc.collect()


class Engine:
    def __init__(self, source: ModelSource, settings: Settings, providers: Sequence[Provider] = ()) -> None:
        """`providers` are those that are preferred to the CPU, best first."""
        if settings.target:  # so that the constructor refuses an unknown one
            from onnxjit.codegen import targets

            targets.select(settings.target)
        settings = completed(settings, providers)
        store = ModelStore(About.of(source, settings, providers), settings, is_cached=source.is_cached)
        self._model = Model(source, settings)
        self.manifest = self._manifest(store)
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

    def _manifest(self, store: ModelStore) -> Manifest:
        if (data := store.precompiled.read("manifest") or store.cache.read("manifest")) is not None:
            fields, custom = json.loads(data)
            if CUSTOM.issuperset(custom):  # otherwise loading names the operators that this process lacks
                return Manifest.from_dict(fields)
        manifest = self._model.parse()
        store.add_manifest(self._model.stored(manifest))
        return manifest

    def _program(self, overridden: tuple[str, ...]) -> Program:
        if overridden not in self._programs:
            self._programs.setdefault(overridden, self._model.program(self._context, overridden))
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
                self._model.forget()


def completed(settings: Settings, providers: Sequence[Provider] = ()) -> Settings:
    """With what the providers and the environment add."""
    disabled = settings.disabled_rules.union(*(provider.disabled_rules for provider in providers))
    return replace(settings, disabled_rules=disabled, checked=os.environ.get("ONNXJIT_CHECKED") == "1")


def import_compiler() -> None:
    """A model that is new to the cache is about to need it, so this is what to do while waiting for something else."""
    import onnxjit.compiler.pipeline
    import onnxjit.model.load  # noqa: F401


def _decomposed(graph: Graph) -> Graph:
    from onnxjit.passes.decompose import decompose

    return decompose(graph)
