"""A model's manifest and graph. Its files are parsed only when the cache cannot answer."""

import functools
import gc
import json
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from onnxjit import collector, forking
from onnxjit.engine.program import Context, Program
from onnxjit.engine.store import ModelStore
from onnxjit.graph.ir import Graph
from onnxjit.graph.operator import CUSTOM
from onnxjit.model.manifest import Manifest, Port
from onnxjit.model.source import ModelSource
from onnxjit.settings import Settings

if TYPE_CHECKING:
    from onnxjit.model import load


class Model:
    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self._loaded: load.Model | None = None
        self._last_collection: weakref.finalize[..., Model] | None = None

    def open(self, store: ModelStore) -> Manifest:
        self._store = store
        if (data := store.precompiled.read("manifest") or store.cache.read("manifest")) is not None:
            fields, self._custom = json.loads(data)
            self._manifest = Manifest.from_dict(fields)
            # Otherwise loading names the operators that this process lacks, or the weights that are cut off.
            if CUSTOM.issuperset(self._custom) and self._has_whole_weights():
                return self._manifest
        # It is new, so it is about to be compiled.
        from onnxjit.compiler import head_start

        head_start.begin(self._settings)
        self._parse()
        head_start.begin(self._settings, self._current().graph)
        store.add_manifest(self.stored())
        return self._manifest

    def _has_whole_weights(self) -> bool:
        files = self._manifest.external_files
        return all(self._source.external(location).size >= needed for location, needed in files.items())

    def _parse(self) -> None:
        loaded = self._current()
        self._manifest = loaded.manifest
        self._custom = sorted({node.op for node in self.graph(()).walk()} & CUSTOM)

    def describe_fully(self) -> Manifest:
        """Without a store."""
        self._parse()
        self._manifest = self._current().inferred(self._manifest)
        return self._manifest

    def inferred_output(self, position: int) -> Port:
        if not self._manifest.is_inferred:
            with forking.postponed():
                self._manifest = (self._loaded or self.load()).inferred(self._manifest)
            self._store.add_manifest(self.stored())
        return self._manifest.outputs[position]

    def stored(self) -> bytes:
        """The entry that spares later sessions the parsing."""
        return json.dumps([self._manifest.to_dict(), self._custom]).encode()

    def _current(self) -> "load.Model":
        loaded = self._loaded = self._loaded or self.load()
        return loaded

    def program(self, context: Context, overridden: tuple[str, ...]) -> Program:
        return Program(context, json.dumps(overridden), functools.partial(self.graph, overridden))

    def load(self) -> "load.Model":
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
        graph = self._current().graph
        by_name = {value.name: value for value in graph.bound}
        fed = [by_name[name] for name in overridden]
        bound = {value: constant for value, constant in graph.bound.items() if value not in fed}
        return _decomposed(replace(graph, inputs=[*graph.inputs, *fed], bound=bound))

    def forget(self) -> None:
        was_loaded, self._loaded = self._loaded is not None, None
        if was_loaded:
            collector.collect_if_worthwhile()
            # The graphs view the files, which costs nothing until those should go too.
            if self._source.size >= collector.BYTES_WORTH_COLLECTING and not self._last_collection:
                self._last_collection = weakref.finalize(self, gc.collect)
                self._last_collection.atexit = False


def import_compiler() -> None:
    """A model that is new to the cache is about to need it, so this is what to do while waiting for something else."""
    import onnxjit.compiler.pipeline
    import onnxjit.model.load  # noqa: F401


def _decomposed(graph: Graph) -> Graph:
    from onnxjit.passes.decompose import decompose

    return decompose(graph)
