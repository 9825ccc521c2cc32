"""The ways in which `verify` runs a model file."""

import functools
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import onnxjit
from onnxjit.api.options import CACHE
from onnxjit.cli import peer
from onnxjit.cli.feeds import Feed
from onnxjit.cli.options import SessionRecipe
from onnxjit.providers import registry

Results: TypeAlias = dict[str, Any]

# Every run starts from this, so that random operators draw the same numbers.
_SEED = 0


def results_of(session: onnxjit.InferenceSession, feed: Feed) -> Results:
    onnxjit.set_seed(_SEED)
    return dict(zip((port.name for port in session.get_outputs()), session.run(None, feed), strict=True))


def compiled(recipe: SessionRecipe, model: Path, feed: Feed) -> Results:
    """With nothing left in the cache."""
    return results_of(replace(recipe, model=model).open(config={CACHE: "0"}), feed)


def plain(recipe: SessionRecipe, model: Path, feed: Feed) -> Results:
    from onnxjit.api.feeds import FeedReader
    from onnxjit.engine.model import Model
    from onnxjit.graph.interpreter import interpret
    from onnxjit.model.source import ModelSource

    loaded = Model(ModelSource(model), for_peer(recipe).cpu_settings()).load()
    graph = loaded.graph
    inputs, overrides = FeedReader(loaded.manifest).read(feed)
    fed = {value: overrides[value.name] for value in graph.bound if value.name in overrides}
    onnxjit.set_seed(_SEED)
    outputs = interpret(replace(graph, inputs=[*graph.inputs, *fed]), [*inputs, *fed.values()])
    return dict(zip((port.name for port in loaded.manifest.outputs), outputs, strict=True))


def by_peer(recipe: SessionRecipe, model: Path, feed: Feed) -> Results:
    return peer.call(functools.partial(_run_on, replace(for_peer(recipe), model=model), feed))


def _run_on(recipe: SessionRecipe, feed: Feed, runtime: ModuleType) -> Results:
    return results_of(recipe.open(runtime), feed)


def for_peer(recipe: SessionRecipe) -> SessionRecipe:
    """Without the choices that only onnxjit has."""
    return replace(recipe, providers=(registry.CPU,), disabled_rules=(), target=None)
