"""What a session says about its model."""

from dataclasses import dataclass
from typing import Self

from onnxjit.model.manifest import Manifest, Port


@dataclass(frozen=True, eq=False)
class NodeArg:
    """An input or an output. A dim is a size, a name or None; an unknown rank reads as no dims."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, port: Port) -> Self:
        return cls(port.name, port.type, list(port.shape or ()))


@dataclass(eq=False)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(
            producer_name=manifest.producer_name,
            graph_name=manifest.graph_name,
            graph_description=manifest.graph_description,
            domain=manifest.domain,
            description=manifest.description,
            version=manifest.version,
            custom_metadata_map=dict(manifest.custom_metadata),
        )
