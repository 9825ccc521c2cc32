"""What a session says about its model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from onnxjit.model.manifest import Manifest, Port


class NodeArg:
    """An input or an output. A dim is a size, a name or None; an unknown rank reads as no dims."""

    def __init__(self, port: Port, inferred: Callable[[], Port] | None = None) -> None:
        """`inferred` gives the same port with a fuller shape. It is called only if somebody wants that."""
        self.name, self.type = port.name, port.type
        self._port, self._inferred = port, inferred

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._complete().shape or ())

    def _complete(self) -> Port:
        if inferred := self._inferred:
            self._port, self._inferred = inferred(), None
        return self._port

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeArg, (self._complete(),)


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
