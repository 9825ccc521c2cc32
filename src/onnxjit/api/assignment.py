"""Which of a model's nodes run on which provider."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from onnxjit.api.misuse import Misuse
from onnxjit.graph import dtypes
from onnxjit.labels import Label
from onnxjit.model.manifest import Port

if TYPE_CHECKING:
    from onnxjit.engine.engine import Engine


@dataclass(frozen=True)
class OrtEpAssignedNode:
    name: str  # its first output's, if it has none of its own
    op_type: str
    domain: str
    declined: dict[str, str]  # the reason of each provider that was preferred to the one that runs it


@dataclass(frozen=True)
class OrtEpAssignedSubgraph:
    ep_name: str
    nodes: list[OrtEpAssignedNode]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        return list(self.nodes)


def assignment(engine: Engine) -> list[OrtEpAssignedSubgraph]:
    from onnxjit.engine.placement import placements

    if not engine.plans():
        engine.prepare([_example(port) for port in engine.manifest.inputs])
    return [
        OrtEpAssignedSubgraph(provider, [_node(Label.of(label), declined) for label, declined in nodes.items()])
        for provider, nodes in placements(engine.plans())
    ]


def _node(label: Label, declined: dict[str, str]) -> OrtEpAssignedNode:
    return OrtEpAssignedNode(label.name, label.op_type, label.domain, declined)


def _example(port: Port) -> dtypes.Array:
    sizes = [size for size in port.shape or () if isinstance(size, int)]
    if not port.type.startswith("tensor") or not port.dtype or sizes != port.shape:
        raise Misuse(f"nodes are placed by the first run, since the model leaves the input {port.name!r} open")
    return np.broadcast_to(np.zeros((), dtypes.from_name(port.dtype)), sizes)
