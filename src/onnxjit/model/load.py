"""From a model's bytes to a validated graph of current operators."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType

import onnxjit.ops.catalogue  # noqa: F401 (importing it defines the operators)
from onnxjit import errors
from onnxjit.graph.ir import Graph
from onnxjit.model import nchwc, overrides, ports, protobuf
from onnxjit.model.manifest import Manifest, Port
from onnxjit.model.reader import Foreign, GraphReader
from onnxjit.model.source import ModelSource
from onnxjit.model.tensors import TensorReader
from onnxjit.passes import generation
from onnxjit.settings import BUFFERED_INPUTS, POSITIONS, GivenWeight


@dataclass
class Model:
    graph: Graph
    _describe: Callable[[], Manifest]
    inferred: Callable[[Manifest], Manifest]  # its manifest, with all that can be told of the outputs' shapes

    @functools.cached_property
    def manifest(self) -> Manifest:
        """Made on demand, since it may need shape inference and a cached one often exists."""
        return self._describe()


def load(
    source: ModelSource,
    *,
    fixed_dims: Mapping[str, int] = MappingProxyType({}),
    denoted_dims: Mapping[str, int] = MappingProxyType({}),
    given_weights: Sequence[GivenWeight] = (),
    logits: str | None = None,
    foreign: Foreign = MappingProxyType({}),
) -> Model:
    """The keywords are as in `Settings`, but for `foreign`."""
    tensors = TensorReader(source)
    try:
        proto = protobuf.parse(source.main)
        overrides.fix_denoted_dims(proto.graph, denoted_dims)
        overrides.replace_weights(proto.graph, given_weights)
        nchwc.prepare(proto, source.name)
        graph = GraphReader(proto, tensors, fixed_dims, foreign).read()
    except (errors.InvalidGraph, errors.NotImplemented) as error:
        # A name that is not UTF-8 would otherwise make the message unprintable.
        message = f"cannot load {source.name}: {error}".encode(errors="backslashreplace").decode()
        raise type(error)(message) from error.__cause__
    describe = functools.partial(ports.describe, proto, graph, tensors.external_files, fixed_dims)
    model = Model(graph, describe, functools.partial(ports.inferred, model=proto, fixed_dims=fixed_dims))
    return model if logits is None else _for_generation(model, logits)


def _for_generation(model: Model, logits: str) -> Model:
    manifest = replace(
        model.manifest,
        inputs=[*model.manifest.inputs, Port(POSITIONS, "tensor(int64)", [None, None, 1], "int64")],
        custom_metadata={BUFFERED_INPUTS: json.dumps(generation.buffered_inputs(model.graph))},
    )
    return Model(generation.for_generation(model.graph, logits), lambda: manifest, model.inferred)
