"""One model, from its files to its results."""

import functools
import importlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
import xxhash

from onnxjit.codegen import targets
from onnxjit.engine.program import Context, Program
from onnxjit.engine.settings import Control, Settings
from onnxjit.engine.workspace import Workspace
from onnxjit.errors import RuntimeException
from onnxjit.graph.ir import Graph
from onnxjit.graph.operator import CUSTOM
from onnxjit.model.manifest import Manifest
from onnxjit.model.source import ModelSource
from onnxjit.runtime import threads
from onnxjit.runtime.cache import Cache
from onnxjit.runtime.weights import Weights

_UNATTENDED = Control()


class _Model:
    """Parses the files only when the cache cannot answer."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self._source, self._fixed_dims = source, dict(settings.fixed_dims)
        self._graph: Graph | None = None

    def parse(self) -> Manifest:
        model = self._load()
        self._graph = model.graph
        return model.manifest

    def _load(self) -> Any:
        return importlib.import_module("onnxjit.model.load").load(self._source, fixed_dims=self._fixed_dims)

    def graph(self, overridden: Sequence[str]) -> Graph:
        graph = self._graph = self._graph or self._load().graph
        by_name = {value.name: value for value in graph.bound}
        return replace(graph, inputs=[*graph.inputs, *(by_name[name] for name in overridden)])

    def forget(self) -> None:
        self._graph = None


class Engine:
    def __init__(self, source: ModelSource, settings: Settings) -> None:
        target = targets.select(settings.target, checked=os.environ.get("ONNXJIT_CHECKED") == "1")
        cache = Cache(f"{source.digest} {_compiler_digest()} {_describe(settings, target)}")
        self._model = _Model(source, settings)
        self.manifest = self._manifest(cache)
        self._weights_digest = source.external_digest(self.manifest.external_files)
        self._context = Context(settings, target, cache, Weights(cache))
        self._threads = min(settings.threads or threads.default_count(), threads.MAX_THREADS)
        self._programs: dict[tuple[str, ...], Program] = {}
        self._usual = self._program(())
        self._idle: list[Workspace] = []

    def _manifest(self, cache: Cache) -> Manifest:
        if (data := cache.read("manifest")) is not None:
            return Manifest.from_dict(json.loads(data))
        manifest = self._model.parse()
        cache.write("manifest", json.dumps(manifest.to_dict()).encode())
        return manifest

    def _program(self, overridden: tuple[str, ...]) -> Program:
        if overridden not in self._programs:
            path = json.dumps([self._weights_digest, overridden])
            self._programs[overridden] = Program(self._context, path, functools.partial(self._model.graph, overridden))
        return self._programs[overridden]

    def run(self, inputs: Sequence[Any], overrides: Mapping[str, Any], control: Control | None) -> list[Any]:
        """`inputs` follow `manifest.inputs`; `overrides` are for `manifest.overridable`. Gives every output."""
        program = self._usual
        if overrides:
            names = tuple(sorted(overrides))
            program, inputs = self._program(names), [*inputs, *(overrides[name] for name in names)]
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self._threads)
        try:
            outputs, fresh = workspace.run(program, inputs, control or _UNATTENDED)
            return outputs if all(fresh) else [x if own else _copy(x) for x, own in zip(outputs, fresh, strict=True)]
        except MemoryError as error:
            raise RuntimeException(f"there is not enough memory for this run: {error}") from error
        finally:
            self._end_run(workspace)

    def _end_run(self, workspace: Workspace) -> None:
        workspace.end_run()
        # The last in is the first out, so the workspaces that a burst of threads left behind age at the bottom.
        if self._idle and self._idle[0].sits_idle():
            del self._idle[:1]
        self._idle.append(workspace)
        if self._context.regions:
            with self._context.lock:
                self._context.regions.clear()
                self._model.forget()
                self._context.cache.trim()


def _copy(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value


def _describe(settings: Settings, target: targets.Target) -> str:
    """Whatever else decides what is compiled. The thread count does not."""
    machine = target.machine
    choices = replace(settings, threads=0, disabled_rules=frozenset()), sorted(settings.disabled_rules), sorted(CUSTOM)
    return repr([*choices, target.name, target.checked, machine.triple, machine.cpu, sorted(machine.features)])


@functools.cache
def _compiler_digest() -> str:
    digest = xxhash.xxh3_128(f"{llvmlite.__version__} {object.__basicsize__} {sys.implementation.name}".encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
